"""A `ConstraintSpec`, compiled for llguidance.

A grammar of hundreds of tools takes seconds to compile, and llguidance has room for only 65,000
symbols. So past a size, schemas are *lazy*: the grammar has only the tools' names, each with any
arguments, and a tool's own schema is compiled once the model has named it. Schemas are lazy too if a
custom tool brings its own grammar. That may be slow to match, and this way it runs on the engine thread
only where a mask may need it.
"""

import math
from dataclasses import replace
from enum import Enum, auto

from llguidance import LLMatcher

from proxy.constraint.grammar.calls import ANY_OBJECT, CallRules
from proxy.constraint.grammar.lark import (
    LIMITS,
    NOTHING,
    LarkBuilder,
    Relaxed,
    TooLargeError,
    cause_of,
)
from proxy.constraint.grammar.schemas import is_plain
from proxy.constraint.grammar.spec import ANSWER, CompiledConstraint, ConstraintSpec
from proxy.constraint.grammar.tokens import Tokens
from proxy.constraint.grammar.turns import turn_rule
from proxy.constraint.grammar.values import answer_rule
from proxy.core.errors import RequestError
from proxy.core.request import AnswerSchema
from proxy.core.tools import Tool
from proxy.formats import Format

_MAX_TOOLS_TOGETHER = 128
_MAX_SIZE_TOGETHER = 150_000
"""Beyond either of these, schemas are lazy. Sizes are in characters of a grammar's text."""
_MAX_SIZE_ALONE = 450_000
"""A single schema that is larger is only validated. This much compiles in about a second."""


class Scope(Enum):
    """What a grammar covers."""

    BLOCK = auto()
    """One block of calls, from its opener."""
    TURN = auto()
    """A turn that must be calls or a JSON answer, and may begin with reasoning."""
    AFTER_REASONING = auto()
    """The same, where no reasoning may come any more."""


class LlguidanceConstraint(CompiledConstraint):
    """Owns the compiled matchers of one spec, by scope and by whether the grammar is closed.

    They are prototypes that never consume a token: `matcher` hands out copies. The grammar has the
    schemas of `_enforced`, and only the names of the tools in `_names_only`. Either all of the spec's
    tools are in the first, or all are in the second.

    A worker thread makes it, and then worker threads and the engine thread share it. After that only
    `_prototypes` changes, and it needs no lock: at worst two threads compile the same grammar.
    """

    def __init__(self, tokens: Tokens, format: Format, spec: ConstraintSpec) -> None:
        super().__init__(spec)
        self.tokens = tokens
        self.format = format
        self.lazy_tools: dict[str, Tool] = {}
        """Those of `_names_only` whose schemas `matcher` can compile when it is asked to."""
        self._enforced = spec
        self._names_only: tuple[str, ...] = ()
        self._prototypes: dict[tuple[Scope, bool], LLMatcher] = {}
        scope = Scope.TURN if spec.answer else Scope.BLOCK
        if whole := self._write_whole(scope):
            text, self.relaxed = whole
            self._prototypes[scope, False] = self._compile(text)
        if not whole or self._prototypes[scope, False].is_error():
            self._make_schemas_lazy(compile_each=bool(whole))
        if error := self._prototype(scope, closed=False).get_error():
            raise RequestError(
                f"the {format.name} format cannot enforce these tools: {cause_of(error)}", "tools"
            )

    def warm(self) -> None:
        self._prototype(Scope.TURN, closed=False)

    def matcher(
        self, scope: Scope, *, closed: bool = False, lazy_tool: str | None = None
    ) -> LLMatcher:
        """A new matcher at the start of `scope`. With `lazy_tool`, it has that tool's schema too."""
        if lazy_tool is None:
            return self._prototype(scope, closed=closed).deep_copy()
        others = tuple(name for name in self._names_only if name != lazy_tool)
        spec = replace(self._enforced, tools=(self.lazy_tools[lazy_tool],))
        return self._compile(self._write(spec, scope, closed=closed, names_only=others)[0])

    def _prototype(self, scope: Scope, *, closed: bool) -> LLMatcher:
        if (scope, closed) not in self._prototypes:
            text, _ = self._write(self._enforced, scope, closed=closed, names_only=self._names_only)
            self._prototypes[scope, closed] = self._compile(text)
        return self._prototypes[scope, closed]

    def _write_whole(self, scope: Scope) -> tuple[str, list[Relaxed]] | None:
        """The grammar with every schema in it, or None if the schemas should be lazy."""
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
        """A grammar's text, and the keywords that it relaxes."""
        lark = LarkBuilder(
            self.tokens.controls, self.tokens.tokenizer, closed=closed, max_size=max_size
        )
        start = None
        if spec.tools or names_only:
            calls = CallRules(
                lark, self.format, spec.tools, single=spec.single, names_only=names_only
            )
            start = f"({calls.block(may_be_empty=scope is Scope.BLOCK)} {lark.space}?)"
        if scope is not Scope.BLOCK:
            answer = answer_rule(lark, spec.answer.parsed) if spec.answer else None
            start = turn_rule(
                lark, self.format, start, answer, single=spec.single, may_think=scope is Scope.TURN
            )
        return lark.text(start or NOTHING), lark.relaxed

    def _compile(self, text: str) -> LLMatcher:
        grammar = LLMatcher.grammar_from_lark(text)
        return LLMatcher(self.tokens.tokenizer, grammar, log_level=0, limits=LIMITS)

    def _make_schemas_lazy(self, *, compile_each: bool) -> None:
        """Keep only the tools' names in the grammar, and find out now what each schema will relax.

        A schema that is too large even alone is only validated. `compile_each` is for when the whole
        grammar has failed to compile: it finds the schemas at fault, which are only validated too.
        """
        tools, answer = self.spec.tools, self.spec.answer
        self.relaxed = []
        for tool in tools:
            needs_no_check = not compile_each and is_plain(tool.schema)
            if needs_no_check or self._check_alone(
                ConstraintSpec((tool,)), Scope.BLOCK, compile=compile_each
            ):
                self.lazy_tools[tool.name] = tool
            else:
                self.relaxed.append(Relaxed(f"tool {tool.name!r}", "parameters", "$"))
        if answer and not self._check_alone(ConstraintSpec((), answer), Scope.TURN, compile=True):
            self.relaxed.append(Relaxed(ANSWER, "schema", "$"))
            answer = AnswerSchema(ANY_OBJECT)
        self._enforced = ConstraintSpec((), answer, self.spec.single)
        self._names_only = tuple(tool.name for tool in tools)
        self._prototypes.clear()

    def _check_alone(self, alone: ConstraintSpec, scope: Scope, *, compile: bool) -> bool:
        """Whether a grammar can enforce this one schema. If so, what it relaxes joins `relaxed`."""
        try:
            text, relaxed = self._write(alone, scope, max_size=_MAX_SIZE_ALONE)
        except TooLargeError:
            return False
        if compile and self._compile(text).is_error():
            return False
        self.relaxed += relaxed
        return True
