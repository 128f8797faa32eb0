"""The three ways in which a turn is steered, and what the choice between them depends on.

`Steering` decides on steps and `Chat` carries them out. A decision is a tuple of steps, which are
carried out in order, and the empty tuple means that generation goes on undisturbed.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from proxy.constraint.decoding.plan import Plan
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.events import FinishReason, Repair, RepairKind
from proxy.formats import Format
from proxy.turn import notes


@dataclass(frozen=True)
class Finish:
    """End the turn."""

    reason: FinishReason
    repair: Repair | None = None
    """Tells the client why the server ended the turn."""
    text: str = ""
    """The server's own words, for a turn that would otherwise be empty."""
    flush: bool = False
    """Whether the parser must first be told that the text has ended, which may lead to more steps."""
    cacheable: bool = False
    """Whether the client gets all that the model wrote, so that `TurnTokenCache` may keep it."""


class RewindCause(Enum):
    """Why a turn was rewound. The policy counts these, so that it does not repeat a failed remedy."""

    FRAMING = auto()
    """A call broke before the parser had read a name."""
    MARKED_TEXT = auto()
    """Prose stood inside the tags of a call."""
    UNREADABLE = auto()
    """A call was ill-formed, and the model was told how to write one."""
    UNDECLARED = auto()
    """A call named a tool that does not exist, or that the request rules out."""
    KEY_FORCED = auto()
    """The server wrote a required key that a call lacked."""
    INCOMPLETE = auto()
    """A call lacked a required key that the server could not write, and the model was told so."""
    BROKEN_RULE = auto()
    """A call to a strict tool did not fit its schema, and the model was told the rule."""
    VALUES_MASKED = auto()
    """A call is generated again with the grammar deciding on its values, as the last resort."""
    WITHHELD = auto()
    """The server gave up on a call that must not be sent."""
    FORBIDDEN = auto()
    """The model began a call where none is allowed."""
    EMPTY_ANSWER = auto()
    """The turn ended with neither text nor a call."""
    LEAD_IN = auto()
    """The reply is generated again after `notes.LEAD_IN`, to get text out of the model."""
    PROSE = auto()
    """The model wrote text where a call is required."""
    ANSWER_OVERRULED = auto()
    """The grammar was about to decide on a value of a JSON answer."""
    ANSWER_BROKEN = auto()
    """A JSON answer failed validation."""
    STOPPED_IN_REASONING = auto()
    REASONING_BUDGET = auto()
    ROLE_TOKEN = auto()


@dataclass(frozen=True)
class Rewind:
    """Truncate the turn's text at `position`, append `inserted`, and generate on under `plan`."""

    position: int
    plan: Plan
    detail: str
    """The reason in words, which the client gets as the detail of a `regenerated` repair."""
    cause: RewindCause
    inserted: str = ""
    repair: Repair | None = None
    """A second repair to report, after `regenerated`."""
    subject: str = ""
    """The key or the rule that the rewind is about, for causes that are tried once for each."""


@dataclass(frozen=True)
class Inject:
    """Show the model a few words that the client never sees, and go on.

    A note goes at the end of the turn's reasoning or, if there is none, at the end of the prompt's
    last message. So does a definition, for which `text` is the name of the tool. A lead-in goes at
    the end of the turn so far, as if the model had written it.
    """

    text: str
    kind: Literal["note", "definition", "lead-in"] = "note"


Step = Finish | Rewind | Inject
Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Situation:
    """A snapshot of the turn, which `Reviewer` takes for each decision of the policy."""

    plan: Plan
    rewinds: tuple[Rewind, ...] = ()
    """The rewinds since the last call was sent, so that each call gets its own retries."""
    has_text: bool = False
    """Whether the turn has answer text other than whitespace."""
    sent_blocks: frozenset[int] = frozenset()
    """The start position of each block of calls from which a call has been sent."""
    streaming: bool = False
    """Whether the client already has part of the open call."""
    forced_tokens: int = 0
    """How many framing tokens the grammar has refused and replaced since the last rewind."""

    def tried(self, *causes: RewindCause) -> list[Rewind]:
        """The rewinds that had one of these causes."""
        return [rewind for rewind in self.rewinds if rewind.cause in causes]


def without_calls(plan: Plan) -> Plan:
    """The plan for a turn that may no longer call. A JSON answer is still required, if one was."""
    answer = plan.spec.answer if plan.spec else None
    spec = ConstraintSpec(answer=answer) if answer else None
    return Plan(spec, bool(spec), no_calls=True, reasoning_budget=plan.reasoning_budget)


def with_lead_in(rewind: Rewind, format: Format) -> Steps:
    """Rewind, and then begin a text reply for the model, which leaves it little room to call."""
    opener = "".join(format.text.openers[:1])
    rewind = replace(rewind, cause=RewindCause.LEAD_IN, inserted=rewind.inserted + opener)
    return rewind, Inject(notes.LEAD_IN, "lead-in")


def overruled(reason: str) -> Repair:
    """The repair that warns the client of values which the grammar chose."""
    return Repair(RepairKind.OVERRULED, f"the grammar decided on the values, because {reason}")
