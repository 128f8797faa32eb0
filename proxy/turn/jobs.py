"""What a turn asks of its driver, and what it counts of the driver's outputs.

A raw completion is here too, since it is one job and no more.
"""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from typing import Literal

from proxy.constraint.grammar.matcher import Matcher
from proxy.constraint.guide import Guide, GuideRules
from proxy.core.events import FinishReason, Text
from proxy.core.request import Message
from proxy.core.vocabulary import Generated
from proxy.drivers import Capabilities, Ended, Job, JobProgress, Output, Piece, Prefetch, Started
from proxy.parsing import Scanner
from proxy.turn.context import Prepared, TurnModel
from proxy.turn.emitter import StopFilter, logprob_events
from proxy.turn.events import Durations, Finished, PrefillProgress, Timed, TurnEvent, Usage
from proxy.turn.policy.steering import retries_calls
from proxy.turn.transcript import Transcript

_log = logging.getLogger("proxy.turn")


class Meter:
    """Counts one turn's tokens in `usage`, and times its prefill and its decode.

    Only the driver's outputs show when those begin, for a call is no event until all of it is
    generated. A driver that does not say when a job leaves its queue has that wait counted as prefill.
    """

    def __init__(self, capabilities: Capabilities, prepared: Prepared) -> None:
        self.usage = Usage(prepared.size)
        self._request = prepared.request
        self._progress: list[TurnEvent] = []
        self._knows_queue = capabilities.reports_progress
        self._job_count = self._passes_of_earlier_jobs = 0
        self._began = time.perf_counter()
        self._first_token: float | None = None

    def begin_job(self) -> None:
        if not self._job_count:
            self._began = time.perf_counter()
        self._job_count += 1
        self._passes_of_earlier_jobs = self.usage.passes

    def clock(self, outputs: list[Output]) -> None:
        if self._first_token is not None:
            return
        now = time.perf_counter()
        if any(isinstance(output, Piece) for output in outputs):
            self._first_token = now
        elif self._knows_queue and any(isinstance(output, Started) for output in outputs):
            self._began = now
        if self._request.reports_prefill and self._knows_queue:
            self._note_prefill(outputs, now - self._began)

    def _note_prefill(self, outputs: list[Output], seconds: float) -> None:
        total, cached = self.usage.prompt_tokens, self.usage.cached_tokens
        for output in outputs:
            if isinstance(output, Started):
                cached = output.cached
                self._progress.append(PrefillProgress(total, cached, cached, 0))
            elif isinstance(output, JobProgress) and output.evaluated is not None:
                self._progress.append(PrefillProgress(total, cached, output.evaluated, seconds))
        if self._first_token is not None:
            self._progress.append(PrefillProgress(total, cached, total, seconds))

    def take_progress(self) -> list[TurnEvent]:
        """The events that the request has asked for. They go before those of the same outputs."""
        events, self._progress = self._progress, []
        if self._request.reports_timings and self._first_token is not None:
            events.append(Timed(replace(self.usage), self.read_durations()))
        return events

    def count(self, output: Output) -> None:
        """Only the first job's cache hit is reported, since later jobs hit the turn's own tokens."""
        usage = self.usage
        if isinstance(output, Piece):
            usage.completion_tokens += 1
            usage.passes = self._passes_of_earlier_jobs + output.passes
        elif isinstance(output, Started) and self._job_count == 1:
            usage.cached_tokens, usage.diverged_at = output.cached, output.diverged_at
        elif isinstance(output, Ended) and output.counted and self._job_count == 1:
            usage.cached_tokens, usage.completion_tokens = output.counted
            usage.diverged_at = usage.cached_tokens

    def read_durations(self) -> Durations:
        now = time.perf_counter()
        first_token = now if self._first_token is None else self._first_token
        return Durations(first_token - self._began, now - first_token)

    def finish(
        self,
        reason: Literal["stop", "length", "tool_calls"],
        durations: Durations,
        stop_string: str | None = None,
        *,
        is_full: bool = False,
    ) -> Finished:
        """Log the turn's counts, and return its last event."""
        usage = self.usage
        _log.info(
            "%s: prompt %d tokens, %d cached, %d evaluated (new from token %d); %d generated",
            reason,
            usage.prompt_tokens,
            usage.cached_tokens,
            usage.prompt_tokens - usage.cached_tokens,
            usage.diverged_at,
            usage.completion_tokens,
        )
        return Finished(reason, usage, stop_string, is_full, durations)


async def new_job(model: TurnModel, transcript: Transcript, rules: GuideRules, rewinds: int) -> Job:
    """The job that goes on from the end of the transcript, after this many rewinds."""
    request, prompt = transcript.request, transcript.prompt
    so_far = await transcript.with_asides()
    tokens = [*prompt.tokens, *so_far.tokens]
    sampling = request.sampling
    if sampling.seed is not None:
        # With the same seed, a retry would sample the very text that was just removed.
        sampling = replace(sampling, seed=sampling.seed + rewinds)
    # A checkpoint before the place of a note or a definition pays only where one is likely.
    demands = request.answer_schema or request.demands_call or rules.no_calls
    may_inject = (
        demands or transcript.undefined_tools or any(t.must_be_valid for t in request.tools)
    )
    return Job(
        tokens,
        sampling,
        # An upstream's piece may hold several tokens, so `tokens_left` can be more than the
        # context has room for, and SGLang refuses such a limit.
        min(transcript.tokens_left, model.driver.info.context_size - len(tokens)),
        request.logprobs,
        guide=await _new_guide(model, transcript, rules, so_far),
        stops=model.vocabulary.stops,
        markers=model.format.tags | model.prompt_encoder.role_tokens,
        checkpoint_tokens=model.checkpoint_tokens if may_inject else frozenset(),
        generated=[piece.token for piece in transcript.pieces[len(transcript.prepared.prefill) :]],
        message_ends=model.prompt_encoder.message_ends,
        branch_points=prompt.branch_points,
        images=prompt.images,
        cache_salt=request.cache_salt,
    )


async def _new_guide(
    model: TurnModel, transcript: Transcript, rules: GuideRules, so_far: Generated
) -> Guide | None:
    """Like the parser, a guide sees the turn without its asides."""
    request, format, masked = transcript.request, model.format, rules.masked
    tools = request.callable_tools if retries_calls(request, model.settings) else ()
    has_work = tools or masked or rules.reasoning_budget is not None
    if not (has_work and model.driver.info.capabilities.guides_tokens):
        return None
    written = await transcript.tokens_without_asides() if transcript.asides else so_far.tokens

    def build() -> Guide:
        scanner, matcher = transcript.new_scanner(Scanner), None
        if masked:
            matcher = Matcher.after(model.grammar_tokens, format, masked.target, masked.begun)
        return Guide(model.vocabulary, format, rules, tools, scanner, written, matcher)

    return await asyncio.to_thread(build)


async def prefetch_next_prompt(
    model: TurnModel, transcript: Transcript, stop_string: str | None, *, complete: bool
) -> None:
    """Have the driver prefill the conversation's next prompt, while it is the user's turn."""
    request, prompt, encoder = transcript.request, transcript.prompt, model.prompt_encoder
    if prompt.is_raw or request.is_digression or not (model.settings.read_ahead and model.cache):
        return

    def next_job() -> Job | None:
        """The driver calls this on a thread of its own, after the turn has ended."""
        content, _, reasoning = encoder.token_cache.parse(prompt.ending, transcript.text, request)
        if stop_string:
            content = content.partition(stop_string)[0]
        following = encoder.render_next(request, Message("assistant", content, reasoning))
        if not following:
            return None
        return Job(
            following.tokens,
            request.sampling,
            0,
            stops=model.vocabulary.stops,
            message_ends=encoder.message_ends,
            branch_points=following.branch_points,
            images=following.images,
        )

    tokens = [*prompt.tokens, *(await transcript.with_asides()).tokens]
    salt, dated = request.cache_salt, encoder.prints_date
    model.cache.prefetch(Prefetch(tokens, len(prompt.tokens), complete, next_job, salt, dated))


async def complete(model: TurnModel, prepared: Prepared) -> AsyncGenerator[list[TurnEvent]]:
    """Run a raw completion, which gives the model's text as it is, with no template and no parser."""
    request, meter = prepared.request, Meter(model.driver.info.capabilities, prepared)
    stops = StopFilter(request.stop)
    reason: FinishReason = "stop"
    job = Job(
        prepared.prompt.tokens,
        request.sampling,
        prepared.max_tokens,
        request.logprobs,
        markers=model.format.tags,
        cache_salt=request.cache_salt,
    )
    meter.begin_job()
    async with aclosing(model.driver.generate(job)) as stream:
        async for outputs in stream:
            meter.clock(outputs)
            events: list[TurnEvent] = []
            for output in outputs:
                if isinstance(output, Piece):
                    if stops.found:
                        continue
                    events += logprob_events([output], model.vocabulary)
                    events.append(Text(stops.feed(output.text)))
                elif isinstance(output, Ended) and not stops.found:
                    reason = output.reason
                meter.count(output)
            yield meter.take_progress() + events
            if stops.found:
                break
    finished = meter.finish(reason, meter.read_durations(), stops.found)
    yield [*request.notes, Text(stops.flush()), finished]
