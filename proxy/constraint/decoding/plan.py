"""What a turn is held to, whichever way that is enforced."""

import json
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Generic, TypeVar

from proxy.constraint.grammar.custom_checks import check_grammars
from proxy.constraint.grammar.lark import Relaxed
from proxy.core.errors import RequestError
from proxy.core.request import AnswerSchema
from proxy.core.schema.defects import defects
from proxy.core.tools import Tool
from proxy.drivers import Guide
from proxy.parsing.scanner import Scanner

ANSWER = "response_format"
"""The owner of what is relaxed in the answer's schema."""
OVERRULED = "overruled"
"""The repair for a value that the grammar decided on."""
FORCED = "forced-structure"
"""The repair for a marker, a name or a key that the grammar decided on."""

_KEPT = 16


@dataclass(frozen=True)
class ConstraintSpec:
    """What is enforced. `single` allows one call only."""

    tools: tuple[Tool, ...] = ()
    answer: AnswerSchema | None = None
    single: bool = False

    @cached_property
    def key(self) -> str:
        """Equal for demands that compile alike."""
        tools = [(t.name, t.parameters, t.strict, t.grammar) for t in self.tools]
        answer = self.answer and (self.answer.schema, self.answer.strict)
        return json.dumps([tools, answer, self.single])


class CompiledConstraint:
    """A demand's grammars, with what they leave to validation and what nothing can check."""

    def __init__(self, spec: ConstraintSpec) -> None:
        """Refuses a strict schema for which no valid value can be promised."""
        self.spec = spec
        self.relaxed: list[Relaxed] = []
        self.defects: list[str] = []
        self.streams_answer = True
        """Whether a generation can go on in the middle of an answer, and still be held to it."""
        schemas = [(f"tool {t.name!r}", "tools", t.schema, t.strict) for t in spec.tools]
        if answer := spec.answer:
            schemas.append((ANSWER, ANSWER, answer.parsed, answer.strict))
        for owner, param, schema, strict in schemas:
            for defect in defects(schema):
                if strict:
                    message = f"{owner}: {defect}, so it cannot be strict"
                    raise RequestError(message, param, "unsupported_schema")
                self.defects.append(f"{owner}: {defect}")

    def warm(self) -> None:
        """Compile now what a required call will need, where that holds up no other request."""


_Compiled = TypeVar("_Compiled", bound=CompiledConstraint)


class Masking(Enum):
    """How far into a call the grammar decides against the model."""

    NAME = auto()
    """Up to the tool's name where a call must come, and otherwise not at all."""
    KEYS = auto()
    """Up to the first value, which is for a call that is written a second time."""
    VALUES = auto()
    """Throughout, which is the last resort for a call that must be made and must be valid."""


@dataclass(frozen=True)
class Plan:
    """What one generation is held to."""

    spec: ConstraintSpec | None = None
    required: bool = False
    """The turn must be calls or, if the demand has a schema for it, that answer."""
    call_next: bool = False
    """A call must come next, because one was taken back here."""
    calls_before: int = 0
    """How many calls stand before that place. A parser may need more text to close the last."""
    no_calls: bool = False
    masking: Masking = Masking.NAME
    reasoning_budget: int | None = None

    @property
    def is_free(self) -> bool:
        return not self.spec and self.reasoning_budget is None


@dataclass(frozen=True)
class TurnPrefix:
    """What the turn already holds, if a generation continues one."""

    tokens: list[int]
    text: str


class GrammarBackend(ABC, Generic[_Compiled]):
    """Keeps what it compiled, for the requests that come with the same tools."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, spec: ConstraintSpec) -> _Compiled:
        key = spec.key
        with self._lock:
            compiled = self._kept.pop(key, None)
        if compiled is None:
            check_grammars(spec.tools)
            compiled = self._compile(spec)
        with self._lock:
            self._kept[key] = compiled
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return compiled

    @abstractmethod
    def _compile(self, spec: ConstraintSpec) -> _Compiled: ...

    @abstractmethod
    def for_generation(
        self, plan: Plan, new_scanner: Callable[[], Scanner], written: TurnPrefix
    ) -> Guide | str | None:
        """What holds one generation to `plan`: a guide, or a grammar in GBNF."""
