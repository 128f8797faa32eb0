"""What a turn is held to, whichever way that is enforced."""

from dataclasses import dataclass

from proxy.constraint.grammar.spec import ConstraintSpec, Masking


@dataclass(frozen=True)
class Plan:
    """What one generation is held to."""

    spec: ConstraintSpec | None = None
    required: bool = False
    """The turn must be calls or, if the demand has a schema for it, that answer."""
    call_next: bool = False
    """A call must come next, because one was taken back here."""
    calls_before: int = 0
    """How many calls stand before that place. A parser may need more text to close the last."""
    no_calls: bool = False
    masking: Masking = Masking.NAME
    reasoning_budget: int | None = None

    @property
    def is_free(self) -> bool:
        return not self.spec and self.reasoning_budget is None


@dataclass(frozen=True)
class TurnPrefix:
    """What the turn already holds, if a generation continues one."""

    tokens: list[int]
    text: str
