"""A grammar that has taken hold of the text, and how far into it the text has come."""

from collections.abc import Sequence

from llguidance import LLMatcher

from proxy.constraint.compiler import Constraint, Scope
from proxy.drivers import Mask


class Hold:
    def __init__(
        self, constraint: Constraint, scope: Scope, matcher: LLMatcher, tokens: list[int]
    ) -> None:
        self.constraint = constraint
        self._scope = scope
        self._matcher = matcher
        self._tokens = tokens

    @staticmethod
    def take(
        constraint: Constraint, scope: Scope, tokens: list[int], *, closed: bool
    ) -> "Hold | None":
        """None if `tokens` have already left the grammar. It is `closed` only if they allow that."""
        for only_declared in (True, False) if closed else (False,):
            matcher = constraint.matcher(scope, closed=only_declared)
            if not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens):
                return Hold(constraint, scope, matcher, tokens)
        return None

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def error(self) -> str:
        return self._matcher.get_error()

    def accept(self, token: int) -> bool:
        self._tokens.append(token)
        return self._matcher.consume_token(token)

    def allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def forced(self) -> Sequence[int]:
        tokens = self._matcher.compute_ff_tokens() if self._matcher.compute_ff_bytes() else []
        return tokens and tokens[: self.allowed(tokens)]

    def mask(self) -> Mask:
        return self.constraint.tokens.allowed(self._matcher)

    def close(self) -> list[int] | None:
        """Allow only declared keys from now on. If that fails, the tokens that stand in the way."""
        matcher = self.constraint.matcher(self._scope, closed=True)
        rest = self._tokens[matcher.try_consume_tokens(self._tokens) :]
        if rest or matcher.is_error():
            return rest
        self._matcher = matcher
        return None
