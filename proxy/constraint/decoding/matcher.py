"""A grammar that is being matched against the generated text."""

from collections.abc import Sequence

from llguidance import LLMatcher

from proxy.constraint.grammar.compiler import LlguidanceConstraint, Scope
from proxy.constraint.grammar.lark import cause_of
from proxy.drivers import Mask


class ActiveMatcher:
    """Owns one llguidance matcher, which has consumed the text since the grammar's start.

    `_tokens` is that text. It is kept so that the matcher can be replaced in the middle of a call by
    one that has the called tool's schema. An instance belongs to one guide, and runs on its thread.
    """

    def __init__(self, constraint: LlguidanceConstraint, scope: Scope, *, closed: bool) -> None:
        self._constraint = constraint
        self._scope = scope
        self._closed = closed
        self._matcher = constraint.matcher(scope, closed=closed)
        self._tokens: list[int] = []
        self._last_loaded = ""
        """The last tool whose schema was compiled, whether or not the text fitted it."""

    @staticmethod
    def activate(
        constraint: LlguidanceConstraint, scope: Scope, tokens: list[int], *, closed: bool
    ) -> "ActiveMatcher | None":
        """A matcher that has consumed `tokens`, or None if the grammar refuses them.

        With `closed`, the closed grammar is tried first, and the open one is the fallback.
        """
        for try_closed in (True, False) if closed else (False,):
            active = ActiveMatcher(constraint, scope, closed=try_closed)
            if _consume_all(active._matcher, tokens):
                active._tokens += tokens
                return active
        return None

    def load_schema(self, name: str) -> None:
        """Switch to a grammar with this tool's schema, if that is lazy and the text so far fits it."""
        if name != self._last_loaded and name in self._constraint.lazy_tools:
            self._last_loaded = name
            matcher = self._constraint.matcher(self._scope, closed=self._closed, lazy_tool=name)
            if _consume_all(matcher, self._tokens):
                self._matcher = matcher

    @property
    def complete(self) -> bool:
        """Whether the grammar allows the text to end here. It may allow more text too."""
        return self._matcher.is_accepting()

    @property
    def error(self) -> str:
        """Why llguidance has failed, or "" if it has not. A failed matcher never recovers."""
        return cause_of(self._matcher.get_error())

    def accept(self, token: int) -> bool:
        self._tokens.append(token)
        return self._matcher.consume_token(token)

    def allowed(self, tokens: list[int]) -> int:
        """How many of these tokens could come next. None of them is consumed."""
        return self._matcher.validate_tokens(tokens)

    def forced(self) -> Sequence[int]:
        """The fast-forward tokens: those for the text to which the grammar has no alternative."""
        tokens = self._matcher.compute_ff_tokens() if self._matcher.compute_ff_bytes() else []
        # Tokenizing that text can give a control token where the grammar allows only plain ones.
        return tokens and tokens[: self.allowed(tokens)]

    def mask(self) -> Mask:
        return self._constraint.tokens.mask(self._matcher)


def _consume_all(matcher: LLMatcher, tokens: list[int]) -> bool:
    return not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens)
