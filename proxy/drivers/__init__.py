"""Drivers turn a prompt's tokens into text. Everything above them knows only this interface."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from proxy.core.events import FinishReason, Repair
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Capabilities:
    """What a driver can do. The defaults describe a model that runs in this process."""

    guides_tokens: bool = True
    """It asks `Job.guide` about each token that it samples."""
    takes_grammar: bool = False
    """It holds a generation to `Job.grammar`, which is in GBNF."""
    defers_grammar: bool = False
    """It applies that grammar only to what follows the end of the reasoning."""
    returns_tokens: bool = True
    """Each `Piece` is one token with its true id. Otherwise only the text of a piece counts."""
    gives_logprobs: bool = True
    may_refuse: bool = False
    """It can still refuse a job that has been prepared, as another server may."""


@dataclass(frozen=True)
class ModelInfo:
    name: str
    device: str
    context_size: int
    vocabulary: Vocabulary
    template: str | None
    sampling: Sampling
    """What the model's file recommends."""
    capabilities: Capabilities = Capabilities()


class Guide(Protocol):
    """Limits what one generation may write. It is called on the driver's own thread."""

    def choose(self, token: int, resample: Callable[[Mask], int]) -> tuple[int, Repair | None]:
        """The sampled token if it is allowed, else one that is, and what that overruled."""

    def accept(self, token: int) -> None: ...

    def forced(self) -> Sequence[int]:
        """The tokens that must come next, whatever the model would say."""

    def expected(self) -> tuple[str, bytes] | None:
        """Inside a call: the kind of guess, and the text that usually comes next."""

    def allowed(self, tokens: list[int]) -> int:
        """How many of these tokens could come next."""


@dataclass(frozen=True)
class Job:
    tokens: Sequence[int]
    sampling: Sampling
    max_tokens: int
    logprobs: int | None = None
    guide: Guide | None = None
    grammar: str | None = None
    stops: frozenset[int] = frozenset()
    """The tokens that end a turn in this format, beside the model's own."""
    markers: frozenset[str] = frozenset()
    """The format's tags, whose control tokens must stay in the text."""
    checkpoint_tokens: frozenset[int] = frozenset()
    """Tokens before which the next job is likely to part from this one."""
    generated: Sequence[int] = ()
    """What earlier jobs of the same turn generated, which the penalties go on counting."""
    message_ends: frozenset[int] = frozenset()
    """The tokens that end a message in the prompt without being stops."""


@dataclass(frozen=True)
class Started:
    cached: int
    """The prompt's tokens that needed no evaluation."""
    known: int
    """How far the closest earlier prompt agrees with this one."""


@dataclass(slots=True)
class Piece:
    """One token. `text` holds whole characters only, and nothing for a stop token."""

    token: int
    text: str
    logprob: float | None = None
    alternatives: tuple[tuple[int, float], ...] = ()
    overruled: Repair | None = None
    passes: int = 0
    """The model passes that generating has taken so far, the one that ended the prompt included."""


@dataclass(frozen=True)
class Ended:
    reason: FinishReason
    counted: tuple[int, int] | None = None
    """The cached and the generated tokens, from a driver that learns them only now."""


Output = Started | Piece | Ended


class Driver(Protocol):
    @property
    def info(self) -> ModelInfo: ...

    def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        """Outputs as they come, several at a time when they come fast. Closing it stops the work."""

    def close(self) -> None: ...


@runtime_checkable
class Interruptible(Protocol):
    """A driver whose vocabulary waits for another server, on the thread that uses it."""

    def hang_up(self) -> None:
        """Ends all such waiting with an error, and for good."""
