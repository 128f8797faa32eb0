"""Giving a slot as much of a prompt's state as other slots and the store have."""

import time
from array import array
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import islice
from typing import NamedTuple, ParamSpec

from proxy.drivers.llama.backend import Backend, State
from proxy.drivers.llama.cache.blocks import Block, Match, Part
from proxy.drivers.llama.cache.slots import Slot, Step, Task
from proxy.drivers.llama.cache.store import READERS, BlockStore
from proxy.drivers.llama.vision.image_tokens import before_chunk, position_at, prefill_work

FEW_TOKENS = 8
"""Prefilling this many tokens again is too cheap to be worth avoiding."""

_COPY_BYTES_PER_SECOND = 8e9
"""The speed that is assumed for a load. It is high, since a load that proves slow is given up."""
_PATIENCE_SECONDS = 1.0
"""A load may wait this long for the disk, and twice the time of the prefill that it has saved."""

_P = ParamSpec("_P")
Evict = Callable[[], Step | None]
"""Does a slice of the work of freeing cells. None if nothing may be evicted."""


class Reuse(NamedTuple):
    """How to get the state of a prompt's first `length` tokens."""

    length: int
    source: Slot
    shared: int
    """The source gives the cells of this many tokens, and `parts` those of the rest."""
    parts: Sequence[Part] = ()
    checkpoint: Block | None = None
    """It is not needed on a model that can truncate, or at the source's own end."""


class Restorer:
    """Finds the best way to reuse state, and carries it out. It keeps no state that changes."""

    def __init__(
        self, backend: Backend, store: BlockStore, seconds_per_token: Callable[[], float]
    ) -> None:
        self.seconds_per_token = seconds_per_token
        self._backend = backend
        self._store = store

    def find(self, prompt: "array[int]", slots: Sequence[Slot], match: Match) -> Reuse:
        """The longest reuse that pays. Of equal sources, the first of `slots` is taken."""
        shared = {slot: slot.shared_with(prompt) for slot in slots}
        source = max(slots, key=shared.__getitem__)
        cells = before_chunk(prompt, shared[source])
        near = Reuse(shared[source], source, shared[source])
        if not self._backend.can_truncate:
            ends = (Reuse(n, slot, n) for slot, n in shared.items() if n == len(slot.tokens))
            in_ram = {at: b for at, b in match.checkpoints.items() if b.data is not None}
            options = (*ends, self._up_to(cells, source, cells, [], in_ram))
            near = max(options, key=lambda reuse: reuse.length)
        parts = match.parts_from(cells)
        # The store has no logits, so it cannot give the prompt's last token.
        reach = (
            max(min(parts[-1].end, before_chunk(prompt, len(prompt) - 1)), cells)
            if parts
            else cells
        )
        far = self._up_to(reach, source, cells, parts, match.checkpoints)
        size = sum(part.block.size for part in far.parts)
        size += far.checkpoint.size if far.checkpoint else 0
        return far if self.is_worth_copying(prompt[near.length : far.length], size) else near

    def is_worth_copying(self, tokens: "array[int]", size: int) -> bool:
        """Whether copying `size` bytes takes less time than prefilling `tokens` again."""
        work = prefill_work(tokens)
        return work > FEW_TOKENS and work * self.seconds_per_token() > size / _COPY_BYTES_PER_SECOND

    def fork(self, slot: Slot, reuse: Reuse) -> State | None:
        """Give `slot`, which is empty or the source itself, the source's cells.

        Returns the source's own checkpoint, if `load` will need that.
        """
        backend, source, checkpoint = self._backend, reuse.source, None
        if slot is source and reuse.length == reuse.shared == len(source.tokens):
            slot.copy_from(source, reuse.shared)
            return None
        if reuse.length and not (backend.can_truncate or reuse.checkpoint):
            checkpoint = backend.save_checkpoint(source.sequence)
        backend.share_cells(
            source.sequence, slot.sequence, position_at(source.tokens, reuse.shared)
        )
        slot.copy_from(source, reuse.shared)
        return checkpoint

    def load(
        self, slot: Slot, prompt: "array[int]", reuse: Reuse, checkpoint: State | None, evict: Evict
    ) -> Task:
        """Load the rest after `fork`. If a block is lost or has no room, settle for a shorter prefix."""
        backend, patience = self._backend, _Patience(self.seconds_per_token)
        if checkpoint is not None:
            if (yield from _with_room(evict, backend.load_checkpoint, slot.sequence, checkpoint)):
                return
            self._cut(slot, 0)
        yield from self._load_cells(slot, prompt, reuse.parts, evict, patience)
        if reuse.checkpoint:
            yield from self._load_checkpoint(slot, evict, patience)

    def _up_to(
        self,
        length: int,
        source: Slot,
        cells: int,
        parts: list[Part],
        checkpoints: dict[int, Block],
    ) -> Reuse:
        """With checkpoints at 400 and 700, and no truncation, a `length` of 650 gives 400."""
        if not self._backend.can_truncate:
            length = max((at for at in checkpoints if at <= length), default=0)
        parts = [part._replace(end=min(part.end, length)) for part in parts if part.start < length]
        return Reuse(length, source, min(cells, length), parts, checkpoints.get(length))

    def _load_cells(
        self,
        slot: Slot,
        prompt: "array[int]",
        parts: Sequence[Part],
        evict: Evict,
        patience: "_Patience",
    ) -> Task:
        backend, load = self._backend, partial(self._backend.load_cells, slot.sequence)
        fetches = (self._store.fetch(part.block, backend.buffer) for part in parts)
        ahead = deque(islice(fetches, READERS - 1))
        for part in parts:
            ahead.extend(islice(fetches, 1))
            if (
                data := (yield from self._await_block(part.block, ahead.popleft(), patience))
            ) is None:
                return
            positions = range(position_at(prompt, part.start), position_at(prompt, part.end))
            if not (yield from _with_room(evict, load, data, positions)):
                return
            del data  # which frees its buffer for the next file
            slot.set_tokens(prompt[: part.end])
            patience.extend(part.end - part.start)
            yield "worked"

    def _load_checkpoint(self, slot: Slot, evict: Evict, patience: "_Patience") -> Task:
        """Load the last one that the slot has the cells for, and that can be read."""
        backend = self._backend
        for at, block in reversed(self._store.index.match(slot.tokens).checkpoints.items()):
            fetch = self._store.fetch(block, backend.buffer)
            if (data := (yield from self._await_block(block, fetch, patience))) is None:
                continue
            self._cut(slot, at)
            if (yield from _with_room(evict, backend.load_checkpoint, slot.sequence, data)):
                return
            break
        self._cut(slot, 0)

    def _await_block(
        self, block: Block, fetch: "Future[State | None]", patience: "_Patience"
    ) -> Generator[Step, None, State | None]:
        while not fetch.done():
            if patience.seconds <= 0:
                return None
            began = time.monotonic()
            yield "waiting"
            if not fetch.done():  # or else the time may have gone to another request's pass
                patience.seconds -= time.monotonic() - began
        if fetch.exception() or (data := fetch.result()) is None:
            self._store.remove(block)
            return None
        return data

    def _cut(self, slot: Slot, length: int) -> None:
        if length < len(slot.tokens) or not length:
            self._backend.share_cells(
                slot.sequence, slot.sequence, position_at(slot.tokens, length)
            )
            slot.copy_from(slot, length)


class _Patience:
    """How much longer one load may wait for the disk."""

    def __init__(self, seconds_per_token: Callable[[], float]) -> None:
        self.seconds = _PATIENCE_SECONDS
        self._seconds_per_token = seconds_per_token

    def extend(self, tokens: int) -> None:
        self.seconds += 2 * tokens * self._seconds_per_token()


def _with_room(
    evict: Evict, load: Callable[_P, bool], *args: _P.args, **kwargs: _P.kwargs
) -> Generator[Step, None, bool]:
    """Evict until `load` succeeds. False if it never does."""
    while not load(*args, **kwargs):
        if not (step := evict()):
            return False
        yield step
    return True
