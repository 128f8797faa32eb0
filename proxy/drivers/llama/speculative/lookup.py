"""Prompt lookup: guessing what comes next from what followed the same text earlier."""

import json
import os
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

_NEEDLE_SIZES = (3, 6, 12, 32)
"""The text's last bytes are searched for at each of these lengths."""
_MAX_PLACES = 8
"""How many of the latest places that match are compared, in each corpus."""
_LEAST_COMPARED = 12
"""A shorter needle is found after nearly any token and says little, so it gets only its latest place."""
_MAX_MATCH = 256
_COPIED_BYTES = 2048
_LINE_NUMBER = re.compile(r"\n *\d{1,7}(?:\t|→|: |\| )")
"""As agents' tools put them before the lines of a file."""
_INDEXING_COST = 12
"""Indexing a text takes about as long as scanning it this many times."""
_SHORT_SCAN = 2048
"""Scanning this many bytes costs no more than asking an index."""
_MULTIPLIER = 0x9E3779B97F4A7C15
_WORD, _LOW_HALF = (1 << 64) - 1, (1 << 32) - 1


@dataclass(slots=True)
class _Index:
    """The needles of one size in the start of a text."""

    keys: Sequence[int] = ()
    """A sorted key for each position: the high half of its needle's hash, and then the position."""
    scanned: int = 0
    """How many bytes searches have read beyond these positions, since the keys were made."""


class Corpus:
    """Searches `text` by an index for each size of needle. The caller may append to `text`.

    Scanning an agent's prompt takes longer than all the other work for a token. But a short answer
    would not repay an index, so one is made, or renewed, once scanning has cost as much as that does.
    """

    def __init__(self, text: bytearray) -> None:
        self.text = text
        self._indexes: defaultdict[int, _Index] = defaultdict(_Index)

    def rfind(self, needle: bytes | bytearray, end: int) -> int:
        """The same as `text.rfind(needle, 0, end)`, for an `end` that is not negative."""
        text, index = self.text, self._indexes[len(needle)]
        if index.scanned > _INDEXING_COST * len(text):
            index.keys, index.scanned = _sorted_keys(text, len(needle)), 0
        keys = index.keys
        found = text.rfind(needle, len(keys), end)
        if (scanned := end - max(found, len(keys))) > _SHORT_SCAN:
            index.scanned += scanned
        if found >= 0 or not keys or end < len(needle):
            return found
        hashed = _hash(needle) & ~_LOW_HALF
        at = bisect_right(keys, hashed | end - len(needle))
        if not at or keys[at - 1] < hashed:
            return -1
        # This matches at once, unless another needle has the same hash.
        return text.rfind(needle, 0, (keys[at - 1] & _LOW_HALF) + len(needle))


def _hash(needle: bytes | bytearray) -> int:
    hashed = 0
    for at in range(0, len(needle), 8):
        hashed = (hashed + int.from_bytes(needle[at : at + 8], "little")) * _MULTIPLIER & _WORD
    return hashed


def _sorted_keys(text: bytearray, size: int) -> Sequence[int]:
    """This computes `_hash` for all positions at once."""
    count, padded = len(text) - size + 1, text + bytes(8)
    keys = np.zeros(count, np.uint64)
    for at in range(0, size, 8):
        words = np.ndarray(count, "<u8", padded, at, strides=(1,))
        keys += words & (_WORD >> 8 * max(at + 8 - size, 0))
        keys *= _MULTIPLIER
    keys &= _WORD - _LOW_HALF
    keys |= np.arange(count, dtype=np.uint64)
    keys.sort()
    return keys.data


class Continuation(NamedTuple):
    length: int
    """How many bytes at the end of the text stood there too."""
    following: bytes
    start: int | None
    """Where `following` starts in the text. None if it is from a quoted form of the prompt."""


class Lookup:
    """Finds continuations in `text`, which is the prompt. The caller appends what is generated.

    The prompt has the conversation's earlier calls as the model wrote them, so a call finds those
    of its own tool, and the paths and commands that were used most.
    """

    def __init__(self, text: bytearray) -> None:
        self._text = text
        self._corpus = Corpus(text)
        self._prompt_size = len(text)

    def find(self, *, in_call: bool) -> Continuation | None:
        """The most frequent continuation among the longest matches. A tie goes to the latest."""
        tail, corpora = bytes(self._text[-_MAX_MATCH:]), [self._corpus]
        if in_call:
            corpora.insert(0, self._quoted_twice if rb"\\n" in tail else self._quoted)
        latest = [(corpus, *_longest_needle(corpus, tail)) for corpus in corpora]
        if not (size := max(size for _, size, _ in latest)):
            return None
        matches = [
            match
            for corpus, own_size, end in latest
            if own_size == size
            for match in _matches(corpus, tail, size, end, grows=corpus is self._corpus)
        ]
        longest = max(match.length for match in matches)
        return _most_frequent([match for match in matches if match.length == longest])

    @cached_property
    def _quoted(self) -> Corpus:
        """The prompt as an argument quotes it: with no line numbers, and raw or inside a JSON string."""
        prompt = self._text[: self._prompt_size].decode(errors="ignore")
        bare, numbers = _LINE_NUMBER.subn("\n", prompt)
        return Corpus(bytearray((bare * bool(numbers) + _escaped(bare)).encode()))

    @cached_property
    def _quoted_twice(self) -> Corpus:
        """The same for a model that writes all its arguments as one JSON string, as Granite may."""
        quoted = self._quoted.text.decode()
        return Corpus(bytearray((quoted + _escaped(quoted)).encode()))


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _longest_needle(corpus: Corpus, tail: bytes) -> tuple[int, int]:
    """The size of the longest needle that is found, or 0, and where its latest place ends."""
    found, end = 0, len(corpus.text) - 1  # so that the text's own end is no match
    for size in _NEEDLE_SIZES:
        if size > len(tail) or (at := corpus.rfind(tail[-size:], end)) < 0:
            break
        found, end = size, at + size  # a longer needle cannot end later than this one does
    return found, end


def _matches(
    corpus: Corpus, tail: bytes, size: int, end: int, *, grows: bool
) -> list[Continuation]:
    """The latest places of the needle of `size` bytes. The very latest is known to be at `end`.

    In the text that `grows`, a copy that reaches the end goes on to copy itself, as in `0, 0, 0, `.
    """
    text, needle, wanted, matches = corpus.text, tail[-size:], int.from_bytes(tail), []
    while True:
        before = text[max(end - len(tail), 0) : end]
        # The lowest bit in which the two numbers differ is in the last byte in which the texts do.
        unlike = int.from_bytes(before) ^ wanted | 1 << 8 * len(before)
        length = ((unlike & -unlike).bit_length() - 1) // 8
        following = bytes(text[end : end + _COPIED_BYTES])
        if grows:
            following *= _COPIED_BYTES // len(following)
        matches.append(Continuation(length, following, end if grows else None))
        is_enough = size < _LEAST_COMPARED or len(matches) == _MAX_PLACES
        if is_enough or (at := corpus.rfind(needle, end - 1)) < 0:
            return matches
        end = at + size


def _most_frequent(matches: list[Continuation]) -> Continuation:
    """Wherever the continuations part, follow the largest group of them."""
    while len(texts := {match.following for match in matches}) > 1:
        at = len(os.path.commonprefix(list(texts)))  # noqa: RUF071 - these are not paths
        matches = [match for match in matches if len(match.following) > at]
        votes = Counter(match.following[at] for match in matches)
        winner = max(votes, key=votes.__getitem__)
        matches = [match for match in matches if match.following[at] == winner]
    return matches[0]
