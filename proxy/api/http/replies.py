"""From a turn's events to an HTTP response, streamed or whole. A hang-up stops the work in both."""

import asyncio
import json
import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.core.errors import ProxyError, RequestError, UpstreamError
from proxy.core.events import Repair
from proxy.turn.events import Finished, TurnEvent

KEEP_ALIVE_SECONDS = 5.0
EXTENSION = "toolcall_proxy"
"""The one field that this server adds to a response."""

Json = dict[str, Any]
Choice = AsyncGenerator[list[TurnEvent]]

_log = logging.getLogger(__name__)
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sse(data: Json, *, named: bool = False) -> str:
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {json.dumps(data, separators=(',', ':'))}\n\n"


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(error: BaseException) -> "Failure":
        if isinstance(error, RequestError):
            return Failure(error.status, str(error), error.param, error.code)
        if isinstance(error, ProxyError):
            _log.error("%s", error)
            return Failure(error.status if isinstance(error, UpstreamError) else 500, str(error))
        _log.error("a request failed", exc_info=error)
        return Failure(500, "the server failed on this request; its log has the cause")

    @property
    def kind(self) -> str:
        kinds = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
        kinds |= {413: "request_too_large", 429: "rate_limit_error"}
        return kinds.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )

    def body(self) -> Json:
        """OpenAI's shape and Anthropic's at once: neither has a field that the other reads otherwise."""
        error: Json = {
            "type": self.kind,
            "message": self.message,
            "param": self.param,
            "code": self.code,
        }
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error}

    def response(self) -> Response:
        return json_response(
            self.body(), self.status, {"retry-after": "2"} if self.status in (429, 503) else None
        )


SHUTTING_DOWN = Failure(503, "the server is shutting down")


def json_response(
    body: Json | str, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    text = body if isinstance(body, str) else json.dumps(body)
    return Response(text.encode(errors="backslashreplace"), status, headers, "application/json")


class Writer(ABC):
    """One protocol's view of a turn. It sees every event, so `whole` is the stream, collected."""

    def __init__(self) -> None:
        self.repairs: list[Json] = []
        self.finished: dict[int, Finished] = {}

    def take(self, choice: int, event: TurnEvent) -> Iterable[str]:
        if isinstance(event, Repair):
            self.repairs.append({"choice": choice, "kind": event.kind, "detail": event.detail})
            return ()
        if isinstance(event, Finished):
            self.finished[choice] = event
        return self.write(choice, event)

    def extension(self) -> Json:
        usages = [self.finished[choice].usage for choice in sorted(self.finished)]
        engine = (
            {"diverged_at": usages[0].diverged_at, "passes": sum(u.passes for u in usages)}
            if usages
            else {}
        )
        return {EXTENSION: {"repairs": self.repairs} | engine}

    def body(self) -> str:
        return json.dumps(self.whole())

    @abstractmethod
    def begin(self) -> Iterable[str]: ...

    @abstractmethod
    def write(self, choice: int, event: TurnEvent) -> Iterable[str]: ...

    @abstractmethod
    def keep_alive(self) -> Iterable[str]: ...

    @abstractmethod
    def end(self) -> Iterable[str]: ...

    @abstractmethod
    def fail(self, failure: Failure) -> Iterable[str]: ...

    @abstractmethod
    def whole(self) -> Json: ...


class Reply(Response):
    def __init__(
        self, writer: Writer, choices: list[Choice], *, stream: bool, may_refuse: bool = False
    ) -> None:
        """If the driver `may_refuse`, a stream's headers wait a little for its verdict."""
        super().__init__()
        self._writer = writer
        self._choices = choices
        self._stream = stream
        self._may_refuse = may_refuse
        self._frames: list[str] = []
        self._wake = asyncio.Event()
        self._accepted = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = asyncio.create_task(self._work())
        answer = asyncio.create_task(self._answer(work, scope, receive, send))
        gone = asyncio.create_task(hang_up())
        try:
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:  # the server's time for shutting down is over
            work.cancel()
            await asyncio.wait([answer, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in (work, answer, gone):
                task.cancel()
            await asyncio.gather(work, answer, gone, return_exceptions=True)

    async def _work(self) -> Failure | None:
        """Never waits for the client, so a slow reader holds up nobody."""
        failure = None
        self._keep(self._writer.begin())
        try:
            async with asyncio.TaskGroup() as group:
                for index, choice in enumerate(self._choices):
                    group.create_task(self._follow(index, choice))
        except ExceptionGroup as errors:
            failure = Failure.of(errors.exceptions[0])
        except asyncio.CancelledError:
            failure = SHUTTING_DOWN
        self._keep(self._writer.fail(failure) if failure else self._writer.end())
        return failure

    async def _follow(self, index: int, choice: Choice) -> None:
        async with aclosing(choice):
            async for events in choice:
                self._accepted.set()
                for event in events:
                    self._keep(self._writer.take(index, event))

    def _keep(self, frames: Iterable[str]) -> None:
        frames = list(frames)
        if self._stream and frames:
            self._frames += frames
            self._wake.set()

    async def _answer(
        self, work: "asyncio.Task[Failure | None]", scope: Scope, receive: Receive, send: Send
    ) -> None:
        work.add_done_callback(lambda _: self._wake.set())
        if self._stream and self._may_refuse:
            verdict = asyncio.create_task(self._accepted.wait())
            await asyncio.wait(
                [work, verdict], timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            verdict.cancel()
        if self._stream and (self._accepted.is_set() or not self._may_refuse or not work.done()):
            return await self._send_stream(work, send)
        failure = await work
        response = failure.response() if failure else json_response(self._writer.body())
        await response(scope, receive, send)

    async def _send_stream(self, work: "asyncio.Task[Failure | None]", send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        more = True
        while more:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                    await self._wake.wait()
            except TimeoutError:
                self._keep(self._writer.keep_alive())
            self._wake.clear()
            body, self._frames, more = "".join(self._frames).encode(), [], not work.done()
            await send({"type": "http.response.body", "body": body, "more_body": more})
