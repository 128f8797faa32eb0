"""How a protocol declares its routes, and what their handlers use to have a model answer."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response
from starlette.types import Scope

from proxy.api.http.bodies import load_body, validated
from proxy.api.http.failures import Failure, Json, json_response
from proxy.api.http.metrics import AnswerCounter, Metrics
from proxy.api.http.replies import Deferred, Reply, Writer
from proxy.core.request import Request
from proxy.drivers.embedding import Vectors
from proxy.inspector.conversations import Sent
from proxy.inspector.refusals import Refused
from proxy.inspector.traces import Traces, Tracing
from proxy.runtime.catalog import Kind
from proxy.runtime.interface import (
    Accepted,
    Embedded,
    EmbeddingTask,
    GenerationTask,
    Model,
    Models,
    Update,
)

_BODY, _MODEL = "toolcall_proxy.body", "toolcall_proxy.model"
"""The keys of a request's scope under which a refusal finds the body, and the name of its model."""


@dataclass(frozen=True)
class PostRoute:
    """A route that takes a JSON body.

    `handler` is given a `Responder` and an instance of `body`. It runs on a worker thread, because
    reading a large body would hold up the event loop. To refuse a request, it raises `RequestError`.
    `/openapi.json` shows the handler's name, and the names and docstrings of the body's classes.
    """

    path: str
    body: type[BaseModel]
    handler: Callable[["Responder", Any], Response]


@dataclass(frozen=True)
class QueryRoute:
    """A route without a body. FastAPI fills the handler's parameters from the path and the query."""

    method: str
    path: str
    handler: Callable[..., Response | Awaitable[Response]]


Route = PostRoute | QueryRoute


@dataclass(frozen=True)
class Server:
    """What all the requests to one application share."""

    models: Models
    metrics: Metrics
    traces: Traces

    def on_refusal(self, failure: Failure, scope: Scope) -> None:
        """Only a POST gets a row. Browsers and clients ask for much else that they can do without."""
        if scope["method"] == "POST" and scope["path"] != "/inspector/parse":
            error = (failure.status, failure.message, failure.param, failure.code)
            refused = Refused(scope["path"], *error, scope.get(_MODEL, ""))
            self.traces.refusals.add(refused, scope.get(_BODY))


class Responder:
    """One request, as its handler sees it.

    The methods only set a response up. Nothing is loaded, generated, traced or counted until the event
    loop runs that response.
    """

    def __init__(self, server: Server, scope: Scope, body: bytes) -> None:
        self.models = server.models
        self._server = server
        self._scope = scope
        self._loop = asyncio.get_running_loop()
        self._body = scope[_BODY] = body

    def handle(self, route: PostRoute) -> Response:
        data = load_body(self._body)
        self._scope[_MODEL] = name if isinstance(name := data.get("model"), str) else ""
        return route.handler(self, validated(data, route.body))

    def choose(self, kind: Kind = "chat", keep_alive: float | None = None) -> Model:
        """The model that the body names."""
        self._scope[_MODEL] = name = self.models.catalog.choose(self._scope[_MODEL], kind).name
        return self.models.model(name, keep_alive)

    def report(self, failure: Failure) -> None:
        """Tell the log and the inspector of a refusal that the handler sends in a way of its own."""
        failure.log(self._scope)
        self._loop.call_soon_threadsafe(self._server.on_refusal, failure, self._scope)

    def generate(
        self,
        model: Model,
        request: Request,
        writer: Writer,
        *,
        stream: bool | None,
        choices: int = 1,
        raw_prompts: list[str | list[int]] | None = None,
        resolved: Json | None = None,
        path: str = "",
    ) -> Response:
        """With the fields of `resolved` in its body, the request needs nothing that is stored here.

        That is how a run file has it, under `path` if it cannot be replayed under its own.
        """
        traces, tracing = self._server.traces, None
        is_traced = bool(traces.limit and not raw_prompts)
        task = GenerationTask(request, choices, raw_prompts or (), is_traced, writer.request_id)
        if is_traced:
            path, fields = path or self._scope["path"], json.dumps(resolved or {}).encode()
            sent = Sent.of(path, self._body, fields, writer.stored_as, request)
            tracing = Tracing(traces, task, model.card, sent, streams=bool(stream))
        counter = AnswerCounter(self._server.metrics, task.answers)
        observers = (counter, _Inspection(self._server, self._scope, tracing))
        return Reply(writer, model.generate(task), observers, stream=bool(stream))

    def preview(
        self, model: Model, request: Request, render: Callable[[str, int], Json]
    ) -> Response:
        """`render` makes the body from the prompt's text and its size in tokens."""

        async def work() -> Response:
            return json_response(render(*await model.preview(request)))

        return Deferred(work)

    def embed(
        self, model: Model, task: EmbeddingTask, render: Callable[[Embedded], Json]
    ) -> Response:
        """`render` should put the array or its rows into the body without `tolist`; see `_listed`."""

        def encoded(embedded: Embedded) -> Response:
            return json_response(
                json.dumps(render(embedded), separators=(",", ":"), default=_listed)
            )

        async def work() -> Response:
            return await asyncio.to_thread(encoded, await model.embed(task))

        return Deferred(work)


@dataclass
class _Inspection:
    """The `Observer` that gives a request its traces, or a refusal's row if no answer begins."""

    server: Server
    scope: Scope
    tracing: Tracing | None
    is_accepted: bool = False

    def take(self, update: Update) -> None:
        self.is_accepted |= isinstance(update, Accepted)
        if self.tracing:
            self.tracing.take(update)

    def end(self, failure: Failure | None) -> None:
        if failure and not self.is_accepted:
            self.server.on_refusal(failure, self.scope)
            if self.tracing:
                self.tracing.discard()
        elif self.tracing:
            self.tracing.end(failure.message if failure else None)


def _listed(array: Vectors) -> object:
    """The JSON encoder is in C, and would hold the GIL for the seconds that a large answer takes.

    It calls this for each row, and each call lets the event loop's thread run.
    """
    return list(array) if array.ndim > 1 else array.tolist()
