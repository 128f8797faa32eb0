"""A request's demands, compiled for llguidance."""

from dataclasses import replace
from enum import Enum, auto

from llguidance import LLMatcher

from proxy.constraint.calls import Calls, turn
from proxy.constraint.lark import LIMITS, NOTHING, Lark, Relaxed
from proxy.constraint.plan import ANSWER, Compiled, Demand
from proxy.constraint.tokens import Tokens
from proxy.constraint.values import Spelling, Values
from proxy.errors import RequestError
from proxy.formats import Format
from proxy.request import AnswerSchema

_ANY_OBJECT = {"type": "object"}


class Scope(Enum):
    BLOCK = auto()
    """One block of calls, from its opener."""
    TURN = auto()
    """A turn that must be calls or data, and may begin with reasoning."""
    AFTER_REASONING = auto()


class Constraint(Compiled):
    def __init__(self, tokens: Tokens, format: Format, demand: Demand) -> None:
        super().__init__(demand)
        self.tokens = tokens
        self.format = format
        self._enforced = demand
        self._matchers: dict[tuple[Scope, bool], LLMatcher] = {}
        scope = Scope.TURN if demand.answer else Scope.BLOCK
        matcher, self.relaxed = self._compile(demand, scope, closed=False)
        if matcher.is_error():
            given_up = self._give_up_on_odd_schemas()
            matcher, relaxed = self._compile(self._enforced, scope, closed=False)
            self.relaxed = given_up + relaxed
        if matcher.is_error():
            cause = matcher.get_error().splitlines()[0]
            raise RequestError(
                f"the {format.name} format cannot enforce these tools: {cause}", "tools"
            )
        self._matchers[scope, False] = matcher

    def warm(self) -> None:
        self.matcher(Scope.TURN)

    def matcher(self, scope: Scope, *, closed: bool = False) -> LLMatcher:
        if (scope, closed) not in self._matchers:
            self._matchers[scope, closed] = self._compile(self._enforced, scope, closed=closed)[0]
        return self._matchers[scope, closed].deep_copy()

    def _compile(
        self, demand: Demand, scope: Scope, *, closed: bool
    ) -> tuple[LLMatcher, list[Relaxed]]:
        lark = Lark(self.tokens.controls, self.tokens.tokenizer, closed=closed)
        start = answer = None
        if demand.tools:
            calls = Calls(lark, self.format, demand.tools, single=demand.single)
            start = f"({calls.block(may_be_empty=scope is Scope.BLOCK)} {lark.space}?)"
        if demand.answer and scope is not Scope.BLOCK:
            answer = Values(lark, ANSWER).value(demand.answer.parsed, Spelling(mended=False), "$")
        if scope is not Scope.BLOCK:
            may_think = scope is Scope.TURN
            start = turn(
                lark, self.format, start, answer, single=demand.single, may_think=may_think
            )
        grammar = LLMatcher.grammar_from_lark(lark.text(start or NOTHING))
        return LLMatcher(self.tokens.tokenizer, grammar, log_level=0, limits=LIMITS), lark.relaxed

    def _give_up_on_odd_schemas(self) -> list[Relaxed]:
        """Let each schema that does not compile by itself take any object."""
        tools, answer, given_up = [], self.demand.answer, []
        for tool in self.demand.tools:
            if self._compile(Demand((tool,)), Scope.BLOCK, closed=False)[0].is_error():
                given_up.append(Relaxed(f"tool {tool.name!r}", "parameters", "$"))
                tool = replace(tool, parameters=_ANY_OBJECT, grammar=None)
            tools.append(tool)
        if answer and self._compile(Demand((), answer), Scope.TURN, closed=False)[0].is_error():
            given_up.append(Relaxed(ANSWER, "schema", "$"))
            answer = AnswerSchema(_ANY_OBJECT)
        self._enforced = Demand(tuple(tools), answer, self.demand.single)
        return given_up
