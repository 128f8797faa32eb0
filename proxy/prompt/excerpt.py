"""An excerpt of a large request, which can show cheaply that the whole is too long.

A request's size proves nothing, because only the template knows what it leaves out, such as past
reasoning. So the excerpt is rendered like any request, and it is cut in such a way that the
template prints no more of it than it would of the whole. It is taken from the end of the history,
because templates treat the last turns specially.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, TypeVar

from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.prompt.render.history import split_reasoning

_T = TypeVar("_T")
_MARKUP_CHARACTERS = 20
"""About how many characters a template puts around a message, a call or a tool."""
_DEFAULT_TEXT_TOKENS = 4096
"""The most tokens that a template writes in place of what was cut, such as a system prompt."""
_ORPHAN_TOKENS = 64
"""The most tokens that are added around a tool's result when its call has been cut off."""


@dataclass(frozen=True)
class Excerpt:
    request: Request
    surplus: int
    """At most this many of the excerpt's tokens are not in the whole request's prompt."""


def excerpt(request: Request, format: Format, characters: int) -> Excerpt | None:
    """About `characters` of the messages and tools, or None if the request has no more than that."""
    truncator, messages = _Truncator(format, characters), []
    for message in reversed(request.messages):
        if truncator.remaining <= 0:
            break
        messages.append(truncator.message(message))
    listed = (tool for tool in request.tools if not tool.deferred)
    tools = tuple(map(truncator.tool, takewhile(lambda _: truncator.remaining > 0, listed)))
    if truncator.remaining > 0:
        return None
    messages.reverse()
    orphans = sum(1 for _ in takewhile(lambda message: message.role == "tool", messages))
    part = replace(request, messages=tuple(messages), tools=tools)
    return Excerpt(part, _DEFAULT_TEXT_TOKENS + orphans * _ORPHAN_TOKENS)


class _Truncator:
    """Truncates the parts of one excerpt, on the thread that made it.

    `remaining` is the number of characters that may still be kept. Every part that is kept lowers
    it, and it can go below zero, since a part is never cut down to nothing.
    """

    def __init__(self, format: Format, remaining: int) -> None:
        self.remaining = remaining
        self._format = format

    def message(self, message: Message) -> Message:
        message = split_reasoning(message, self._format)
        # An answer keeps its end, because some templates drop its start, up to a reasoning closer.
        # The start alone might lack that closer, and be printed although the whole is not.
        start = -self.remaining if message.role == "assistant" else 0
        content = self._value(message.content[start:])
        self.remaining -= _MARKUP_CHARACTERS * (1 + len(message.calls))
        calls = tuple(replace(c, arguments=self._value(c.arguments)) for c in message.calls)
        reasoning, name = self._value(message.reasoning), self._value(message.name)
        return Message(message.role, content, reasoning, calls, message.call_id, name)

    def tool(self, tool: Tool) -> Tool:
        self.remaining -= _MARKUP_CHARACTERS + len(tool.name)
        description = self._value(tool.description)
        return replace(tool, description=description, parameters=self._schema(tool.parameters))

    def _schema(self, node: Any, keyword: str = "") -> Any:
        """Only properties, enums and descriptions are shortened, and every keyword is kept.

        A template may print a malformed schema at greater length than a complete one.
        """
        if isinstance(node, dict):
            keys = self._while_remaining(node) if keyword == "properties" else node
            return {k: self._schema(node[k], "" if keyword == "properties" else k) for k in keys}
        if isinstance(node, list):
            items = self._while_remaining(node) if keyword == "enum" else node
            return [self._schema(item) for item in items]
        if keyword == "description":
            return self._value(node)
        self.remaining -= len(keyword) + len(str(node))
        return node

    def _value(self, value: _T) -> _T:
        kept: Any = value
        if isinstance(value, str):
            kept = value[: max(self.remaining, 1)]
            self.remaining -= len(kept)
        elif isinstance(value, list):
            kept = [self._value(item) for item in self._while_remaining(value)]
        elif isinstance(value, dict):
            kept = {key: self._value(value[key]) for key in self._while_remaining(value)}
        result: _T = kept
        return result

    def _while_remaining(self, items: Iterable[_T]) -> Iterator[_T]:
        """The items that fit, and at least the first. Each is charged for its comma and quotes."""
        for item in items:
            self.remaining -= 4
            yield item
            if self.remaining <= 0:
                return
