"""A grammar that is being matched against the generated text."""

from collections.abc import Sequence

from llguidance import LLMatcher

from proxy.constraint.grammar.compiler import Constraint, Scope
from proxy.constraint.grammar.lark import cause_of
from proxy.drivers import Mask


class ActiveMatcher:
    """Owns one llguidance matcher, which has consumed the text since the grammar became active."""

    def __init__(self, constraint: Constraint, scope: Scope, *, closed: bool) -> None:
        self._constraint = constraint
        self._scope = scope
        self._closed = closed
        self._matcher = constraint.matcher(scope, closed=closed)
        self._tokens: list[int] = []
        self._named = ""

    @staticmethod
    def activate(
        constraint: Constraint, scope: Scope, tokens: list[int], *, closed: bool
    ) -> "ActiveMatcher | None":
        """None if `tokens` have already left the grammar. It is `closed` only if they allow that."""
        for only_declared in (True, False) if closed else (False,):
            active = ActiveMatcher(constraint, scope, closed=only_declared)
            if _consumes(active._matcher, tokens):
                active._tokens += tokens
                return active
        return None

    def hold_to(self, name: str) -> None:
        """Bring in this tool's schema, if it is on demand and the text so far fits it."""
        if name != self._named and name in self._constraint.on_demand:
            self._named = name
            matcher = self._constraint.matcher(self._scope, closed=self._closed, named=name)
            if _consumes(matcher, self._tokens):
                self._matcher = matcher

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def error(self) -> str:
        return cause_of(self._matcher.get_error())

    def accept(self, token: int) -> bool:
        self._tokens.append(token)
        return self._matcher.consume_token(token)

    def allowed(self, tokens: list[int]) -> int:
        return self._matcher.validate_tokens(tokens)

    def forced(self) -> Sequence[int]:
        tokens = self._matcher.compute_ff_tokens() if self._matcher.compute_ff_bytes() else []
        return tokens and tokens[: self.allowed(tokens)]

    def mask(self) -> Mask:
        return self._constraint.tokens.allowed(self._matcher)


def _consumes(matcher: LLMatcher, tokens: list[int]) -> bool:
    return not matcher.is_error() and matcher.try_consume_tokens(tokens) == len(tokens)
