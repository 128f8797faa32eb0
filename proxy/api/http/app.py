"""The application: routes, errors and guards."""

import asyncio
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from proxy.api.chat.request import ChatBody
from proxy.api.completions.request import CompletionBody
from proxy.api.http.bodies import parse_body, read_body
from proxy.api.http.guards import AdmissionMiddleware
from proxy.api.http.metrics import Metrics
from proxy.api.http.replies import Failure, Json
from proxy.api.http.shutdown import answering_when_cancelled
from proxy.api.inspector import inspector_routes
from proxy.api.messages.request import MessagesBody
from proxy.api.responses.request import ResponsesBody
from proxy.api.routes import Protocols
from proxy.core.errors import ProxyError
from proxy.core.settings import ServerSettings
from proxy.inspector.traces import Traces
from proxy.runtime.model import LoadedModel

_SCHEMAS = "#/components/schemas/{model}"


def create_app(model: LoadedModel, settings: ServerSettings) -> FastAPI:
    app = FastAPI(
        title="toolcall-proxy", version=version("toolcall-proxy"), docs_url=None, redoc_url=None
    )
    metrics, traces = Metrics(), Traces(settings.traces)
    _add_posts(app, Protocols(model, metrics, traces))
    app.include_router(inspector_routes(model, traces))
    _add_gets(app, model, metrics)
    for kind in (HTTPException, ProxyError, Exception):
        app.add_exception_handler(kind, _on_error)
    app.add_middleware(answering_when_cancelled)
    app.add_middleware(
        AdmissionMiddleware, settings.access, model.settings.parallel + settings.max_queue
    )
    if settings.access.origins:
        app.add_middleware(CORSMiddleware, settings.access.origins, ["*"], ["*"])
    app.add_middleware(metrics.counting)
    return app


def _add_posts(app: FastAPI, protocols: Protocols) -> None:
    def post(path: str, model: type[BaseModel], handle: Callable[[Any], Response]) -> None:
        async def route(http: HttpRequest) -> Response:
            body = await read_body(http)
            return await asyncio.to_thread(lambda: handle(parse_body(body, model)))

        content = {"application/json": {"schema": {"$ref": _SCHEMAS.format(model=model.__name__)}}}
        described = {"requestBody": {"required": True, "content": content}}
        app.post(path, name=handle.__name__, openapi_extra=described)(route)

    post("/v1/chat/completions", ChatBody, protocols.chat_completions)
    post("/v1/completions", CompletionBody, protocols.completions)
    post("/v1/responses", ResponsesBody, protocols.responses)
    post("/v1/messages", MessagesBody, protocols.messages)
    post("/v1/messages/count_tokens", MessagesBody, protocols.count_tokens)
    post("/apply-template", ChatBody, protocols.apply_template)
    routes_only = app.openapi

    def openapi() -> Json:
        bodies = (ChatBody, CompletionBody, ResponsesBody, MessagesBody)
        _, schemas = models_json_schema([(b, "validation") for b in bodies], ref_template=_SCHEMAS)
        document = routes_only()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_gets(app: FastAPI, model: LoadedModel, metrics: Metrics) -> None:
    size = model.info.context_size
    card = {
        "id": model.info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "toolcall-proxy",
        # Clients look for the context size under OpenRouter's, vLLM's and llama-server's names.
        "context_length": size,
        "max_model_len": size,
        "meta": {"n_ctx": size},
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{model:path}", name="model")
    async def model_by_name(model: str) -> Json:
        return card

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _on_error(http: HttpRequest, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return Failure.of(error).response()
    message = f"{error.detail}: {http.method} {http.scope['path'][:200]}"
    response = Failure(error.status_code, message).response()
    response.headers.update(error.headers or {})
    return response
