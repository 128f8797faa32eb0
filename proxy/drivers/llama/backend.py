"""What the scheduler and the cache need of a model's context."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


@dataclass(slots=True)
class Feed:
    """Tokens for one sequence. Logits are wanted for the last `outputs` of them."""

    sequence: int
    position: int
    tokens: list[int]
    outputs: int


class Backend(Protocol):
    size: int
    """Tokens in all. Sequences share the tokens that one copied from another."""
    sequences: int
    batch_size: int
    max_outputs: int
    """The most rows of logits that one pass may ask for. It is at most `batch_size`."""
    window: int
    """The tokens in a sliding window, or 0 for a model that has none."""
    can_truncate: bool
    """Whether a sequence can be cut back to any length. If not, it needs checkpoints."""
    can_roll_back: bool
    """Whether the tokens of the last pass can be taken back."""

    def decode(self, feeds: list[Feed]) -> list[list[Logits]] | None:
        """One pass; None if there is no room. The logits last until the next pass."""

    def copy(self, source: int, target: int) -> None:
        """Share the source's cells. With a `window`, load a checkpoint over the target next.

        llama.cpp reuses a cell that has slid out of the window only if one sequence holds it. A
        copy shares all such cells, which are most of the window's cache, so no pass would find room.
        """

    def trim(self, sequence: int, length: int) -> None: ...

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        """With `partial`, only the state that cannot be cut back: a checkpoint."""

    def save(self, sequence: int, *, partial: bool = False) -> bytearray: ...

    def load(self, sequence: int, state: bytearray, *, partial: bool = False) -> bool: ...

    def save_file(self, sequence: int, path: Path) -> bool: ...

    def load_file(self, sequence: int, path: Path) -> bool: ...
