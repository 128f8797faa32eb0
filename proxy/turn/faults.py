"""What is wrong with an attempt to call."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from proxy.constraint.grammar.custom_checks import violations
from proxy.core.events import Repair, RepairKind
from proxy.core.schema import Violation
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.parsing import Attempt, Scanner

_PROSE = re.compile(r'\w[^\s{(\[<=:"]*(\s+\w|\s*$|\s*</)')
"""A first word that is followed by another word or by the end, and not by arguments. It matches
`17 degrees` and `Done.`, but neither `pay(` nor `name: pay`."""


class FaultKind(Enum):
    UNREADABLE = auto()
    """The parser could not read the call."""
    MARKED_TEXT = auto()
    """Prose follows a call's opener, with nothing in it to show that a call was meant."""
    TRUNCATED = auto()
    """The token limit cut the call off."""
    UNDECLARED = auto()
    """The name is unknown, or belongs to a tool that the request rules out."""
    INVALID = auto()
    """The arguments do not fit the tool's schema."""


@dataclass(frozen=True)
class Fault:
    kind: FaultKind
    detail: str
    violations: tuple[Violation, ...] = ()


def undeclared(name: str) -> Fault:
    return Fault(FaultKind.UNDECLARED, f"{name!r} is not a tool that may be called")


def find_fault(
    attempt: Attempt, tools: Mapping[str, Tool], format: Format, scanner: Scanner
) -> Fault | None:
    """`tools` are those that may be called. An empty list of calls is not a fault."""
    call = attempt.outcome
    if isinstance(call, Repair):
        if call.kind == RepairKind.UNPARSEABLE_CALL:
            names_a_tool = attempt.call is not None and attempt.call.tool is not None
            block = scanner.text(attempt.block_start)
            if not names_a_tool and _is_marked_text(block, tools, format):
                return Fault(FaultKind.MARKED_TEXT, "a call's opener was followed by text")
            return Fault(FaultKind.UNREADABLE, attempt.cause or "the call could not be read")
        if call.kind == RepairKind.TRUNCATED_CALL:
            return Fault(FaultKind.TRUNCATED, call.detail)
        return None
    if call.name not in tools:
        return undeclared(call.name)
    if found := violations(tools[call.name], call.arguments):
        detail = f"the call to {call.name!r} does not fit its schema at {found[0]}"
        return Fault(FaultKind.INVALID, detail, tuple(found))
    return None


def _is_marked_text(block: str, tools: Mapping[str, Tool], format: Format) -> bool:
    """Whether the block is one or more of the format's tags, and then prose that names no tool."""
    body = block.lstrip()
    while opener := max(filter(body.startswith, format.tags), key=len, default=""):
        body = body.removeprefix(opener).lstrip()
    words = {word.strip(".") for word in re.findall(r"[\w.-]+", body.casefold())}
    names_a_tool = any(name.casefold() in words for name in tools)
    return body != block.lstrip() and bool(_PROSE.match(body)) and not names_a_tool
