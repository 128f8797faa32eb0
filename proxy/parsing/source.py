"""The model's text as it arrives.

Readers are generators that yield when they need more text. They see characters, never chunks, so
every split of the same text gives the same result. A reader calls another with `yield from`, as in
`character = yield from source.peek()`. To try something, it remembers `source.position`, reads on,
and seeks back. To "pass" text is to move the cursor over it.
"""

import io
import re
import sys
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from proxy.core.events import FinishReason
from proxy.core.schema import ANY, Schema

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""A reader that returns a `_T` once it has had enough text."""
Sink = Callable[[str], None]

SPACE = re.compile(r"\s*")
BLANK = re.compile(r"[ \t]*")
LINE = re.compile(r"[^\n]*")
FENCE_RUNS = {"`": re.compile("`*"), "~": re.compile("~*")}
_MAX_REPLAYS = 8
_FREE_REPLAY = 1 << 16
"""Readers may go back over the text `_MAX_REPLAYS` times, plus this many characters."""
_LONGEST_DANGLING = 200
"""No marker is expected to be this long, so `dangling` looks no further."""


class Unreadable(Exception):  # noqa: N818 - an outcome, not an error
    """The text is not what the reader was asked to read."""


class Markers:
    """A set of strings to look for. The leftmost wins, then the longest.

    `prefixes` holds their proper prefixes: text that needs more characters to be decided.
    """

    def __init__(self, texts: frozenset[str]) -> None:
        self.texts = texts
        self.longest = max(map(len, texts), default=1)
        self.prefixes = frozenset(text[:end] for text in texts for end in range(1, len(text)))

    # Compiling takes milliseconds, and only the few sets that are searched for need it.
    @cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile(_pattern(_trie(self.texts), "") or "(?!)")

    @cached_property
    def whole_or_cut(self) -> re.Pattern[str]:
        """Also matches the beginning of a marker at the end of the text."""
        return re.compile(_pattern(_trie(self.texts), r"\Z", root=True) or "(?!)")


def _trie(texts: frozenset[str]) -> dict[str, Any]:
    """Built anew each time, since keeping its many small nodes would slow garbage collection."""
    trie: dict[str, Any] = {}
    for text in sorted(texts):
        node = trie
        for character in text:
            node = node.setdefault(character, {})
        node[""] = {}
    return trie


def _pattern(node: dict[str, Any], cut: str, *, root: bool = False) -> str:
    """A trie as a regular expression, in which `cut` may stand for the rest of a string."""
    options = [re.escape(c) + _pattern(child, cut) for c, child in node.items() if c]
    if options and not root and ("" in node or cut):
        options.append("" if "" in node else cut)
    return f"(?:{'|'.join(options)})" if len(options) > 1 else "".join(options)


_cached = lru_cache(maxsize=4096)(Markers)


def markers(*groups: Iterable[str]) -> Markers:
    """The strings of all the groups, without the empty one."""
    return _union(*map(frozenset, groups))


@lru_cache(maxsize=4096)
def _union(*groups: frozenset[str]) -> Markers:
    return _cached(frozenset[str]().union(*groups) - {""})


class Source:
    """A cursor in growing text. Only the window `text[at:]` is searched, so work stays linear.

    `_store` has all the text, for readers that seek back. `text` is its tail from `_base` on, and
    each `push` drops what the cursor has passed. So `at` is an index into `text` that a `push`
    changes, while `position` counts from the start and may be kept across a `yield`. `replayed`
    adds up how far the cursor has gone back.
    """

    def __init__(self, whole: str | None = None) -> None:
        """With `whole`, that is all the text, and the source has ended."""
        self.text = ""
        self.at = 0
        self.ended: FinishReason | None = None
        self._base = 0
        self._store = io.StringIO(newline="")
        self._furthest = 0
        self.replayed = 0
        if whole is not None:
            self.push(whole)
            self.ended = "stop"

    def push(self, chunk: str) -> None:
        self._store.write(chunk)
        self._base += self.at
        self.text = self.text[self.at :] + chunk
        self.at = 0

    @property
    def position(self) -> int:
        return self._base + self.at

    @property
    def size(self) -> int:
        return self._base + len(self.text)

    @property
    def can_replay(self) -> bool:
        """False once the text has been read several times over. Readers then stop trying alternatives.

        Without this bound, text such as a thousand unclosed openers would take quadratic time.
        """
        return self.replayed <= _MAX_REPLAYS * self._furthest + _FREE_REPLAY

    def slice(self, start: int, end: int) -> str:
        if start >= self._base:
            return self.text[start - self._base : end - self._base]
        self._store.seek(start)
        text = self._store.read(end - start)
        self._store.seek(0, io.SEEK_END)
        return text

    def before(self, position: int, count: int = 1) -> str:
        """The `count` characters before `position`, or as many as there are."""
        return self.slice(max(position - count, 0), position)

    def seek(self, position: int) -> None:
        self._furthest = max(self._furthest, self.position)
        self.replayed += max(0, self.position - position)
        if position < self._base:
            self.text, self._base = self.slice(position, self.size), position
        self.at = position - self._base

    def skip(self, text: str) -> None:
        self.at += len(text)

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self.text):
            if self.ended:
                return ""
            yield
        return self.text[self.at]

    def run(self, pattern: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Pass a run of characters of one class, and peek at the next."""
        while True:
            found = pattern.match(self.text, self.at)
            if found and found.end() > self.at:
                self.at = found.end()
                if sink:
                    sink(found.group())
            if self.at < len(self.text):
                return self.text[self.at]
            if self.ended:
                return ""
            yield

    def take(self, pattern: re.Pattern[str], limit: int = 400) -> Reading[str]:
        """A run of characters of one class, cut at `limit`."""
        taken = ""
        while True:
            found = pattern.match(self.text, self.at, self.at + limit - len(taken))
            if found:
                taken += found.group()
                self.at = found.end()
            if self.at < len(self.text) or self.ended or len(taken) == limit:
                return taken
            yield

    def back_out_of_crlf(self) -> Reading[bool]:
        """Just behind a CR: if it begins a CRLF, move back before it, and say so."""
        is_crlf = (yield from self.peek()) == "\n"
        if is_crlf:
            self.seek(self.position - 1)
        return is_crlf

    def match(self, wanted: Markers) -> Reading[str]:
        """The longest of `wanted` at the cursor, which stays where it is."""
        seen = longest = ""
        while True:
            for character in self.text[self.at + len(seen) : self.at + wanted.longest]:
                seen += character
                if seen in wanted.texts:
                    longest = seen
                if seen not in wanted.prefixes:
                    return longest
            if self.ended:
                return longest
            yield

    def find(self, wanted: Markers, sink: Sink | None = None) -> Reading[str]:
        """Move to the next of `wanted`, or to the end. Only a possible marker is held back."""
        while True:
            text, at = self.text, self.at
            found = (wanted.whole if self.ended else wanted.whole_or_cut).search(text, at)
            self.at = found.start() if found else len(text)
            if sink and self.at > at:
                sink(text[at : self.at])
            if self.ended:
                return found.group() if found else ""
            if found and (found.end() < len(text) or found.group() not in wanted.prefixes):
                return found.group()
            yield

    def dangling(self, wanted: Markers) -> Reading[bool]:
        """Whether all that is left is nothing, or the beginning of one of `wanted`."""
        while True:
            rest = self.text[self.at : self.at + _LONGEST_DANGLING]
            if rest and rest not in wanted.prefixes:
                return False
            if self.ended:
                return True
            yield

    def skip_rest(self) -> None:
        self.at = len(self.text)


def complete(reading: Reading[_T]) -> _T:
    """The result of a reader on a source that has ended."""
    try:
        next(reading)
    except StopIteration as done:
        result: _T = done.value
        return result
    raise RuntimeError("a reader waited on a source that has ended")


@dataclass(slots=True)
class Part:
    """Where a name, a key or a value stands in the text of a call or a JSON answer.

    The turn compares these places with the text that the server wrote, to see who decided on each.
    Until a part has been read whole, its `end` lies beyond all text.

    A "literal" is a string with its quotes, a number or a constant, and "raw" is a value between
    tags. A "bracket" only begins an object or an array, whose members are parts of their own. The
    "list" is all the arguments, in a format that puts brackets around them.
    """

    kind: Literal["name", "list", "key", "literal", "raw", "bracket"]
    start: int
    end: int = sys.maxsize
    schema: Schema = ANY
    quote: int = 0
    """The length of each of the quotes around a string."""
    required: bool = False
    """For a key, whether its object must have it."""
