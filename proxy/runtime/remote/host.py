"""What a model's process does for the front: it loads the model, and runs the routes' handlers."""

import asyncio
import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from starlette.types import Message

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.http.middleware import Received, handle
from proxy.api.http.replies import Failure, Json
from proxy.api.http.tallies import Tally
from proxy.api.processes.messages import ToFront, ToHost
from proxy.api.protocols import protocol_routes
from proxy.api.responses.store import ResponseStore
from proxy.drivers import Caching, MemoryUse
from proxy.drivers.llama.fit.shape import Machine
from proxy.inspector.saving import CaseWriter
from proxy.inspector.trace import Trace
from proxy.inspector.traces import Traces
from proxy.inspector.views import TraceViews, View
from proxy.runtime import budget as room
from proxy.runtime.card import Kind, ModelCard
from proxy.runtime.catalog import Catalog
from proxy.runtime.model import LoadedModel
from proxy.runtime.opening import load_model
from proxy.runtime.spec import ModelSpec
from proxy.runtime.remote.link import Link


class _FrontStore(ResponseStore):
    """The stored responses stay in the front, so that they outlive this process and serve any model."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link
        self._loop = asyncio.get_running_loop()

    def write(self, id: str, entry: bytes) -> None:
        self._link.notify(ToFront.write_response, id, entry)

    def read(self, id: str, lines: int | None = None) -> bytes | None:
        asked = self._link.call(ToFront.read_response, id, lines)
        return asyncio.run_coroutine_threadsafe(asked, self._loop).result()


class Host(ToHost):
    """Owns this process's model and the requests that run on it. Only the event loop uses it.

    `_requests` has the task of each request that is under way, and the future that stands for its
    client's leaving. `share_cores` is called before a model that uses the CPU is loaded.
    """

    def __init__(self, share_cores: Callable[[], None]) -> None:
        self.link = Link(self)
        self._share_cores = share_cores
        self._resources = ExitStack()
        self._views = TraceViews(Traces(0))
        self._cache: Caching | None = None
        self._service: object = None
        self._catalog = Catalog([])
        self._routes: dict[str, ModelRoute] = {}
        self._requests: dict[int, tuple[asyncio.Task[None], asyncio.Future[Message]]] = {}

    async def free_memory(self, specs: list[ModelSpec]) -> Machine | None:
        return room.free_memory(specs)

    async def kind_of(self, spec: ModelSpec) -> Kind:
        return room.kind_of(spec)

    async def survey(
        self, spec: ModelSpec, machine: Machine | None, others: list[MemoryUse] | None
    ) -> room.Survey:
        return await asyncio.to_thread(room.survey, spec, machine, others)

    async def shortage(
        self, spec: ModelSpec, surveyed: room.Survey, loaded: list[MemoryUse]
    ) -> room.Shortage | None:
        return room.shortage(spec, surveyed, loaded)

    async def load(
        self,
        spec: ModelSpec,
        surveyed: room.Survey,
        loaded: list[MemoryUse],
        unloaded: list[MemoryUse],
    ) -> tuple[ModelCard, CaseWriter | None]:
        if surveyed.on_cpu:
            self._share_cores()
        loading = load_model(*room.allotted(spec, surveyed, loaded, unloaded))
        self._service = model = await asyncio.to_thread(self._resources.enter_context, loading)
        if isinstance(model, LoadedModel):
            traces, self._cache = self._views.traces, model.cache
            self._service, self._views = Responder(model, self, traces), TraceViews(traces, model)
        self._catalog = Catalog([model.card])
        routes = protocol_routes(self._catalog, _FrontStore(self.link), self.forget)
        self._routes = {route.path: route for route in routes if isinstance(route, ModelRoute)}
        gc.freeze()  # all that is loaded by now stays, so the collector need not scan it again
        return model.card, self._views.case_writers.get(model.card.name)

    def restore_traces(self, limit: int, traces: list[Trace]) -> None:
        self._views = TraceViews(Traces(limit, lambda t: self.link.notify(ToFront.keep_trace, t)))
        for trace in traces:
            self._views.traces.keep(trace)

    def answer(self, id: int, request: Received) -> None:
        self.link.notify(ToFront.accepted, id)
        gone = asyncio.get_running_loop().create_future()
        self._requests[id] = asyncio.create_task(self._respond(id, request, gone)), gone

    def cancel(self, id: int) -> None:
        if id in self._requests:
            self._requests[id][1].set_result({"type": "http.disconnect"})

    def answer_began(self) -> None:
        self.link.notify(ToFront.answer_began)

    def answer_ended(self, tally: Tally) -> None:
        self.link.notify(ToFront.answer_ended, tally)

    async def running_rows(self) -> list[Json]:
        return [
            trace.summary()
            for trace in self._views.traces.kept.values()
            if trace.status == "running"
        ]

    async def view(self, id: int, view: View) -> Json | None:
        return await self._views.view(id, view)

    async def forget(self, stored_as: str) -> None:
        await self._views.forget(stored_as)

    async def clear_cache(self) -> None:
        if isinstance(self._service, Responder):
            await self._service.model.clear_cache()

    async def prefetch_progress(self) -> tuple[int, int]:
        return self._cache.prefetch_progress() if self._cache else (0, 0)

    async def close(self) -> int:
        if self._cache:  # these have been cancelled, but their threads may still be using the model
            await asyncio.gather(*(task for task, _ in self._requests.values()))
            await asyncio.to_thread(self._cache.close, persist_all=True)
            await asyncio.to_thread(self._resources.close)
        return (await self.prefetch_progress())[0]

    async def _respond(self, id: int, request: Received, gone: "asyncio.Future[Message]") -> None:
        async def receive() -> Message:
            return await asyncio.shield(gone)

        async def send(message: Message) -> None:
            self.link.notify(ToFront.respond, id, message)

        route = self._routes[request.path]
        try:
            # The file may have been replaced by a model of the other kind, which this refuses.
            self._catalog.choose(None, route.kind)
            response = await handle(request, route.body, partial(route.handler, self._service))
            await response({"type": "http", "method": "POST", "path": route.path}, receive, send)
        except Exception as error:
            self.link.notify(ToFront.respond, id, Failure.of(error))
        finally:
            del self._requests[id]
