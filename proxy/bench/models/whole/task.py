"""What a whole task is: a user's messages, the tools' state, and one way to do what is asked."""

import ast
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Protocol

from proxy.support.client import Json

State = dict[str, Any]
"""A value for each place that a tool can change, such as one file or one order's status."""


class Simulation(Protocol):
    """The tools of one attempt at a task."""

    def call(self, name: str, /, *args: Any, **arguments: Any) -> str:
        """The tool's result, or its error in words."""

    def state(self) -> State:
        """A copy, which later calls do not change."""


@dataclass(frozen=True)
class Turn:
    """One message of the user, and what must be true once the model has answered it."""

    user: str
    tools: list[Json]
    solution: list[str] = field(default_factory=list)
    """Calls in Python's syntax. Any others will do that leave the same state."""
    says: list[str] = field(default_factory=list)
    """Regular expressions that the model's last message must all match, without regard to case."""
    result: Json | None = None
    """The structured result, where one is demanded."""
    forbidden: list[str] = field(default_factory=list)
    """The tools that nobody has asked for, even if the call fails or changes nothing."""


@dataclass(frozen=True)
class WholeTask:
    id: str
    category: str
    system: str
    turns: list[Turn]
    simulate: Callable[[], Simulation]
    max_steps: int
    """How many requests one turn may take."""
    demand: Literal["required", "response_format"] | None = None
    """The request field by which a structured result is demanded."""
    needs_results: bool = False
    """Whether the model must also have got each result that the solution gets."""

    def describe(self) -> Json:
        return {"id": self.id, "system": self.system, "turns": list(map(asdict, self.turns))}


def parse_call(source: str) -> tuple[str, list[Any], Json]:
    """The name and the arguments, by position and by keyword, of `cd("docs")` or `ls(a=True)`."""
    call = ast.parse(source, mode="eval").body
    if not isinstance(call, ast.Call):
        raise ValueError(f"{source!r} is not a call")
    keywords = {str(each.arg): ast.literal_eval(each.value) for each in call.keywords}
    return ast.unparse(call.func), list(map(ast.literal_eval, call.args)), keywords


def solve(turn: Turn, simulation: Simulation) -> list[str]:
    """Make the calls of the turn's solution, and return their results."""
    calls = map(parse_call, turn.solution)
    return [simulation.call(name, *args, **keywords) for name, args, keywords in calls]
