"""Graceful shutdown: requests get a grace period, and those that outlast it end in an error."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.failures import SHUTTING_DOWN

_log = logging.getLogger(__name__)
_FLUSH_SECONDS = 2
"""How long a client has to read its error, before its connection is dropped."""
_POLL_SECONDS = 0.05


def answering_when_cancelled(app: ASGIApp) -> ASGIApp:
    """A request that is cancelled before its response has begun gets a 503."""

    async def answering(scope: Scope, receive: Receive, send: Send) -> None:
        begun = False

        async def sending(message: Message) -> None:
            nonlocal begun
            await send(message)
            begun = True

        try:
            await app(scope, receive, sending)
        except asyncio.CancelledError:
            if not begun:
                await SHUTTING_DOWN.response(scope)(scope, receive, send)

    return answering


class GracefulServer(uvicorn.Server):
    """A server that lets cancelled requests send their errors, where uvicorn would exit at once.

    `_extra_interrupts` counts the presses of Ctrl-C that came after shutdown was asked for. The
    signal handler writes it and `shutdown` polls it. Both run on the main thread, which is the
    event loop's.
    """

    def __init__(self, config: uvicorn.Config, grace: float, hang_up: Callable[[], None]) -> None:
        """`hang_up` wakes the worker threads that still wait for an upstream server.

        Cancelling a request does not stop its thread, and such a thread would block the exit.
        """
        super().__init__(config)
        self._grace = grace
        self._hang_up = hang_up
        self._extra_interrupts = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the grace period, and a third the process. SIGTERM never does."""
        self._extra_interrupts += self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        if self._extra_interrupts > 1:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.server_state
        closing = asyncio.create_task(super().shutdown(sockets))
        if state.tasks:
            _log.info("stopping in at most %d seconds; Ctrl-C ends the wait", self._grace)
        await self._wait_out_grace(closing)
        if state.tasks:
            _log.warning("unfinished requests, which end in an error: %d", len(state.tasks))
        for task in state.tasks:
            task.cancel()
        await asyncio.wait([closing], timeout=_FLUSH_SECONDS)
        for connection in list(state.connections):
            connection.transport.abort()
        self._hang_up()
        await closing

    async def _wait_out_grace(self, closing: "asyncio.Task[None]") -> None:
        """Returns when all requests have finished, the time is up, or Ctrl-C is pressed again."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._grace
        while True:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
            if closing.done() or self._extra_interrupts or loop.time() >= deadline:
                return
