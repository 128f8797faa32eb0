"""The parts of the application that are the same for every protocol. `api/app.py` joins them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route as AnyRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.bodies import parse_body, read_body
from proxy.api.http.guards import AdmissionMiddleware
from proxy.api.http.metrics import Metrics
from proxy.api.http.refusals import Listener, refusing, url_advice
from proxy.api.http.replies import Failure, Handover, Json, log_request
from proxy.api.http.shutdown import answering_when_cancelled
from proxy.core.errors import ProxyError, RequestError
from proxy.core.settings import Access

_SCHEMA_REF = "#/components/schemas/{model}"


class Received(NamedTuple):
    """A request as it came. It has a `handover` if another process has passed it on."""

    path: str
    body: bytes
    handover: Handover | None = None


received: ContextVar[Received] = ContextVar("received")
"""For a handler, the request that it is handling."""


@dataclass(frozen=True)
class PostRoute:
    """A route that takes a JSON body.

    `handler` is given an instance of `body`. It runs on a worker thread, because rendering a prompt
    and compiling a grammar would hold up the event loop. To refuse a request, it raises
    `RequestError`.

    `/openapi.json` shows the handler's name, and the names and docstrings of the body's classes.
    """

    path: str
    body: type[BaseModel]
    handler: Callable[[Any], Response]


@dataclass(frozen=True)
class QueryRoute:
    """A route without a body. `handler` may raise the same error. Unless async, it runs on a thread.

    FastAPI reads its signature, and fills its parameters from the path and the query.
    """

    method: str
    path: str
    handler: Callable[..., Response | Awaitable[Response]]


@dataclass(frozen=True)
class RawRoute:
    """A POST route whose `endpoint` gets the body's bytes, on the event loop.

    `name` and `body` are only for `/openapi.json`.
    """

    path: str
    body: type[BaseModel]
    name: str
    endpoint: Callable[[bytes], Awaitable[Response]]


Route = PostRoute | RawRoute | QueryRoute


async def handle(
    request: Received, body: type[BaseModel], handler: Callable[[Any], Response]
) -> Response:
    """Parse a request into an instance of `body`, and run its handler, both on a worker thread."""
    received.set(request)
    return await asyncio.to_thread(lambda: handler(parse_body(request.body, body)))


def add_routes(app: FastAPI, routes: list[Route]) -> None:
    """We parse the bodies ourselves, under our own limits, so FastAPI must be told their schemas."""
    for route in routes:
        if isinstance(route, QueryRoute):
            app.add_api_route(route.path, route.handler, methods=[route.method])
        else:
            _add_post_route(app, route)
    without_bodies = app.openapi

    def openapi() -> Json:
        bodies = dict.fromkeys(r.body for r in routes if not isinstance(r, QueryRoute))
        _, schemas = models_json_schema(
            [(body, "validation") for body in bodies], ref_template=_SCHEMA_REF
        )
        document = without_bodies()
        document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
        return document

    app.openapi = openapi  # type: ignore[method-assign]


def _add_post_route(app: FastAPI, route: PostRoute | RawRoute) -> None:
    async def endpoint(http: HttpRequest) -> Response:
        body = await read_body(http)
        if isinstance(route, RawRoute):
            return await route.endpoint(body)
        return await handle(Received(route.path, body), route.body, route.handler)

    schema = {"$ref": _SCHEMA_REF.format(model=route.body.__name__)}
    extra = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    name = route.name if isinstance(route, RawRoute) else route.handler.__name__
    app.post(route.path, name=name, openapi_extra=extra)(endpoint)


def add_monitoring_routes(
    app: FastAPI, metrics: Metrics, before_scrape: Callable[[], Awaitable[None]] | None = None
) -> None:
    @app.get("/health")
    async def health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def prometheus() -> Response:
        if before_scrape:
            await before_scrape()
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)


def add_error_handlers(app: FastAPI, on_refusal: Listener) -> None:
    async def on_error(http: HttpRequest, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            problem = error.errors()[0]
            error = RequestError(f"{problem['loc'][-1]}: {problem['msg']}", problem["loc"][-1])
        if not isinstance(error, HTTPException):
            return refusing(Failure.of(error), http.scope, on_refusal)
        path = http.scope["path"][:200]
        message = f"{error.detail}: {http.method} {path}"
        if error.status_code == 404:
            routes = (route.path_regex for route in app.routes if isinstance(route, AnyRoute))
            message += url_advice(str(http.base_url).rstrip("/"), path, routes)
        response = refusing(Failure(error.status_code, message), http.scope, on_refusal)
        response.headers.update(error.headers or {})
        return response

    for kind in (HTTPException, RequestValidationError, ProxyError, Exception):
        app.add_exception_handler(kind, on_error)


def _logging_hang_ups(app: ASGIApp) -> ASGIApp:
    """Middleware that logs a request whose client leaves, whatever that request is waiting for."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        began, is_over = time.monotonic(), False

        async def receiving() -> Message:
            nonlocal is_over
            message = await receive()
            if message["type"] == "http.disconnect" and not is_over:
                is_over, seconds = True, time.monotonic() - began
                cause = f"the client hung up after {seconds:.1f} seconds"
                log_request(logging.INFO, "cancelled", scope, cause)
            return message

        def sending(message: Message) -> Awaitable[None]:
            nonlocal is_over
            is_over |= message["type"] == "http.response.body" and not message.get("more_body")
            return send(message)

        await app(scope, receiving, sending)

    return logged


def add_middleware(
    app: FastAPI, access: Access, capacity: int, metrics: Metrics, on_refusal: Listener
) -> None:
    """`capacity` is how many POST requests may be running or waiting at once.

    The middleware that is added last sees a request first. So the metrics count refusals too, and
    a CORS preflight request, which carries no key, is answered before the key is checked.
    """
    app.add_middleware(answering_when_cancelled)
    app.add_middleware(_logging_hang_ups)
    app.add_middleware(AdmissionMiddleware, access, capacity, on_refusal)
    if access.origins:
        app.add_middleware(CORSMiddleware, access.origins, ["*"], ["*"])
    app.add_middleware(metrics.counting)
