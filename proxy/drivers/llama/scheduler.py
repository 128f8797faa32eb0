"""Continuous batching. Each step admits requests, builds one batch, runs it, and samples."""

import logging
import time
from collections.abc import Callable, Sequence
from typing import Literal

from proxy.core.errors import ModelError, ProxyError
from proxy.drivers import JobProgress, Started
from proxy.drivers.llama.backend import Backend, Feed, PassAbortedError, Row, decode_unless
from proxy.drivers.llama.batching import Batcher, BatchItem
from proxy.drivers.llama.cache.checkpoints import checkpoint_positions, those_that_pay
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.slots import (
    MIN_SHARED_PREFIX,
    Slot,
    Step,
    shared_cells,
    shared_length,
)
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.device import DeviceSampling
from proxy.drivers.llama.speculative.proposer import Proposer
from proxy.drivers.llama.vision.encoding import Vision
from proxy.drivers.llama.vision.image_tokens import before_chunk

Drafting = Literal["off", "measured", "full"]
"""How long drafts are: none, as long as measured costs say pays, or as long as possible."""

_log = logging.getLogger(__name__)
_DELIVERY_SECONDS = 0.04
"""Waking the event loop takes a core from the model, so tokens that come faster go out together."""
_MAX_STALLS = 8
"""The steps in a row that may go by with no token evaluated and no request ended."""
_SAVING_SHARE = 0.05
"""While requests run, copying state to the store takes at most this share of their passes' time."""
_OUTPUT_RESERVE = 256
"""The cells set aside for each request's output. Preemption deals with answers that need more."""


class Scheduler:
    """Moves the engine's requests between `waiting` and `running`.

    A running request holds a slot of the cache, and a waiting one holds none. `waiting` is in order
    of arrival, except that a request that loses its slot goes back to the front. `running` is in
    order of admission, so its last is the one to preempt.
    """

    def __init__(
        self,
        backend: Backend,
        cache: PromptCache,
        costs: Costs,
        parallel: int,
        drafting: Drafting,
        proposers: Sequence[Proposer],
        vision: Vision | None = None,
        has_request: Callable[[], bool] = lambda: False,
        device_sampling: DeviceSampling | None = None,
    ) -> None:
        """`has_request` says whether one has arrived that is not yet in `waiting`."""
        self.waiting: list[Generation] = []
        self.running: list[Generation] = []
        self.drafting = drafting
        self.proposers = list(proposers)
        self.device_sampling = device_sampling
        self._backend = backend
        self._cache = cache
        self._vision = vision
        self._has_request = has_request
        self._costs = costs
        self._parallel = min(parallel, backend.sequences, backend.max_outputs)
        self._batcher = Batcher(backend, costs, self.proposers, self.fail)
        self._last_pass_seconds = 0.0
        self._stalls = 0
        self._saving_seconds = 0.0
        """The time that saving may still take. It is negative after a slice that took more."""

    def step(self) -> Step:
        """It is "waiting" if no request can go on until a thread of the store has finished."""
        self._stalls += 1
        self.waiting = [generation for generation in self.waiting if not generation.cancelled]
        self._retire_and_deliver()  # frees the slots of cancelled requests for those that wait
        restoring = [self._restore(each) for each in self.running.copy() if each.is_restoring]
        steps = [step for step in (*restoring, *self._admit()) if step]
        self._retire_and_deliver()  # a prompt that was cached whole may have ended without a pass
        ready = [generation for generation in self.running if not generation.is_restoring]
        self._run(self._build(ready, others_wait=bool(steps)))
        ready = [generation for generation in ready if generation.slot]
        if self._vision and (generation := self._batcher.next_with_image(ready)):
            self._retire_and_deliver(everything=True)
            self._advance_image(generation, self._vision, ready)
        self._retire_and_deliver()
        if steps:
            self._stalls = 0  # the cache has its own limits on waiting
        self._check_progress()
        if ready and self.running:
            self._save_beside_requests()
        return "waiting" if steps and not ready and "worked" not in steps else "worked"

    def fail(self, generation: Generation, error: Exception) -> None:
        """End one request with an error. Its state is dropped, since it may be damaged."""
        if not isinstance(error, ProxyError):
            _log.error("a generation failed", exc_info=error)
        self._stalls = 0
        if generation in self.waiting:
            self.waiting.remove(generation)
        try:
            self._release_slot(generation, keep_state=False)
        finally:
            generation.flush()
            generation.deliver(error)

    def _check_progress(self) -> None:
        """When nothing moves, fail one request, so that no client waits for ever.

        That is the newest running request, or else the one that holds up the queue.
        """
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

    def _build(self, ready: list[Generation], *, others_wait: bool) -> list[BatchItem]:
        full_drafts = self.drafting == "full"
        batch = self._batcher.build(ready, full_drafts=full_drafts, others_wait=others_wait)
        is_alone = batch and len(self.running) == 1 and not self.waiting
        if is_alone and self._backend.can_abort:
            if batch[0].prefill and not batch[0].generation.was_aborted:
                self._batcher.lengthen(batch[0])
        return batch

    def _save_beside_requests(self) -> None:
        """A request that has no token yet is spared, unless an eviction is near."""
        if all(each.passes > 1 for each in self.running) or self._cache.is_crowded():
            earned = self._last_pass_seconds * _SAVING_SHARE
            self._saving_seconds = min(self._saving_seconds, 0) + earned
            while self._saving_seconds > 0:
                began = time.perf_counter()
                if self._cache.save() != "worked":
                    break
                self._saving_seconds -= time.perf_counter() - began

    def _advance_image(
        self, generation: Generation, vision: Vision, ready: list[Generation]
    ) -> None:
        """One step of encoding a chunk, or else one pass of it. Other requests get a pass in between."""
        if not generation.slot:
            return  # it was cancelled just now
        try:
            was_encoding = generation.images.encode(vision, generation.evaluated)
        except Exception as error:
            self.fail(generation, error)
            return
        if was_encoding:
            self._stalls = 0
        else:
            self._run([self._batcher.build_image(generation, ready)])

    def _retire_and_deliver(self, *, everything: bool = False) -> None:
        """Remove finished requests, and send the outputs that cannot wait: the first and the last."""
        for generation in self.running.copy():
            if generation.ended or generation.cancelled:
                self._release_slot(generation, keep_state=True)
                self._stalls = 0
            if generation.outputs and (everything or generation.ended or generation.passes <= 1):
                generation.flush()

    def _deliver_streams(self) -> None:
        """Send what is due just as a pass begins, so that it is parsed and written during the pass.

        At any other time the event loop would take the GIL, while the model has nothing to do.
        """
        due = time.perf_counter() + self._last_pass_seconds - _DELIVERY_SECONDS
        for generation in self.running:
            if generation.outputs and generation.delivered_at < due:
                generation.flush()

    def _release_slot(self, generation: Generation, *, keep_state: bool) -> None:
        if generation in self.running:
            self.running.remove(generation)
        if slot := generation.slot:
            generation.slot = None
            if keep_state:
                self._cache.release(slot)
            else:
                self._cache.discard(slot)

    def _admit(self) -> list[Step | None]:
        """Give slots to waiting requests. Returns a step for each that the cache is still busy with."""
        steps: list[Step | None] = []
        for generation in self.waiting.copy():
            if len(self.running) >= self._parallel:
                break
            if self._awaits_prefix(generation):
                continue
            if not self._fits(generation):
                break  # later requests may not overtake it, or short ones could starve a long one
            if generation.needs_whole_rows:
                self._cache.forget_candidates()
            try:
                generation.diverged_at = self._cache.longest_match(generation.tokens)
                slot = self._cache.acquire(generation.tokens, generation.job.branch_points)
            except Exception as error:
                self.fail(generation, error)
                continue
            if not isinstance(slot, Slot):
                return [*steps, slot]
            generation.slot = slot
            self.waiting.remove(generation)
            self.running.append(generation)
            steps.append(self._restore(generation))
        return steps

    def _awaits_prefix(self, generation: Generation) -> bool:
        """Whether a running request is about to prefill or load a prefix that this one can then share.

        If so, that request is told to end a pass and take a checkpoint where the two diverge.
        """
        if generation.awaited_prefix:
            other, length = generation.awaited_prefix
            if other.slot and other.evaluated < length:
                return True
            generation.awaited_prefix = None
        for other in self.running:
            if other.is_restoring:  # what it loads from the store can then be shared too
                shared = shared_length(other.tokens, generation.tokens)
                if shared >= self._cache.length_in_context(generation.tokens) + MIN_SHARED_PREFIX:
                    return True
                continue
            if length := self._prefix_worth_awaiting(generation, other):
                other.checkpoint_positions.add(length)
                generation.awaited_prefix = (other, length)
                return True
        return False

    def _fits(self, generation: Generation) -> bool:
        """Whether the KV cache has room for this request and the running ones, with some output."""
        group = [*self.running, generation]
        # In a small context, the reserves of all requests together take at most half.
        reserve = max(min(_OUTPUT_RESERVE, self._backend.size // (2 * self._parallel)), 1)
        needed = sum(len(each.tokens) + min(each.tokens_left, reserve) for each in group)
        if not self.running or needed <= self._backend.size:
            return True
        if generation.preempted:  # the estimate of shared cells has just proved too high
            return False
        shared = shared_cells([each.tokens for each in group], self._backend.window)
        return needed - shared <= self._backend.size

    def _prefix_worth_awaiting(self, generation: Generation, other: Generation) -> int:
        """The length of the common prefix, if waiting for `other` to prefill it pays; else 0."""
        if other.passes:
            return 0  # its prefill is over
        shared = shared_length(other.tokens, generation.tokens)
        whole_prompt = shared == len(generation.tokens)
        if whole_prompt and shared < len(other.tokens):
            shared -= 1  # the other keeps no logits there, so this one evaluates its last token
        shared = before_chunk(generation.tokens, shared)
        least = 1 if whole_prompt else MIN_SHARED_PREFIX
        if shared <= other.evaluated or shared < least:
            return 0
        return shared if shared - self._cache.reusable_length(generation.tokens) >= least else 0

    def _restore(self, generation: Generation) -> Step | None:
        """Do a slice of what a request's slot needs, and start the request once that is done.

        The request is new, or it resumes after losing its slot.
        """
        slot = generation.slot
        assert slot
        try:
            if step := self._cache.restore(slot):
                return step
            if not generation.started:
                generation.started = True
                generation.outputs.append(Started(len(slot.tokens), generation.diverged_at))
                self._set_up(generation)
            if slot.logits and not generation.unevaluated:
                generation.advance([slot.logits[1]], [])  # the prompt is cached, logits and all
        except Exception as error:
            self.fail(generation, error)
        return None

    def _set_up(self, generation: Generation) -> None:
        """Plan a new request's checkpoints, and tell the proposers of it if it may have drafts."""
        backend = self._backend
        if not backend.can_truncate:
            wanted = checkpoint_positions(
                generation.job, generation.stops, backend.batch_size, generation.diverged_at
            )
            generation.checkpoint_positions |= those_that_pay(
                wanted, generation.evaluated, self._costs.min_checkpoint_gain()
            )
        if self.drafting != "off" and (generation.job.guide or not generation.sampler.reproducible):
            generation.may_draft = True
            for proposer in self.proposers:
                proposer.start(generation)

    def _run(self, batch: list[BatchItem]) -> None:
        """Run one pass. While the KV cache has no room, evict idle sequences, and then preempt."""
        while batch := [item for item in batch if item.generation.slot]:
            feeds = [item.feed() for item in batch]
            if self.device_sampling:
                self.device_sampling.prepare([item.generation for item in batch], feeds)
            self._deliver_streams()
            start = time.perf_counter()
            try:
                if batch[0].abortable:
                    results = decode_unless(self._has_request, self._backend, feeds[0])
                else:
                    results = self._backend.decode(feeds)
            except PassAbortedError:
                batch[0].generation.was_aborted = True
                return None
            except Exception as error:
                return self._isolate(batch, feeds, error)
            if results is not None:
                self._last_pass_seconds = time.perf_counter() - start
                return self._record_pass(batch, feeds, results)
            if not self._cache.evict():
                self._preempt()

    def _record_pass(
        self, batch: list[BatchItem], feeds: list[Feed], results: list[list[Row]]
    ) -> None:
        self._stalls = 0
        size = sum(len(feed.tokens) for feed in feeds)
        has_prefill = any(item.prefill for item in batch)
        self._costs.record(size, self._last_pass_seconds, has_prefill=has_prefill)
        for item, feed, rows in zip(batch, feeds, results, strict=True):
            try:
                self._record_item(item, feed, rows, alone=len(batch) == 1)
            except Exception as error:
                self.fail(item.generation, error)

    def _record_item(self, item: BatchItem, feed: Feed, rows: list[Row], *, alone: bool) -> None:
        """Bring a request's slot up to date with the pass, and sample from its logits."""
        generation, slot = item.generation, item.generation.slot
        assert slot
        slot.extend(feed, item.count)
        # After a draft the sequence is ahead of `slot.tokens`, so a checkpoint would be wrong.
        if len(slot.tokens) in generation.checkpoint_positions and not item.draft:
            self._cache.checkpoint(slot)
        if not rows:  # a prefill chunk that was not the last
            if item.prefill:
                generation.outputs.append(JobProgress(len(slot.tokens)))
            return
        if not generation.passes:
            slot.logits = (len(slot.tokens), rows[0].copy())  # the next pass overwrites the row
        accepted = generation.advance(rows, item.draft)
        slot.tokens.extend(item.draft[:accepted])
        if alone and generation.may_draft and not feed.image:
            for proposer in self.proposers:
                proposer.record(generation, feed, accepted, self._last_pass_seconds)
        if accepted < len(item.draft):
            self._roll_back(item, feed.position)
        if generation.checkpoint_token_is_next:
            self._cache.checkpoint(slot)

    def _roll_back(self, item: BatchItem, start: int) -> None:
        """Remove a draft's rejected tokens from the sequence, whose feed began at `start`.

        A checkpoint undoes the accepted ones too. They are evaluated again with the next token, which
        costs far less than a pass of their own.
        """
        generation, slot, backend = item.generation, item.generation.slot, self._backend
        assert slot
        if item.checkpoint is None:
            return backend.truncate(slot.sequence, slot.positions)
        if generation.checkpoint_token_is_next:
            generation.checkpoint_positions.add(len(slot.tokens))
        kept = slot.tokens[start:].tolist()
        loaded = backend.load_checkpoint(slot.sequence, item.checkpoint, for_undo=True)
        slot.copy_from(slot, start if loaded else 0)
        backend.truncate(slot.sequence, slot.positions)
        if generation.ended and loaded:
            # No next token comes, so they get a pass after all, for which the client need not wait.
            generation.flush()
            if backend.decode([Feed(slot.sequence, start, kept, 0, lag=slot.lag)]) is not None:
                slot.tokens.extend(kept)

    def _isolate(self, batch: list[BatchItem], feeds: list[Feed], error: Exception) -> None:
        """After a failed pass, each request retries its part alone, so only the one at fault fails."""
        if len(batch) == 1:
            return self.fail(batch[0].generation, error)
        for item, feed in zip(batch, feeds, strict=True):
            item.generation.isolated_until = feed.position + item.count
            # The failed pass may have left some of its tokens in the sequence.
            if self._backend.can_roll_back:
                self._backend.truncate(feed.sequence, feed.position - feed.lag)
            else:
                self._requeue(item.generation, keep_state=False)

    def _preempt(self) -> None:
        """Running requests fill the context, so send the newest back to wait.

        Its slot becomes idle, and the eviction that follows leaves its state to the store.
        """
        newest = self.running[-1]
        if len(self.running) == 1:
            return self.fail(newest, ModelError("the context has no room for this request"))
        newest.preempted = True
        self._requeue(newest, keep_state=True)

    def _requeue(self, generation: Generation, *, keep_state: bool) -> None:
        self.waiting.insert(0, generation)
        self._release_slot(generation, keep_state=keep_state)
        generation.outputs.append(JobProgress(None))
        generation.flush()
