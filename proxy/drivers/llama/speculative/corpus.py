"""Searching a long and growing text again and again, as prompt lookup does after each token."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
    """Owns an index of `text` for each size of needle. The caller may append to `text`.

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
