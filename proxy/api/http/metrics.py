"""What `GET /metrics` reports. No label holds text from a request."""

import time

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.failures import Failure
from proxy.core.events import Repair, ToolCall
from proxy.runtime.interface import Accepted, Models, Update
from proxy.turn.events import Finished, PrefillProgress, Timed

_BUCKET_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)


class Metrics(Collector):
    """One application's Prometheus registry, and all the series in it.

    An "answer" is one choice of a request. It counts as active from its start until it is counted
    in `answers`, with the finish `unfinished` if it failed or its client hung up.
    """

    def __init__(self, models: Models) -> None:
        self._models = models
        self._prefetched = (0, 0)
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"toolcall_proxy_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                f"toolcall_proxy_{name}", meaning, buckets=_BUCKET_SECONDS, registry=registry
            )

        self._requests = counter("requests", "HTTP requests.", "route", "status")
        self.answers = counter("answers", "Answers, by how they ended.", "finish")
        self.prompt = counter("prompt_tokens", "Tokens of prompts, cached ones included.")
        self.cached = counter("cached_tokens", "Tokens of prompts that came from the cache.")
        self.generated = counter("generated_tokens", "Tokens generated.")
        self.calls = counter("tool_calls", "Calls returned.")
        self.repairs = counter("repairs", "Repairs.", "kind")
        self.first_output_seconds = histogram(
            "first_output_seconds", "Time to an answer's first text or call."
        )
        self.answer_seconds = histogram("answer_seconds", "Time to an answer's end.")
        self.active = Gauge(
            "toolcall_proxy_active_answers", "Answers that run or wait.", registry=registry
        )

    async def scrape(self) -> bytes:
        self._prefetched = await self._models.prefetch_progress()
        return generate_latest(self._registry)

    def collect(self) -> list[Metric]:
        """The series that belong to no answer, and so are asked of the models at each scrape."""
        models, prefix, labels = self._models, "toolcall_proxy_model", ["model"]
        loaded = GaugeMetricFamily(f"{prefix}_loaded", "1 if the model is loaded.", labels=labels)
        loads = CounterMetricFamily(f"{prefix}_loads", "Times it was loaded.", labels=labels)
        crashes = CounterMetricFamily(f"{prefix}_crashes", "Times its process died.", labels=labels)
        for name in models.catalog.cards:
            loaded.add_metric([name], name in models.catalog.loaded)
            loads.add_metric([name], models.loads[name])
            crashes.add_metric([name], models.crashes[name])
        (done, pending), prefix = self._prefetched, "toolcall_proxy_read_ahead"
        return [
            loaded,
            loads,
            crashes,
            CounterMetricFamily(f"{prefix}_tokens", "Tokens prefilled ahead of a request.", done),
            GaugeMetricFamily(
                f"{prefix}_pending_tokens", "Tokens still to be read ahead.", pending
            ),
        ]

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


class AnswerCounter:
    """The `Observer` that counts and times one request's answers, once the model has accepted it."""

    def __init__(self, metrics: Metrics, answers: int) -> None:
        self._metrics = metrics
        self._answers = answers
        self._active = 0
        self._silent = set(range(answers))
        self._began = 0.0

    def take(self, update: Update) -> None:
        if isinstance(update, tuple):
            for event in update[1]:
                self._count(update[0], event)
        elif isinstance(update, Accepted):
            self._active, self._began = self._answers, time.perf_counter()
            self._metrics.active.inc(self._active)

    def end(self, failure: Failure | None) -> None:
        if self._active:
            self._end(self._active, "unfinished")

    def _count(self, choice: int, event: object) -> None:
        metrics = self._metrics
        if isinstance(event, Repair):
            return metrics.repairs.labels(event.kind).inc()
        if choice in self._silent and not isinstance(event, PrefillProgress | Timed):
            self._silent.remove(choice)
            metrics.first_output_seconds.observe(time.perf_counter() - self._began)
        if isinstance(event, ToolCall):
            metrics.calls.inc()
        elif isinstance(event, Finished):
            self._end(1, event.reason)
            metrics.answer_seconds.observe(time.perf_counter() - self._began)
            metrics.prompt.inc(event.usage.prompt_tokens)
            metrics.cached.inc(event.usage.cached_tokens)
            metrics.generated.inc(event.usage.completion_tokens)

    def _end(self, answers: int, finish: str) -> None:
        self._active -= answers
        self._metrics.active.dec(answers)
        self._metrics.answers.labels(finish).inc(answers)
