"""Where to take checkpoints in a prompt, for a model whose state cannot be truncated.

Such a model can reuse a cached prefix only up to a checkpoint, so checkpoints go where a later
prompt is likely to diverge from this one.
"""

from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.prefixes import MIN_SHARED_PREFIX

_SPACING = 2048
"""The middle of a long history gets one checkpoint in this many tokens."""
_MESSAGE_TAIL = 8
"""The most tokens that a template usually writes between a message's text and its end."""
_RAW_TAIL = 4
"""A prompt without messages gets a checkpoint this far before its end, in case the end changes."""


def checkpoint_positions(generation: Generation, diverged_at: int, batch_size: int) -> set[int]:
    """The prompt lengths at which to take one. This prompt left an earlier one at `diverged_at`."""
    tokens, job = generation.tokens, generation.job
    end_tokens = generation.stops | job.message_ends
    ends = [at + 1 for at, token in enumerate(tokens) if token in end_tokens]

    # Another conversation shares the system prompt, which some templates spread over two messages.
    # A retry or an edit changes the last messages.
    positions = {*ends[:2], *ends[-2:], len(tokens)}
    if not ends:
        positions.add(len(tokens) - _RAW_TAIL)

    # A pass has to end at each checkpoint, so in between only the last end in each stretch of
    # tokens gets one, and a stretch is never shorter than a batch.
    stretch = max(_SPACING, batch_size)
    positions.update({end // stretch: end for end in ends}.values())

    # Where one prompt has diverged, the next may too, as at a date in the system prompt.
    if diverged_at >= MIN_SHARED_PREFIX:
        positions.add(diverged_at)

    # A note may be added to the text of a recent message, which is a little before its end.
    insertion_points = [at for at, token in enumerate(tokens) if token in job.checkpoint_tokens]
    positions.update(at - _MESSAGE_TAIL for at in insertion_points[-2:])
    return positions
