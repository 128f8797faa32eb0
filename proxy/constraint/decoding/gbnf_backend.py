"""Which GBNF grammar, if any, is sent to an upstream server with a generation."""

from collections.abc import Callable

from proxy.constraint.decoding.backend import GrammarBackend
from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.gbnf import GbnfConstraint
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.events import ToolCall
from proxy.formats import Format
from proxy.parsing import Scanner


class GbnfBackend(GrammarBackend[GbnfConstraint]):
    """The backend for an upstream. It has no state beyond the cache, and worker threads call it.

    An upstream applies a grammar from the first token of a generation to the last. So one is sent
    only where a call or a JSON answer must come next.
    """

    def __init__(self, format: Format) -> None:
        super().__init__()
        self._format = format

    def _compile(self, spec: ConstraintSpec) -> GbnfConstraint:
        return GbnfConstraint(self._format, spec)

    def enforces(self, plan: Plan) -> bool:
        return bool(plan.spec) and (plan.required or plan.call_next)

    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> str | None:
        if not plan.spec or not self.enforces(plan):
            return None
        scanner = new_scanner()
        has_call = any(isinstance(event, ToolCall) for event in scanner.feed(written.text))
        # A grammar cannot begin in the middle of a call, so such a call is only validated.
        if scanner.opening or (has_call and not plan.call_next):
            return None
        may_think = scanner.at_boundary and plan.reasoning_budget != 0 and not plan.call_next
        constraint = self.compile(plan.spec)
        return constraint.text(plan.masking, thinking=scanner.thinking, may_think=may_think)
