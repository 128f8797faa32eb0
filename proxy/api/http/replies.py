"""From a model's updates to an HTTP response, streamed or whole. A disconnect cancels either."""

import asyncio
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Literal, Protocol

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.http.failures import SHUTTING_DOWN, Failure, Json, json_response
from proxy.core.events import Repair
from proxy.core.request import new_request_id
from proxy.runtime.interface import Accepted, Update
from proxy.turn.events import Finished, TurnEvent

KEEP_ALIVE_SECONDS = 5.0
"""The longest that a stream stays silent."""
EXTENSION = "toolcall_proxy"
"""The one field that this server adds to a response."""

_compact_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def sse(data: Json, *, named: bool = False) -> str:
    """One server-sent event. A `named` one repeats its `type` in an `event:` line."""
    name = f"event: {data['type']}\n" if named else ""
    return f"{name}data: {_compact_json(data)}\n\n"


class Writer(ABC):
    """Turns the events of one request into a protocol's stream frames, and into its whole response.

    A `Reply` calls `begin`, `accept`, then `take` for each event, then `end` or `fail`. It does so
    whether or not the client asked for a stream, and discards the frames if not. The whole response is
    thus made from what streaming has collected, and the two cannot drift apart. Many of the methods are
    generators, so they have no effect until their frames are consumed.
    """

    media_type = "text/event-stream; charset=utf-8"

    def __init__(self) -> None:
        self.request_id = new_request_id()
        """It goes into `x-request-id` and into the id of each call, and the inspector shows it."""
        self.repairs: list[Json] = []
        self.finished: dict[int, Finished] = {}

    def accept(self, accepted: Accepted) -> Iterable[str]:
        """The frames that had to wait for the model to be loaded and the prompt to be counted."""
        return ()

    def explain(self, error: Exception) -> Failure:
        return Failure.of(error)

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
    def begin(self) -> Iterable[str]:
        """The frames that open the stream."""

    @abstractmethod
    def keep_alive(self) -> Iterable[str]:
        """Frames that add no content, but reset the idle timeout of this protocol's clients."""

    @abstractmethod
    def write(self, choice: int, event: TurnEvent) -> Iterable[str]:
        """The frames for one event. It is never a `Repair`."""

    @abstractmethod
    def end(self) -> Iterable[str]:
        """The frames that close the stream, once every choice has finished."""

    @abstractmethod
    def fail(self, failure: Failure) -> Iterable[str]:
        """The frames that close the stream with an error."""

    @abstractmethod
    def whole(self) -> Json:
        """The response as one object, once every choice has finished."""


class Observer(Protocol):
    """What follows a reply beside its writer, such as the metrics."""

    def take(self, update: Update) -> None: ...

    def end(self, failure: Failure | None) -> None:
        """There is no failure if the answers have finished, or if the client has left."""


async def _disconnected(receive: Receive) -> None:
    """Returns when the client has gone. The request's body must have been read."""
    while (await receive())["type"] != "http.disconnect":
        pass


class Deferred(Response):
    """The response that `work` gives on the event loop. A disconnect cancels the work."""

    def __init__(self, work: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._work())
        disconnect = asyncio.create_task(_disconnected(receive))
        try:
            await asyncio.wait([work, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            disconnect.cancel()
            await asyncio.gather(work, disconnect, return_exceptions=True)
        if not work.cancelled():
            await work.result()(scope, receive, send)


class Reply(Response):
    """Sends what the writer makes of one request's updates.

    It runs as three tasks. One generates, one responds, and one waits for the client to disconnect,
    which cancels the other two. Generating never waits for the client, so one that has stopped reading
    holds no model.
    """

    def __init__(
        self,
        writer: Writer,
        updates: AsyncGenerator[Update],
        observers: Sequence[Observer],
        *,
        stream: bool,
    ) -> None:
        super().__init__()
        self._writer = writer
        self._updates = updates
        self._observers = observers
        self._stream = stream
        self._body = ""
        self._frames: list[str] = []
        """Those that are generated and not yet sent."""
        self._wake = asyncio.Event()
        """It is set when there are new frames, when `_stage` has changed, and when generation ends."""
        self._stage: Literal["preparing", "waiting", "answering"] = "preparing"
        """A request that is waiting, for a load or for an upstream, can still be refused."""
        self._has_left = False
        self._sent_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = asyncio.create_task(self._generate(scope))
        response = asyncio.create_task(self._respond(generation, scope, receive, send))
        disconnect = asyncio.create_task(_disconnected(receive))
        try:
            await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        except asyncio.CancelledError:
            # The grace period of a shutdown is over. Stop generating, but let the error be sent.
            generation.cancel()
            await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._has_left = True
            for task in (generation, response, disconnect):
                task.cancel()
            await asyncio.gather(generation, response, disconnect, return_exceptions=True)
        if not response.cancelled():
            response.result()  # an error in reporting an error must still end the connection

    async def _generate(self, scope: Scope) -> Failure | None:
        writer, failure = self._writer, None
        try:
            self._enqueue(writer.begin())
            async with aclosing(self._updates) as updates:
                async for update in updates:
                    self._take(update)
            self._enqueue(writer.end())
            self._body = "" if self._stream else writer.body()
        except Exception as error:
            failure = writer.explain(error)
            failure.log(scope)
        except asyncio.CancelledError:
            failure = None if self._has_left else SHUTTING_DOWN
        for observer in self._observers:
            observer.end(failure)
        failure = failure and replace(failure, request_id=writer.request_id)
        if failure and self._stream:
            self._enqueue(writer.fail(failure))
        return failure

    def _take(self, update: Update) -> None:
        for observer in self._observers:
            observer.take(update)
        is_waiting = False
        if isinstance(update, tuple):
            choice, events = update
            for event in events:
                self._enqueue(self._writer.take(choice, event))
        elif isinstance(update, Accepted):
            self._enqueue(self._writer.accept(update))
            is_waiting = update.may_refuse
        else:
            is_waiting = True
        if self._stage != "answering":
            self._stage = "waiting" if is_waiting else "answering"
            self._wake.set()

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
        response = failure.response(scope) if failure else json_response(self._body)
        response.headers["x-request-id"] = self._writer.request_id
        await response(scope, receive, send)

    async def _may_begin_stream(self, generation: "asyncio.Task[Failure | None]") -> bool:
        """False if the request has been refused, so that the client can get a real error status.

        A stream's headers say 200, and cannot be taken back. So they wait for a load or an upstream,
        but no longer than a stream may be silent.
        """
        await self._wait_out("preparing", generation)
        with suppress(TimeoutError):
            async with asyncio.timeout(KEEP_ALIVE_SECONDS):
                await self._wait_out("waiting", generation)
        return self._stage == "answering" or not generation.done()

    async def _wait_out(self, stage: str, generation: "asyncio.Task[Failure | None]") -> None:
        while self._stage == stage and not generation.done():
            self._wake.clear()
            await self._wake.wait()

    async def _send_stream(self, generation: "asyncio.Task[Failure | None]", send: Send) -> None:
        headers = [
            (b"content-type", self._writer.media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx would hold the frames back
            (b"x-request-id", self._writer.request_id.encode()),
        ]
        if self._stage == "waiting" and not self._frames:
            self._enqueue(self._writer.keep_alive())
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        self._sent_at = time.monotonic()
        keeping_alive = asyncio.create_task(self._keep_alive(generation))
        try:
            more = True
            while more:
                if not (self._frames or generation.done()):
                    self._wake.clear()
                    await self._wake.wait()
                body, self._frames, more = "".join(self._frames).encode(), [], not generation.done()
                if not more:
                    generation.result()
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
