"""What the parser knows of a call beyond its events. The turn and the constraint steer by it."""

from dataclasses import dataclass

from proxy.core.events import Event, Repair, RepairKind, ToolCall
from proxy.parsing.block.calls import OpenCall


@dataclass(frozen=True)
class Attempt:
    """A place where the model meant to call: a call, a broken one, a cut one or an empty list."""

    outcome: ToolCall | Repair
    call: OpenCall | None
    block_start: int
    within_block: int | None = None
    """If it is not its block's first call: where the one before it ended."""
    in_reasoning: bool = False
    cause: str = ""
    """Why it could not be read, where a reader said so."""


@dataclass(frozen=True)
class Opening:
    """The block that is being read, once it is certain to be a call."""

    start: int
    call: OpenCall | None


def is_attempt(event: Event) -> bool:
    """Whether the event is the outcome of an `Attempt`."""
    kinds = (RepairKind.EMPTY_CALL_LIST, RepairKind.UNPARSEABLE_CALL, RepairKind.TRUNCATED_CALL)
    return isinstance(event, ToolCall) or (isinstance(event, Repair) and event.kind in kinds)
