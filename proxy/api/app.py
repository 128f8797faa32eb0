"""The wiring: the application for a model in this process."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.http.app import (
    RawRoute,
    Received,
    add_error_handlers,
    add_middleware,
    add_monitoring_routes,
    add_routes,
    handle,
)
from proxy.api.http.metrics import Metrics
from proxy.api.inspector import inspector_routes, refusal_listener
from proxy.api.model_list import add_model_routes
from proxy.api.protocols import protocol_routes
from proxy.api.responses.store import ResponseStore
from proxy.core.settings import ServerSettings
from proxy.inspector.traces import Traces
from proxy.runtime.catalog import Catalog
from proxy.runtime.model import LoadedModel


def create_app(model: LoadedModel, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="toolcall-proxy", version=version("toolcall-proxy"), docs_url=None, redoc_url=None
    )
    metrics, traces = Metrics(model.cache), Traces(settings.traces)
    responder = Responder(model, metrics, traces)
    catalog = Catalog([model.card])
    catalog.loaded[model.card.name] = None

    async def answer(route: ModelRoute, body: bytes) -> Response:
        catalog.choose(None, route.kind)
        return await handle(
            Received(route.path, body), route.body, partial(route.handler, responder)
        )

    routes = [
        RawRoute(route.path, route.body, route.handler.__name__, partial(answer, route))
        if isinstance(route, ModelRoute)
        else route
        for route in protocol_routes(catalog, ResponseStore())
    ]
    # /openapi.json lists the routes in this order, with those under /v1/ first.
    add_routes(app, sorted(routes, key=lambda route: not route.path.startswith("/v1/")))
    app.include_router(inspector_routes(model, traces))
    add_model_routes(app, catalog)
    add_monitoring_routes(app, metrics)
    on_refusal = refusal_listener(traces)
    add_error_handlers(app, on_refusal)
    capacity = model.settings.parallel + settings.max_queue
    add_middleware(app, settings.access, capacity, metrics, on_refusal)
    return app
