"""What the parser knows of a call beyond its events. The turn and the constraint steer by it."""

from dataclasses import dataclass
from enum import Enum, auto

from proxy.core.events import Event, Repair, RepairKind, ToolCall
from proxy.parsing.calls import OpenCall


@dataclass(frozen=True)
class Attempt:
    """A place where the model meant to call: a call, a broken one, a cut one or an empty list."""

    outcome: ToolCall | Repair
    call: OpenCall | None
    block_start: int
    within_block: tuple[int, int] | None = None
    """If it is not its block's first call: where the one before it ended, and where it begins."""
    native: bool = False
    """Whether it is in the model's own syntax."""
    in_reasoning: bool = False
    cause: str = ""
    """Why it could not be read, where a reader said so."""


@dataclass(frozen=True)
class Opening:
    """The block that is being read, once it is certain to be a call."""

    start: int
    native: bool
    """Whether it began as the model's own format says."""
    call: OpenCall | None
    first_call_start: int | None
    """None until the block has a finished call."""


class Stage(Enum):
    """How far the parser has come into a call."""

    OUTSIDE = auto()
    BEFORE_NAME = auto()
    NAMED = auto()
    VALUES = auto()
    """From the first value to the end of the call."""
    AFTER_CALL = auto()
    """Within a block, where nothing has followed its last call yet."""


def is_attempt(event: Event) -> bool:
    """Whether the event is the outcome of an `Attempt`."""
    kinds = (RepairKind.EMPTY_CALL_LIST, RepairKind.UNPARSEABLE_CALL, RepairKind.TRUNCATED_CALL)
    return isinstance(event, ToolCall) or (isinstance(event, Repair) and event.kind in kinds)
