"""The application, and the one module that knows every protocol. A new protocol goes here."""

import asyncio
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema

from proxy.api.chat import CHAT_ROUTES
from proxy.api.common.responder import PostRoute, QueryRoute, Responder, Route, Server
from proxy.api.completions import COMPLETIONS_ROUTES
from proxy.api.embeddings import EMBEDDINGS_ROUTES
from proxy.api.http.bodies import read_body
from proxy.api.http.failures import Json
from proxy.api.http.metrics import Metrics
from proxy.api.http.middleware import add_error_handlers, add_middleware
from proxy.api.inspector import inspector_routes
from proxy.api.llama_server import llama_server_routes
from proxy.api.messages.routes import MESSAGES_ROUTES
from proxy.api.model_list import add_model_routes
from proxy.api.ollama.routes import ollama_routes
from proxy.api.responses.routes import responses_routes
from proxy.core.settings import ServerSettings
from proxy.inspector.traces import Traces
from proxy.runtime.catalog import Aliases
from proxy.runtime.in_process import OneModel
from proxy.runtime.interface import Models
from proxy.runtime.opening import ServedModel

_SCHEMA_REF = "#/components/schemas/{model}"


def create_app(model: ServedModel, settings: ServerSettings, aliases: Aliases = ()) -> FastAPI:
    """The application for one model that is loaded already."""
    return assemble(OneModel(model, aliases), settings)


def assemble(models: Models, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="toolcall-proxy", version=version("toolcall-proxy"), docs_url=None, redoc_url=None
    )
    catalog, traces = models.catalog, Traces(settings.traces)
    server = Server(models, Metrics(models), traces)
    models.on_snapshot = traces.update
    routes: list[Route] = [
        *CHAT_ROUTES,
        *COMPLETIONS_ROUTES,
        *responses_routes(traces.forget),
        *MESSAGES_ROUTES,
        *EMBEDDINGS_ROUTES,
        *ollama_routes(catalog),
        *llama_server_routes(catalog),
    ]
    _add_routes(app, server, routes)
    app.include_router(inspector_routes(models, traces))
    add_model_routes(app, catalog)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(await server.metrics.scrape(), media_type=CONTENT_TYPE_LATEST)

    add_error_handlers(app, server.on_refusal)
    capacity = sum(card.parallel for card in catalog.cards.values()) + settings.max_queue
    add_middleware(app, settings.access, capacity, server.metrics, server.on_refusal)
    return app


def _add_routes(app: FastAPI, server: Server, routes: list[Route]) -> None:
    """We parse the bodies ourselves, under our own limits, so FastAPI must be told their schemas."""
    for route in routes:
        if isinstance(route, QueryRoute):
            app.add_api_route(route.path, route.handler, methods=[route.method])
        else:
            _add_post_route(app, server, route)
    without_bodies = app.openapi

    def openapi() -> Json:
        bodies = dict.fromkeys(route.body for route in routes if isinstance(route, PostRoute))
        _, schemas = models_json_schema(
            [(body, "validation") for body in bodies], ref_template=_SCHEMA_REF
        )
        document = without_bodies()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_post_route(app: FastAPI, server: Server, route: PostRoute) -> None:
    async def endpoint(http: HttpRequest) -> Response:
        responder = Responder(server, http.scope, await read_body(http))
        return await asyncio.to_thread(responder.handle, route)

    schema = {"$ref": _SCHEMA_REF.format(model=route.body.__name__)}
    extra = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    app.post(route.path, name=route.handler.__name__, openapi_extra=extra)(endpoint)
