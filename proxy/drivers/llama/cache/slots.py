"""A run of tokens whose state is kept somewhere, and how much of it a prompt can reuse."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from proxy.drivers.llama.backend import Feed, Logits
from proxy.drivers.llama.image_tokens import before_chunk, count_without_position

MIN_SHARED_PREFIX = 16
"""A shorter common prefix is not worth waiting for another request, or taking a checkpoint."""


def shared_length(left: "array[int]", right: "array[int]") -> int:
    """The length of the common prefix."""
    size = min(len(left), len(right))
    if not size:
        return 0
    differs = np.frombuffer(left, np.int32, size) != np.frombuffer(right, np.int32, size)
    first = int(differs.argmax())
    return first if differs[first] else size


@dataclass(eq=False)
class Prefix:
    """Tokens that have been evaluated. A subclass says where their state is.

    Neither a checkpoint nor the logits lie beyond the end of `tokens`. A checkpoint's bytes never
    change, so prefixes share them. Only the engine thread uses a prefix.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    checkpoints: dict[int, bytearray] = field(default_factory=dict)
    """By the length at which each was taken. Only a model that cannot truncate has any."""
    logits: tuple[int, Logits] | None = None
    """The last prompt's length and final logits, so that the same prompt again needs no pass."""
    priority: int = 0
    """The prefix with the lowest is evicted first."""

    def restorable_length(self, limit: int, *, can_truncate: bool) -> int:
        """The greatest length, up to `limit`, at which this prefix's state can be had.

        With 900 tokens, checkpoints at 400 and 700, and no truncation, a limit of 650 gives 400.
        """
        if limit == len(self.tokens):
            return limit
        limit = before_chunk(self.tokens, limit)
        if can_truncate:
            return limit
        return max((at for at in self.checkpoints if at <= limit), default=0)

    def reusable_length(self, prompt: "array[int]", *, can_truncate: bool) -> int:
        """How many of the prompt's tokens need no prefill if it starts from this prefix."""
        shared = shared_length(self.tokens, prompt)
        if shared == len(prompt) and not (self.logits and self.logits[0] == shared):
            shared -= 1  # the last token must be evaluated again, to get logits to sample from
        return self.restorable_length(shared, can_truncate=can_truncate)

    def copy_from(self, other: "Prefix", length: int) -> None:
        """Describe the first `length` tokens of `other`. The caller moves the state itself."""
        self.tokens = other.tokens[:length]
        self.checkpoints = {at: state for at, state in other.checkpoints.items() if at <= length}
        self.logits = other.logits if other.logits and other.logits[0] <= length else None

    def is_prefix_of(self, other: "Prefix") -> bool:
        return shared_length(self.tokens, other.tokens) == len(self.tokens)


@dataclass(eq=False)
class Slot(Prefix):
    """One sequence of the context. Between steps it holds the state of exactly `tokens`.

    While it is `busy`, a running request owns it, the scheduler extends `tokens` after each pass,
    and it cannot be evicted. An idle slot keeps its tokens for the next prompt that shares them.
    """

    sequence: int = 0
    busy: bool = False
    unsaved: bool = False
    """Whether a request has used it since `PromptCache.persist` last considered it."""
    prompt_length: int = 0
    """The length of the prompt for which it was last acquired."""
    acquired_at: int = 0
    """The cache's clock at that time, or 0 if the slot has been emptied since."""
    branch_points: frozenset[int] = frozenset()
    """Those of that prompt. The checkpoints there are kept in preference to others."""
    superseded: bool = False
    """Whether it is a spare that its conversation has left behind, and so not worth a file."""
    lag: int = 0
    """How many of its tokens take no position; see `image_tokens`."""

    @property
    def positions(self) -> int:
        """The length of the sequence, as `Backend.truncate` counts it."""
        return len(self.tokens) - self.lag

    def position_at(self, length: int) -> int:
        """The position that follows the first `length` tokens."""
        return length - count_without_position(self.tokens[:length])

    def copy_from(self, other: Prefix, length: int) -> None:
        super().copy_from(other, length)
        self.lag = count_without_position(self.tokens)

    def extend(self, feed: Feed, count: int) -> None:
        """Note that the first `count` tokens of `feed` have been evaluated."""
        self.tokens.extend(feed.tokens[:count])
        if feed.image:
            self.lag = count_without_position(self.tokens)
