"""Which slot a request gets, which slot makes way for it, and when slots are saved."""

import logging
import time
from array import array
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

from proxy.drivers.llama.backend import Backend, Candidates, State, StateSizes
from proxy.drivers.llama.cache.blocks import Match, Part
from proxy.drivers.llama.cache.restoring import FEW_TOKENS, Evict, Restorer, Reuse
from proxy.drivers.llama.cache.saving import Saver
from proxy.drivers.llama.cache.slots import Leaving, Slot, Step, Task, shared_cells, shared_length
from proxy.drivers.llama.cache.store import BlockStore

_log = logging.getLogger(__name__)
_MIN_PREFETCH = 16
"""The request can prefill this many tokens in the pass that it needs anyway."""
_CONTINUED_BONUS = 256
"""A conversation that was continued is kept in preference to this many later one-off requests."""
_SLICE_SECONDS = 0.02
"""How long one request may load or make room, before the others get a pass."""
_POLL_SECONDS = 0.001


class PromptCache:
    """Has one slot for each sequence of the backend, and the store behind them.

    A slot's priority is the number of the request that last used it, so eviction is least recently
    used first, apart from `_CONTINUED_BONUS` and the spares. A prefetch gives a conversation a
    second state, beside that of its last answer, and the less likely of the two is its *spare*.
    """

    def __init__(
        self,
        backend: Backend,
        sizes: StateSizes,
        store: BlockStore,
        seconds_per_token: Callable[[], float],
    ) -> None:
        self.slots = [Slot(index) for index in range(backend.sequences)]
        self.store = store
        self.restorer = Restorer(backend, store, seconds_per_token)
        self._saver = Saver(backend, sizes, store, self.slots)
        self._backend = backend
        self._sizes = sizes
        self._clock = 0
        """Counts the slots that have been acquired."""

    def reusable_length(self, prompt: "array[int]") -> int:
        """How many tokens of `prompt` would need no prefill."""
        return self._find(prompt).length

    def length_in_context(self, prompt: "array[int]") -> int:
        """How far `prompt` agrees with a slot, even if no checkpoint is there."""
        return max(shared_length(slot.tokens, prompt) for slot in self._sources())

    def longest_match(self, prompt: "array[int]") -> int:
        """How far `prompt` agrees with a slot and then the store, even if no checkpoint is there."""
        length = self.length_in_context(prompt)
        parts = self.store.index.match(prompt).parts_from(length)
        return parts[-1].end if parts else length

    def forget_candidates(self) -> None:
        """Have a prompt's last token evaluated again, where only its best successors were kept."""
        for slot in self._sources():
            if slot.logits and isinstance(slot.logits[1], Candidates):
                slot.logits = None

    def acquire(
        self, prompt: "array[int]", branch_points: frozenset[int] = frozenset()
    ) -> Slot | Step:
        """A busy slot, to be given to `restore` next. Or a step, if one is still being freed for it."""
        reuse = self._find(prompt)
        source = reuse.source
        # A prompt that continues the source takes it over. One that branches off earlier, as a new
        # conversation does after the system prompt, gets a copy so that the source survives.
        continues = reuse.shared > 0 and len(source.tokens) - reuse.shared <= FEW_TOKENS
        slot: Slot | Step | None = source
        if source.busy or not continues:
            idle = sorted(self._idle(), key=lambda slot: slot is source and reuse.shared > 0)
            slot = self._free_slot(idle, source, anyway=True)
        assert slot, "no more requests are admitted than there are slots"
        if isinstance(slot, Slot):
            was_continued = self._ends_a_turn(reuse.parts[-1]) if reuse.parts else continues
            slot.priority = self._clock + 1 + _CONTINUED_BONUS * was_continued
            self._take(slot, prompt, branch_points, reuse, partial(self.evict_some, slot))
            slot.busy = True
        return slot

    def acquire_for_prefetch(
        self, prompt: "array[int]", branch_points: frozenset[int], answered: Slot, *, complete: bool
    ) -> Slot | Step | None:
        """Like `acquire`, for a prefetch. None if that gains nothing, or there is no room.

        The slot stays idle. `answered` holds the conversation's last answer. After a `complete` answer
        that slot becomes the spare, and otherwise the new one does.
        """
        reuse = self._find(prompt, answered)
        source, priority = reuse.source, answered.priority
        if len(prompt) - reuse.length <= _MIN_PREFETCH:
            return None
        answered.spare |= complete
        # A spare that has more of the prompt than the answer has is an earlier guess at it.
        slot: Slot | Step | None = source
        if source is answered or not source.spare:
            # Without a spare, it takes the sequence that the next request would have taken.
            idle = [each for each in self._idle() if each.spare or each.priority < priority]
            idle.sort(key=lambda each: (not each.spare, each is source))
            slot = self._free_slot(idle, source, anyway=False)
        if isinstance(slot, Slot):
            slot.priority = priority - (not complete)
            self._take(
                slot, prompt, branch_points, reuse, partial(self.evict_some, slot, only_spares=True)
            )
            slot.spare = not complete
        return slot

    def restore(self, slot: Slot) -> Step | None:
        """Do a slice of what the slot needs before it can run. None once that is done."""
        deadline = time.perf_counter() + _SLICE_SECONDS
        while slot.restoring and (step := next(slot.restoring, None)):
            if step == "waiting" or time.perf_counter() > deadline:
                return step
        slot.restoring = None
        return None

    def release(self, slot: Slot) -> None:
        """Make the slot idle, and keep its state for later prompts."""
        if slot.restoring:
            return self.discard(slot)
        slot.busy = False
        self._saver.begin(slot)

    def discard(self, slot: Slot) -> None:
        """Make the slot idle and empty."""
        slot.copy_from(slot, 0)
        slot.busy = slot.spare = False
        slot.restoring, slot.acquired_at = None, 0
        self._backend.truncate(slot.sequence, 0)

    def clear(self, done: Future[None]) -> None:
        """Running requests keep their slots. `done` gets its result once the files are gone too."""
        for slot in self._idle():
            self.discard(slot)
        self.store.clear(done)

    def checkpoint(self, slot: Slot) -> None:
        """Take a checkpoint at the slot's present length, if the model needs one and RAM allows."""
        if not self._backend.can_truncate and slot.tokens:
            self._saver.checkpoint(slot)

    def evict(self) -> bool:
        """Move one idle sequence out of the context, however long that takes. False if none is."""
        while isinstance(victim := self._victim(self._idle(), anyway=True), str):
            time.sleep(_POLL_SECONDS * (victim == "waiting"))
        if victim:
            self.discard(victim)
        return bool(victim)

    def evict_some(self, protected: Slot, *, only_spares: bool = False) -> Step | None:
        """Do a slice of the work of evicting an idle slot. None if there is none to evict."""
        idle = [s for s in self._idle() if s is not protected and (s.spare or not only_spares)]
        if isinstance(victim := self._victim(idle, anyway=not only_spares), Slot):
            self.discard(victim)
            return "worked"
        return victim

    def is_crowded(self) -> bool:
        """Whether a slot is likely to be evicted soon, and so should not stay unsaved."""
        cells = sum(max(len(slot.tokens), slot.prompt_length * slot.busy) for slot in self.slots)
        return 2 * cells > self._backend.size or all(slot.tokens for slot in self.slots)

    def save(self) -> Step | None:
        """Copy one block to the store, from the most valuable slot first. None if all are saved."""
        self.store.collect()
        for slot in sorted(self._sources(), key=lambda slot: slot.rank, reverse=True):
            has_grown = len(slot.tokens) - slot.saving_to >= self.store.span_size
            if slot.busy and has_grown and not slot.saving:
                self._saver.begin(slot)
            if slot.leaving == "no" and (step := self._save_some(slot)):
                return step
        return None

    def write_out(self, *, closing: bool = False, short_ones: bool = False) -> Task:
        """Have the disk hold all that it takes to go on with each conversation after a restart.

        The conversations in the context come first, the most valuable at their head.
        """
        if not self.store.disk:
            return
        if short_ones:
            self._saver.min_lasting = 0
        slots = [slot for slot in self._sources() if slot.tokens and (closing or not slot.busy)]
        slots.sort(key=lambda slot: slot.rank)
        if closing:
            now = time.time_ns()
            for index, slot in enumerate(slots):  # the last to be used is the last to be deleted
                slot.busy, slot.used = False, now + index * self._backend.size
        for slot in reversed(slots):
            if not (slot.busy or slot.restoring):
                self._saver.begin(slot, whole=True)
                yield from iter(partial(self._save_some, slot), None)
                self._saver.write_needed(again=closing, since=slot.used)
        self._saver.write_needed(again=closing)

    def close(self, *, short_ones: bool = False) -> None:
        """Block until the conversations are on disk."""
        try:
            for step in self.write_out(closing=True, short_ones=short_ones):
                time.sleep(_POLL_SECONDS * (step == "waiting"))
        finally:
            self.store.close()

    def _sources(self, without: Slot | None = None) -> list[Slot]:
        """The slots that hold the whole state of their tokens, or else one that holds nothing."""
        return [s for s in self.slots if not s.restoring and s is not without] or [Slot(0)]

    def _idle(self) -> list[Slot]:
        """Those that hold something, in the order of their eviction."""
        idle = (slot for slot in self.slots if not slot.busy and (slot.tokens or slot.restoring))
        return sorted(idle, key=lambda slot: (not slot.restoring, slot.rank))

    def _find(self, prompt: "array[int]", preferred: Slot | None = None) -> Reuse:
        # Of equal matches, an idle slot needs no copy, and a short one loses least by truncation.
        slots = sorted(self._sources(), key=lambda s: (s is not preferred, s.busy, len(s.tokens)))
        return self.restorer.find(prompt, slots, self.store.index.match(prompt))

    def _ends_a_turn(self, part: Part) -> bool:
        """A block that does not fill its span ends where a turn did."""
        block = part.block
        return len(block.tokens) < self.store.span_size and block.end - part.end <= FEW_TOKENS

    def _free_slot(self, idle: list[Slot], source: Slot, *, anyway: bool) -> Slot | Step | None:
        """An empty slot, if need be by evicting one of `idle`, as `_victim` chooses it.

        If that is `source`, it is returned with its tokens.
        """
        empty = (s for s in self.slots if not (s.tokens or s.busy or s.restoring))
        if slot := next(empty, None):
            return slot
        victim = self._victim(idle, anyway=anyway)
        if isinstance(victim, Slot) and victim is not source:
            self.discard(victim)
        return victim

    def _victim(self, idle: list[Slot], *, anyway: bool) -> Slot | Step | None:
        """The first of `idle` that may be overwritten, or a step if that is still being saved.

        Unless `anyway`, a slot may be overwritten only if the store has kept its state.
        """
        leaving: Leaving = "anyway" if anyway else "if stored"
        for slot in idle:
            if slot.restoring or not (slot.leaving == leaving or self._is_worth_saving(slot)):
                return slot
            if slot.leaving != leaving:
                self._saver.begin(slot, leaving, whole=True)
            if step := self._save_some(slot):
                return step
            if anyway or self._saver.has_all_of(slot):
                return slot
        return None

    def _take(
        self,
        slot: Slot,
        prompt: "array[int]",
        branch_points: frozenset[int],
        reuse: Reuse,
        evict: Evict,
    ) -> None:
        """Begin to restore `slot`. If that fails, it is left idle and empty."""
        try:
            checkpoint = self.restorer.fork(slot, reuse)
        except Exception:
            self.discard(slot)
            raise
        self._clock += 1
        slot.acquired_at, slot.used, slot.spare = self._clock, time.time_ns(), False
        slot.prompt_length, slot.branch_points = len(prompt), branch_points
        slot.restoring = self._restore(slot, prompt, reuse, checkpoint, evict)

    def _restore(
        self, slot: Slot, prompt: "array[int]", reuse: Reuse, checkpoint: State | None, evict: Evict
    ) -> Task:
        if reuse.parts:  # what is evicted to make room must not displace them
            self._saver.use(slot, self.store.index.match(prompt[: reuse.length]))
        # A pass that found no room would hold up all streams while a slot is saved.
        while slot.busy and self._lacks_cells(slot, prompt) and (step := evict()):
            yield step
        yield from self.restorer.load(slot, prompt, reuse, checkpoint, evict)
        slot.saving_to = len(slot.tokens)

    def _lacks_cells(self, slot: Slot, prompt: "array[int]") -> bool:
        others = [each.tokens for each in self.slots if each is not slot]
        taken, wanted = sum(map(len, others)), len(prompt) - len(slot.tokens)
        if not self._sizes.cell or taken + len(prompt) <= self._backend.size:
            return False
        return (
            taken + len(slot.tokens) - shared_cells([*others, slot.tokens]) + wanted
            > self._backend.size
        )

    def _is_worth_saving(self, slot: Slot) -> bool:
        """False if the other slots can give back nearly all of its state."""
        tokens = slot.tokens + array("i", [0])  # as for a prompt that continues it
        checkpoints = self.store.index.match(slot.tokens).checkpoints
        others = self._sources(without=slot)
        kept = self.restorer.find(tokens, others, Match(checkpoints=checkpoints)).length
        size = self._sizes.checkpoint + (len(slot.tokens) - kept) * self._sizes.cell
        return self.restorer.is_worth_copying(slot.tokens[kept:], size)

    def _save_some(self, slot: Slot) -> Step | None:
        """A failure only ends the saving, since no request depends on it."""
        try:
            if slot.saving and (step := next(slot.saving, None)):
                return step
        except Exception:
            _log.exception("the prompt cache could not be saved")
        slot.saving = None
        return None
