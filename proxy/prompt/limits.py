"""Refusing a far too long prompt, at a cost that depends on the context size and not on the prompt.

The counts here are lower bounds. A prompt that they do not rule out is tokenized in full later, and
counted exactly.

A request's size proves nothing, because only the template knows what it leaves out, such as past
reasoning. So an excerpt is rendered like any request, and it is cut in such a way that the template
prints no more of it than it would of the whole. It is taken from the end of the history, because
templates treat the last turns specially.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any, TypeVar

from proxy.core.errors import ContextOverflowError
from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.core.vocabulary import Generated, Prompt, Shown, Vocabulary
from proxy.formats import Format
from proxy.prompt.render.history import split_reasoning

_EXACT_CHARACTERS = 200_000
_EXACT_CHARACTERS_PER_TOKEN = 6
"""A prompt within the larger of these two sizes is never refused on a lower bound.

Its error should give the exact count, because clients use the excess to decide how much history to
drop.
"""
_CHUNK_CHARACTERS = 1 << 15
_TOKENS_PER_CUT = 64
"""The most tokens that a cut between chunks can add, as when it splits a control token."""

_T = TypeVar("_T")
_MARKUP_CHARACTERS = 20
"""About how many characters a template puts around a message, a call or a tool."""
_DEFAULT_TEXT_TOKENS = 4096
"""The most tokens that a template writes in place of what was cut, such as a system prompt."""
_ORPHAN_TOKENS = 64
"""The most tokens that are added around a tool's result when its call has been cut off."""


def token_lower_bound(
    vocabulary: Vocabulary, prompt: Prompt, enough: int, characters: int = 0
) -> int:
    """A lower bound on the prompt's tokens.

    Counting stops once the bound exceeds `enough` and at least `characters` have been tokenized.
    """
    count = 0
    for size, tokens in _chunks(vocabulary, prompt):
        count, characters = count + tokens, characters - size
        if count > enough and characters <= 0:
            break
    return count


def _chunks(vocabulary: Vocabulary, prompt: Prompt) -> Iterator[tuple[int, int]]:
    """For each chunk of the prompt, its characters and a lower bound on its tokens.

    Plain text is tokenized as if it were markup, which can only give fewer tokens.
    """
    for has_tokens, run in groupby(prompt.segments, lambda s: isinstance(s, Generated | Shown)):
        if has_tokens:
            yield from (
                (len(s.text), len(s.tokens)) for s in run if isinstance(s, Generated | Shown)
            )
            continue
        text = "".join(segment.text for segment in run)
        for start in range(0, len(text), _CHUNK_CHARACTERS):
            chunk = text[start : start + _CHUNK_CHARACTERS]
            yield len(chunk), max(len(vocabulary.tokenize(chunk, True)) - _TOKENS_PER_CUT, 0)


class OverflowCheck:
    """Raises `ContextOverflowError` early for one model, whose context holds `limit` tokens."""

    def __init__(self, vocabulary: Vocabulary, format: Format, limit: int) -> None:
        self._vocabulary = vocabulary
        self._format = format
        self._limit = limit
        self._exact_characters = max(_EXACT_CHARACTERS, limit * _EXACT_CHARACTERS_PER_TOKEN)

    def check(self, prompt: Prompt) -> None:
        """Checks a rendered prompt before it is tokenized."""
        if len(prompt.text) > self._exact_characters:
            self._refuse_above_limit(
                token_lower_bound(self._vocabulary, prompt, self._limit, self._exact_characters)
            )

    def check_request(self, request: Request, build: Callable[[Request], Prompt]) -> None:
        """Checks a request before it is rendered.

        Ever larger excerpts are rendered with `build`, until one is too long or would be the whole.
        """
        characters = self._exact_characters
        while excerpt := _excerpt(request, self._format, characters):
            surplus = self._surplus(excerpt.messages)
            needed = self._limit + surplus
            count = token_lower_bound(
                self._vocabulary, build(excerpt), needed, self._exact_characters
            )
            self._refuse_above_limit(count - surplus)
            # Aim a little above the size that would be refused, and grow 1.5 to 8 times.
            characters = int(characters * min(max(1.25 * needed / (count + 1), 1.5), 8))

    def _surplus(self, messages: tuple[Message, ...]) -> int:
        """The most tokens that an excerpt with these messages has and the whole prompt lacks."""
        orphans = sum(1 for _ in takewhile(lambda message: message.role == "tool", messages))
        # Our own past turns are put back as the model generated them, which may be shorter than the
        # template's spelling.
        respelled = self._limit // 2 if any(m.role == "assistant" for m in messages) else 0
        return _DEFAULT_TEXT_TOKENS + orphans * _ORPHAN_TOKENS + respelled

    def _refuse_above_limit(self, count: int) -> None:
        if count > self._limit:
            raise ContextOverflowError(count, self._limit, exact=False)


def _excerpt(request: Request, format: Format, characters: int) -> Request | None:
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
    return replace(request, messages=tuple(reversed(messages)), tools=tools)


class _Truncator:
    """Truncates the parts of one excerpt.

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
