"""Prefills the start of a conversation's next prompt while its user thinks.

A thinking template drops the old reasoning once the user speaks again, so the next prompt diverges
where the last task began. All of it up to the user's words is known as soon as the answer has ended.
"""

import contextlib
import logging
import time
from array import array
from collections import deque
from dataclasses import dataclass, field

from proxy.drivers import ReadAhead
from proxy.drivers.llama.backend import Backend, Feed
from proxy.drivers.llama.cache.checkpoints import checkpoint_positions
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.slots import Slot, shared_length
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.vision import PromptImages, Vision

_log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Reading:
    """One conversation's reading. It has a prompt and a slot from its first step on."""

    answer: ReadAhead
    tokens_left: int
    prompt: "array[int]" = field(default_factory=lambda: array("i"))
    images: PromptImages = field(default_factory=lambda: PromptImages(array("i"), ()))
    checkpoint_positions: set[int] = field(default_factory=set)
    diverged_at: int = 0
    """How far the prompt agreed with a cached one when the reading began."""
    slot: Slot | None = None
    acquired_at: int = 0
    """The slot's own value. Once the two differ, a request has taken the slot, or evicted it."""


class Reader:
    """Owns the readings that are not finished, and runs the newest, one pass at a time.

    The engine thread calls `step`, and only while no request runs or waits. Between steps a
    reading's slot is idle like any other, so a request finds in it whatever has been read so far.
    Any thread may call `add` and look at the two counts.
    """

    def __init__(
        self,
        backend: Backend,
        cache: PromptCache,
        costs: Costs,
        stops: frozenset[int],
        vision: Vision | None = None,
    ) -> None:
        self.tokens_read = 0
        self._backend = backend
        self._cache = cache
        self._costs = costs
        self._stops = stops
        self._vision = vision
        # No more conversations than this can be in the context, and only those are read ahead.
        self._readings: deque[_Reading] = deque(maxlen=backend.sequences)

    @property
    def tokens_pending(self) -> int:
        """Until a reading has begun, it counts with the length of its conversation."""
        return sum(reading.tokens_left for reading in self._readings.copy())

    def add(self, answer: ReadAhead) -> None:
        self._readings.append(_Reading(answer, len(answer.tokens)))

    def step(self) -> bool:
        """Run at most one pass. False if nothing was left to read. A failure only ends a reading."""
        if not self._readings:
            return False
        reading, goes_on = self._readings[-1], False
        try:
            if not (slot := reading.slot):
                goes_on = self._begin(reading)
            elif self._is_still_wanted(reading, slot):
                goes_on = self._prefill(reading, slot)
        except Exception:
            _log.exception("reading ahead failed")
        if not goes_on:
            with contextlib.suppress(ValueError):  # newer ones may have pushed it out meanwhile
                self._readings.remove(reading)
        return True

    def _begin(self, reading: _Reading) -> bool:
        """Render the prompt and get a slot. False if there is nothing to read, or no room."""
        backend, answered = self._backend, self._slot_of(reading.answer)
        job = answered and reading.answer.next_job()
        if not (answered and job and len(job.tokens) < backend.size):
            return False
        reading.prompt = array("i", job.tokens)
        reading.images = PromptImages(reading.prompt, job.images)
        reading.diverged_at = self._cache.longest_match(reading.prompt)
        slot = self._cache.acquire_ahead(
            reading.prompt, job.branch_points, answered, complete=reading.answer.complete
        )
        if not slot:
            return False
        self._cache.release(slot)
        reading.slot, reading.acquired_at = slot, slot.acquired_at
        reading.tokens_left = len(job.tokens) - len(slot.tokens)
        if not backend.can_truncate:
            stops = self._stops | job.stops
            reading.checkpoint_positions = checkpoint_positions(job, stops, 0, backend.batch_size)
        return True

    def _is_still_wanted(self, reading: _Reading, slot: Slot) -> bool:
        """False once a request or a later reading has taken the slot, or has got further than it."""
        is_ours = slot.acquired_at == reading.acquired_at
        furthest = max(len(slot.tokens), reading.diverged_at)
        return is_ours and self._cache.longest_match(reading.prompt) <= furthest

    def _prefill(self, reading: _Reading, slot: Slot) -> bool:
        """Evaluate one chunk. False if it was the last, or found no room."""
        start = len(slot.tokens)
        if self._vision and reading.images.is_next(start):
            if reading.images.encode(self._vision, start):
                return True
        feed = self._next_feed(reading, slot)
        slot.busy = True
        try:
            if has_room := self._decode(feed, reading.answer):
                slot.extend(feed, len(feed.tokens))
                self.tokens_read += len(feed.tokens)
                reading.tokens_left -= len(feed.tokens)
                if len(slot.tokens) in reading.checkpoint_positions:
                    self._cache.checkpoint(slot, reading_ahead=True)
        except Exception:
            self._cache.discard(slot)
            raise
        self._cache.release(slot)
        return has_room and reading.tokens_left > 0

    def _next_feed(self, reading: _Reading, slot: Slot) -> Feed:
        start, images = len(slot.tokens), reading.images
        size = min(
            self._costs.chunk_size(reading.tokens_left, alone=True), self._backend.batch_size
        )
        if images.is_next(start):
            return images.feed(slot, size)
        ahead = (position for position in reading.checkpoint_positions if position > start)
        end = min([start + size, start + images.text_ahead(start), *ahead])
        return Feed(slot.sequence, start, reading.prompt[start:end].tolist(), 0, lag=slot.lag)

    def _decode(self, feed: Feed, answer: ReadAhead) -> bool:
        """False if the context has no room that another conversation would not pay for."""
        while True:
            began = time.perf_counter()
            if self._backend.decode([feed]) is not None:
                self._costs.record(len(feed.tokens), time.perf_counter() - began, has_prefill=True)
                return True
            if not self._cache.evict_for_read_ahead(self._slot_of(answer)):
                return False

    def _slot_of(self, answer: ReadAhead) -> Slot | None:
        """The slot that generated the answer, unless it has been evicted or continued since."""
        tokens = array("i", answer.tokens)
        shared = {slot: shared_length(slot.tokens, tokens) for slot in self._cache.slots}
        # A turn that was steered had several jobs, each with a prompt that ends within the answer.
        own = (
            slot
            for slot, length in shared.items()
            if not slot.busy and answer.prompt_length <= slot.prompt_length <= length
        )
        return max(own, key=lambda slot: shared[slot], default=None)
