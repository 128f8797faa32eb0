"""What `GET /metrics` reports. No label holds text from a request."""

import time
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.replies import Choice
from proxy.core.events import Repair, ToolCall
from proxy.drivers import Caching
from proxy.turn.events import Finished, TurnEvent

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class _ReadAheadCollector(Collector):
    """Reading ahead belongs to no answer, so its figures are asked of the driver at each scrape."""

    def __init__(self, cache: Caching) -> None:
        self._cache = cache

    def collect(self) -> list[Metric]:
        done, pending = self._cache.read_ahead_progress()
        name = "toolcall_proxy_read_ahead"
        return [
            CounterMetricFamily(f"{name}_tokens", "Tokens prefilled ahead of a request.", done),
            GaugeMetricFamily(f"{name}_pending_tokens", "Tokens still to be read ahead.", pending),
        ]


class Metrics:
    """Owns one application's Prometheus registry, and all the series in it.

    An "answer" is one choice of a request. It counts as active from its start until it is counted
    in `answers`, with the finish `unfinished` if it failed or its client hung up. Only the event
    loop updates the series.
    """

    def __init__(self, cache: Caching | None = None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if cache:
            registry.register(_ReadAheadCollector(cache))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"toolcall_proxy_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"toolcall_proxy_{name}", meaning, buckets=_BUCKET_SECONDS, registry=registry
            )

        self._requests = counter("requests", "HTTP requests.", "route", "status")
        self._answers = counter("answers", "Answers, by how they ended.", "finish")
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included.")
        self._cached = counter("cached_tokens", "Tokens of prompts that came from the cache.")
        self._generated = counter("generated_tokens", "Tokens generated.")
        self._calls = counter("tool_calls", "Calls returned.")
        self._repairs = counter("repairs", "Repairs.", "kind")
        self._first_output_seconds = histogram(
            "first_output_seconds", "Time to an answer's first text or call."
        )
        self._answer_seconds = histogram("answer_seconds", "Time to an answer's end.")
        self._active = Gauge(
            "toolcall_proxy_active_answers", "Answers that run or wait.", registry=registry
        )

    def counting(self, app: ASGIApp) -> ASGIApp:
        """Middleware that counts each response, by its route's pattern and its status."""

        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def sending(message: Message) -> None:
                if message["type"] == "http.response.start":
                    route = getattr(scope.get("route"), "path", "other")
                    self._requests.labels(route, message["status"]).inc()
                await send(message)

            await app(scope, receive, sending)

        return counted

    async def observed(self, choice: Choice) -> Choice:
        """The same events, counted and timed as they pass."""
        began, awaits_output, finish = time.perf_counter(), True, "unfinished"
        self._active.inc()
        try:
            async with aclosing(choice):
                async for events in choice:
                    if awaits_output and any(not isinstance(event, Repair) for event in events):
                        awaits_output = False
                        self._first_output_seconds.observe(time.perf_counter() - began)
                    for event in events:
                        self._count(event)
                    if events and isinstance(last := events[-1], Finished):
                        finish = last.reason
                        self._answer_seconds.observe(time.perf_counter() - began)
                    yield events
        finally:
            self._active.dec()
            self._answers.labels(finish).inc()

    def _count(self, event: TurnEvent) -> None:
        if isinstance(event, ToolCall):
            self._calls.inc()
        elif isinstance(event, Repair):
            self._repairs.labels(event.kind).inc()
        elif isinstance(event, Finished):
            self._prompt.inc(event.usage.prompt_tokens)
            self._cached.inc(event.usage.cached_tokens)
            self._generated.inc(event.usage.completion_tokens)
