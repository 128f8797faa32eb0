"""The few words by which the list tells conversations apart, and the requests of one conversation."""

import re
from collections.abc import Iterable, Sequence
from itertools import takewhile

from proxy.core.request import Message

_MAX_CHARACTERS = 200
_WRAPPED = re.compile(r"\s*(<([\w-]+)>.*?</\2>|</[\w-]+>)", re.DOTALL)
"""What an agent client puts before the user's own words, such as a `<system-reminder>`."""


def one_line(text: str) -> str:
    words = " ".join(text.lstrip()[: 4 * _MAX_CHARACTERS].split())
    return words if len(words) <= _MAX_CHARACTERS else words[:_MAX_CHARACTERS] + "…"


def topic(messages: Sequence[Message]) -> str:
    """What the user said before the first answer."""
    return _said(takewhile(lambda message: message.role != "assistant", messages))


def news(messages: Sequence[Message]) -> tuple[str, str]:
    """Who has spoken since the last answer, which is the user or some tools, and what they said."""
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    new = messages[answers[-1] + 1 :] if answers else messages
    results = [message for message in new if message.role == "tool"]
    if (said := _said(new)) or not results:
        return "user", said
    called = {call.id: call.name for call in messages[answers[-1]].calls} if answers else {}
    names = dict.fromkeys(called.get(each.call_id) or each.name or "tool" for each in results)
    return one_line(", ".join(names)), one_line(" · ".join(one_line(_text(r)) for r in results))


def _said(messages: Iterable[Message]) -> str:
    """Where the user's messages are long together, the last one is the likeliest to be the task."""
    texts = [_text(message) for message in messages if message.role == "user"]
    own = [words for text in texts if (words := one_line(_unwrapped(text)))]
    joined = " ".join(own or map(one_line, texts[-1:]))
    return joined if len(joined) <= _MAX_CHARACTERS or not own else own[-1]


def _text(message: Message) -> str:
    return message.content or " ".join("[image]" for _ in message.images)


def _unwrapped(text: str) -> str:
    at = 0
    while found := _WRAPPED.match(text, at):
        at = found.end()
    return text[at:]
