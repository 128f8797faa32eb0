"""The three ways in which a turn is steered, and what the choice between them depends on.

`steering` decides on steps and `Chat` carries them out. A decision is a tuple of steps, which are
carried out in order, and the empty tuple means that generation goes on undisturbed.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Literal

from proxy.constraint.guide import GuideRules
from proxy.core.events import FinishReason, Repair, RepairKind
from proxy.core.request import Request
from proxy.core.schema import Violation
from proxy.formats import Format
from proxy.turn.policy.faults import Fault


@dataclass(frozen=True)
class Finish:
    """End the turn."""

    reason: FinishReason
    repair: Repair | None = None
    """Tells the client why the server ended the turn."""
    text: str = ""
    """The server's own words, which follow any of the model's."""
    flush: bool = False
    """Whether the parser must first be told that the text has ended, which may lead to more steps."""
    cacheable: bool = False
    """Whether the client gets all that the model wrote, so that `TurnTokenCache` may keep it."""
    position: int | None = None
    """Where the turn ends, if the model has gone on to something that is not allowed."""


class RewindCause(Enum):
    """Why a turn was rewound. The policy counts these, so that it does not repeat a failed remedy."""

    RETRY = auto()
    """A call or a JSON answer was faulty, and the model was told why."""
    PROSE = auto()
    """The model wrote text where a call or a JSON answer is demanded, and was told so."""
    BEGUN = auto()
    """The model did so again, and the server wrote the start of the call or the answer."""
    KEY_WRITTEN = auto()
    """A demanded call or answer still lacked a required key, and the server wrote it."""
    MASKED = auto()
    """A demanded call or answer is written under a mask, as the last resort."""
    RESTORED = auto()
    """An earlier try was better than the last, and was put back."""
    WITHHELD = auto()
    """The server gave up on a call that must not be sent."""
    FORBIDDEN = auto()
    """The model began a call where none is allowed."""
    EMPTY_ANSWER = auto()
    """The turn ended with neither text nor a call."""
    LEAD_IN = auto()
    """The reply is generated again after a first word, to get text out of the model."""
    GO_ON = auto()
    """The model stopped where a call seemed to be due. It may add one, and nothing else."""
    LOOP = auto()
    """The model seemed to loop inside a value, and was told so."""
    STOPPED_IN_REASONING = auto()
    REASONING_BUDGET = auto()
    ROLE_TOKEN = auto()


@dataclass(frozen=True, eq=False)
class Rewind:
    """Truncate the turn's text at `position`, append `inserted`, and generate on under `rules`."""

    position: int
    rules: GuideRules
    detail: str
    """The reason in words, which the client gets as the detail of a repair of this `kind`."""
    cause: RewindCause
    inserted: str = ""
    fault: Fault | None = None
    """The faulty call that is removed."""
    violation: Violation | None = None
    """What is wrong with the part of a JSON answer that is removed."""
    is_last_text: bool = False
    """Whether the model had stopped after the text that is removed."""
    is_within_block: bool = False
    """Whether that text goes on with a block of calls, and so makes sense in no other place."""
    restores: "Rewind | None" = None
    """An earlier rewind, whose removed text is appended."""
    hides_until: int | None = None
    """With this, nothing is removed. The text from `position` up to here becomes an aside."""
    kind: RepairKind = RepairKind.REGENERATED


@dataclass(frozen=True)
class Inject:
    """Show the model a few words that the client never sees, and go on.

    A note goes at the end of the turn's reasoning or, if there is none, at the end of the prompt's
    last message. So does a definition, for which `text` is the name of the tool. A lead-in goes at
    the end of the turn so far, as if the model had written it.
    """

    text: str
    kind: Literal["note", "definition", "lead-in"] = "note"
    repair: Repair | None = None
    """Tells the client of a note that follows no rewind."""


Step = Finish | Rewind | Inject
Steps = tuple[Step, ...]


@dataclass(frozen=True)
class Situation:
    """A snapshot of the turn, which `Reviewer` takes for each decision of the policy."""

    request: Request
    format: Format
    prompt_end: str
    guided: bool
    """Whether the driver can mask tokens, and says which it refused. An upstream does not."""
    retries_calls: bool
    recovers: bool
    rules: GuideRules
    rewinds: tuple[Rewind, ...]
    """The rewinds since the last call was sent, so that each call gets its own retries."""
    has_text: bool
    """Whether the client has, or is to get, answer text other than whitespace."""
    sent_blocks: frozenset[int]
    """The start position of each block of calls from which a call has been sent."""
    streaming: bool
    """Whether the client already has part of the open call."""
    has_stopped: bool
    """Whether the model has ended its turn."""

    def tried(self, *causes: RewindCause) -> list[Rewind]:
        """The rewinds that had one of these causes."""
        return [rewind for rewind in self.rewinds if rewind.cause in causes]

    @property
    def faults(self) -> list[Fault]:
        """The earlier tries of the present call."""
        return [rewind.fault for rewind in self.rewinds if rewind.fault]

    @property
    def rules_without_mask(self) -> GuideRules:
        return replace(self.rules, masked=None)

    @property
    def rules_without_calls(self) -> GuideRules:
        return replace(self.rules, masked=None, no_calls=True)
