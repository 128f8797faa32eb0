"""The front's application, and what it keeps for all of its models."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, suppress
from itertools import islice
from typing import TypeVar

from fastapi import FastAPI, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from proxy.api.assembly import Parts, assemble
from proxy.api.common.choices import MAX_CHOICES
from proxy.api.common.routes import ModelRoute
from proxy.api.http.bodies import parse_body
from proxy.api.http.metrics import Metrics
from proxy.api.http.replies import Json
from proxy.api.inspector import refusal_listener
from proxy.runtime.remote.process import Child, Launcher, Records
from proxy.api.processes.messages import ToHost
from proxy.api.processes.relay import Relay, Routed
from proxy.api.processes.surveying import survey_all
from proxy.api.responses.store import ResponseStore
from proxy.core.errors import ProxyError
from proxy.core.settings import ServerSettings
from proxy.drivers.llama.fit.shape import format_bytes
from proxy.inspector.traces import Traces
from proxy.inspector.views import TraceViews, View
from proxy.runtime.catalog import Aliases, Catalog
from proxy.runtime.pool import Pool
from proxy.runtime.spec import ModelSpec

_T = TypeVar("_T")
_Processes = Callable[[], dict[str, Child]]
_log = logging.getLogger("proxy")
_POLL_SECONDS = 2
"""The inspector and the metrics do without a process that has not answered by then."""


@asynccontextmanager
async def front_app(
    specs: list[ModelSpec], aliases: Aliases, settings: ServerSettings
) -> AsyncIterator[FastAPI]:
    """The application, with its default model loaded. Every process has ended when the block has."""
    with closing(Launcher(len(specs))) as launcher:
        front = _Front(launcher, settings.traces)
        surveys = await survey_all(
            specs, launcher, lambda: front.child(specs[0], 0).start("survey")
        )
        catalog, slots = Catalog((each.card for each in surveys.values()), aliases), list(surveys)
        front.pool = pool = Pool(
            catalog, surveys, lambda spec: front.child(spec, slots.index(spec)).start(spec.name)
        )
        try:
            with pool.lease(catalog.choose(None).name) as lease:
                app = assemble(front.parts(), settings)
                await asyncio.shield(lease)
            _log_models(catalog)
            yield app
        finally:
            await pool.close()


class _Front:
    """Owns the `Records`, and sends each request to its model. Only the event loop uses it.

    `pool` is set once the models have been surveyed, which is before any request.
    """

    pool: Pool[Child]

    def __init__(self, launcher: Launcher, traces: int) -> None:
        self._launcher = launcher
        views = _AllViews(Traces(traces), lambda: self.pool.processes())
        self._records = Records(Metrics(self._prefetch_progress), views, ResponseStore(), {})
        self._on_refusal = refusal_listener(views.traces)

    def child(self, spec: ModelSpec, slot: int) -> Child:
        return Child(spec, self._launcher, slot, self._records)

    def parts(self) -> Parts:
        records = self._records
        records.metrics.registry.register(_PoolCollector(self.pool))
        kept = (records.store, records.metrics, records.views)
        return Parts(
            self.pool.catalog, *kept, self._answer, self._clear_caches, self._ask_for_read_ahead
        )

    async def _answer(self, route: ModelRoute, body: bytes) -> Response:
        fields = _fields(route, body)
        catalog, wanted = self.pool.catalog, fields.get("model")
        keep_alive = route.keep_alive(fields)
        if keep_alive and keep_alive.unloaded:
            # Any route can unload a model of either kind, so a typo may have meant either.
            exact = len(catalog.cards) > 1
            name = (catalog.named(wanted) or catalog.choose(wanted, route.kind, exact=exact)).name
            await self.pool.unload(name)
            return keep_alive.unloaded(name)
        name = catalog.choose(wanted, route.kind).name
        seconds = keep_alive.seconds if keep_alive else None
        trace_id = self._trace_id(fields.get("n")) if route.kind == "chat" else 0
        return Relay(Routed(route, body, name, seconds, trace_id), self.pool, self._on_refusal)

    def _trace_id(self, choices: object) -> int:
        """The first of as many ids as the request may have choices."""
        count = choices if isinstance(choices, int) and 0 < choices <= MAX_CHOICES else MAX_CHOICES
        return min(islice(self._records.views.traces.ids, 1 if choices is None else count))

    async def _clear_caches(self) -> None:
        """A process that is loading may have read the cache, and one that is stopping writes it."""
        async with self.pool.steady() as children:
            await asyncio.gather(*(child.ask(ToHost.clear_cache) for child in children))

    async def _ask_for_read_ahead(self) -> None:
        children = list(self.pool.processes().values())
        asked = (_if_answered(child.ask(ToHost.prefetch_progress)) for child in children)
        for child, progress in zip(children, await asyncio.gather(*asked), strict=True):
            if progress and not child.ended.done():
                self._records.read_ahead[child] = progress

    def _prefetch_progress(self) -> tuple[int, int]:
        running = self._records.read_ahead.values()
        done = self._records.read_ahead_before + sum(done for done, _ in running)
        return done, sum(pending for _, pending in running)


class _AllViews(TraceViews):
    """The traces that have ended, which the front keeps, and those that run in the models' processes."""

    def __init__(self, traces: Traces, processes: _Processes) -> None:
        super().__init__(traces)
        self._processes = processes

    async def forget(self, stored_as: str) -> None:
        await super().forget(stored_as)
        children = self._processes().values()
        await asyncio.gather(*(_if_answered(c.ask(ToHost.forget, stored_as)) for c in children))

    async def rows(self) -> list[Json]:
        children = self._processes().values()
        asked = (_if_answered(child.ask(ToHost.running_rows)) for child in children)
        running = [row for rows in await asyncio.gather(*asked) for row in rows or ()]
        by_id = {row["id"]: row for row in (*running, *await super().rows())}
        return sorted(by_id.values(), key=lambda row: -row["time"])

    async def view(self, id: int, view: View) -> Json | None:
        """A model's own process is asked first where it helps, since only that can count tokens."""
        children = self._processes()
        if trace := self.traces.kept.get(id):
            children = {name: child for name, child in children.items() if name == trace.model}
        for child in children.values() if view == "whole" or not trace else ():
            if body := await _if_answered(child.ask(ToHost.view, id, view)):
                return body
        return await super().view(id, view)


class _PoolCollector(Collector):
    """The series that only a server with several processes has. Their label is no request's text."""

    def __init__(self, pool: Pool[Child]) -> None:
        self._pool = pool

    def collect(self) -> Iterator[Metric]:
        pool, prefix, labels = self._pool, "toolcall_proxy_model", ["model"]
        loaded = GaugeMetricFamily(f"{prefix}_loaded", "1 if the model is loaded.", labels=labels)
        loads = CounterMetricFamily(f"{prefix}_loads", "Times it was loaded.", labels=labels)
        crashes = CounterMetricFamily(f"{prefix}_crashes", "Times its process died.", labels=labels)
        for name in pool.catalog.cards:
            loaded.add_metric([name], name in pool.catalog.loaded)
            loads.add_metric([name], pool.loads[name])
            crashes.add_metric([name], pool.crashes[name])
        yield from (loaded, loads, crashes)


def _fields(route: ModelRoute, body: bytes) -> Json:
    """The body as JSON. It is validated only where that fails, for the usual error."""
    with suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(body), dict):
            return fields
    return parse_body(body, route.body).model_dump()


async def _if_answered(call: Awaitable[_T]) -> _T | None:
    with suppress(TimeoutError, ProxyError):
        return await asyncio.wait_for(call, _POLL_SECONDS)
    return None


def _log_models(catalog: Catalog) -> None:
    for card in catalog.cards.values():
        if card.context_size:
            size = card.memory.ram + card.memory.gpu
            facts = [
                card.kind,
                f"{card.context_size} tokens",
                *(["images"] if card.takes_images else []),
                *([format_bytes(size)] if size else []),
            ]
            when = "the default" if card.name in catalog.loaded else "loads when it is asked for"
            _log.info("serving  %s (%s): %s", card.name, ", ".join(facts), when)
