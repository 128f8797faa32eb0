"""The tokens with which a template ends a message, where those are not the model's stop tokens."""

from itertools import pairwise

from proxy.core.errors import RequestError
from proxy.core.request import Message, Request
from proxy.core.vocabulary import Vocabulary
from proxy.prompt.builder import PromptBuilder

_TALK = (
    Message("user", "probe-question"),
    Message("assistant", "probe-answer"),
    Message("user", "probe-again"),
)


def message_ends(builder: PromptBuilder, vocabulary: Vocabulary) -> frozenset[int]:
    """The first control token after a message's text, unless a stop token comes before the next."""
    try:
        text = builder.build(Request(_TALK)).text
    except RequestError:
        return frozenset()
    ends: set[int] = set()
    for message, following in pairwise(_TALK):
        gap = text.partition(message.content)[2].partition(following.content)[0]
        tokens = [vocabulary.controls[found] for found in vocabulary.control_pattern.findall(gap)]
        if vocabulary.stops.isdisjoint(tokens):
            ends.update(tokens[:1])
    return frozenset(ends)
