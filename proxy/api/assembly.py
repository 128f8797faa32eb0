"""The application that clients see, which is the same wherever its models run."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Response

from proxy.api.common.routes import ModelRoute
from proxy.api.http.middleware import (
    RawRoute,
    add_error_handlers,
    add_middleware,
    add_monitoring_routes,
    add_routes,
)
from proxy.api.http.metrics import Metrics
from proxy.api.inspector import inspector_routes, refusal_listener
from proxy.api.model_list import add_model_routes
from proxy.api.protocols import protocol_routes
from proxy.api.responses.store import ResponseStore
from proxy.core.settings import ServerSettings
from proxy.inspector.views import TraceViews
from proxy.runtime.catalog import Catalog


@dataclass(frozen=True)
class Parts:
    """What an application is assembled from. `answer` gets a model's route and the body's bytes."""

    catalog: Catalog
    store: ResponseStore
    metrics: Metrics
    views: TraceViews
    answer: Callable[[ModelRoute, bytes], Awaitable[Response]]
    clear_cache: Callable[[], Awaitable[None]]
    before_scrape: Callable[[], Awaitable[None]] | None = None


def assemble(parts: Parts, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="toolcall-proxy", version=version("toolcall-proxy"), docs_url=None, redoc_url=None
    )
    routes = [
        RawRoute(route.path, route.body, route.handler.__name__, partial(parts.answer, route))
        if isinstance(route, ModelRoute)
        else route
        for route in protocol_routes(parts.catalog, parts.store, parts.views.forget)
    ]
    # /openapi.json lists the routes in this order, with those under /v1/ first.
    add_routes(app, sorted(routes, key=lambda route: not route.path.startswith("/v1/")))
    app.include_router(inspector_routes(parts.catalog, parts.views, parts.clear_cache))
    add_model_routes(app, parts.catalog)
    add_monitoring_routes(app, parts.metrics, parts.before_scrape)
    on_refusal = refusal_listener(parts.views.traces)
    add_error_handlers(app, on_refusal)
    capacity = sum(card.parallel for card in parts.catalog.cards.values()) + settings.max_queue
    add_middleware(app, settings.access, capacity, parts.metrics, on_refusal)
    return app
