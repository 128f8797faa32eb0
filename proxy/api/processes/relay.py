"""One request in the front: waiting for its model, and relaying that process's response."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from proxy.api.common.routes import ModelRoute
from proxy.api.http import replies
from proxy.api.http.middleware import Received
from proxy.api.http.bodies import parse_body
from proxy.api.http.refusals import Listener, refusing
from proxy.api.http.replies import SHUTTING_DOWN, Failure, Handover, StreamWriter, disconnected
from proxy.runtime.remote.process import Child, Exchange
from proxy.core.errors import ProxyError
from proxy.runtime.pool import Pool

_SENDINGS = 3
"""How often a request is sent to a process that turns out to have died before it arrived."""


@dataclass(frozen=True)
class Routed:
    """A request, and the name of the model that is to answer it."""

    route: ModelRoute
    body: bytes
    model: str
    keep_alive: float | None
    trace_id: int


class Relay(Response):
    """Owns the response to one request that a model's process answers. It runs on the event loop.

    While the model is not loaded, and after its process has died, the frames are written here.
    `_has_begun` says that the client has the response's headers. `_events` counts the frames written
    here and the server-sent events relayed, because the Responses API numbers them.
    """

    def __init__(self, request: Routed, pool: Pool[Child], on_refusal: Listener) -> None:
        super().__init__()
        self._request = request
        self._pool = pool
        self._on_refusal = on_refusal
        self._handover = Handover(trace_id=request.trace_id)
        self._arrived = time.monotonic()
        self._has_begun = False
        self._events = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relaying = asyncio.create_task(self._relay(send))
        leaving = asyncio.create_task(disconnected(receive))
        try:
            await asyncio.wait([relaying, leaving], return_when=asyncio.FIRST_COMPLETED)
            failure = relaying.result() if relaying.done() else None
        except asyncio.CancelledError:  # the grace period of a shutdown is over
            failure = SHUTTING_DOWN
        except ProxyError as error:
            failure = Failure.of(error)
        finally:
            relaying.cancel()
            leaving.cancel()
        if failure:
            response = refusing(failure, scope, self._on_refusal)
            if not self._has_begun:
                await response(scope, receive, send)
            elif writer := self._writer:
                writer.adopt(replace(self._handover, frames=self._events))
                await self._send_frames(writer.fail(failure), send, more=False)

    async def _relay(self, send: Send) -> Failure | None:
        request = self._request
        for _ in range(_SENDINGS):
            if request.model not in self._pool.catalog.loaded:
                await asyncio.to_thread(lambda: self._writer)  # a faulty body must not cause a load
            with self._pool.lease(request.model, request.keep_alive) as lease:
                child = await self._loaded(lease, send)
                handover = replace(self._handover, frames=self._events)
                with child.exchange(
                    Received(request.route.path, request.body, handover)
                ) as exchange:
                    ending = await self._pass_on(exchange, send)
            if ending is not None:
                return ending if isinstance(ending, Failure) else None
            if exchange.is_accepted:
                break
        how = f"the process of {request.model} {child.ended.result()}"
        return Failure(502, f"{how}; the next request starts it again", code="model_process_ended")

    async def _loaded(self, lease: "asyncio.Future[Child]", send: Send) -> Child:
        """A stream begins as late as it may, since until then an error can still have a status."""
        while not lease.done():
            await asyncio.wait([lease], timeout=replies.KEEP_ALIVE_SECONDS)
            self._handover = replace(self._handover, load_seconds=time.monotonic() - self._arrived)
            if lease.done() or not (writer := self._writer):
                continue
            if self._has_begun:
                await self._send_frames(writer.keep_alive(), send)
                continue
            writer.adopt(self._handover)
            headers = [*writer.headers(), (b"x-request-id", self._handover.request_id.encode())]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            self._has_begun = True
            await self._send_frames([*writer.begin()] or writer.keep_alive(), send)
        return lease.result()

    async def _pass_on(self, exchange: Exchange, send: Send) -> Message | Failure | None:
        """Gives the response's last message, or the refusal, or None if the process has died."""
        start = None
        while isinstance(message := await exchange.replies.get(), dict):
            if message["type"] == "http.response.start":
                start = None if self._has_begun else message
                if any(name == b"content-length" for name, _ in message["headers"]):
                    continue  # it goes with its body, so that a death in between still gets a status
            if start:
                await send(start)
                start, self._has_begun = None, True
            if "body" in message:
                await send(message)
                self._events += message["body"].count(b"\n\n")
                if not message.get("more_body"):
                    break
        return message

    async def _send_frames(self, frames: Iterable[str], send: Send, *, more: bool = True) -> None:
        frames = list(frames)
        self._events += len(frames)
        body = "".join(frames).encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    @cached_property
    def _writer(self) -> StreamWriter | None:
        """It is None if the request asks for no stream. Only for this is a body validated here."""
        route, body, model = self._request.route, self._request.body, self._request.model
        return route.stream_writer(model, parse_body(body, route.body))
