"""The prompt cache: which tokens have been evaluated, and where their state is.

State lives in three tiers. A `Slot` is a sequence in the context's KV cache, and only a slot can
run. When a slot is evicted, its state is copied to a `RamEntry`, and long prefixes are also written
to a `DiskEntry`. A request gets a slot with the longest prefix of its prompt that any tier has.
"""

import contextlib
from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.disk import DiskEntry, DiskStore
from proxy.drivers.llama.prefixes import Prefix, shared_length

_MIN_DISK_PREFIX = 256
"""Shorter prefixes are not written to disk."""
_MAX_CHECKPOINTS = 8
"""For each slot."""
_MAX_RAM_ENTRIES = 256
"""Each lookup compares the prompt with every entry, so their number is bounded too."""
_FEW_TOKENS = 8
"""Prefilling this many tokens again is too cheap to be worth avoiding."""
_MAX_LOAD_TRIES = 3
_COPY_BYTES_PER_SECOND = 2e9
"""The assumed speed of saving or loading a state."""
_CONTINUED_BONUS = 256
"""A conversation that was continued is kept in preference to this many later one-off requests."""


@dataclass(eq=False)
class Slot(Prefix):
    """One sequence of the context. Between steps it holds the state of exactly `tokens`.

    While it is `busy`, a running request owns it, the scheduler extends `tokens` after each pass,
    and it cannot be evicted. An idle slot keeps its tokens for the next prompt that shares them.
    """

    sequence: int = 0
    busy: bool = False
    unsaved: bool = False
    """Whether a request has used it since `PromptCache.persist` last considered it."""


@dataclass(eq=False)
class RamEntry(Prefix):
    """The whole state of an evicted slot."""

    state: bytearray = field(default_factory=bytearray)


class PromptCache:
    """Owns the slots and the entries in RAM, and decides what goes to the disk store.

    There is one slot for each sequence of the backend. The entries in RAM and all checkpoints
    together stay within `ram_limit` bytes. A prefix's priority is the number of the request that
    last used it, so eviction is least recently used first, apart from `_CONTINUED_BONUS`. Only the
    engine thread uses the cache.
    """

    def __init__(
        self,
        backend: Backend,
        ram_limit: int,
        disk: DiskStore | None,
        seconds_per_token: Callable[[], float],
    ) -> None:
        self.slots = [Slot(sequence=index) for index in range(backend.sequences)]
        self._ram_entries: list[RamEntry] = []
        self._backend = backend
        self._ram_limit = ram_limit
        self._disk = disk
        self._seconds_per_token = seconds_per_token
        self._clock = 0
        """Counts the slots that have been acquired."""

    @property
    def ram_bytes(self) -> int:
        """The bytes held outside the context. A checkpoint that prefixes share counts once."""
        prefixes = [*self.slots, *self._ram_entries]
        checkpoints = {id(s): len(s) for prefix in prefixes for s in prefix.checkpoints.values()}
        return sum(checkpoints.values()) + sum(len(entry.state) for entry in self._ram_entries)

    def reusable_length(self, prompt: "array[int]") -> int:
        """The most tokens of `prompt` whose state some tier has."""
        return max(self._reusable(prefix, prompt) for prefix in (*self.slots, *self._entries()))

    def longest_match(self, prompt: "array[int]") -> int:
        """How far `prompt` agrees with a cached prefix, even if no checkpoint is there."""
        prefixes = (*self.slots, *self._entries())
        return max(shared_length(prefix.tokens, prompt) for prefix in prefixes)

    def acquire(self, prompt: "array[int]") -> Slot:
        """A busy slot that holds as much of `prompt` as can be had, and nothing else."""
        self._load_best_entry(prompt)
        # Of equal matches, an idle slot needs no copy, and a short one loses least by truncation.
        source = max(
            self.slots, key=lambda s: (self._reusable(s, prompt), not s.busy, -len(s.tokens))
        )
        length = self._reusable(source, prompt)
        # A prompt that continues the source takes it over. One that branches off earlier, as a new
        # conversation does after the system prompt, gets a copy so that the source survives.
        continues = length > 0 and len(source.tokens) - length <= _FEW_TOKENS
        slot = source
        if source.busy or not continues:
            slot = self._free_slot(protected=source if length else None)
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
        """Make the slot idle, and keep its state for later prompts."""
        slot.busy, slot.unsaved = False, True

    def discard(self, slot: Slot) -> None:
        """Make the slot idle and empty."""
        slot.copy_from(slot, 0)
        slot.busy = slot.unsaved = False
        self._backend.truncate(slot.sequence, 0)

    def evict(self, protected: Slot | None = None) -> bool:
        """Move one idle sequence, other than `protected`, out of the context. False if none is."""
        idle = [s for s in self.slots if s.tokens and not s.busy and s is not protected]
        if not idle:
            return False
        slot = min(idle, key=lambda slot: slot.priority)
        try:
            self._swap_out(slot)
        finally:
            self.discard(slot)
        return True

    def checkpoint(self, slot: Slot) -> None:
        """Take a checkpoint at the slot's present length, if the model needs one and RAM allows."""
        checkpoints = slot.checkpoints
        if self._backend.can_truncate or len(slot.tokens) in checkpoints:
            return
        if len(checkpoints) >= _MAX_CHECKPOINTS:
            del checkpoints[_least_useful(sorted(checkpoints))]
        size = self._backend.state_size(slot.sequence, partial=True)
        if self._make_room(size, drop_checkpoints=True):
            with contextlib.suppress(MemoryError):
                checkpoints[len(slot.tokens)] = self._backend.save(slot.sequence, partial=True)

    def persist(self, *, closing: bool = False) -> bool:
        """Write one idle slot to disk if it has grown enough. False when none was left to consider.

        It is one at a time so that a new request need not wait for all. With `closing`, every slot
        is considered, and much less growth is enough.
        """
        slot = next((s for s in self.slots if not s.busy and s.unsaved), None)
        if closing:
            # The most valuable go last, since a full folder drops its oldest files.
            for each in sorted(self.slots, key=lambda slot: slot.priority):
                self._write_to_disk(each, 4 * _FEW_TOKENS)
        elif slot:
            slot.unsaved = False
            self._write_to_disk(slot, _growth_worth_writing(slot))
        return slot is not None

    def _entries(self) -> list[RamEntry | DiskEntry]:
        """The prefixes outside the context."""
        return [*self._ram_entries, *(self._disk.entries if self._disk else ())]

    def _reusable(self, prefix: Prefix, prompt: "array[int]") -> int:
        return prefix.reusable_length(prompt, can_truncate=self._backend.can_truncate)

    def _is_worth_copying(self, tokens: int, size: int) -> bool:
        """Whether copying `size` bytes takes less time than prefilling `tokens` again."""
        return (
            tokens > _FEW_TOKENS
            and tokens * self._seconds_per_token() > size / _COPY_BYTES_PER_SECOND
        )

    def _free_slot(self, protected: Slot | None = None) -> Slot:
        """An empty slot, by eviction if need be.

        If `protected` is the only idle slot, it is returned with its tokens, after a copy is saved.
        """
        while not (slot := next((s for s in self.slots if not s.tokens and not s.busy), None)):
            if not self.evict(protected):
                assert protected is not None, "no more requests are admitted than there are slots"
                self._swap_out(protected)
                return protected
        return slot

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
        slot.copy_from(source, length)  # before the loop, which may evict the source
        while checkpoint is not None and not backend.load(slot.sequence, checkpoint, partial=True):
            if not self.evict():
                slot.copy_from(slot, 0)  # no room for the checkpoint, so prefill from the start
                break
        backend.truncate(slot.sequence, len(slot.tokens))

    def _swap_out(self, slot: Slot) -> None:
        """Save a slot's state to RAM and perhaps to disk, unless prefilling it again is faster."""
        size = self._backend.state_size(slot.sequence)
        if not self._is_worth_copying(self._unique_length(slot), size):
            return
        self._ram_entries = [entry for entry in self._ram_entries if not entry.is_prefix_of(slot)]
        state = None
        if self._make_room(size, below=slot.priority):
            with contextlib.suppress(MemoryError):
                state = self._backend.save(slot.sequence)
        if state:
            entry = RamEntry(slot.tokens, slot.checkpoints, priority=slot.priority, state=state)
            self._ram_entries.append(entry)
        # Without a copy in RAM the disk is the last chance, so almost any growth is written.
        self._write_to_disk(slot, _growth_worth_writing(slot) if state else _FEW_TOKENS)

    def _unique_length(self, slot: Slot) -> int:
        """How many of the slot's tokens no other slot or entry in RAM could give back."""
        others = (other for other in (*self.slots, *self._ram_entries) if other is not slot)
        return self._length_beyond(slot, others)

    def _length_beyond(self, slot: Slot, holders: Iterable[Prefix]) -> int:
        """How many of the slot's tokens lie beyond the most that one of `holders` can restore."""
        can_truncate = self._backend.can_truncate
        lengths = (
            holder.restorable_length(
                shared_length(holder.tokens, slot.tokens), can_truncate=can_truncate
            )
            for holder in holders
        )
        return len(slot.tokens) - max(lengths, default=0)

    def _write_to_disk(self, slot: Slot, min_new_tokens: int) -> None:
        if self._disk and len(slot.tokens) >= _MIN_DISK_PREFIX:
            if self._length_beyond(slot, self._disk.entries) >= min_new_tokens:
                self._disk.write(slot.sequence, slot)

    def _make_room(
        self, size: int, *, below: float = float("inf"), drop_checkpoints: bool = False
    ) -> bool:
        """Free RAM until `size` more bytes are within the limit. False if that cannot be done.

        Entries with a priority under `below` go first. With `drop_checkpoints`, the slots' earliest
        checkpoints go next, those of idle slots before those of busy ones.
        """
        if size > self._ram_limit:
            return False
        while self.ram_bytes + size > self._ram_limit or len(self._ram_entries) >= _MAX_RAM_ENTRIES:
            entries = [entry for entry in self._ram_entries if entry.priority < below]
            slots = [slot for slot in self.slots if slot.checkpoints] if drop_checkpoints else []
            if entries:
                self._ram_entries.remove(min(entries, key=lambda entry: entry.priority))
            elif slots:
                checkpoints = min(slots, key=lambda slot: (slot.busy, slot.priority)).checkpoints
                del checkpoints[min(checkpoints)]
            else:
                return False
        return True

    def _load_best_entry(self, prompt: "array[int]") -> None:
        """If RAM or the disk has more of `prompt` than the context does, load that into a slot."""
        tried: list[Prefix] = []
        # A load that fails may have evicted sequences and replaced files, so each choice is new.
        while len(tried) < _MAX_LOAD_TRIES and (entry := self._best_entry(prompt, tried)):
            if self._swap_in(entry):
                return
            tried.append(entry)

    def _best_entry(self, prompt: "array[int]", tried: list[Prefix]) -> RamEntry | DiskEntry | None:
        """The entry that saves the most prefill, of those that fit and are worth loading."""
        in_context = max(self._reusable(slot, prompt) for slot in self.slots)
        entries = [entry for entry in self._entries() if entry not in tried]
        gains = [(self._reusable(entry, prompt) - in_context, entry) for entry in entries]
        for gain, entry in sorted(gains, key=lambda pair: -pair[0]):
            size = len(entry.state) if isinstance(entry, RamEntry) else entry.size
            if self._is_worth_copying(gain, size) and len(entry.tokens) <= self._backend.size:
                return entry
        return None

    def _swap_in(self, entry: RamEntry | DiskEntry) -> bool:
        """Load an entry into an idle slot. One from RAM moves there, while a file stays on disk."""
        prefix: Prefix | None = entry
        if isinstance(entry, RamEntry):
            self._ram_entries.remove(entry)
        else:
            prefix = self._disk.read(entry) if self._disk else None
        if prefix is None:
            return False
        slot = self._free_slot()
        if not self._load_state(slot, entry):
            if isinstance(entry, RamEntry) and self._make_room(len(entry.state)):
                self._ram_entries.append(entry)
            return False
        slot.copy_from(prefix, len(prefix.tokens))
        slot.priority = max(entry.priority, self._clock)
        self._make_room(0, drop_checkpoints=True)  # a file's checkpoints are in RAM now
        return True

    def _load_state(self, slot: Slot, entry: RamEntry | DiskEntry) -> bool:
        """Evict idle sequences until the entry's state fits into the context."""
        backend = self._backend
        while True:
            if isinstance(entry, RamEntry):
                loaded = backend.load(slot.sequence, entry.state)
            elif entry.path.exists():
                loaded = backend.load_file(slot.sequence, entry.path)
            else:
                return False  # an evicted sequence was written to disk, and pushed this file out
            if loaded:
                return True
            backend.truncate(slot.sequence, 0)
            if not self.evict():
                return False


def _least_useful(positions: list[int]) -> int:
    """The checkpoint whose loss leaves the smallest gap. The first and the last two always stay."""
    candidates = range(1, len(positions) - 2)
    return positions[min(candidates, key=lambda i: positions[i + 1] - positions[i - 1])]


def _growth_worth_writing(slot: Slot) -> int:
    """A file is written whole, and gigabytes after every turn would wear the disk for little gain."""
    return max(_MIN_DISK_PREFIX, len(slot.tokens) // 4)
