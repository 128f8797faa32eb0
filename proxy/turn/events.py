"""What a turn adds to the parser's events."""

from dataclasses import dataclass, field
from typing import Literal

from proxy.core.events import Event


@dataclass(frozen=True)
class TokenLogprob:
    """One generated token, with the model's log probabilities."""

    piece: bytes
    logprob: float
    alternatives: tuple[tuple[bytes, float], ...]


@dataclass
class Usage:
    """The token counts of one turn. The turn updates them as it runs.

    `prompt_tokens` includes the request's prefill and all that the server has injected.
    `cached_tokens` and `diverged_at` describe the turn's first job.
    """

    prompt_tokens: int
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    diverged_at: int = 0
    """How many tokens of the prompt agree with the closest earlier one."""
    passes: int = 0
    """The model's forward passes. Speculative decoding makes them fewer than the tokens."""


@dataclass(frozen=True)
class Durations:
    """The seconds from the end of a turn's wait in the queue to its first token, and from there on."""

    prefill: float = 0.0
    decode: float = 0.0


@dataclass(frozen=True)
class PrefillProgress:
    """How many of the prompt's `total` tokens are `processed`, with the `cached` ones."""

    total: int
    cached: int
    processed: int
    seconds: float


@dataclass(frozen=True)
class Timed:
    """The counts and times so far, with the tokens behind the events that follow."""

    usage: Usage
    durations: Durations


@dataclass(frozen=True)
class Finished:
    """The last event of a turn."""

    reason: Literal["stop", "length", "tool_calls"]
    usage: Usage
    stop_string: str | None = None
    context_is_full: bool = False
    """Whether the reason is "length" because the prompt and the answer have filled the context."""
    durations: Durations = field(default=Durations(), compare=False)


TurnEvent = Event | TokenLogprob | PrefillProgress | Timed | Finished
