"""The three ways in which a turn is steered. `Steering` decides on them, and `Chat` carries them out."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

from proxy.constraint.decoding.plan import Plan
from proxy.core.events import FinishReason, Repair


@dataclass(frozen=True)
class Finish:
    """The turn ends."""

    reason: FinishReason
    why: Repair | None = None
    text: str = ""
    """The server's own words, for a turn that would otherwise be empty."""
    flush: bool = False
    """Whether the parser must first be told that the text has ended."""
    whole: bool = False
    """Whether the client gets all that the model wrote, so that its tokens can stand for the turn."""


class Setback(Enum):
    """Why a turn went back. `Steering` counts these, so that it tries nothing twice in vain."""

    FRAMING = auto()
    MARKED_TEXT = auto()
    UNREADABLE = auto()
    UNDECLARED = auto()
    KEY_FORCED = auto()
    INCOMPLETE = auto()
    RULE = auto()
    MASK = auto()
    WITHHELD = auto()
    FORBIDDEN = auto()
    SILENCE = auto()
    LEAD_IN = auto()
    PROSE = auto()
    ANSWER_OVERRULED = auto()
    ANSWER_BROKEN = auto()
    REASONING = auto()
    BUDGET = auto()
    ROLE = auto()


@dataclass(frozen=True)
class Rewind:
    """Go back to `position` in the text, write `inserted`, and generate on under `plan`."""

    position: int
    plan: Plan
    why: str
    setback: Setback
    inserted: str = ""
    report: Repair | None = None
    subject: str = ""
    """The key or the rule that the setback is about, where each is tried once."""


@dataclass(frozen=True)
class Inject:
    """Show the model a few words that the client never sees, and go on.

    A note, and the definition of the tool that `text` names, go at the end of the reasoning or else
    of the last message. A lead-in goes at the end of the turn so far, as if the model had written it.
    """

    text: str
    kind: Literal["note", "definition", "lead-in"] = "note"


Step = Finish | Rewind | Inject
Steps = tuple[Step, ...]
