"""What a turn asks of its next generation, whichever backend enforces it.

A turn is one answer to the client. It takes several generations if it is rewound, for example to
have an ill-formed call written again, and each of them has its own plan.
"""

from dataclasses import dataclass

from proxy.constraint.grammar.spec import ConstraintSpec, Masking


@dataclass(frozen=True)
class Plan:
    """The constraints on one generation."""

    spec: ConstraintSpec | None = None
    """What the grammar is compiled from. With None, there is no grammar."""
    required: bool = False
    """The turn must be calls or, if the spec has a schema for one, a JSON answer. Prose will not do."""
    call_next: bool = False
    """A call must come next, because the turn was rewound to have one written here."""
    calls_before: int = 0
    """How many calls precede the place that the turn was rewound to.

    A new parser may count one fewer, since it can need more text to see that the last has ended.
    """
    no_calls: bool = False
    """No call is allowed. The turn enforces that by rewinding, and the guide only stops predicting."""
    masking: Masking = Masking.NAME
    reasoning_budget: int | None = None
    """After this many tokens of reasoning in the turn, the reasoning is closed for the model."""

    @property
    def is_free(self) -> bool:
        """Whether there is nothing to enforce, so that the generation needs no guide or grammar."""
        return not self.spec and self.reasoning_budget is None


@dataclass(frozen=True)
class TurnPrefix:
    """The part of a turn that precedes a generation, as tokens and as text."""

    tokens: list[int]
    text: str
