"""What `GET /metrics` reports. No label holds text from a request."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.tallies import Tally

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class _ReadAheadCollector(Collector):
    """Reading ahead belongs to no answer, so its figures are asked of the driver at each scrape."""

    def __init__(self, progress: Callable[[], tuple[int, int]]) -> None:
        self._progress = progress

    def collect(self) -> list[Metric]:
        done, pending = self._progress()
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

    def __init__(self, prefetch_progress: Callable[[], tuple[int, int]] | None = None) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        if prefetch_progress:
            registry.register(_ReadAheadCollector(prefetch_progress))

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

    def answer_began(self) -> None:
        self._active.inc()

    def answer_ended(self, tally: Tally) -> None:
        self._active.dec()
        self._answers.labels(tally.finish).inc()
        self._calls.inc(tally.calls)
        for kind, count in tally.repairs.items():
            self._repairs.labels(kind).inc(count)
        if tally.first_output_seconds is not None:
            self._first_output_seconds.observe(tally.first_output_seconds)
        if usage := tally.usage:
            self._answer_seconds.observe(tally.seconds)
            self._prompt.inc(usage.prompt_tokens)
            self._cached.inc(usage.cached_tokens)
            self._generated.inc(usage.completion_tokens)
