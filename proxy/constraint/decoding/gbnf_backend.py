"""Which GBNF grammar, if any, is sent to an upstream server with a generation."""

from collections.abc import Callable

from proxy.constraint.decoding.backend import GrammarBackend
from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.gbnf import Grammar
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.events import ToolCall
from proxy.formats import Format
from proxy.parsing import Scanner


class GbnfBackend(GrammarBackend[Grammar]):
    def __init__(self, format: Format) -> None:
        super().__init__()
        self._format = format

    def _compile(self, spec: ConstraintSpec) -> Grammar:
        return Grammar(self._format, spec)

    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> str | None:
        if not plan.spec or not (plan.required or plan.call_next):
            return None
        scanner = new_scanner()
        has_call = any(isinstance(event, ToolCall) for event in scanner.feed(written.text))
        # A grammar cannot begin inside a call, which is validated instead.
        if scanner.opening or (has_call and not plan.call_next):
            return None
        may_think = scanner.at_boundary and plan.reasoning_budget != 0 and not plan.call_next
        grammar = self.compile(plan.spec)
        return grammar.text(plan.masking, thinking=scanner.thinking, may_think=may_think)
