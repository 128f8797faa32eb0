"""A run of tokens whose state is kept somewhere, and how much of it a prompt can use."""

from array import array
from dataclasses import dataclass, field

import numpy as np

from proxy.drivers.llama.backend import Logits

WORTH_SHARING = 16
"""A shorter prefix is worth neither a wait nor a checkpoint."""


def shared_length(left: "array[int]", right: "array[int]") -> int:
    size = min(len(left), len(right))
    if not size:
        return 0
    differs = np.frombuffer(left, np.int32, size) != np.frombuffer(right, np.int32, size)
    first = int(differs.argmax())
    return first if differs[first] else size


@dataclass(eq=False)
class Prefix:
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    checkpoints: dict[int, bytearray] = field(default_factory=dict)
    """By length, for models whose state cannot be cut back."""
    logits: tuple[int, Logits] | None = None
    """Those at the end of the last prompt, so that the same prompt again needs no pass."""
    priority: int = 0

    def reach(self, length: int, *, can_truncate: bool) -> int:
        """The longest start of at most `length` tokens that this can go back to."""
        if can_truncate or length == len(self.tokens):
            return length
        return max((at for at in self.checkpoints if at <= length), default=0)

    def usable(self, prompt: "array[int]", *, can_truncate: bool) -> int:
        shared = shared_length(self.tokens, prompt)
        if shared == len(prompt) and not (self.logits and self.logits[0] == shared):
            shared -= 1  # the last token is evaluated for its logits
        return self.reach(shared, can_truncate=can_truncate)

    def inherit(self, other: "Prefix", length: int) -> None:
        self.tokens = other.tokens[:length]
        self.checkpoints = {at: state for at, state in other.checkpoints.items() if at <= length}
        self.logits = other.logits if other.logits and other.logits[0] <= length else None
