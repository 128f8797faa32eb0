"""What the scheduler and the cache need of a model's context, and of its image encoder."""

import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.support.images import Pixels

Logits = NDArray[np.float32]
HiddenState = NDArray[np.float32]
State = NDArray[np.uint8]
"""A part of a sequence's state, as llama.cpp writes it."""

CANDIDATES = 128
"""How many tokens the device picks. That covers the usual `top_k`, which for Gemma is 64."""
TOKEN_BITS = 22
"""A backend reads only this many low bits of a token. The others may hold a salt; see `salted`."""
CANDIDATE_ROWS = 16
"""The most rows that a feed can have picked. Each adds nodes to every graph, whether used or not."""
_LARGE_BUFFER = 1 << 20


class Candidates(NamedTuple):
    """The best tokens of a row of logits, in any order, with their scores; see `sampling.device`."""

    tokens: NDArray[np.int32]
    scores: Logits

    def copy(self) -> "Candidates":
        return Candidates(self.tokens.copy(), self.scores.copy())


Row = Logits | Candidates


class PassAbortedError(Exception):
    """See `Backend.abort_when`."""


class StateSizes(NamedTuple):
    """About how many bytes a sequence's state takes outside the context."""

    cell: int
    """For each token. It is 0 for a model whose checkpoints hold all of its state."""
    checkpoint: int
    """It is 0 for a model that can truncate, which needs none."""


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
    """A vision projector. Any thread may call `layout`."""

    numbers_images: bool
    """Whether it matters how many images precede one in the prompt, which is that one's `number`."""

    def layout(self, width: int, height: int, number: int = 0) -> list[int | ChunkShape]:
        """The tokens and chunks of an image of this size. Raises `ImageError` if it can have none."""

    def prepare(self, pixels: Pixels, number: int = 0) -> Any:
        """Resize and tile an image for `encode`."""

    def encode(self, prepared: Any, index: int) -> Chunk:
        """Run the encoder on one of the image's chunks."""


class Backend(Protocol):
    """A llama.cpp context: numbered sequences in one KV cache, which has a cell for each token.

    A sequence's state has two parts. Its *cells* hold full attention's keys and values, and can be
    shared, cut and saved at any token. The rest is a sliding window or a recurrent state, which is
    valid only at the sequence's end. A copy of that is a *checkpoint*.
    """

    size: int
    """The cells of the KV cache. A cell that sequences share through `share_cells` counts once."""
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
    can_abort: bool
    """Whether `abort_when` works, as it does on a CPU."""

    def decode(self, feeds: list[Feed]) -> list[list[Row]] | None:
        """Run one pass, whether of prefill or decode, as `llama_decode` does.

        Returns each feed's rows of logits, which the next pass overwrites, or None if the KV cache
        has no room for the batch.
        """

    def abort_when(self, condition: Callable[[], bool] | None) -> None:
        """From now on a pass raises `PassAbortedError` as soon as `condition` holds.

        The pass's sequences are then as they were, unless the model cannot roll back. In that case,
        load a checkpoint from before the pass, and truncate.
        """

    def hidden_state(self, index: int) -> HiddenState:
        """What the logits of the last pass's token `index` were computed from.

        Only an MTP head, and the model that it drafts for, have one.
        """

    def truncate(self, sequence: int, length: int) -> None:
        """Truncate the sequence to `length` positions. Any model can be truncated to 0."""

    def measure_state(self) -> StateSizes:
        """Call this once, while the context is empty, before the methods that move cells."""

    def reserve_buffers(self, size: int) -> None:
        """Set `size` bytes aside for `buffer`, in the memory to which the device copies fastest."""

    def buffer(self, size: int) -> State:
        """A reserved buffer if one is free, and else a new one. Dropping it makes it free again.

        The methods that save return such a buffer, so a state that is to last should be copied.
        """

    def share_cells(self, source: int, target: int, length: int) -> None:
        """Give `target`, which is empty or the source itself, the cells of the first positions.

        It gets nothing else. Unless the model can truncate, load a checkpoint before its next pass.
        """

    def save_cells(self, sequence: int, positions: range) -> State: ...

    def load_cells(self, sequence: int, state: State, positions: range) -> bool:
        """Add those of the saved cells that lie at `positions`. False if the KV cache has no room."""

    def checkpoint_size(self, sequence: int) -> int: ...

    def save_checkpoint(self, sequence: int, *, for_undo: bool = False) -> State:
        """One `for_undo` is only loaded back into this sequence, with its earlier tokens in place."""

    def load_checkpoint(self, sequence: int, state: State, *, for_undo: bool = False) -> bool:
        """False if it failed, usually because the KV cache has no room for a window."""


def decode_unless(
    condition: Callable[[], bool], backend: Backend, feed: Feed
) -> list[list[Row]] | None:
    """Like `Backend.decode`, but it raises `PassAbortedError` as soon as `condition` holds.

    The sequence is then as it was before. The backend must be one that `can_abort`. This lets a CPU
    run long passes, which are the efficient ones, and still give way to a request.
    """
    checkpoint = None
    if feed.position and not backend.can_roll_back:
        checkpoint = backend.save_checkpoint(feed.sequence, for_undo=True)
    backend.abort_when(condition)
    try:
        return backend.decode([feed])
    except PassAbortedError:
        if checkpoint is not None:
            if not backend.load_checkpoint(feed.sequence, checkpoint, for_undo=True):
                raise ModelError("llama.cpp cannot undo a pass") from None
        backend.truncate(feed.sequence, feed.position - feed.lag)
        raise
    finally:
        backend.abort_when(None)


def new_buffer(size: int) -> State:
    """Make a buffer that goes back to the system as soon as it is dropped.

    The C allocator would keep a freed buffer of up to 32 MiB, so a large one is mapped instead.
    """
    if size < _LARGE_BUFFER:
        return np.empty(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error) from None
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which fault far less often
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
