"""The prompt cache's tier in RAM: the states of evicted slots, and all checkpoints."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.checkpoints import least_useful
from proxy.drivers.llama.cache.slots import Prefix, Slot

_USUAL_CHECKPOINTS, _MAX_CHECKPOINTS = 8, 16
"""For each slot. It gets more than the usual number only while they take at most half the limit."""
_MAX_ENTRIES = 256
"""Each lookup compares the prompt with every entry, so their number is bounded too."""


@dataclass(eq=False)
class RamEntry(Prefix):
    """The whole state of an evicted slot."""

    state: bytearray = field(default_factory=bytearray)


class RamStore:
    """Owns `entries`, and keeps them and the checkpoints of `slots` together within `limit` bytes.

    Where a method takes `below`, it makes room only at the cost of prefixes with a lower priority.
    Only the engine thread uses the store.
    """

    def __init__(self, backend: Backend, limit: int, slots: Sequence[Slot]) -> None:
        self.entries: list[RamEntry] = []
        self._backend = backend
        self._limit = limit
        self._slots = slots

    @property
    def size(self) -> int:
        """In bytes. A checkpoint that prefixes share counts once."""
        prefixes = [*self._slots, *self.entries]
        checkpoints = {id(s): len(s) for prefix in prefixes for s in prefix.checkpoints.values()}
        return sum(checkpoints.values()) + sum(len(entry.state) for entry in self.entries)

    def add(self, slot: Slot, *, below: float) -> bool:
        """Copy a slot's state, in place of the entries that it extends. False if there is no room."""
        self.entries = [entry for entry in self.entries if not entry.is_prefix_of(slot)]
        if not self.make_room(self._backend.state_size(slot.sequence), below=below):
            return False
        try:
            state = self._backend.save(slot.sequence)
        except MemoryError:
            return False
        self.entries.append(
            RamEntry(slot.tokens, slot.checkpoints, priority=slot.priority, state=state)
        )
        return True

    def checkpoint(self, slot: Slot, *, below: float = math.inf) -> None:
        """Take a checkpoint at the slot's present length, if there is room."""
        size = self._backend.state_size(slot.sequence, partial=True)
        affordable = min(self._limit // max(2 * size, 1), _MAX_CHECKPOINTS)
        if len(slot.checkpoints) >= max(affordable, _USUAL_CHECKPOINTS):
            _drop_checkpoint(slot)
        if self.make_room(size, below=below, drop_checkpoints=True):
            with contextlib.suppress(MemoryError):
                slot.checkpoints[len(slot.tokens)] = self._backend.save(slot.sequence, partial=True)

    def make_room(
        self, size: int, *, below: float = math.inf, drop_checkpoints: bool = False
    ) -> bool:
        """Free RAM until `size` more bytes are within the limit. False if that cannot be done.

        Entries go first. With `drop_checkpoints`, the slots' checkpoints go next, those of idle
        slots before those of busy ones.
        """
        if size > self._limit:
            return False
        while self.size + size > self._limit or len(self.entries) >= _MAX_ENTRIES:
            entries = [entry for entry in self.entries if entry.priority < below]
            slots = [slot for slot in self._slots if slot.checkpoints and slot.priority < below]
            if entries:
                self.entries.remove(min(entries, key=lambda entry: entry.priority))
            elif slots and drop_checkpoints:
                _drop_checkpoint(min(slots, key=lambda slot: (slot.busy, slot.priority)))
            else:
                return False
        return True


def _drop_checkpoint(slot: Slot) -> None:
    del slot.checkpoints[least_useful(slot.checkpoints, slot.branch_points)]
