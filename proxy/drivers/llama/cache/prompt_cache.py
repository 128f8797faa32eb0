"""The prompt cache: which tokens have been evaluated, and where their state is.

State lives in three tiers. A `Slot` is a sequence in the context's KV cache, and only a slot can
run. When a slot is evicted, its state is copied to a `RamEntry`, and long prefixes are also written
to a `DiskEntry`. A request gets a slot with the longest prefix of its prompt that any tier has.

Reading ahead gives a conversation a second state, beside that of its last answer. The less likely
of the two is a *spare*, which is evicted before any conversation and never displaces one.
"""

import math
from array import array
from collections.abc import Callable, Iterable

from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.disk import DiskEntry, DiskStore
from proxy.drivers.llama.cache.ram import RamEntry, RamStore
from proxy.drivers.llama.cache.slots import Prefix, Slot, shared_length
from proxy.drivers.llama.image_tokens import has_image

_MIN_DISK_PREFIX = 256
"""Shorter prefixes are not written to disk."""
_IMAGE_WORK = _MIN_DISK_PREFIX
"""Prefill with an image in it counts as this many tokens more, since the image must be encoded."""
_FEW_TOKENS = 8
"""Prefilling this many tokens again is too cheap to be worth avoiding."""
_MIN_READ_AHEAD = 16
"""The request can prefill this many tokens in the pass that it needs anyway."""
_MAX_LOAD_TRIES = 3
_COPY_BYTES_PER_SECOND = 2e9
"""The assumed speed of saving or loading a state."""
_CONTINUED_BONUS = 256
"""A conversation that was continued is kept in preference to this many later one-off requests."""
_SPARE = -(1 << 40)
"""What is added to the priority of a spare, which makes that negative."""


class PromptCache:
    """Owns the slots, and decides what moves between them and the stores in RAM and on disk.

    There is one slot for each sequence of the backend. A prefix's priority is the number of the
    request that last used it, so eviction is least recently used first, apart from
    `_CONTINUED_BONUS` and `_SPARE`. Only the engine thread uses the cache.
    """

    def __init__(
        self,
        backend: Backend,
        ram_limit: int,
        disk: DiskStore | None,
        seconds_per_token: Callable[[], float],
    ) -> None:
        self.slots = [Slot(sequence=index) for index in range(backend.sequences)]
        self._ram = RamStore(backend, ram_limit, self.slots)
        self._backend = backend
        self._disk = disk
        self._seconds_per_token = seconds_per_token
        self._clock = 0
        """Counts the slots that have been acquired."""

    @property
    def ram_bytes(self) -> int:
        """The bytes held outside the context. A checkpoint that prefixes share counts once."""
        return self._ram.size

    def reusable_length(self, prompt: "array[int]") -> int:
        """The most tokens of `prompt` whose state some tier has."""
        return max(self._reusable(prefix, prompt) for prefix in (*self.slots, *self._entries()))

    def longest_match(self, prompt: "array[int]") -> int:
        """How far `prompt` agrees with a cached prefix, even if no checkpoint is there."""
        prefixes = (*self.slots, *self._entries())
        return max(shared_length(prefix.tokens, prompt) for prefix in prefixes)

    def acquire(self, prompt: "array[int]", branch_points: frozenset[int] = frozenset()) -> Slot:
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
        self._take(slot, source, length, self.evict)
        slot.prompt_length, slot.branch_points = len(prompt), branch_points
        slot.priority = self._clock + (_CONTINUED_BONUS if continues else 0)
        return slot

    def acquire_ahead(
        self, prompt: "array[int]", branch_points: frozenset[int], answered: Slot, *, complete: bool
    ) -> Slot | None:
        """A busy slot for reading `prompt` ahead. None if that gains nothing, or there is no room.

        `answered` holds the conversation's last answer, and no request may be running. After a
        `complete` answer that slot becomes the spare, and otherwise the new one does.
        """
        source = max(self.slots, key=lambda s: (self._reusable(s, prompt), s is answered))
        length = self._reusable(source, prompt)
        if len(prompt) - length <= _MIN_READ_AHEAD:
            return None
        priority = answered.priority
        if complete:
            answered.priority, answered.superseded = self._clock + _SPARE, True
        # A spare that has more of the prompt than the answer has is an earlier guess at it.
        slot: Slot | None = source
        if source is answered or source.priority >= 0:
            slot = self._empty_slot()
            if not slot and self._evict_spare(source):
                slot = self._empty_slot()
            if not slot and self._set_aside(answered):
                slot = answered
        if not slot:
            return None
        if slot is not source:
            self.discard(slot)
        self._take(slot, source, length, self._evict_spare)
        slot.prompt_length, slot.branch_points = len(prompt), branch_points
        slot.priority = priority if complete else self._clock + _SPARE
        return slot

    def evict_for_read_ahead(self, answered: Slot | None) -> bool:
        """Evict a spare, or else move the last answer's state to RAM. False if neither can be."""
        if self._evict_spare():
            return True
        if not (answered and self._set_aside(answered)):
            return False
        self.discard(answered)
        return True

    def release(self, slot: Slot) -> None:
        """Make the slot idle, and keep its state for later prompts."""
        slot.busy, slot.unsaved = False, True

    def discard(self, slot: Slot) -> None:
        """Make the slot idle and empty."""
        slot.copy_from(slot, 0)
        slot.busy = slot.unsaved = slot.superseded = False
        slot.acquired_at = 0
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

    def checkpoint(self, slot: Slot, *, reading_ahead: bool = False) -> None:
        """Take a checkpoint at the slot's present length, if the model needs one and RAM allows."""
        if not self._backend.can_truncate and len(slot.tokens) not in slot.checkpoints:
            self._ram.checkpoint(slot, below=0 if reading_ahead else math.inf)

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

    def persist_everything(self) -> None:
        """Write out every conversation that is faster to load than to prefill, however short.

        This is for a model that is unloaded while its clients are at work. It empties the context.
        """
        if not (disk := self._disk):
            return

        def write(slot: Slot) -> None:
            size = self._backend.state_size(slot.sequence)
            if self._is_worth_copying(self._work_beyond(slot, disk.entries), size):
                disk.write(slot.sequence, slot)

        for slot in sorted(self.slots, key=lambda slot: slot.priority):
            if slot.tokens and not slot.superseded:
                write(slot)
        for slot in self.slots:
            self.discard(slot)
        for entry in self._ram.entries:
            if entry.priority >= 0 and self._backend.load(slot.sequence, entry.state):
                slot.copy_from(entry, len(entry.tokens))
                write(slot)
            self.discard(slot)

    def _entries(self) -> list[RamEntry | DiskEntry]:
        """The prefixes outside the context."""
        return [*self._ram.entries, *(self._disk.entries if self._disk else ())]

    def _reusable(self, prefix: Prefix, prompt: "array[int]") -> int:
        return prefix.reusable_length(prompt, can_truncate=self._backend.can_truncate)

    def _is_worth_copying(self, tokens: int, size: int) -> bool:
        """Whether copying `size` bytes takes less time than prefilling `tokens` again."""
        return (
            tokens > _FEW_TOKENS
            and tokens * self._seconds_per_token() > size / _COPY_BYTES_PER_SECOND
        )

    def _empty_slot(self) -> Slot | None:
        return next((slot for slot in self.slots if not slot.tokens and not slot.busy), None)

    def _evict_spare(self, protected: Slot | None = None) -> bool:
        """Like `evict`, which takes spares first, but only if there is one."""
        idle = (s for s in self.slots if s.tokens and not s.busy and s is not protected)
        return any(slot.priority < 0 for slot in idle) and self.evict(protected)

    def _set_aside(self, slot: Slot) -> bool:
        """Copy a slot to RAM, displacing only spares. True if it may now be overwritten."""
        return self._ram.add(slot, below=0) or slot.superseded

    def _free_slot(self, protected: Slot | None = None) -> Slot:
        """An empty slot, by eviction if need be.

        If `protected` is the only idle slot, it is returned with its tokens, after a copy is saved.
        """
        while not (slot := self._empty_slot()):
            if not self.evict(protected):
                assert protected is not None, "no more requests are admitted than there are slots"
                self._swap_out(protected)
                return protected
        return slot

    def _take(self, slot: Slot, source: Slot, length: int, evict: Callable[[], bool]) -> None:
        """Make `slot` busy, with a fork of `source`. If the fork fails, it is left idle and empty."""
        slot.busy, slot.superseded = True, False
        try:
            self._fork(slot, source, length, evict)
        except Exception:
            self.discard(slot)
            raise
        self._clock += 1
        slot.acquired_at = self._clock

    def _fork(self, slot: Slot, source: Slot, length: int, evict: Callable[[], bool]) -> None:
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
            if not evict():
                slot.copy_from(slot, 0)  # no room for the checkpoint, so prefill from the start
                break
        backend.truncate(slot.sequence, slot.positions)

    def _swap_out(self, slot: Slot) -> None:
        """Save a slot's state to RAM and perhaps to disk, unless prefilling it again is faster."""
        size = self._backend.state_size(slot.sequence)
        if not self._is_worth_copying(self._unique_work(slot), size):
            return
        in_ram = self._ram.add(slot, below=slot.priority)
        if slot.priority >= 0:
            # Without a copy in RAM the disk is the last chance, so almost any growth is written.
            self._write_to_disk(slot, _growth_worth_writing(slot) if in_ram else _FEW_TOKENS)

    def _unique_work(self, slot: Slot) -> int:
        """The prefill of what no other slot or entry in RAM could give back."""
        others = (other for other in (*self.slots, *self._ram.entries) if other is not slot)
        return self._work_beyond(slot, others)

    def _work_beyond(self, slot: Slot, holders: Iterable[Prefix]) -> int:
        """The prefill of the slot's tokens beyond the most that one of `holders` can restore."""
        can_truncate = self._backend.can_truncate
        lengths = (
            holder.restorable_length(
                shared_length(holder.tokens, slot.tokens), can_truncate=can_truncate
            )
            for holder in holders
        )
        return _work(slot.tokens[max(lengths, default=0) :])

    def _write_to_disk(self, slot: Slot, min_new_tokens: int) -> None:
        if self._disk and _work(slot.tokens) >= _MIN_DISK_PREFIX and not slot.superseded:
            if self._work_beyond(slot, self._disk.entries) >= min_new_tokens:
                self._disk.write(slot.sequence, slot)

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
        lengths = [(self._reusable(entry, prompt), entry) for entry in entries]
        for length, entry in sorted(lengths, key=lambda pair: -pair[0]):
            if length <= in_context:
                break
            gain = _work(prompt[in_context:length])
            size = len(entry.state) if isinstance(entry, RamEntry) else entry.size
            if self._is_worth_copying(gain, size) and len(entry.tokens) <= self._backend.size:
                return entry
        return None

    def _swap_in(self, entry: RamEntry | DiskEntry) -> bool:
        """Load an entry into an idle slot. One from RAM moves there, while a file stays on disk."""
        prefix: Prefix | None = entry
        if isinstance(entry, RamEntry):
            self._ram.entries.remove(entry)
        else:
            prefix = self._disk.read(entry) if self._disk else None
        if prefix is None:
            return False
        slot = self._free_slot()
        if not self._load_state(slot, entry):
            if isinstance(entry, RamEntry) and self._ram.make_room(len(entry.state)):
                self._ram.entries.append(entry)
            return False
        slot.copy_from(prefix, len(prefix.tokens))
        slot.priority = max(entry.priority, self._clock)
        self._ram.make_room(0, drop_checkpoints=True)  # a file's checkpoints are in RAM now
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


def _work(tokens: "array[int]") -> int:
    """What it takes to prefill these tokens, in tokens of text."""
    return len(tokens) + _IMAGE_WORK * has_image(tokens)


def _growth_worth_writing(slot: Slot) -> int:
    """A file is written whole, and gigabytes after every turn would wear the disk for little gain."""
    return max(_MIN_DISK_PREFIX, len(slot.tokens) // 4)
