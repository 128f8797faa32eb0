"""What a turn is held to, whichever way that is enforced."""

import json
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from proxy.constraint.free_form import check_grammar
from proxy.constraint.lark import Relaxed
from proxy.drivers import Guide
from proxy.errors import RequestError
from proxy.events import Repair
from proxy.parsing.scanner import Scanner
from proxy.request import AnswerSchema
from proxy.tools import Tool

ANSWER = "response_format"
"""The owner of what is relaxed in the answer's schema."""

_KEPT = 16


@dataclass(frozen=True)
class Demand:
    """What is enforced. `single` allows one call only."""

    tools: tuple[Tool, ...] = ()
    answer: AnswerSchema | None = None
    single: bool = False


class Compiled:
    def __init__(self, demand: Demand) -> None:
        self.demand = demand
        self.relaxed: list[Relaxed] = []

    def refuse_if_strict(self, tools: tuple[Tool, ...]) -> None:
        """Refuse what was relaxed in a strict answer, or in a strict one of `tools`."""
        strict = {f"tool {tool.name!r}": "tools" for tool in tools if tool.strict}
        if self.demand.answer and self.demand.answer.strict:
            strict[ANSWER] = ANSWER
        for relaxed in self.relaxed:
            if relaxed.owner in strict:
                message = f"{relaxed}; remove it, or set strict to false"
                raise RequestError(message, strict[relaxed.owner], "unsupported_schema")

    def warm(self) -> None:
        """Compile now what a required call will need, where that holds up no other request."""


_Compiled = TypeVar("_Compiled", bound=Compiled)


@dataclass(frozen=True)
class Plan(Generic[_Compiled]):
    constraint: _Compiled | None = None
    required: bool = False
    """The turn must be calls or, if the constraint has a schema for it, that answer."""
    no_calls: bool = False
    reasoning_budget: int | None = None
    avoid: str = ""
    """A character with which the text must not go on, because a call began with it."""
    closed: bool = False
    """Only declared keys are allowed."""


@dataclass(slots=True)
class Strayed(Repair):
    """An overruled token in a call that had gone its own way earlier, at `position` in the text.

    A model that wrote an undeclared key in place of a required one does not find its way back.
    """

    position: int


@dataclass(frozen=True)
class Written:
    """What the turn already holds, if a generation continues one."""

    tokens: list[int]
    text: str


class Enforcer(ABC, Generic[_Compiled]):
    """Keeps what it compiled, for the requests that come with the same tools."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Compiled] = OrderedDict()
        self._lock = threading.Lock()

    def compile(self, demand: Demand) -> _Compiled:
        tools = [(t.name, t.parameters, t.strict, t.grammar) for t in demand.tools]
        key = json.dumps([tools, demand.answer and vars(demand.answer), demand.single])
        with self._lock:
            compiled = self._kept.pop(key, None)
        if compiled is None:
            for tool in demand.tools:
                if tool.grammar:
                    check_grammar(tool)
            compiled = self._compile(demand)
        with self._lock:
            self._kept[key] = compiled
            if len(self._kept) > _KEPT:
                self._kept.popitem(last=False)
        return compiled

    @abstractmethod
    def _compile(self, demand: Demand) -> _Compiled: ...

    @abstractmethod
    def restraint(
        self, plan: Plan[_Compiled], new_scanner: Callable[[], Scanner], written: Written
    ) -> Guide | str | None:
        """What holds one generation to `plan`: a guide, or a grammar in GBNF."""
