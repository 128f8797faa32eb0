"""A vocabulary as llguidance sees it."""

from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from proxy.constraint.grammar.lark import CONTROL
from proxy.core.errors import ModelError
from proxy.core.vocabulary import Vocabulary, any_of

_MARK = CONTROL.encode()
_NEVER = b"\xff"


class _Wrapped:
    """The attributes that `TokenizerWrapper` reads."""

    def __init__(self, vocabulary: Vocabulary, stop: int) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = stop
        self.bos_token_id = None
        self.tokens = [
            _NEVER if _MARK in piece or not piece else piece for piece in vocabulary.pieces
        ]
        for token in vocabulary.controls.values():
            piece = vocabulary.pieces[token]
            lead = len(piece) - len(piece.lstrip())
            self.tokens[token] = piece[:lead] + _MARK + piece[lead:]
        self.special_token_ids = sorted(vocabulary.stops)
        for token in vocabulary.stops:
            self.tokens[token] = _NEVER + b"<stop %d>" % token

    def __call__(self, text: str) -> list[int]:
        return self._vocabulary.tokenize(text.replace(CONTROL, ""), True)


class Tokens:
    def __init__(self, vocabulary: Vocabulary) -> None:
        if not vocabulary.stops:
            raise ModelError("the model has no token that ends a turn, so calls cannot be enforced")
        self.vocabulary = vocabulary
        self.stop = vocabulary.eos if vocabulary.eos in vocabulary.stops else min(vocabulary.stops)
        self.controls = any_of(text.strip() for text in vocabulary.controls)
        wrapper = TokenizerWrapper(_Wrapped(vocabulary, self.stop))
        self.tokenizer = LLTokenizer(wrapper, eos_token=sorted(vocabulary.stops))

    def allowed(self, matcher: LLMatcher) -> NDArray[np.bool_]:
        size = len(self.vocabulary.pieces)
        if not matcher.compute_ff_bytes().lstrip().startswith(_MARK):
            return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:size] > 0
        # Where two control tokens begin alike, llguidance would spell out their common start.
        mask = np.zeros(size, bool)
        spaces = self.vocabulary.tokenize(
            matcher.compute_ff_bytes().partition(_MARK)[0].decode(), True
        )
        candidates = (*spaces[:1], *self.vocabulary.controls.values())
        mask[[token for token in candidates if matcher.validate_tokens([token])]] = True
        return mask

    @cached_property
    def quoting(self) -> dict[bytes, NDArray[np.bool_]]:
        """For each quote mark, the tokens that begin with it."""
        firsts = np.array([piece[:1] for piece in self.vocabulary.pieces])
        return {mark: firsts == mark for mark in (b'"', b"'")}
