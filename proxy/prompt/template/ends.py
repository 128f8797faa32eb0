"""The tokens with which a template ends a message, where those are not the model's stop tokens."""

from itertools import pairwise

from proxy.core.errors import RequestError
from proxy.core.request import Request
from proxy.core.vocabulary import Vocabulary
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.probing import ANSWER, FOLLOW_UP, USER

_PROBE = (USER, ANSWER, FOLLOW_UP)


def message_ends(builder: PromptBuilder, vocabulary: Vocabulary) -> frozenset[int]:
    """Render a short conversation, and take the first control token after each message's text.

    A message that a stop token ends adds nothing. The engine places checkpoints by both kinds of token.
    """
    try:
        text = builder.build(Request(_PROBE)).text
    except RequestError:
        return frozenset()
    ends: set[int] = set()
    for message, following in pairwise(_PROBE):
        gap = text.partition(message.content)[2].partition(following.content)[0]
        tokens = [vocabulary.controls[found] for found in vocabulary.control_pattern.findall(gap)]
        if vocabulary.stops.isdisjoint(tokens):
            ends.update(tokens[:1])
    return frozenset(ends)
