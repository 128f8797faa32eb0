"""A sequence of the context, and the tokens whose state it holds."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

from proxy.drivers.llama.backend import TOKEN_BITS, Feed, Row
from proxy.drivers.llama.vision.image_tokens import before_chunk, count_without_position

MIN_SHARED_PREFIX = 16
"""A shorter common prefix is not worth waiting for another request, or taking a checkpoint."""

Step = Literal["worked", "waiting"]
"""How a slice of a longer task went. "waiting" says that a thread of the store has to finish first."""
Task = Iterator[Step]
Leaving = Literal["no", "if stored", "anyway"]
_SALTED_TOKENS = 16
"""Each carries a byte of the hash."""


def shared_length(left: "array[int]", right: "array[int]") -> int:
    """The length of the common prefix."""
    size = min(len(left), len(right))
    if not size:
        return 0
    differs = np.frombuffer(left, np.int32, size) != np.frombuffer(right, np.int32, size)
    first = int(differs.argmax())
    return first if differs[first] else size


def shared_cells(sequences: "Sequence[array[int]]", window: int = 0) -> int:
    """The cells that these sequences save by sharing their prefixes, apart from a `window` each."""
    # In sorted order, no earlier sequence shares more with a sequence than the one before it.
    lengths = (shared_length(left, right) for left, right in pairwise(sorted(sequences)))
    return sum(max(length - window, 0) for length in lengths)


@dataclass(eq=False)
class Slot:
    """Between steps its sequence holds the state of exactly `tokens`, unless it is `restoring`.

    While it is `busy`, a running request owns it, the scheduler extends `tokens` after each pass,
    and it cannot be evicted. An idle slot keeps its tokens for the next prompt that shares them.
    """

    sequence: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logits: tuple[int, Row] | None = None
    """The last prompt's length and final logits, so that the same prompt again needs no pass."""
    lag: int = 0
    """How many of its tokens take no position; see `image_tokens`."""
    busy: bool = False
    priority: int = 0
    """The slot with the lowest is evicted first, and so are its blocks."""
    spare: bool = False
    """Whether it is the less likely of the two states that a conversation has after a prefetch."""
    prompt_length: int = 0
    """The length of the prompt for which it was last acquired."""
    acquired_at: int = 0
    """The cache's clock at that time, or 0 if the slot has been emptied since."""
    used: int = 0
    """The same time in nanoseconds, which other servers on the cache folder can compare."""
    branch_points: frozenset[int] = frozenset()
    """That prompt's branch points. The checkpoints there are kept in preference to others."""
    restoring: Task | None = None
    """What is left to do before it can run. Until then it has only the cells of `tokens`."""
    saving: Task | None = None
    """What is left to copy to the store of the first `saving_to` tokens."""
    saving_to: int = 0
    leaving: Leaving = "no"
    """Whether it is to be evicted once `saving` is over."""

    @property
    def positions(self) -> int:
        """The length of the sequence, as `Backend.truncate` counts it."""
        return len(self.tokens) - self.lag

    @property
    def rank(self) -> tuple[bool, int]:
        """A spare is evicted before any conversation."""
        return not self.spare, self.priority

    def shared_with(self, prompt: "array[int]") -> int:
        """How many of the prompt's tokens can use this slot's cells."""
        shared = shared_length(self.tokens, prompt)
        if shared == len(prompt) and not (self.logits and self.logits[0] == shared):
            shared -= 1  # the last token must be evaluated again, to get logits to sample from
        return shared if shared == len(self.tokens) else before_chunk(prompt, shared)

    def copy_from(self, other: "Slot", length: int) -> None:
        """Describe the first `length` tokens of `other`. The caller moves the state itself."""
        self.logits = other.logits if other.logits and other.logits[0] <= length else None
        self.set_tokens(other.tokens[:length])

    def set_tokens(self, tokens: "array[int]") -> None:
        self.tokens, self.lag = tokens, count_without_position(tokens)
        self.saving, self.saving_to, self.leaving = None, min(self.saving_to, len(tokens)), "no"

    def extend(self, feed: Feed, count: int) -> None:
        """Note that the first `count` tokens of `feed` have been evaluated."""
        self.tokens.extend(feed.tokens[:count])
        if feed.image:
            self.lag = count_without_position(self.tokens)


def salted(tokens: Sequence[int], salt: str) -> "array[int]":
    """Mark a prompt so that requests with another `cache_salt` find nothing of it in the cache.

    Slots and blocks are found by their tokens alone. So a salt's hash goes into the unused high bits
    of a prompt's first tokens, and is taken off again on the way to the model.
    """
    result = array("i", tokens)
    if salt:
        text = (at for at, token in enumerate(tokens) if token >= 0)  # the others are an image's
        digest = hashlib.shake_256(salt.encode()).digest(_SALTED_TOKENS)
        for byte, at in zip(digest, text, strict=False):
            result[at] |= (byte + 1) << TOKEN_BITS
    return result
