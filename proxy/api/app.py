"""The application for one model that runs in the server's own process."""

from fastapi import FastAPI, Response
from pydantic import BaseModel

from proxy.api.assembly import Parts, assemble
from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.http.middleware import Received, handle
from proxy.api.http.metrics import Metrics
from proxy.api.responses.store import ResponseStore
from proxy.core.settings import ServerSettings
from proxy.inspector.traces import Traces
from proxy.inspector.views import TraceViews
from proxy.runtime.catalog import Aliases, Catalog
from proxy.runtime.model import LoadedModel
from proxy.runtime.opening import ServedModel


def create_app(model: ServedModel, settings: ServerSettings, aliases: Aliases = ()) -> FastAPI:
    chat_model = model if isinstance(model, LoadedModel) else None
    cache = chat_model.cache if chat_model else None
    metrics, traces = Metrics(cache.prefetch_progress if cache else None), Traces(settings.traces)
    service = Responder(chat_model, metrics, traces) if chat_model else model
    catalog = Catalog([model.card], aliases)
    catalog.loaded[model.card.name] = None

    async def answer(route: ModelRoute, body: bytes) -> Response:
        def handler(parsed: BaseModel) -> Response:
            catalog.choose(getattr(parsed, "model", None), route.kind)  # which may refuse the name
            return route.handler(service, parsed)

        catalog.choose(None, route.kind)  # which refuses a route for the other kind of model
        return await handle(Received(route.path, body), route.body, handler)

    async def clear_cache() -> None:
        if chat_model:
            await chat_model.clear_cache()

    views = TraceViews(traces, chat_model)
    return assemble(Parts(catalog, ResponseStore(), metrics, views, answer, clear_cache), settings)
