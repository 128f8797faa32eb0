"""Calling the methods of an object in another of our processes, over a socket that both inherit.

The socket has no address, so no third program can connect to it. That is also why its messages may
be pickles.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import Callable, Coroutine
from contextlib import suppress
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from proxy.core.errors import ModelError, ProxyError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_LENGTH = struct.Struct("<Q")
_log = logging.getLogger(__name__)


class LinkClosedError(ProxyError):
    """The other process ended before it answered."""


class Link(asyncio.Protocol):
    """Owns one end of the socket, and the calls that await their answers. Only the event loop uses it.

    A message names a method of the other end's `receiver`. Messages arrive in the order in which
    they were sent, and those of one turn of the event loop are written together. `closed` is done
    once the other end has gone, and from then on what is sent is dropped.
    """

    def __init__(self, receiver: object) -> None:
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[bytes] = []
        self._call_ids = count(1)
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def notify(
        self, method: Callable[Concatenate[Any, _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Have the other end run a plain method. Nothing comes back."""
        self._send(None, method.__name__, (args, kwargs))

    async def call(
        self,
        method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Have the other end await a method. An error of that is raised here as a `ModelError`."""
        id, answer = next(self._call_ids), self._loop.create_future()
        self._calls[id] = answer
        try:
            self._send(id, method.__name__, (args, kwargs))
            await asyncio.wait([answer, self.closed], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._calls[id]
        if not answer.done():
            raise LinkClosedError("the other process has ended")
        result, error = answer.result()
        if error is not None:
            raise ModelError(error)
        return cast(_T, result)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        with suppress(asyncio.InvalidStateError):
            self.closed.set_result(None)

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(unread)[0]
            if len(unread) < end:
                break
            message = pickle.loads(unread[_LENGTH.size : end])
            del unread[:end]
            self._dispatch(*message)

    def _dispatch(self, id: int | None, method: str | None, payload: Any) -> None:
        """A message without an id is a notification, and one without a method answers a call."""
        if method is None:
            if answer := self._calls.get(id or 0):
                answer.set_result(payload)
            return
        args, kwargs = payload
        outcome = getattr(self._receiver, method)(*args, **kwargs)
        if id is not None:
            task = self._loop.create_task(self._answer(id, outcome))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _answer(self, id: int, work: Coroutine[Any, Any, Any]) -> None:
        try:
            self._send(id, None, (await work, None))
        except ProxyError as error:
            self._send(id, None, (None, str(error)))
        except MemoryError:
            self._send(id, None, (None, "too little memory"))
        except Exception:
            _log.exception("an unforeseen error")
            self._send(id, None, (None, "an unforeseen error; the server's log has the cause"))

    def _send(self, id: int | None, method: str | None, payload: object) -> None:
        data = pickle.dumps((id, method, payload))
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += (_LENGTH.pack(len(data)), data)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)
