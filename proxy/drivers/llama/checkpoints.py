"""Where to take checkpoints in a prompt, for a model whose state cannot be cut back."""

from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.prefixes import WORTH_SHARING

_SPACING = 2048
_MESSAGE_TAIL = 8
"""The most tokens that a template usually writes between a message's text and its end."""


def checkpoint_marks(generation: Generation, known: int, batch_size: int) -> set[int]:
    """The lengths at which later prompts are likely to part from this one.

    Those are the ends of messages, and `known`, where this one parted from an earlier one.
    """
    tokens, job = generation.tokens, generation.job
    enders = generation.stops | job.message_ends
    ends = [at + 1 for at, token in enumerate(tokens) if token in enders]
    # Each mark ends a pass, so they are spread no closer than a large batch.
    spaced = {end // max(_SPACING, batch_size): end for end in ends}.values()
    parted = [known] if known >= WORTH_SHARING else []
    # Some templates put the instructions and the tools in a second message.
    positions = {
        *ends[:2],
        *ends[-2:],
        *spaced,
        *parted,
        *([] if ends else [len(tokens) - 4]),
    }
    anchors = [at for at, token in enumerate(tokens) if token in job.checkpoint_tokens]
    return positions | {len(tokens)} | {at - _MESSAGE_TAIL for at in anchors[-2:]}
