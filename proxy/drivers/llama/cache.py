"""Which tokens have been evaluated, and where their state is: in the context, in RAM or on disk."""

import contextlib
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.disk import DiskStore, Saved
from proxy.drivers.llama.prefixes import Prefix, shared_length

LONG_PREFIX = 256
"""Shorter prefixes are not written to disk."""

_MAX_CHECKPOINTS = 8
_MAX_STORED = 256
_SMALL_TAIL = 8
_LOAD_TRIES = 3
_COPY_BYTES_PER_SECOND = 2e9
_CONTINUED_BONUS = 256
"""A conversation that came back outlives this many later requests that never do."""


@dataclass(eq=False)
class Slot(Prefix):
    """One sequence of the context."""

    sequence: int = 0
    busy: bool = False
    unsaved: bool = False


@dataclass(eq=False)
class Stored(Prefix):
    state: bytearray = field(default_factory=bytearray)


class Cache:
    def __init__(
        self,
        backend: Backend,
        memory_limit: int,
        disk: DiskStore | None,
        seconds_per_token: Callable[[], float],
    ) -> None:
        self.slots = [Slot(sequence=index) for index in range(backend.sequences)]
        self.stored: list[Stored] = []
        self._backend = backend
        self._limit = memory_limit
        self._disk = disk
        self._seconds_per_token = seconds_per_token
        self._clock = 0

    @property
    def memory(self) -> int:
        """The bytes held outside the context."""
        prefixes = [*self.slots, *self.stored]
        states = {id(s): len(s) for prefix in prefixes for s in prefix.checkpoints.values()}
        return sum(states.values()) + sum(len(stored.state) for stored in self.stored)

    def usable(self, prompt: "array[int]") -> int:
        return max(
            prefix.usable(prompt, can_truncate=self._backend.can_truncate) for prefix in self._all()
        )

    def known(self, prompt: "array[int]") -> int:
        return max(shared_length(prefix.tokens, prompt) for prefix in self._all())

    def acquire(self, prompt: "array[int]") -> Slot:
        """A slot that holds as much of `prompt` as can be had, and nothing else."""
        can_truncate = self._backend.can_truncate
        self._bring_back(prompt)

        def merit(slot: Slot) -> tuple[int, bool, int]:
            return slot.usable(prompt, can_truncate=can_truncate), not slot.busy, -len(slot.tokens)

        source = max(self.slots, key=merit)
        length = source.usable(prompt, can_truncate=can_truncate)
        continues = length > 0 and len(source.tokens) - length <= _SMALL_TAIL
        slot = source
        if source.busy or not continues:
            slot = self._free_slot(spare=source if length else None)
        slot.busy = True
        try:
            self._fork(slot, source, length)
        except Exception:
            self.discard(slot)
            raise
        self._clock += 1
        slot.priority = self._clock + (_CONTINUED_BONUS if continues else 0)
        return slot

    def release(self, slot: Slot) -> None:
        slot.busy, slot.unsaved = False, True

    def discard(self, slot: Slot) -> None:
        slot.inherit(slot, 0)
        slot.busy = slot.unsaved = False
        self._backend.trim(slot.sequence, 0)

    def evict(self, spare: Slot | None = None) -> bool:
        """Move one idle sequence out of the context. False if there is none."""
        idle = [s for s in self.slots if s.tokens and not s.busy and s is not spare]
        if not idle:
            return False
        slot = min(idle, key=lambda slot: slot.priority)
        try:
            self._keep(slot)
        finally:
            self.discard(slot)
        return True

    def checkpoint(self, slot: Slot) -> None:
        points = slot.checkpoints
        if self._backend.can_truncate or len(slot.tokens) in points:
            return
        if len(points) >= _MAX_CHECKPOINTS:
            at = sorted(points)
            del points[at[min(range(1, len(at) - 2), key=lambda i: at[i + 1] - at[i - 1])]]
        if self._make_room(self._backend.state_size(slot.sequence, partial=True), checkpoints=True):
            with contextlib.suppress(MemoryError):
                points[len(slot.tokens)] = self._backend.save(slot.sequence, partial=True)

    def persist(self, *, closing: bool = False) -> bool:
        """Write one idle sequence to disk if it has grown enough. False when none is left."""
        slot = next((s for s in self.slots if not s.busy and s.unsaved), None)
        if closing:
            for each in sorted(self.slots, key=lambda slot: slot.priority):
                self._write(each, 4 * _SMALL_TAIL)
        elif slot:
            slot.unsaved = False
            # Rewriting gigabytes after every turn would wear the disk for little gain.
            self._write(slot, max(LONG_PREFIX, len(slot.tokens) // 4))
        return slot is not None

    def _all(self) -> list[Prefix]:
        return [*self.slots, *self.stored, *(self._disk.entries if self._disk else ())]

    def _write(self, slot: Slot, least_new: int) -> None:
        if self._disk and len(slot.tokens) >= LONG_PREFIX:
            if len(slot.tokens) - self._disk.covered(slot) >= least_new:
                self._disk.write(slot.sequence, slot)

    def _fork(self, slot: Slot, source: Slot, length: int) -> None:
        """Give `slot`, which is empty or `source` itself, the first `length` tokens of `source`."""
        backend, checkpoint = self._backend, None
        if 0 < length < len(source.tokens) and not backend.can_truncate:
            checkpoint = source.checkpoints[length]
        if length and slot is not source:
            if backend.window and checkpoint is None:  # see `Backend.copy`
                checkpoint = source.checkpoints.get(length) or backend.save(
                    source.sequence, partial=True
                )
            backend.copy(source.sequence, slot.sequence)
        slot.inherit(source, length)  # now, since making room may evict the source
        while checkpoint is not None and not backend.load(slot.sequence, checkpoint, partial=True):
            if not self.evict():
                slot.inherit(slot, 0)
                break
        backend.trim(slot.sequence, len(slot.tokens))

    def _free_slot(self, spare: Slot | None = None) -> Slot:
        """An empty slot; or `spare` itself, if it is the only idle one."""
        while not (slot := next((s for s in self.slots if not s.tokens and not s.busy), None)):
            if not self.evict(spare):
                assert spare is not None, "the scheduler admits fewer requests than there are slots"
                self._keep(spare)
                return spare
        return slot

    def _pays(self, tokens: int, size: int) -> bool:
        """Whether copying `size` bytes takes less time than evaluating `tokens` again."""
        return (
            tokens > _SMALL_TAIL
            and tokens * self._seconds_per_token() > size / _COPY_BYTES_PER_SECOND
        )

    def _keep(self, slot: Slot) -> None:
        can_truncate, size = self._backend.can_truncate, self._backend.state_size(slot.sequence)
        others = [other for other in (*self.slots, *self.stored) if other is not slot]
        reach = (
            o.reach(shared_length(o.tokens, slot.tokens), can_truncate=can_truncate) for o in others
        )
        if not self._pays(len(slot.tokens) - max(reach, default=0), size):
            return
        self.stored = [
            s for s in self.stored if shared_length(s.tokens, slot.tokens) < len(s.tokens)
        ]
        state = None
        if self._make_room(size, below=slot.priority):
            with contextlib.suppress(MemoryError):
                state = self._backend.save(slot.sequence)
        if state:
            self.stored.append(Stored(slot.tokens, slot.checkpoints, None, slot.priority, state))
        self._write(slot, max(LONG_PREFIX, len(slot.tokens) // 4) if state else _SMALL_TAIL)

    def _make_room(
        self, size: int, *, below: float = float("inf"), checkpoints: bool = False
    ) -> bool:
        """Drop what matters less until `size` more bytes are within the limit."""
        if size > self._limit:
            return False
        while self.memory + size > self._limit or len(self.stored) >= _MAX_STORED:
            lesser = [stored for stored in self.stored if stored.priority < below]
            holders = [slot for slot in self.slots if slot.checkpoints] if checkpoints else []
            if lesser:
                self.stored.remove(min(lesser, key=lambda stored: stored.priority))
            elif holders:
                points = min(holders, key=lambda slot: (slot.busy, slot.priority)).checkpoints
                del points[min(points)]
            else:
                return False
        return True

    def _bring_back(self, prompt: "array[int]") -> None:
        """Load from RAM or disk what gives `prompt` more than the context does."""
        tried: list[Prefix] = []
        # A load that fails may have evicted sequences and replaced files, so each choice is new.
        while len(tried) < _LOAD_TRIES and (prefix := self._best_away(prompt, tried)):
            if self._load(prefix):
                return
            tried.append(prefix)

    def _best_away(self, prompt: "array[int]", tried: list[Prefix]) -> Prefix | None:
        can_truncate = self._backend.can_truncate
        live = max(slot.usable(prompt, can_truncate=can_truncate) for slot in self.slots)
        away = [prefix for prefix in self._all()[len(self.slots) :] if prefix not in tried]
        gains = [
            (prefix.usable(prompt, can_truncate=can_truncate) - live, prefix) for prefix in away
        ]
        for gain, prefix in sorted(gains, key=lambda pair: -pair[0]):
            size = len(prefix.state) if isinstance(prefix, Stored) else getattr(prefix, "size", 0)
            if self._pays(gain, size) and len(prefix.tokens) <= self._backend.size:
                return prefix
        return None

    def _load(self, prefix: Prefix) -> bool:
        backend, whole = self._backend, prefix
        if isinstance(prefix, Saved):
            if not (self._disk and (checked := self._disk.read(prefix))):
                return False
            whole = checked
        elif isinstance(prefix, Stored):
            self.stored.remove(prefix)
        slot = self._free_slot()
        while True:
            if isinstance(prefix, Stored):
                loaded = backend.load(slot.sequence, prefix.state)
            elif isinstance(prefix, Saved) and prefix.path.exists():
                loaded = backend.load_file(slot.sequence, prefix.path)
            else:
                return False  # a sequence that made room for it has taken the file's place
            if loaded:
                break
            backend.trim(slot.sequence, 0)
            if not self.evict():
                if isinstance(prefix, Stored) and self._make_room(len(prefix.state)):
                    self.stored.append(prefix)
                return False
        slot.inherit(whole, len(whole.tokens))
        slot.priority = max(prefix.priority, self._clock)
        self._make_room(0, checkpoints=True)
        return True
