"""What the scheduler and the cache need of a model's context, and of its image encoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from proxy.support.images import Pixels

Logits = NDArray[np.float32]
HiddenState = NDArray[np.float32]


class ChunkShape(NamedTuple):
    size: int
    """Its embeddings, each of which takes a cell."""
    positions: int
    """How far it moves the position on. Under M-RoPE that is less than `size`."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """What the encoder makes of an image, or of one tile of it. Each array has a row for each cell."""

    embeddings: NDArray[np.float32]
    offsets: NDArray[np.int32]
    """M-RoPE's four coordinates, for a chunk at position 0. Other models read only the first."""
    relative: NDArray[np.int32]
    """1 for each coordinate to which the chunk's position is added, and else 0."""
    causal: bool
    """If not, each embedding attends to the later ones too, so all must be in one pass."""


class Embeddings(NamedTuple):
    """Some rows of a `Chunk`, with the coordinates that they have in one sequence."""

    rows: NDArray[np.float32]
    positions: NDArray[np.int32]
    causal: bool


@dataclass(slots=True)
class Feed:
    """One sequence's part of a batch: `tokens`, which follow the `position` tokens that it has.

    Logits are wanted for the last `outputs` of them.
    """

    sequence: int
    position: int
    tokens: list[int]
    outputs: int
    states: Sequence[HiddenState] = ()
    """Only for an MTP head: for each token, the hidden state from which it was predicted."""
    lag: int = 0
    """How many of the earlier tokens take no position; see `image_tokens`."""
    image: Embeddings | None = None
    """What the model gets in place of `tokens`. Such a feed is alone in its pass."""


class ImageEncoder(Protocol):
    """A vision projector. Any thread may call `layout`, and only the engine thread the rest."""

    def layout(self, width: int, height: int) -> list[int | ChunkShape]:
        """The tokens and chunks of an image of this size. Raises `ImageError` if it can have none."""

    def prepare(self, pixels: Pixels) -> Any:
        """Resize and tile an image for `encode`."""

    def encode(self, prepared: Any, index: int) -> Chunk:
        """Run the encoder on one of the image's chunks."""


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
        """Truncate the sequence to `length` positions. Any model can be truncated to 0."""

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        """In bytes. Here and below, `partial` means a checkpoint: what cannot be truncated."""

    def save(self, sequence: int, *, partial: bool = False) -> bytearray: ...

    def load(self, sequence: int, state: bytearray, *, partial: bool = False) -> bool:
        """False if it failed, usually because the KV cache has no room."""

    def save_file(self, sequence: int, path: Path) -> bool: ...

    def load_file(self, sequence: int, path: Path) -> bool: ...
