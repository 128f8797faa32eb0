"""A part of a large request, from which it can be seen early that the whole is too long.

Only the template knows what it leaves out, such as past reasoning. So nothing is concluded from a
request's size: the part is rendered like any request, and is cut so that it shows no more than the
whole would. It is the history's end, because templates treat the last turns as special.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.prompt.history import split_reasoning

_T = TypeVar("_T")
_MARKUP = 20
"""About how many characters a template puts around a message, a call or a tool."""
_DEFAULTS = 4096
"""The most tokens that a template writes in place of what was cut, such as a system prompt."""
_ORPHAN = 64
"""The most tokens that present a result whose call was cut."""


@dataclass(frozen=True)
class Excerpt:
    request: Request
    surplus: int
    """At most this many of its tokens are not in the whole."""


def excerpt(request: Request, format: Format, characters: int) -> Excerpt | None:
    """About that many characters of the messages and tools. None if there are no more than that."""
    cutter, messages = _Cutter(format, characters), []
    for message in reversed(request.messages):
        if cutter.room <= 0:
            break
        messages.append(cutter.message(message))
    listed = takewhile(lambda _: cutter.room > 0, (t for t in request.tools if not t.deferred))
    tools = tuple(map(cutter.tool, listed))
    if cutter.room > 0:
        return None
    messages.reverse()
    orphans = sum(1 for _ in takewhile(lambda message: message.role == "tool", messages))
    part = replace(request, messages=tuple(messages), tools=tools)
    return Excerpt(part, _DEFAULTS + orphans * _ORPHAN)


class _Cutter:
    """Owns the number of characters that may still be kept."""

    def __init__(self, format: Format, room: int) -> None:
        self.room = room
        self._format = format

    def message(self, message: Message) -> Message:
        message = split_reasoning(message, self._format)
        # Some templates drop the start of an answer, up to a closer of their own.
        start = -self.room if message.role == "assistant" else 0
        content = self._value(message.content[start:])
        self.room -= _MARKUP * (1 + len(message.calls))
        calls = tuple(replace(c, arguments=self._value(c.arguments)) for c in message.calls)
        reasoning, name = self._value(message.reasoning), self._value(message.name)
        return Message(message.role, content, reasoning, calls, message.call_id, name)

    def tool(self, tool: Tool) -> Tool:
        self.room -= _MARKUP + len(tool.name)
        description = self._value(tool.description)
        return replace(tool, description=description, parameters=self._schema(tool.parameters))

    def _schema(self, node: Any, keyword: str = "") -> Any:
        """No keyword is lost, since a template may spell a malformed schema at greater length."""
        if isinstance(node, dict):
            keys = self._while_room(node) if keyword == "properties" else node
            return {k: self._schema(node[k], "" if keyword == "properties" else k) for k in keys}
        if isinstance(node, list):
            items = self._while_room(node) if keyword == "enum" else node
            return [self._schema(item) for item in items]
        if keyword == "description":
            return self._value(node)
        self.room -= len(keyword) + len(str(node))
        return node

    def _value(self, value: _T) -> _T:
        kept: Any = value
        if isinstance(value, str):
            kept = value[: max(self.room, 1)]
            self.room -= len(kept)
        elif isinstance(value, list):
            kept = [self._value(item) for item in self._while_room(value)]
        elif isinstance(value, dict):
            kept = {key: self._value(value[key]) for key in self._while_room(value)}
        result: _T = kept
        return result

    def _while_room(self, items: Iterable[_T]) -> Iterator[_T]:
        """At least the first. Each takes a little room, for its commas and quotes."""
        for item in items:
            self.room -= 4
            yield item
            if self.room <= 0:
                return
