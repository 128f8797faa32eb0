"""A raw completion: the model's text as it is, with no template and no parser."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from proxy.core.events import FinishReason, Text
from proxy.drivers import Capabilities, Ended, Job, Output, Piece, Started
from proxy.turn.context import Prepared, TurnModel, logged, logprob_events
from proxy.turn.emitter import StopFilter
from proxy.turn.events import Durations, Finished, TurnEvent, Usage


class Stopwatch:
    """Owns the moments at which one turn's prefill began and its first token came.

    Only the driver's outputs show those, for a call is no event until all of it is generated. A
    driver that does not say when a job leaves its queue has that wait counted as prefill.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._knows_queue = capabilities.reports_progress
        self._began = time.perf_counter()
        self._first_token: float | None = None

    def observe(self, outputs: list[Output]) -> None:
        if self._first_token is not None:
            return
        if any(isinstance(output, Piece) for output in outputs):
            self._first_token = time.perf_counter()
        elif self._knows_queue and any(isinstance(output, Started) for output in outputs):
            self._began = time.perf_counter()

    def read(self) -> Durations:
        now = time.perf_counter()
        first_token = now if self._first_token is None else self._first_token
        return Durations(first_token - self._began, now - first_token)


async def complete(model: TurnModel, prepared: Prepared) -> AsyncGenerator[list[TurnEvent]]:
    request, usage = prepared.request, Usage(prepared.size)
    stops = StopFilter(request.stop)
    stopwatch = Stopwatch(model.driver.info.capabilities)
    reason: FinishReason = "stop"
    job = Job(
        prepared.prompt.tokens,
        request.sampling,
        prepared.max_tokens,
        request.logprobs,
        markers=model.format.tags,
        cache_salt=request.cache_salt,
    )
    async with aclosing(model.driver.generate(job)) as stream:
        async for outputs in stream:
            stopwatch.observe(outputs)
            events: list[TurnEvent] = []
            for output in outputs:
                if isinstance(output, Started):
                    usage.cached_tokens, usage.diverged_at = output.cached, output.diverged_at
                elif isinstance(output, Ended):
                    if output.counted:
                        usage.cached_tokens, usage.completion_tokens = output.counted
                    reason = "stop" if stops.found else output.reason
                elif isinstance(output, Piece) and not stops.found:
                    usage.completion_tokens += 1
                    usage.passes = output.passes
                    events += [
                        *logprob_events(output, model.vocabulary),
                        Text(stops.feed(output.text)),
                    ]
            yield events
            if stops.found:
                break
    finished = Finished(reason, usage, stops.found, durations=stopwatch.read())
    yield [*request.notes, Text(stops.flush()), logged(finished)]
