"""Continuous batching. Each step is: admit, build one batch, decode, sample."""

import logging
import time
from typing import Literal

from proxy.core.errors import ModelError, ProxyError
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Started
from proxy.drivers.llama.admission import Admission
from proxy.drivers.llama.backend import Backend, Feed, Logits
from proxy.drivers.llama.batching import Batcher, Work
from proxy.drivers.llama.cache import Cache
from proxy.drivers.llama.checkpoints import checkpoint_marks
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.drafts import AcceptanceRates, Drafter
from proxy.drivers.llama.generation import Generation

Drafting = Literal["off", "measured", "full"]

_log = logging.getLogger(__name__)
_DELIVERY_SECONDS = 0.04
"""Waking the event loop takes a core from the model, so tokens that come faster go out together."""
_MAX_STALLS = 8
"""The steps in a row that may go by with no token evaluated and no request ended."""


class Scheduler:
    def __init__(
        self,
        backend: Backend,
        vocabulary: Vocabulary,
        cache: Cache,
        costs: Costs,
        parallel: int,
        drafting: Drafting,
    ) -> None:
        self.waiting: list[Generation] = []
        self.running: list[Generation] = []
        self.drafting = drafting
        self._backend = backend
        self._vocabulary = vocabulary
        self._cache = cache
        self._costs = costs
        self._parallel = min(parallel, backend.sequences, backend.max_outputs)
        self._admission = Admission(backend, cache, self._parallel)
        self._batcher = Batcher(backend, costs, self.fail)
        self._odds = AcceptanceRates()
        self._last_pass = 0.0
        self._stalls = 0

    def step(self) -> None:
        self._stalls += 1
        self.waiting = [generation for generation in self.waiting if not generation.cancelled]
        self._retire()
        self._admit()
        self._retire()
        self._run(self._batcher.build(self.running, full_drafts=self.drafting == "full"))
        self._retire()
        self._check_progress()

    def fail(self, generation: Generation, error: Exception) -> None:
        if not isinstance(error, ProxyError):
            _log.error("a generation failed", exc_info=error)
        self._stalls = 0
        if generation in self.waiting:
            self.waiting.remove(generation)
        try:
            self._leave(generation, keep=False)
        finally:
            generation.deliver(generation.outputs)
            generation.deliver(error)

    def _check_progress(self) -> None:
        """Fail the newest request when nothing moves, so that no client waits for ever."""
        stuck = self.running[-1:] or self.waiting[:1]
        if not stuck:
            self._stalls = 0
        elif self._stalls >= _MAX_STALLS:
            error = ModelError(
                f"the engine made no progress with {len(self.running)} requests running and "
                f"{len(self.waiting)} waiting, and gave up on this one; send it again, or lower "
                "--parallel"
            )
            _log.error("%s", error)
            self.fail(stuck[0], error)

    def _retire(self) -> None:
        now = time.perf_counter()
        for generation in self.running.copy():
            due = now + self._last_pass - generation.delivered_at > _DELIVERY_SECONDS
            if generation.ended or generation.cancelled:
                self._leave(generation, keep=True)
                self._stalls = 0
            if generation.outputs and (due or generation.ended):
                outputs, generation.outputs = generation.outputs, []
                generation.delivered_at = now if generation.passes else 0.0
                generation.deliver(outputs)

    def _leave(self, generation: Generation, *, keep: bool) -> None:
        if generation in self.running:
            self.running.remove(generation)
        if slot := generation.slot:
            generation.slot = None
            self._cache.release(slot) if keep else self._cache.discard(slot)

    def _admit(self) -> None:
        for generation in self.waiting.copy():
            if len(self.running) >= self._parallel:
                return
            if self._admission.awaits_prefix(generation, self.running):
                continue
            if not self._admission.fits(generation, self.running):
                return  # nobody passes it, so a long prompt is never starved
            try:
                self._start(generation)
            except Exception as error:
                self.fail(generation, error)

    def _start(self, generation: Generation) -> None:
        tokens, job, backend = generation.tokens, generation.job, self._backend
        known = self._cache.known(tokens)
        slot = generation.slot = self._cache.acquire(tokens)
        self.waiting.remove(generation)
        self.running.append(generation)
        if not generation.started:
            generation.started = True
            generation.outputs.append(Started(len(slot.tokens), known))
            if not backend.can_truncate:
                generation.checkpoint_positions |= checkpoint_marks(
                    generation, known, backend.batch_size
                )
            # A batch's shape changes logits in their last digits, which would break a seed's promise.
            if (
                self.drafting != "off"
                and backend.can_roll_back
                and not generation.sampler.reproducible
            ):
                generation.drafter = Drafter(self._vocabulary, self._odds, tokens, job.guide)
        if slot.logits and not generation.unread:
            generation.advance([slot.logits[1]], [])

    def _run(self, batch: list[Work]) -> None:
        """One pass. While it has no room, idle sequences leave the context, and then running ones."""
        while batch := [work for work in batch if work.generation.slot]:
            feeds = [work.feed() for work in batch]
            start = time.perf_counter()
            try:
                results = self._backend.decode(feeds)
            except Exception as error:
                return self._isolate(batch, feeds, error)
            if results is not None:
                self._last_pass = time.perf_counter() - start
                return self._complete(batch, feeds, results)
            if not self._cache.evict():
                self._preempt()

    def _complete(self, batch: list[Work], feeds: list[Feed], results: list[list[Logits]]) -> None:
        self._stalls = 0
        size = sum(len(feed.tokens) for feed in feeds)
        self._costs.record(size, self._last_pass, generating=not any(w.prefill for w in batch))
        for work, feed, rows in zip(batch, feeds, results, strict=True):
            try:
                self._record(work, feed, rows)
            except Exception as error:
                self.fail(work.generation, error)

    def _record(self, work: Work, feed: Feed, rows: list[Logits]) -> None:
        generation, slot = work.generation, work.generation.slot
        assert slot
        slot.tokens.extend(feed.tokens[: work.count])
        if len(slot.tokens) in generation.checkpoint_positions and not work.draft:
            self._cache.checkpoint(slot)
        if not rows:
            return
        if not generation.passes:
            slot.logits = (len(slot.tokens), rows[0].copy())
        confirmed = generation.advance(rows, work.draft)
        slot.tokens.extend(work.draft[:confirmed])
        if confirmed < len(work.draft):
            self._backend.trim(slot.sequence, len(slot.tokens))
        if (
            generation.unread
            and generation.tokens[len(slot.tokens)] in generation.job.checkpoint_tokens
        ):
            self._cache.checkpoint(slot)

    def _isolate(self, batch: list[Work], feeds: list[Feed], error: Exception) -> None:
        """After a failed pass, each request repeats its part alone, so only the one at fault fails."""
        if len(batch) == 1:
            return self.fail(batch[0].generation, error)
        for work, feed in zip(batch, feeds, strict=True):
            work.generation.suspect_until = feed.position + work.count
            if self._backend.can_roll_back:
                self._backend.trim(feed.sequence, feed.position)
            else:
                self._requeue(work.generation, keep=False)

    def _preempt(self) -> None:
        """The context is full of running requests: the newest waits, and its state is kept."""
        newest = self.running[-1]
        if len(self.running) == 1:
            return self.fail(newest, ModelError("the context has no room for this request"))
        newest.preempted = True
        self._requeue(newest, keep=True)

    def _requeue(self, generation: Generation, *, keep: bool) -> None:
        self.waiting.insert(0, generation)
        self._leave(generation, keep=keep)
