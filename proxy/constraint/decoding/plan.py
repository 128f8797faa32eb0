"""What a turn asks of its next generation.

A turn is one answer to the client. It takes several generations if it is rewound, for example to
have an ill-formed call written again, and each of them has its own plan.
"""

from dataclasses import dataclass

from proxy.core.schema import Schema
from proxy.core.tools import Tool

BUDGET_SENTENCE = "I have no more time to think, so I will give my answer now."
"""It ends reasoning that has used up its budget. After a bare closer, a model goes on thinking."""


@dataclass(frozen=True)
class Masked:
    """One call, or a JSON answer, that is written under a grammar's mask, and ends the turn."""

    target: Tool | Schema
    begun: str
    """Its text so far."""


@dataclass(frozen=True)
class GuideRules:
    """The constraints on one generation. By default, the model writes freely."""

    no_calls: bool = False
    """No call is allowed. The turn enforces that by rewinding, and the guide only stops predicting."""
    masked: Masked | None = None
    reasoning_budget: int | None = None
    """After this many tokens of reasoning in the turn, the reasoning is closed for the model."""


@dataclass(frozen=True)
class TurnPrefix:
    """The part of a turn that precedes a generation, as tokens and as text."""

    tokens: list[int]
    text: str
