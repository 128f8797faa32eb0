"""From a turn's events to an HTTP response, streamed or whole. A disconnect cancels either."""

import asyncio
import json
import logging
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.core.errors import ProxyError, RequestError, SchemaNotMetError, UpstreamError
from proxy.core.events import Repair
from proxy.core.ids import new_request_id
from proxy.turn.events import Finished, TurnEvent

KEEP_ALIVE_SECONDS = 5.0
"""The longest that a stream stays silent."""
EXTENSION = "toolcall_proxy"
"""The one field that this server adds to a response."""

Json = dict[str, Any]
Choice = AsyncGenerator[list[TurnEvent]]
"""The events of one answer, in batches. A request with `n` set to 3 has three of these."""

_log = logging.getLogger(__name__)
_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_PLAIN_ERRORS = re.compile(r"/api/(\w+|blobs/.*)")
"""Ollama's routes, whose clients take only a text as the error."""


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sse(data: Json, *, named: bool = False) -> str:
    """One server-sent event. A `named` one repeats its `type` in an `event:` line."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {_compact_json(data)}\n\n"


def log_request(level: int, outcome: str, scope: Scope, cause: str) -> None:
    """One line. The client chose the path and may be quoted, so control characters are escaped."""
    line = f"{outcome} {scope['method']} {scope['path'][:200]}: {cause}"
    _log.log(level, "%s", "".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


@dataclass(frozen=True)
class Failure:
    """An error as the client sees it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(error: BaseException) -> "Failure":
        """An unforeseen error's text goes to the log, and not to the client."""
        if isinstance(error, RequestError):
            return Failure(error.status, str(error), error.param, error.code)
        if isinstance(error, ProxyError):
            return Failure(error.status if isinstance(error, UpstreamError) else 500, str(error))
        _log.error("a request failed", exc_info=error)
        return Failure(500, "the server failed on this request; its log has the cause")

    def log(self, scope: Scope) -> None:
        # That message quotes the model's values, which may be secrets.
        cause = self.code if self.status == SchemaNotMetError.status else self.message[:1000]
        level = logging.ERROR if self.status >= 500 else logging.WARNING
        log_request(level, f"{self.status} for", scope, str(cause))

    @property
    def kind(self) -> str:
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
        kinds |= {413: "request_too_large", 429: "rate_limit_error"}
        return kinds.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )

    def body(self) -> Json:
        """It has the fields of OpenAI's errors and of Anthropic's."""
        error: Json = {
            "type": self.kind,
            "message": self.message,
            "param": self.param,
            "code": self.code,
        }
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def response(self, scope: Scope) -> Response:
        body = {"error": self.message} if _PLAIN_ERRORS.fullmatch(scope["path"]) else self.body()
        headers = {"retry-after": "2"} if self.status in (429, 503) else None
        return json_response(body, self.status, headers)


SHUTTING_DOWN = Failure(503, "the server is shutting down")


def json_response(
    body: Json | str, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    text = body if isinstance(body, str) else json.dumps(body)
    return Response(text.encode(errors="backslashreplace"), status, headers, "application/json")


@dataclass(frozen=True)
class Handover:
    """How the server's process and a model's process write one response between them.

    The former may have to open the stream before the model is loaded, or to end it when the model's
    process has died. So it chooses the ids, and counts the `frames` that the client has been sent.
    """

    request_id: str = field(default_factory=new_request_id)
    key: str = field(default_factory=lambda: new_id(""))
    """The response's id without its prefix."""
    created: int = field(default_factory=lambda: int(time.time()))
    frames: int = 0
    load_seconds: float = 0
    """How long the request has waited for its model."""
    trace_id: int = 0
    """The number under which the inspector lists the first choice. The others follow it."""


class StreamWriter(ABC):
    """The frames of a protocol's stream that need no model: its opening, keep-alives and errors."""

    media_type = "text/event-stream; charset=utf-8"

    def adopt(self, handover: Handover) -> None:  # noqa: B027 - not every protocol has ids
        """Use the handover's ids. If it has frames, `begin` must leave out those that were sent."""

    def headers(self) -> list[tuple[bytes, bytes]]:
        return [
            (b"content-type", self.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the frames back
        ]

    @abstractmethod
    def begin(self) -> Iterable[str]:
        """The frames that open the stream."""

    @abstractmethod
    def keep_alive(self) -> Iterable[str]:
        """Frames that add no content, but reset the idle timeout of this protocol's clients."""

    @abstractmethod
    def fail(self, failure: Failure) -> Iterable[str]:
        """The frames that close the stream with an error."""


class Writer(StreamWriter):
    """Turns the events of one request into a protocol's stream frames, and into its whole response.

    A `Reply` calls `begin`, then `take` for each event, then `end` or `fail`. It does so whether or
    not the client asked for a stream, and discards the frames if not. The whole response is thus
    made from what streaming has collected, and the two cannot drift apart. Many of the methods are
    generators, so they have no effect until their frames are consumed.

    This base class owns the repairs so far, and the `Finished` event of each choice that has ended.
    A writer is made on a worker thread, and from then on only the event loop uses it.
    """

    def __init__(self) -> None:
        self.request_id = new_request_id()
        """It goes into the id of each call. A chat's is that of its `Prepared`."""
        self.repairs: list[Json] = []
        self.finished: dict[int, Finished] = {}

    def take(self, choice: int, event: TurnEvent) -> Iterable[str]:
        if isinstance(event, Repair):
            self.repairs.append({"choice": choice, "kind": event.kind, "detail": event.detail})
            return ()
        if isinstance(event, Finished):
            self.finished[choice] = event
        return self.write(choice, event)

    @property
    def stored_as(self) -> str:
        """The id by which a client can delete the response, in a protocol that stores any."""
        return ""

    def extension(self) -> Json:
        """The `toolcall_proxy` field, to be merged into a response."""
        usages = [self.finished[choice].usage for choice in sorted(self.finished)]
        engine = (
            {"diverged_at": usages[0].diverged_at, "passes": sum(u.passes for u in usages)}
            if usages
            else {}
        )
        return {EXTENSION: {"repairs": self.repairs} | engine}

    def body(self) -> str:
        """The text of the response that is not streamed."""
        return json.dumps(self.whole())

    @abstractmethod
    def write(self, choice: int, event: TurnEvent) -> Iterable[str]:
        """The frames for one event. It is never a `Repair`."""

    @abstractmethod
    def end(self) -> Iterable[str]:
        """The frames that close the stream, once every choice has finished."""

    @abstractmethod
    def whole(self) -> Json:
        """The response as one object, once every choice has finished."""


async def disconnected(receive: Receive) -> None:
    """Returns when the client has gone. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply(Response):
    """Runs one request's choices, and sends what the writer makes of them.

    It is made on a worker thread and then runs on the event loop, as three tasks. One generates,
    one responds, and one waits for the client to disconnect, which cancels the other two.

    `_frames` holds the frames that are generated and not yet sent, and stays empty unless we stream.
    `_wake` tells the responding task that there are new frames, or that generation has ended.
    `_accepted` is set once any choice has yielded, which shows that the driver took the job.
    `_answered` is set then too, or when generation ends first. `_sent_at` is when the stream last sent.
    """

    def __init__(
        self, writer: Writer, choices: list[Choice], *, stream: bool, may_refuse: bool = False
    ) -> None:
        """`may_refuse` says that the driver can still reject the job, as an upstream server can."""
        super().__init__()
        self._writer = writer
        self._choices = choices
        self._stream = stream
        self._may_refuse = may_refuse
        self._frames: list[str] = []
        self._wake = asyncio.Event()
        self._answered = asyncio.Event()
        self._accepted = False
        self._sent_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = asyncio.create_task(self._generate(scope))
        response = asyncio.create_task(self._respond(generation, scope, receive, send))
        disconnect = asyncio.create_task(disconnected(receive))
        try:
            await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            # The grace period of a shutdown is over. Stop generating, but let the error be sent.
            generation.cancel()
            await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (generation, response, disconnect):
                task.cancel()
            await asyncio.gather(generation, response, disconnect, return_exceptions=True)

    async def _generate(self, scope: Scope) -> Failure | None:
        """Run all choices at once. This never waits for the client, so a slow one delays nobody."""
        failure = None
        self._enqueue(self._writer.begin())
        try:
            async with asyncio.TaskGroup() as group:
                for index, choice in enumerate(self._choices):
                    group.create_task(self._consume(index, choice))
        except ExceptionGroup as errors:
            failure = Failure.of(errors.exceptions[0])
            failure.log(scope)
        except asyncio.CancelledError:
            failure = SHUTTING_DOWN
        self._enqueue(self._writer.fail(failure) if failure else self._writer.end())
        return failure

    async def _consume(self, index: int, choice: Choice) -> None:
        async with aclosing(choice):
            async for events in choice:
                self._accepted = True
                self._answered.set()
                for event in events:
                    self._enqueue(self._writer.take(index, event))

    def _enqueue(self, frames: Iterable[str]) -> None:
        frames = list(frames)
        if self._stream and frames:
            self._frames += frames
            self._wake.set()

    async def _respond(
        self, generation: "asyncio.Task[Failure | None]", scope: Scope, receive: Receive, send: Send
    ) -> None:
        generation.add_done_callback(lambda _: self._wake.set())
        if self._stream and await self._may_begin_stream(generation):
            return await self._send_stream(generation, send)
        failure = await generation
        response = failure.response(scope) if failure else json_response(self._writer.body())
        await response(scope, receive, send)

    async def _may_begin_stream(self, generation: "asyncio.Task[Failure | None]") -> bool:
        """False if the driver has refused the job, so that the client can get a real error status.

        A stream's headers say 200, and cannot be taken back. So we wait for a driver that may
        refuse, but no longer than a stream may be silent.
        """
        if not self._may_refuse:
            return True
        generation.add_done_callback(lambda _: self._answered.set())
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await self._answered.wait()
        return self._accepted or not generation.done()

    async def _send_stream(self, generation: "asyncio.Task[Failure | None]", send: Send) -> None:
        await send(
            {"type": "http.response.start", "status": 200, "headers": self._writer.headers()}
        )
        self._sent_at = time.monotonic()
        keeping_alive = asyncio.create_task(self._keep_alive(generation))
        try:
            more = True
            while more:
                await self._wake.wait()
                self._wake.clear()
                body, self._frames, more = "".join(self._frames).encode(), [], not generation.done()
                self._sent_at = time.monotonic()
                await send({"type": "http.response.body", "body": body, "more_body": more})
        finally:
            keeping_alive.cancel()

    async def _keep_alive(self, generation: "asyncio.Task[Failure | None]") -> None:
        """This is a task of its own, because a timeout on each wait for a token would cost more."""
        while True:
            sent_at = self._sent_at
            await asyncio.sleep(sent_at + KEEP_ALIVE_SECONDS - time.monotonic())
            if self._sent_at == sent_at:
                self._sent_at = time.monotonic()
                if not (self._frames or generation.done()):
                    self._enqueue(self._writer.keep_alive())
