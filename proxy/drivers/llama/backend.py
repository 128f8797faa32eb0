"""What the scheduler and the cache need of a model's context."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
HiddenState = NDArray[np.float32]


@dataclass(slots=True)
class Feed:
    """One sequence's part of a batch: `tokens`, of which the first goes at `position`.

    Logits are wanted for the last `outputs` of them.
    """

    sequence: int
    position: int
    tokens: list[int]
    outputs: int
    states: Sequence[HiddenState] = ()
    """Only for an MTP head: for each token, the hidden state from which it was predicted."""


class Backend(Protocol):
    """A llama.cpp context: numbered sequences in one KV cache, which has a cell for each token.

    It is not thread-safe. Once an engine has it, only the engine thread calls it.
    """

    size: int
    """The cells of the KV cache. A cell that sequences share through `copy` counts once."""
    sequences: int
    batch_size: int
    """The most tokens in one pass."""
    max_outputs: int
    """The most rows of logits that one pass may ask for. It is at most `batch_size`."""
    window: int
    """The tokens in a sliding window, or 0 for a model that has none."""
    can_truncate: bool
    """Whether a sequence can be truncated to any length. If not, it needs checkpoints.

    Recurrent layers keep only their latest state, and a sliding window has dropped its old tokens.
    """
    can_roll_back: bool
    """Whether any tokens of the last pass can be removed again, as a rejected draft must be."""
    snapshots: int
    """Where they cannot, how many earlier recurrent states a pass keeps for each sequence.

    With them, `truncate` can remove all but the first token of a feed, once, right after the pass.
    That holds only if all feeds of the pass had one length, of at most `snapshots + 1`. Otherwise
    llama.cpp splits the pass, and a later part may move a sequence away from its snapshots.
    """

    def decode(self, feeds: list[Feed]) -> list[list[Logits]] | None:
        """Run one pass, whether of prefill or decode, as `llama_decode` does.

        Returns each feed's rows of logits, which the next pass overwrites, or None if the KV cache
        has no room for the batch.
        """

    def hidden_state(self, index: int) -> HiddenState:
        """What the logits of the last pass's token `index` were computed from.

        Only an MTP head, and the model that it drafts for, have one.
        """

    def copy(self, source: int, target: int) -> None:
        """Share the source's cells. With a `window`, load a checkpoint over the target next.

        llama.cpp reuses a cell that has slid out of the window only if one sequence holds it. A
        copy shares all such cells, which are most of the window's cache, so no pass would find room.
        Loading a checkpoint gives the target a window of its own.
        """

    def truncate(self, sequence: int, length: int) -> None:
        """Truncate the sequence to `length` tokens. Any model can be truncated to 0."""

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        """In bytes. Here and below, `partial` means a checkpoint: what cannot be truncated."""

    def save(self, sequence: int, *, partial: bool = False) -> bytearray: ...

    def load(self, sequence: int, state: bytearray, *, partial: bool = False) -> bool:
        """False if it failed, usually because the KV cache has no room."""

    def save_file(self, sequence: int, path: Path) -> bool: ...

    def load_file(self, sequence: int, path: Path) -> bool: ...
