"""Stopping: requests get time to finish, and those that outlast it end in an error."""

import asyncio
import logging
import signal
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from proxy.api.http.replies import SHUTTING_DOWN

_log = logging.getLogger(__name__)
_LAST_WORDS_SECONDS = 2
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
                await SHUTTING_DOWN.response()(scope, receive, send)

    return answering


class GracefulServer(uvicorn.Server):
    """Uvicorn cancels requests and leaves at once. This waits until they have sent their errors."""

    def __init__(self, config: uvicorn.Config, grace: float, hang_up: Callable[[], None]) -> None:
        """`hang_up` ends what the threads of cancelled requests may still be waiting for."""
        super().__init__(config)
        self._grace = grace
        self._hang_up = hang_up
        self._impatience = 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second Ctrl-C ends the grace time, and a third the process. SIGTERM may come twice."""
        self._impatience += self.should_exit and sig == signal.SIGINT
        self.should_exit = True
        if self._impatience > 1:
            signal.signal(sig, signal.SIG_DFL)
            signal.raise_signal(sig)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        state = self.server_state
        closing = asyncio.create_task(super().shutdown(sockets))
        if state.tasks:
            _log.info("stopping in at most %d seconds; Ctrl-C ends the wait", self._grace)
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self._grace
        while True:
            await asyncio.wait([closing], timeout=_POLL_SECONDS)
            if closing.done() or self._impatience or loop.time() >= deadline:
                break
        if state.tasks:
            _log.warning("unfinished requests, which end in an error: %d", len(state.tasks))
        for task in state.tasks:
            task.cancel()
        await asyncio.wait([closing], timeout=_LAST_WORDS_SECONDS)
        for connection in list(state.connections):
            connection.transport.abort()
        self._hang_up()
        await closing
