"""A vocabulary as llguidance sees it."""

from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from proxy.constraint.grammar.lark import CONTROL
from proxy.core.errors import ModelError
from proxy.core.vocabulary import Vocabulary, any_of

_CONTROL_BYTE = CONTROL.encode()
_UNMATCHABLE = b"\xff"
"""No UTF-8 text has this byte, so no rule accepts a token that begins with it."""


class _Wrapped:
    """A vocabulary with the attributes that llguidance's `TokenizerWrapper` reads. It never changes.

    A control token's bytes are `CONTROL` and its text. A stop token matches no rule, so llguidance
    allows it only where the grammar may end.
    """

    def __init__(self, vocabulary: Vocabulary, stop: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = stop
        self.bos_token_id = None
        self.tokens = [
            _UNMATCHABLE if _CONTROL_BYTE in piece or not piece else piece
            for piece in vocabulary.pieces
        ]
        for token in vocabulary.controls.values():
            piece = vocabulary.pieces[token]
            lead = len(piece) - len(piece.lstrip())
            self.tokens[token] = piece[:lead] + _CONTROL_BYTE + piece[lead:]
        self.special_token_ids = sorted(vocabulary.stops)
        for token in vocabulary.stops:
            self.tokens[token] = _UNMATCHABLE + b"<stop %d>" % token

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text.replace(CONTROL, ""), True)


class Tokens:
    """Owns llguidance's tokenizer for one model. It never changes, and all threads share it."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.stops:
            raise ModelError("the model has no token that ends a turn, so calls cannot be enforced")
        self.vocabulary = vocabulary
        self.stop = vocabulary.eos if vocabulary.eos in vocabulary.stops else min(vocabulary.stops)
        """The token with which the guide ends a turn."""
        self.letter = vocabulary.tokenize("x", True)[-1]
        """A token that any string may have, and no punctuation."""
        self.controls = any_of(text.strip() for text in vocabulary.controls)
        wrapper = TokenizerWrapper(_Wrapped(vocabulary, self.stop))
        self.tokenizer = LLTokenizer(wrapper, eos_token=sorted(vocabulary.stops))

    def mask(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        """For each token of the vocabulary, whether the matcher allows it next."""
        size = len(self.vocabulary.pieces)
        if matcher.compute_ff_bytes().lstrip().startswith(_CONTROL_BYTE):
            return self._mask_before_control(matcher, size)
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:size] > 0

    def _mask_before_control(self, matcher: LLMatcher, size: int) -> NDArray[np.bool_]:
        """The mask where a control token must come, perhaps after whitespace.

        If two control tokens fit and begin alike, llguidance would force their common start as plain
        text, after which neither token could be written. So each candidate is tried by itself.
        """
        mask = np.zeros(size, bool)
        spaces = self.vocabulary.tokenize(
            matcher.compute_ff_bytes().partition(_CONTROL_BYTE)[0].decode(), True
        )
        candidates = (*spaces[:1], *self.vocabulary.controls.values())
        mask[[token for token in candidates if matcher.validate_tokens([token])]] = True
        return mask

    @cached_property
    def blank(self) -> NDArray[np.bool_]:
        """A mask of the tokens that are only whitespace, but for the one space before a number."""
        return np.array([piece.isspace() and piece != b" " for piece in self.vocabulary.pieces])

    @cached_property
    def brackets(self) -> NDArray[np.bool_]:
        """A mask of the tokens that begin with a closing bracket."""
        return self._beginning_with(b"}", b"]", b")")

    @cached_property
    def closing(self) -> NDArray[np.bool_]:
        """The same, or with a quote mark."""
        return self.brackets | self._beginning_with(b'"', b"'")

    def _beginning_with(self, *marks: bytes) -> NDArray[np.bool_]:
        return np.array([piece.startswith(marks) for piece in self.vocabulary.pieces])
