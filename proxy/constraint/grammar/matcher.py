"""The grammar of one call or one JSON answer, compiled for llguidance and matched against its text."""

from collections.abc import Callable

from llguidance import LLMatcher

from proxy.constraint.grammar.calls import CallRules
from proxy.constraint.grammar.lark import LIMITS, LarkBuilder, TooLargeError
from proxy.constraint.grammar.tokens import Tokens
from proxy.constraint.grammar.values import Spelling, ValueRules
from proxy.core.schema import Schema
from proxy.core.tools import Tool
from proxy.drivers import Mask
from proxy.formats import Format

_MAX_SIZE = 450_000
"""In characters of a grammar's text. This much compiles in about a second."""
_MAX_REFUSALS = 200
"""After this many in a row, the model is not coming back to the grammar, and the turn is ended."""


class Matcher:
    """Owns one llguidance matcher. A worker thread makes it, and then one guide uses it."""

    def __init__(self, tokens: Tokens, grammar: str) -> None:
        self._tokens = tokens
        self._refusals = 0
        self._matcher = LLMatcher(
            tokens.tokenizer, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=LIMITS
        )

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
