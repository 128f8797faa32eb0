"""What is wrong with an attempt to call."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from proxy.constraint.free_form import violations
from proxy.events import Repair
from proxy.parsing.attempts import Attempt
from proxy.schema import Violation
from proxy.tools import Tool


class FaultKind(Enum):
    UNREADABLE = auto()
    CUT = auto()
    UNDECLARED = auto()
    INVALID = auto()


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str
    violations: tuple[Violation, ...] = ()


def undeclared(name: str) -> Fault:
    return Fault(FaultKind.UNDECLARED, f"{name!r} is not a tool that may be called")


def find_fault(attempt: Attempt, tools: Mapping[str, Tool]) -> Fault | None:
    """`tools` are those that may be called. An empty list has no fault."""
    call = attempt.outcome
    if isinstance(call, Repair):
        if call.kind == "unparseable-call":
            return Fault(FaultKind.UNREADABLE, attempt.cause or "the call could not be read")
        return Fault(FaultKind.CUT, call.detail) if call.kind == "truncated-call" else None
    if call.name not in tools:
        return undeclared(call.name)
    if found := violations(tools[call.name], call.arguments):
        detail = f"the call to {call.name!r} does not fit its schema at {found[0]}"
        return Fault(FaultKind.INVALID, detail, tuple(found))
    return None
