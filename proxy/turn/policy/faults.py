"""What is wrong with an attempt to call."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any

from proxy.constraint.grammar.custom_checks import violations
from proxy.core.events import Repair, RepairKind, ToolCall, locate, sites_of
from proxy.core.request import Request
from proxy.core.schema import Violation
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.parsing import Attempt

_PROSE = re.compile(r"\w[^{(\[<=]*(</|$)|\w[^\s{(\[<=:\"]*\s+\w")
"""Words that no arguments follow. It matches `Answer: 17` and `It is 17 (roughly)`, but not `pay(`."""


class FaultKind(Enum):
    NO_CALL = auto()
    """The model wrote prose or nothing, where a call was due."""
    UNREADABLE = auto()
    """The parser could not read the call."""
    MARKED_TEXT = auto()
    """Prose follows a call's opener, with nothing in it to show that a call was meant."""
    DOUBTFUL = auto()
    """A value is well-formed, but was probably meant otherwise."""
    TRUNCATED = auto()
    """The token limit cut the call off."""
    UNDECLARED = auto()
    """The name is unknown, or belongs to a tool that the request rules out."""
    INVALID = auto()
    """The arguments do not fit the tool's schema."""
    ANSWERED = auto()
    """The server asked for a call, and got one that already has its result in the history."""
    ALTERED = auto()
    """The server has decided on something that only the model may decide."""


@dataclass(frozen=True)
class Fault:
    """One try that went wrong."""

    kind: FaultKind
    detail: str
    text: str = ""
    """What the model wrote."""
    name: str = ""
    tool: Tool | None = None
    """The declared tool of that name, even if the request rules it out."""
    call: ToolCall | None = None
    """The call, if it could be read."""
    violations: tuple[Violation, ...] = ()
    has_expression: bool = False
    """The parser keeps an expression such as `2 * math.pi` as a string, but it is bad syntax."""
    first_word: str = ""
    """Of marked text, the word that follows the tags."""
    is_begun_by_server: bool = False
    is_unknown_to_client: bool = False
    """Whether the client would answer the name with an error, and neither run it nor fail on it."""

    @cached_property
    def arguments(self) -> dict[str, Any] | None:
        return self.call.arguments if self.call else None

    @property
    def as_repair(self) -> Repair | None:
        """The report for a call that can be read, but does not fit the tools."""
        if not self.call or self.kind not in (FaultKind.INVALID, FaultKind.UNDECLARED):
            return None
        return locate(Repair(RepairKind.INVALID_CALL, self.detail), *sites_of(self.call))

    @property
    def rank(self) -> tuple[int, int, int] | None:
        """Of two tries, the lower is the better to send. None if this one must not be sent."""
        if self.kind is FaultKind.INVALID and self.tool and not self.tool.must_be_valid:
            lacking = set(self.tool.schema.always_required) - set(self.arguments or ())
            return 0, len(lacking), len(self.violations)
        if self.is_unknown_to_client:
            return 1, 0, 0
        if self.kind is FaultKind.NO_CALL and self.text:
            return 3, 0, 0
        is_text = self.kind in (FaultKind.UNREADABLE, FaultKind.MARKED_TEXT)
        return (2, 0, 0) if is_text and not self.is_begun_by_server else None

    def is_start_of(self, call: ToolCall) -> bool:
        """Whether the call has all the arguments of this try, down to each digit of a number."""
        if not self.call or self.name != call.name:
            return False
        given, later = (
            json.loads(each.arguments_json, parse_float=lambda digits: (digits,))
            for each in (self.call, call)
        )
        return all(key in later and later[key] == value for key, value in given.items())

    def lends_value_to(self, call: ToolCall) -> bool:
        """Whether the call has a value that this try gave to another tool, or to a key that is gone."""
        later, given = call.arguments, self.arguments
        if self.name == call.name:
            gone = [value for key, value in (given or {}).items() if key not in later]
            return any(value in gone for key, value in later.items() if key not in (given or ()))
        if given:
            return any(value in given.values() for value in later.values())
        is_call = bool(self.name) or self.text.startswith(("{", "["))
        return is_call and any(str(value) in self.text for value in later.values())


class FaultFinder:
    """Judges the attempts of one request's turn.

    `_broken` has the rules of strict tools that the turn has broken so far, by tool.
    """

    def __init__(self, request: Request, format: Format) -> None:
        self._request = request
        self._format = format
        self._tools = {tool.name: tool for tool in request.callable_tools}
        self._broken: defaultdict[str, list[Violation]] = defaultdict(list)

    def find(
        self, attempt: Attempt, text: str, earlier: Sequence[Fault], *, is_provoked: bool
    ) -> Fault | None:
        """An empty list of calls is not a fault.

        `text` is the attempt's block, and `earlier` has the tries that it replaces. A call
        `is_provoked` if the model wrote it only after the server had asked for one.
        """
        call, outcome = attempt.call, attempt.outcome
        fault = Fault(FaultKind.UNREADABLE, attempt.cause or "the call could not be read", text)
        if call:
            fault = replace(fault, name=call.name, tool=call.tool)
        if isinstance(outcome, Repair):
            if outcome.kind == RepairKind.TRUNCATED_CALL:
                return replace(fault, kind=FaultKind.TRUNCATED, detail=outcome.detail)
            if outcome.kind != RepairKind.UNPARSEABLE_CALL:
                return None
            if not fault.tool and (word := self._first_marked_word(text)):
                detail = "a call's opener was followed by text"
                return Fault(FaultKind.MARKED_TEXT, detail, text, first_word=word)
            return fault
        assert call
        fault = replace(fault, call=outcome)
        if self._request.has_unlisted_tools:
            return None
        if call.name not in self._tools:
            detail = f"{call.name!r} is not a tool that may be called"
            is_unknown = not call.tool and not self._expects_known_names
            return replace(
                fault, kind=FaultKind.UNDECLARED, detail=detail, is_unknown_to_client=is_unknown
            )
        if is_provoked and _canonical(outcome) in self._answered:
            detail = f"the call to {call.name!r} already has its result"
            return replace(fault, kind=FaultKind.ANSWERED, detail=detail)
        was_asked = any(each.kind is FaultKind.DOUBTFUL for each in earlier)
        if call.has_repair(RepairKind.DOUBTFUL_VALUE) and not was_asked:
            return replace(fault, kind=FaultKind.DOUBTFUL, detail="a value has two readings")
        if broken := self._broken_rules(self._tools[call.name], outcome.arguments):
            return replace(
                fault,
                kind=FaultKind.INVALID,
                detail=f"the call to {call.name!r} does not fit its schema at {broken[0]}",
                violations=tuple(broken),
                has_expression=call.has_repair(RepairKind.NOT_A_LITERAL),
            )
        return None

    def _broken_rules(self, tool: Tool, arguments: dict[str, Any]) -> list[Violation]:
        """A strict tool's rule is still broken if the model has met it by changing its number."""
        evaded = [rule for rule in self._broken[tool.name] if rule.is_evaded_by(arguments)]
        broken = evaded[:1] or violations(tool, arguments)
        if tool.must_be_valid:
            self._broken[tool.name] += broken
        return broken

    @property
    def _expects_known_names(self) -> bool:
        """Whether all tools are strict, or the request names the one that it demands."""
        names_tool = self._request.demands_call and self._request.allowed_tools is not None
        return names_tool or all(tool.must_be_valid for tool in self._tools.values())

    @cached_property
    def _answered(self) -> set[str]:
        calls = (call for message in self._request.messages for call in message.calls)
        return {_canonical(ToolCall(call.name, json.dumps(call.arguments))) for call in calls}

    def _first_marked_word(self, block: str) -> str:
        """Nothing, unless the block is some of the format's tags and then prose that names no tool."""
        body = block.lstrip()
        while opener := max(filter(body.startswith, self._format.tags), key=len, default=""):
            body = body.removeprefix(opener).lstrip()
        words = {word.strip(".") for word in re.findall(r"[\w.-]+", body.casefold())}
        names_a_tool = any(name.casefold() in words for name in self._tools)
        is_text = body != block.lstrip() and _PROSE.match(body) and not names_a_tool
        return re.split(r"\W", body, maxsplit=1)[0] if is_text else ""


def _canonical(call: ToolCall) -> str:
    """The call without case, spaces and punctuation, so that `Hello.` and `hello` are one email."""
    arguments = json.dumps(call.arguments, sort_keys=True, ensure_ascii=False)
    return call.name + " " + re.sub(r"\W|\\[nrt]", "", arguments.casefold())
