"""What every request passes through, whatever its route: the middleware and the error handlers."""

import logging
import time
from collections.abc import Awaitable

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route as AnyRoute
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.failures import Failure, OnRefusal, log_request, refusing, url_advice
from proxy.api.http.guards import LOCAL_ORIGINS, AdmissionMiddleware
from proxy.api.http.metrics import Metrics
from proxy.api.http.shutdown import answering_when_cancelled
from proxy.core.errors import ProxyError, RequestError
from proxy.core.settings import Access


def add_error_handlers(app: FastAPI, on_refusal: OnRefusal) -> None:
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

    async def logging_app(scope: Scope, receive: Receive, send: Send) -> None:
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

    return logging_app


def add_middleware(
    app: FastAPI, access: Access, capacity: int, metrics: Metrics, on_refusal: OnRefusal
) -> None:
    """`capacity` is how many POST requests may be running or waiting at once.

    The middleware that is added last sees a request first. So the metrics count refusals too, and
    a CORS preflight request, which carries no key, is answered before the key is checked.
    """
    app.add_middleware(answering_when_cancelled)
    app.add_middleware(_logging_hang_ups)
    app.add_middleware(AdmissionMiddleware, access, capacity, on_refusal)
    app.add_middleware(
        CORSMiddleware, access.origins, ["*"], ["*"], allow_origin_regex=LOCAL_ORIGINS.pattern
    )
    app.add_middleware(metrics.counting)
