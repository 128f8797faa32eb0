"""The grammar of one call or one JSON answer, compiled for llguidance and matched against its text."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from proxy.constraint.grammar.calls import CallRules
from proxy.constraint.grammar.lark import CONTROL, LarkBuilder, TooLargeError, new_matcher
from proxy.constraint.grammar.values import Spelling, ValueRules
from proxy.core.errors import ModelError
from proxy.core.schema import Schema
from proxy.core.tools import Tool
from proxy.core.vocabulary import Vocabulary, any_of
from proxy.drivers import Mask
from proxy.formats import Format

_MAX_SIZE = 450_000
"""The most characters of a grammar's text. This much compiles in about a second."""
_MAX_REFUSALS = 200
"""After this many refusals in a row, the model will not return to the grammar, so the turn ends."""
_CONTROL_BYTE = CONTROL.encode()
_UNMATCHABLE = b"\xff"
"""No UTF-8 text has this byte, so no rule accepts a token that begins with it."""


class _Wrapped:
    """A vocabulary with the attributes that llguidance's `TokenizerWrapper` reads.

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
    """A model's vocabulary as llguidance sees it. It never changes, and all threads share it."""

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

    def mask(self, matcher: LLMatcher) -> Mask:
        """For each token of the vocabulary, whether the matcher allows it next."""
        size = len(self.vocabulary.pieces)
        if matcher.compute_ff_bytes().lstrip().startswith(_CONTROL_BYTE):
            return self._mask_before_control(matcher, size)
        return np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:size] > 0

    def _mask_before_control(self, matcher: LLMatcher, size: int) -> Mask:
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
    def blank(self) -> Mask:
        """A mask of the tokens that are only whitespace, but for the one space before a number."""
        return np.array([piece.isspace() and piece != b" " for piece in self.vocabulary.pieces])

    @cached_property
    def brackets(self) -> Mask:
        """A mask of the tokens that begin with a closing bracket."""
        return self._beginning_with(b"}", b"]", b")")

    @cached_property
    def closing(self) -> Mask:
        """A mask of the tokens that begin with a closing bracket or a quote mark."""
        return self.brackets | self._beginning_with(b'"', b"'")

    def _beginning_with(self, *marks: bytes) -> Mask:
        return np.array([piece.startswith(marks) for piece in self.vocabulary.pieces])


class Matcher:
    """Holds one job's tokens to a grammar."""

    def __init__(self, tokens: Tokens, grammar: str) -> None:
        self._tokens = tokens
        self._refusals = 0
        self._matcher = new_matcher(tokens.tokenizer, grammar)

    @staticmethod
    def after(tokens: Tokens, format: Format, target: Tool | Schema, text: str) -> "Matcher | None":
        """A matcher that has consumed `text`. None if the schema is too large, or refuses the text."""
        lark = LarkBuilder(tokens.controls, tokens.tokenizer, max_size=_MAX_SIZE)
        try:
            if isinstance(target, Tool):
                body = CallRules(lark, format, target).block()
            else:
                body = f"{lark.space}? {ValueRules(lark).value(target, Spelling())}"
        except TooLargeError:
            return None
        matcher = Matcher(tokens, lark.text(f"{body} {lark.space}?"))
        return matcher if matcher.accept(tokens.vocabulary.tokenize(text, True)) else None

    def accept(self, tokens: list[int]) -> bool:
        matcher = self._matcher
        return not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens)

    def choose(self, token: int, resample: Callable[[Mask], int]) -> int:
        """`token` if the grammar allows it, and otherwise one that it does allow."""
        matcher, tokens = self._matcher, self._tokens
        is_stop = token in tokens.vocabulary.stops
        if not is_stop and matcher.validate_tokens([token]):
            self._refusals = 0
            return token
        self._refusals += 1
        if matcher.is_accepting() or self._refusals > _MAX_REFUSALS:
            return token if is_stop else tokens.stop
        mask = tokens.mask(matcher)
        if matcher.is_error():
            return token
        # A stop, or a refused token such as `"}`, shows that the model meant to end its string. The
        # next best token might make the string longer instead.
        if is_stop or tokens.closing[token]:
            mask = _preferring(mask, tokens.closing)
        elif not mask[tokens.letter]:  # Outside a string, begin no member that is not needed.
            mask = _preferring(mask, tokens.brackets)
        # A model that is denied its token would rather stall in whitespace than take another.
        return resample(_preferring(mask, ~tokens.blank))


def _preferring(mask: Mask, preferred: Mask) -> Mask:
    narrowed = mask & preferred
    return narrowed if narrowed.any() else mask
