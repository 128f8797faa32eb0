"""What a parser makes of a model's text, in the order in which the model wrote it."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal, NamedTuple, TypeVar

FinishReason = Literal["stop", "length"]


class Site(NamedTuple):
    """The characters of a model's output that a call or a repair is about."""

    start: int
    end: int
    result: str | None = None
    """What a repair made of them: nothing if it dropped them, and None if it only remarks on them."""
    refused: str | None = None
    """What the model chose to write there, if the constraint overruled it."""


class _Located:
    """An event that can have sites. They are no field of it, so they never compare or print."""

    __slots__ = ("_sites",)
    _sites: tuple[Site, ...]


_Event = TypeVar("_Event", bound=_Located)


def locate(event: _Event, *sites: Site) -> _Event:
    event._sites = sites
    return event


def sites_of(event: _Located) -> tuple[Site, ...]:
    return getattr(event, "_sites", ())


@dataclass(slots=True)
class Text:
    """A piece of the answer."""

    text: str


@dataclass(slots=True)
class Reasoning:
    """A piece of the model's reasoning."""

    text: str


@dataclass(slots=True)
class ToolCall(_Located):
    """A whole call. In `arguments_json`, a number stays as the model wrote it, such as `1.50`."""

    name: str
    arguments_json: str

    @property
    def arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = json.loads(self.arguments_json)
        return arguments


def shown_call(call: ToolCall) -> str:
    return f"{call.name} {call.arguments_json}"


@dataclass(slots=True)
class CallStart:
    """Only when arguments are streamed: a call has begun. A `ToolCall` follows if it ends."""

    name: str


@dataclass(slots=True)
class ArgumentsDelta:
    """Only when arguments are streamed: more JSON of the call that began last."""

    text: str


class RepairKind(StrEnum):
    """The kinds of repair that the code reports. docs/tool-calls.md says what each one means."""

    MISSING_OPEN_TAG = "missing-open-tag"
    MISSING_INNER_TAG = "missing-inner-tag"
    MISSING_CLOSE_TAG = "missing-close-tag"
    STRAY_TAG = "stray-tag"
    DAMAGED_HEADER = "damaged-header"
    FORMAT_DRIFT = "format-drift"
    BARE_JSON_CALL = "bare-json-call"
    FENCED_JSON_CALL = "fenced-json-call"
    CALL_IN_REASONING = "call-in-reasoning"
    PARALLEL_CALLS = "parallel-calls"
    WRONG_CASE_NAME = "wrong-case-name"
    DECORATED_NAME = "decorated-name"
    MALFORMED_JSON = "malformed-json"
    CUSTOM_QUOTING = "custom-quoting"
    ARGUMENT_ENVELOPE = "argument-envelope"
    ZERO_ARGUMENTS = "zero-arguments"
    WRONG_TYPE = "wrong-type"
    WRONG_CASE_VALUE = "wrong-case-value"
    UNSET_OPTIONAL = "unset-optional"
    REPEATED_KEY = "repeated-key"
    NOT_A_LITERAL = "not-a-literal"
    DOUBTFUL_VALUE = "doubtful-value"
    EMPTY_CALL_LIST = "empty-call-list"
    TRUNCATED_CALL = "truncated-call"
    ECHOED_CALL = "echoed-call"
    EXTRA_CALL = "extra-call"
    UNPARSEABLE_CALL = "unparseable-call"
    INVALID_CALL = "invalid-call"
    REGENERATED = "regenerated"
    FORCED_STRUCTURE = "forced-structure"
    OVERRULED = "overruled"
    WITHHELD_CALL = "withheld-call"
    MISSING_CALL = "missing-call"
    INVALID_ANSWER = "invalid-answer"
    RELAXED_SCHEMA = "relaxed-schema"
    LOOP = "loop"
    REASONING_CUT = "reasoning-cut"
    ROLE_TOKEN = "role-token"
    CALL_AS_TEXT = "call-as-text"
    EMPTY_TURN = "empty-turn"
    ANNOUNCED_ACTION = "announced-action"
    REPEATED_CALL = "repeated-call"
    LOOP_INTERRUPTED = "loop-interrupted"
    UNLISTED_TOOL = "unlisted-tool"
    SKIPPED_TOOL = "skipped-tool"
    SKIPPED_EDIT = "skipped-edit"
    SKIPPED_INPUT = "skipped-input"
    SKIPPED_FIELD = "skipped-field"
    TRUNCATED_INPUT = "truncated-input"


RECOVERIES = frozenset(
    {
        RepairKind.EMPTY_TURN,
        RepairKind.ANNOUNCED_ACTION,
        RepairKind.REPEATED_CALL,
        RepairKind.LOOP_INTERRUPTED,
        RepairKind.REASONING_CUT,
        RepairKind.UNLISTED_TOOL,
    }
)
"""The kinds that report a stalled turn's second try, which `--no-recover` turns off."""


@dataclass(slots=True)
class Repair(_Located):
    """Something that was mended, dropped or overruled on the way to the client.

    `kind` is a `RepairKind`, or a name that a grammar file gives to a spelling that it tolerates.
    """

    kind: str
    detail: str


def skipped_input(where: str, kind: object, why: str = "") -> Repair:
    """The report for a part of a request that the model does not see. The client chose its `kind`."""
    detail = f"{where}: the model was not given {str(kind)[:60]!r}"
    return Repair(RepairKind.SKIPPED_INPUT, f"{detail}: {why}" if why else detail)


def dropping(event: ToolCall | Repair, repair: Repair) -> Repair:
    """`repair`, located as one that drops the text of `event`."""
    return locate(repair, *(site._replace(result="") for site in sites_of(event)))


Event = Text | Reasoning | ToolCall | CallStart | ArgumentsDelta | Repair
