"""Compiling constraints with llguidance, and making a `Guide` for each generation."""

from collections.abc import Callable

from proxy.constraint.decoding.backend import GrammarBackend
from proxy.constraint.decoding.guide import Guide
from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.compiler import LlguidanceConstraint
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.constraint.grammar.tokens import Tokens
from proxy.core.vocabulary import Vocabulary
from proxy.formats import Format
from proxy.parsing import Scanner


class LlguidanceBackend(GrammarBackend[LlguidanceConstraint]):
    """The backend for a model in this process. It owns llguidance's copy of the vocabulary.

    Worker threads call it, several at once. Its guides share that copy and the compiled constraints.
    """

    def __init__(self, vocabulary: Vocabulary, format: Format) -> None:
        super().__init__()
        self._tokens = Tokens(vocabulary)
        self._format = format

    def _compile(self, spec: ConstraintSpec) -> LlguidanceConstraint:
        return LlguidanceConstraint(self._tokens, self._format, spec)

    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> Guide:
        constraint = self.compile(plan.spec) if plan.spec else None
        return Guide(self._tokens, self._format, plan, constraint, new_scanner(), written.tokens)
