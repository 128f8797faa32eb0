"""Tokenizing only what is new in a prompt.

A tokenizer splits its text at control tokens before it does anything else. So a prompt can be cut
there and tokenized in pieces, and each later step of the conversation has the same pieces again.
"""

import threading
from array import array
from collections.abc import Iterator
from functools import cache

from cachetools import LRUCache

from proxy.core.vocabulary import Vocabulary, any_of

_PIECE_CHARACTERS = 2048
"""A piece ends at the first control token after this many."""
_MIN_CHARACTERS = 128
"""A shorter text is tokenized about as fast as it is looked up."""
_KEPT_CHARACTERS = 8 << 20


class CachingTokenizer:
    """Gives the same results as `Vocabulary.tokenize`, and keeps the pieces behind a lock."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenize = vocabulary.tokenize
        self._controls = vocabulary.control_pattern
        whole = {*vocabulary.controls, *vocabulary.added}
        self._whole, self._longest = any_of(whole), max(map(len, whole), default=0)
        self._pieces: LRUCache[tuple[str, bool], tuple[int, array[int]]] = LRUCache(
            _KEPT_CHARACTERS, getsizeof=lambda piece: piece[0]
        )
        """Each piece's length and tokens, by its text and by whether that continues another."""
        self._lock = threading.Lock()
        self._swallows_whitespace = cache(
            lambda control: (
                self._tokenize(f"a {control}", True) == self._tokenize(f"a{control}", True)
            )
        )

    def __call__(self, text: str, continues: bool) -> list[int]:
        if len(text) < _MIN_CHARACTERS:
            return self._tokenize(text, continues)
        tokens, start = array("i"), 0
        for end in (*self._cuts(text), len(text)):
            tokens += self._tokens_of(text[start:end], continues or start > 0)
            start = end
        return tokens.tolist()

    def _cuts(self, text: str) -> Iterator[int]:
        at = _PIECE_CHARACTERS
        while found := self._controls.search(text, at):
            at = found.start()
            if self._can_cut(text, at, found[0]):
                yield at
                at += _PIECE_CHARACTERS
            else:
                at += 1

    def _can_cut(self, text: str, at: int, control: str) -> bool:
        """False if another token overlaps the control token, or that swallows the space before it."""
        starts = range(max(at - self._longest, 0), at)
        if any((other := self._whole.match(text, start)) and other.end() > at for start in starts):
            return False
        return not (text[at - 1].isspace() and self._swallows_whitespace(control))

    def _tokens_of(self, text: str, continues: bool) -> "array[int]":
        with self._lock:
            piece = self._pieces.get((text, continues))
        if not piece:
            piece = (len(text), array("i", self._tokenize(text, continues)))
            if len(text) <= _KEPT_CHARACTERS:
                with self._lock:
                    self._pieces[text, continues] = piece
        return piece[1]
