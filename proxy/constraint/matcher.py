"""A grammar that is being matched against the generated text."""

from collections.abc import Sequence

from llguidance import LLMatcher

from proxy.constraint.compiler import Constraint, Scope
from proxy.drivers import Mask


class ActiveMatcher:
    """Owns one llguidance matcher, which has consumed the text since the grammar became active."""

    def __init__(self, constraint: Constraint, matcher: LLMatcher) -> None:
        self._constraint = constraint
        self._matcher = matcher

    @staticmethod
    def activate(
        constraint: Constraint, scope: Scope, tokens: list[int], *, closed: bool
    ) -> "ActiveMatcher | None":
        """None if `tokens` have already left the grammar. It is `closed` only if they allow that."""
        for only_declared in (True, False) if closed else (False,):
            matcher = constraint.matcher(scope, closed=only_declared)
            if not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens):
                return ActiveMatcher(constraint, matcher)
        return None

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def accept(self, token: int) -> bool:
        return self._matcher.consume_token(token)

    def allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def forced(self) -> Sequence[int]:
        tokens = self._matcher.compute_ff_tokens() if self._matcher.compute_ff_bytes() else []
        return tokens and tokens[: self.allowed(tokens)]

    def mask(self) -> Mask:
        return self._constraint.tokens.allowed(self._matcher)
