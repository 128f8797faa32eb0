"""A request's demands, compiled for llguidance.

A grammar of hundreds of tools takes seconds to compile, and llguidance has room for only 65,000
symbols. So past a size the tools are held by name: they all take any arguments, and a tool's own
schema is compiled in once the model has named it. The same goes for a request with a custom tool's
grammar, which then runs on the driver's thread only where a mask may need it.
"""

import math
from dataclasses import replace
from enum import Enum, auto

from llguidance import LLMatcher

from proxy.constraint.grammar.calls import ANY_OBJECT, Calls, turn
from proxy.constraint.grammar.lark import LIMITS, NOTHING, Lark, Relaxed, TooLargeError, cause_of
from proxy.constraint.grammar.spec import ANSWER, CompiledConstraint, ConstraintSpec
from proxy.constraint.grammar.tokens import Tokens
from proxy.constraint.grammar.values import Spelling, Values, is_plain
from proxy.core.errors import RequestError
from proxy.core.request import AnswerSchema
from proxy.core.tools import Tool
from proxy.formats import Format

_MAX_TOOLS_TOGETHER = 128
_MAX_SIZE_TOGETHER = 150_000
_MAX_SIZE_ALONE = 450_000
"""Sizes are in characters of a grammar's text. This many compile in about a second."""


class Scope(Enum):
    BLOCK = auto()
    """One block of calls, from its opener."""
    TURN = auto()
    """A turn that must be calls or data, and may begin with reasoning."""
    AFTER_REASONING = auto()


class Constraint(CompiledConstraint):
    def __init__(self, tokens: Tokens, format: Format, spec: ConstraintSpec) -> None:
        super().__init__(spec)
        self.tokens = tokens
        self.format = format
        self.on_demand: dict[str, Tool] = {}
        """The tools whose schemas a matcher holds only if it is asked for them by name."""
        self._enforced = spec
        self._names_only: tuple[str, ...] = ()
        self._matchers: dict[tuple[Scope, bool], LLMatcher] = {}
        scope = Scope.TURN if spec.answer else Scope.BLOCK
        if whole := self._write_whole(scope):
            text, self.relaxed = whole
            self._matchers[scope, False] = self._compile(text)
        if not whole or self._matchers[scope, False].is_error():
            self._hold_by_name(find_odd=bool(whole))
        if error := self._shared_matcher(scope, closed=False).get_error():
            raise RequestError(
                f"the {format.name} format cannot enforce these tools: {cause_of(error)}", "tools"
            )

    def warm(self) -> None:
        self._shared_matcher(Scope.TURN, closed=False)

    def matcher(self, scope: Scope, *, closed: bool = False, named: str | None = None) -> LLMatcher:
        """It holds the schema of the tool `named` too, which is among those `on_demand`."""
        if named is None:
            return self._shared_matcher(scope, closed=closed).deep_copy()
        others = tuple(name for name in self._names_only if name != named)
        spec = replace(self._enforced, tools=(self.on_demand[named],))
        return self._compile(self._write(spec, scope, closed=closed, names_only=others)[0])

    def _shared_matcher(self, scope: Scope, *, closed: bool) -> LLMatcher:
        if (scope, closed) not in self._matchers:
            text, _ = self._write(self._enforced, scope, closed=closed, names_only=self._names_only)
            self._matchers[scope, closed] = self._compile(text)
        return self._matchers[scope, closed]

    def _write_whole(self, scope: Scope) -> tuple[str, list[Relaxed]] | None:
        """None if the tools are better held by name."""
        spec = self.spec
        if len(spec.tools) > _MAX_TOOLS_TOGETHER or any(tool.grammar for tool in spec.tools):
            return None
        alone = len(spec.tools) + bool(spec.answer) == 1
        max_size = _MAX_SIZE_ALONE if alone else _MAX_SIZE_TOGETHER
        try:
            return self._write(spec, scope, max_size=max_size)
        except TooLargeError:
            return None

    def _write(
        self,
        spec: ConstraintSpec,
        scope: Scope,
        *,
        closed: bool = False,
        names_only: tuple[str, ...] = (),
        max_size: float = math.inf,
    ) -> tuple[str, list[Relaxed]]:
        lark = Lark(self.tokens.controls, self.tokens.tokenizer, closed=closed, max_size=max_size)
        start = answer = None
        if spec.tools or names_only:
            calls = Calls(lark, self.format, spec.tools, single=spec.single, names_only=names_only)
            start = f"({calls.block(may_be_empty=scope is Scope.BLOCK)} {lark.space}?)"
        if spec.answer and scope is not Scope.BLOCK:
            answer = Values(lark, ANSWER).value(spec.answer.parsed, Spelling(mended=False), "$")
        if scope is not Scope.BLOCK:
            may_think = scope is Scope.TURN
            start = turn(lark, self.format, start, answer, single=spec.single, may_think=may_think)
        return lark.text(start or NOTHING), lark.relaxed

    def _compile(self, text: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(text)
        return LLMatcher(self.tokens.tokenizer, grammar, log_level=0, limits=LIMITS)

    def _hold_by_name(self, *, find_odd: bool) -> None:
        """A schema that is too large, or with `find_odd` does not compile, is only validated."""
        tools, answer = self.spec.tools, self.spec.answer
        self.relaxed = []
        for tool in tools:
            surely_held = not find_odd and is_plain(tool.schema)
            if surely_held or self._survey(ConstraintSpec((tool,)), Scope.BLOCK, compile=find_odd):
                self.on_demand[tool.name] = tool
            else:
                self.relaxed.append(Relaxed(f"tool {tool.name!r}", "parameters", "$"))
        if answer and not self._survey(ConstraintSpec((), answer), Scope.TURN, compile=True):
            self.relaxed.append(Relaxed(ANSWER, "schema", "$"))
            answer = AnswerSchema(ANY_OBJECT)
        self._enforced = ConstraintSpec((), answer, self.spec.single)
        self._names_only = tuple(tool.name for tool in tools)
        self._matchers.clear()

    def _survey(self, alone: ConstraintSpec, scope: Scope, *, compile: bool) -> bool:
        """Whether a grammar can hold this one schema. If so, what it relaxes is noted."""
        try:
            text, relaxed = self._write(alone, scope, max_size=_MAX_SIZE_ALONE)
        except TooLargeError:
            return False
        if compile and self._compile(text).is_error():
            return False
        self.relaxed += relaxed
        return True
