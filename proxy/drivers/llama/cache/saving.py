"""Copying a slot's state to the store, and choosing what of it goes to disk.

Cells are written as they are saved, once each. A checkpoint can be as large as the cells of thousands
of tokens, so checkpoints stay in RAM, apart from those that the cells written have paid for, and
those that a conversation needs once it has paused.
"""

import math
from collections.abc import Callable, Generator, Sequence
from functools import partial

from proxy.drivers.llama.backend import Backend, State, StateSizes
from proxy.drivers.llama.cache.blocks import Block, Match
from proxy.drivers.llama.cache.checkpoints import by_usefulness, serving
from proxy.drivers.llama.cache.slots import Leaving, Slot, Step, Task
from proxy.drivers.llama.cache.store import BlockStore
from proxy.drivers.llama.vision.image_tokens import before_chunk, position_at, prefill_work

_MIN_LASTING = 256
"""A shorter conversation is not written to disk."""
_MAX_CHECKPOINTS = 16
"""A conversation keeps at most this many."""
_LATEST = 3
"""A conversation needs this many of its last checkpoints, since a client may change how it ends."""
_CHECKPOINT_SHARE = 0.5
"""The bytes of checkpoints that may be written for each byte of cells."""
_FIRST_CHECKPOINTS = 2
"""A new server may write this many before any cells have paid for them."""
_NOTHING = -math.inf
"""As a priority: it displaces no block of which RAM has the only copy."""


class Saver:
    """Makes each slot's task of saving, and keeps the allowance for writing checkpoints."""

    def __init__(
        self, backend: Backend, sizes: StateSizes, store: BlockStore, slots: Sequence[Slot]
    ) -> None:
        self.min_lasting = _MIN_LASTING
        self._backend = backend
        self._sizes = sizes
        self._store = store
        self._slots = slots
        self._allowance: float = _FIRST_CHECKPOINTS * sizes.checkpoint
        """The bytes of checkpoints that may still be written."""

    def checkpoint(self, slot: Slot) -> None:
        """Take one at the slot's present length, if RAM has room for it."""
        match = self._store.index.match(slot.tokens)
        if len(slot.tokens) not in match.checkpoints:
            self._add_checkpoint(slot, match, slot.priority, may_write=False)

    def begin(self, slot: Slot, leaving: Leaving = "no", *, whole: bool = False) -> None:
        """Have the slot's new cells saved. If `whole`, it gets a checkpoint at its end too.

        Only a slot that is leaving may push the last copy of an older conversation out of RAM.
        """
        slot.leaving, priority = leaving, _NOTHING if leaving == "no" else slot.priority
        slot.saving, slot.saving_to = self._save(slot, priority, whole=whole), len(slot.tokens)

    def has_all_of(self, slot: Slot) -> bool:
        match = self._store.index.match(slot.tokens)
        return not match.gaps and (
            self._backend.can_truncate or len(slot.tokens) in match.checkpoints
        )

    def use(self, slot: Slot, match: Match) -> None:
        """Give the blocks of the slot's conversation its priority, and the time of their last use."""
        checkpoints, cells = match.checkpoints, [*(part.block for part in match.parts), *match.gaps]
        for block in cells:
            block.priority = max(block.priority, slot.priority)
        branches = serving(checkpoints, slot.branch_points)
        needed = {*sorted(checkpoints)[-_LATEST:], *branches}
        for rank, at in enumerate(by_usefulness(checkpoints, branches)):
            block = checkpoints[at]
            if block.priority > slot.priority:
                continue  # it is a more recent conversation's too
            if rank >= _MAX_CHECKPOINTS:
                self._store.remove(checkpoints.pop(at))
                continue
            # Beyond half of RAM, one conversation's checkpoints go before any other's blocks.
            is_surplus = rank >= _LATEST and rank * block.size > self._store.limit / 2
            block.priority = (0 if is_surplus else slot.priority) - rank / _MAX_CHECKPOINTS
            block.needed = at in needed
        blocks = [*cells, *checkpoints.values()]
        if max(prefill_work(slot.tokens), slot.prompt_length) >= self.min_lasting:
            for block in blocks:
                block.lasting = True
        self._store.touch(blocks, slot.used)

    def write_needed(self, *, again: bool, since: int = 0) -> None:
        """Write the blocks that are needed by conversations used `since` then, and are only in RAM.

        With `again`, that includes those which the disk has refused or deleted.
        """
        for block in self._store.blocks_in_ram():
            if block.needed and block.used >= since and (block.lasting or not self.min_lasting):
                if again or not block.written:
                    self._write(block)

    def _save(self, slot: Slot, priority: float, *, whole: bool) -> Task:
        store, backend, length = self._store, self._backend, slot.saving_to
        match = store.index.match(tokens := slot.tokens[:length])
        if slot.busy and match.gaps and len(match.gaps[-1].tokens) < store.span_size:
            match.gaps.pop()  # the request is about to fill this span
        self.use(slot, match)
        for part in match.parts:  # the conversation may have become long enough only now
            if part.block.lasting and not part.block.written:
                self._write(part.block)
        if whole and not backend.can_truncate:
            if not (yield from self._save_end(slot, match, priority)):
                return
        for block in match.gaps:
            size = (block.end - block.start) * self._sizes.cell
            while store.is_busy(size, urgent=slot.leaving == "anyway"):
                yield "waiting"
            positions = range(position_at(tokens, block.start), position_at(tokens, block.end))
            save = partial(backend.save_cells, slot.sequence, positions)
            if not self._add(slot, block, size, priority, save, may_write=block.lasting):
                return
            if block.lasting:
                self._write(block)
            yield "worked"
        if not slot.busy:
            # In so little RAM, the next conversation's checkpoints would push this one's out.
            is_tight = store.limit < 2 * _LATEST * self._sizes.checkpoint
            self._write_checkpoints(slot, match, urgent=whole and is_tight)

    def _save_end(self, slot: Slot, match: Match, priority: float) -> Generator[Step, None, bool]:
        """False if the store cannot hold the slot's cells with a checkpoint, so they are of no use."""
        store, length = self._store, len(slot.tokens)
        may_write = prefill_work(slot.tokens) >= self.min_lasting and store.can_write()
        size = sum(block.end - block.start for block in match.gaps) * self._sizes.cell
        has_end = length in match.checkpoints or before_chunk(slot.tokens, length) < length
        size += 0 if has_end else self._backend.checkpoint_size(slot.sequence)
        if size and not (may_write or store.could_hold(size, priority)):
            return False
        if not has_end:
            while store.is_busy(self._sizes.checkpoint, urgent=slot.leaving == "anyway"):
                yield "waiting"
            self._add_checkpoint(slot, match, priority, may_write=may_write)
            yield "worked"
        return True

    def _add_checkpoint(
        self, slot: Slot, match: Match, priority: float, *, may_write: bool
    ) -> None:
        block = self._store.index.checkpoint_at_end(slot.tokens)
        block.size = self._backend.checkpoint_size(slot.sequence)
        match.checkpoints[block.end] = block
        self.use(slot, match)
        save = partial(self._backend.save_checkpoint, slot.sequence)
        self._add(slot, block, block.size, priority, save, may_write=may_write)

    def _add(
        self,
        slot: Slot,
        block: Block,
        size: int,
        priority: float,
        save: Callable[[], State],
        *,
        may_write: bool,
    ) -> bool:
        """Put a block into RAM, or else with `may_write` straight onto the disk. False if neither."""
        store = self._store
        held = partial(self._held_in_context, slot, block)
        fits_disk = store.disk and block.end * self._sizes.cell <= store.disk.limit
        may_write = bool(may_write and fits_disk and store.can_write())
        if not (may_write or store.make_room(size, priority, held)):
            return False
        try:
            data = save()
        except MemoryError:
            return False
        in_ram = store.make_room(len(data), priority, held)  # `size` was an estimate
        if not (in_ram or may_write):
            return False
        store.add(block, data)
        if not in_ram:
            self._write(block)
        return True

    def _held_in_context(self, saved: Slot, block: Block) -> set[Block]:
        """The blocks whose cells a slot has, and which `block` may therefore displace.

        They could be saved again, so a checkpoint or the cells of a slot that is leaving count for more.
        """
        if not block.is_checkpoint and saved.leaving == "no":
            return set()

        def blocks_of(slots: list[Slot]) -> set[Block]:
            parts = (part for slot in slots for part in self._store.index.match(slot.tokens).parts)
            return {part.block for part in parts if part.end == part.block.end}

        staying = [slot for slot in self._slots if slot.leaving == "no"]
        return blocks_of(staying) - blocks_of([s for s in self._slots if s not in staying])

    def _write_checkpoints(self, slot: Slot, match: Match, *, urgent: bool) -> None:
        """As many as the allowance covers. If `urgent`, the last ones in any case."""
        # The very last is the likeliest to be lost to a change, so the one before it comes first.
        latest = sorted(match.checkpoints)[-_LATEST:]
        others = by_usefulness(match.checkpoints, serving(match.checkpoints, slot.branch_points))
        for at in dict.fromkeys([*latest[-2:], *others]):
            block = match.checkpoints[at]
            if block.lasting and not block.written:
                if block.size <= self._allowance or (urgent and at in latest[-2:]):
                    self._write(block)

    def _write(self, block: Block) -> None:
        if block.data is not None and not block.written:
            share = -1 if block.is_checkpoint else _CHECKPOINT_SHARE
            self._allowance = max(self._allowance + share * block.size, 0)
        self._store.write(block)
