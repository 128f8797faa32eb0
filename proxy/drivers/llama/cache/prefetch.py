"""Prefills the start of a conversation's next prompt while its user thinks.

A thinking template drops the old reasoning once the user speaks again, so the next prompt diverges
where the last task began. All of it up to the user's words is known as soon as the answer has ended.
"""

import contextlib
import logging
import time
from array import array
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Executor
from dataclasses import dataclass, field
from datetime import date

from proxy.drivers import Job, Prefetch
from proxy.drivers.llama.backend import Backend, Feed, PassAbortedError, decode_unless
from proxy.drivers.llama.cache.checkpoints import checkpoint_positions
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.slots import Slot, Step, Task, salted, shared_length
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.vision.encoding import PromptImages, Vision

_log = logging.getLogger(__name__)
_IDLE_SECONDS, _IDLE_SECONDS_IF_CUT = 0.1, 0.5
"""How long no request must have run. A client that has a cut answer continued asks at once."""


@dataclass(eq=False)
class _PrefetchTask:
    """What is left to prefetch of one conversation."""

    answer: Prefetch
    tokens_left: int
    steps: Task = field(init=False)

    @property
    def idle_seconds(self) -> float:
        return _IDLE_SECONDS if self.answer.complete else _IDLE_SECONDS_IF_CUT


class Prefetcher:
    """Keeps the prefetches that are not finished, and runs the newest, one pass at a time.

    The engine calls `step` only while no request runs or waits. Between steps a prefetch's slot is
    idle like any other, so a request finds in it whatever has been prefilled so far. Any thread may
    call `add` and look at the two counts. Prompts are rendered by `renderer`, and `wake` is called
    when one is ready. A pass is aborted as soon as `has_request` holds. Where the backend cannot do
    that, passes are kept short.
    """

    def __init__(
        self,
        backend: Backend,
        cache: PromptCache,
        costs: Costs,
        stops: frozenset[int],
        renderer: Executor,
        vision: Vision | None = None,
        wake: Callable[[], None] = lambda: None,
        has_request: Callable[[], bool] = lambda: False,
    ) -> None:
        self.tokens_done = 0
        self._backend = backend
        self._cache = cache
        self._costs = costs
        self._stops = stops
        self._renderer = renderer
        self._vision = vision
        self._wake = wake
        self._has_request = has_request
        # No more conversations than this can be in the context, and only those are prefetched.
        self._tasks: deque[_PrefetchTask] = deque(maxlen=backend.sequences)
        self._dated: deque[Prefetch] = deque(maxlen=backend.sequences)
        self._day = date.today()

    @property
    def tokens_pending(self) -> int:
        """Until a task has begun, it counts with the length of its conversation."""
        return sum(task.tokens_left for task in self._tasks.copy())

    @property
    def idle_seconds(self) -> float | None:
        """How long the engine should have been idle before the next step. None if there is none."""
        return self._tasks[-1].idle_seconds if self._tasks else None

    def add(self, answer: Prefetch) -> None:
        self._begin(answer)
        if answer.dated:
            self._dated.append(answer)

    def follow_date(self) -> bool:
        """On a new day, prefetch the longest open conversation with a date. False if none has one."""
        if self._day != (today := date.today()):
            self._day = today
            still_open = filter(self._slot_of, self._dated.copy())
            if longest := max(still_open, key=lambda answer: len(answer.tokens), default=None):
                self._begin(longest)
        return bool(self._dated)

    def clear(self) -> None:
        self._tasks.clear()
        self._dated.clear()

    def step(self) -> Step | None:
        """Run at most one pass. None if nothing was left to do. A failure only ends its task."""
        if not self._tasks:
            return None
        task = self._tasks[-1]
        try:
            if step := next(task.steps, None):
                return step
        except Exception:
            _log.exception("reading ahead failed")
        with contextlib.suppress(ValueError):  # newer ones may have pushed it out meanwhile
            self._tasks.remove(task)
        return "worked"

    def _begin(self, answer: Prefetch) -> None:
        task = _PrefetchTask(answer, len(answer.tokens))
        task.steps = self._run(task)
        self._tasks.append(task)

    def _run(self, task: _PrefetchTask) -> Task:
        cache, answer = self._cache, task.answer
        job = yield from self._render(answer)
        if not job or len(job.tokens) >= self._backend.size:
            return
        prompt = salted(job.tokens, answer.cache_salt)
        diverged_at = cache.longest_match(prompt)
        if not (slot := (yield from self._acquire(answer, prompt, job))):
            return
        acquired_at = slot.acquired_at
        try:
            for step in self._prefill(task, slot, prompt, job):
                yield step
                if slot.acquired_at != acquired_at:
                    return  # a request has taken the slot, or evicted it
                if cache.length_in_context(prompt) > max(len(slot.tokens), diverged_at):
                    break  # a request or a later prefetch has got further
        except Exception:
            cache.discard(slot)
            raise
        cache.release(slot)

    def _render(self, answer: Prefetch) -> Generator[Step, None, Job | None]:
        if not self._slot_of(answer):
            return None
        rendering = self._renderer.submit(answer.next_job)
        rendering.add_done_callback(lambda _: self._wake())
        while not rendering.done():
            yield "waiting"
        return rendering.result()

    def _acquire(
        self, answer: Prefetch, prompt: "array[int]", job: Job
    ) -> Generator[Step, None, Slot | None]:
        """None if the conversation has gone on, or there is nothing to prefetch, or no room."""
        while answered := self._slot_of(answer):
            slot = self._cache.acquire_for_prefetch(
                prompt, job.branch_points, answered, complete=answer.complete
            )
            if not isinstance(slot, str):
                return slot
            yield slot
        return None

    def _prefill(self, task: _PrefetchTask, slot: Slot, prompt: "array[int]", job: Job) -> Task:
        """It ends early if the context has no room that a conversation would not pay for."""
        backend, cache, costs = self._backend, self._cache, self._costs
        while step := cache.restore(slot):
            yield step
        images, checkpoints = PromptImages(prompt, job.images), set()
        if not backend.can_truncate:
            checkpoints = checkpoint_positions(job, self._stops | job.stops, backend.batch_size)
        size = costs.background_chunk_size()
        while (start := len(slot.tokens)) < len(prompt):
            task.tokens_left = len(prompt) - start
            yield "worked"
            if self._vision and images.is_next(start) and images.encode(self._vision, start):
                continue
            if backend.can_abort:
                size = costs.prefill.chunk_size(task.tokens_left, alone=True)
            size = min(size, backend.batch_size)
            if images.is_next(start):
                feed = images.feed(slot, size)
            else:
                ahead = (position for position in checkpoints if position > start)
                end = min([start + size, start + images.text_ahead(start), *ahead])
                feed = Feed(slot.sequence, start, prompt[start:end].tolist(), 0, lag=slot.lag)
            began = time.perf_counter()
            try:
                if backend.can_abort and not feed.image:
                    results = decode_unless(self._has_request, backend, feed)
                else:
                    results = backend.decode([feed])
            except PassAbortedError:
                continue
            if results is None:
                if not (step := cache.evict_some(slot, only_spares=True)):
                    return
                yield step
                continue
            seconds = time.perf_counter() - began
            if backend.can_abort:
                costs.record(len(feed.tokens), seconds, has_prefill=True)
            elif len(feed.tokens) == size:
                size = costs.background_chunk_size((size, seconds))
            slot.extend(feed, len(feed.tokens))
            self.tokens_done += len(feed.tokens)
            if len(slot.tokens) in checkpoints:
                cache.checkpoint(slot)

    def _slot_of(self, answer: Prefetch) -> Slot | None:
        """The slot that generated the answer, unless it has been evicted or continued since."""
        tokens = salted(answer.tokens, answer.cache_salt)
        shared = {slot: shared_length(slot.tokens, tokens) for slot in self._cache.slots}
        # A turn that was steered had several jobs, each with a prompt that ends within the answer.
        own = (
            slot
            for slot, length in shared.items()
            if not (slot.busy or slot.restoring)
            and answer.prompt_length <= slot.prompt_length <= length
        )
        return max(own, key=lambda slot: shared[slot], default=None)
