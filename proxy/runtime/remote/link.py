"""Calling the methods of an object in another of our processes, over a socket that both inherit.

The socket has no address, so no third program can connect to it. That is also why its messages may
be pickles.
"""

import asyncio
import logging
import pickle
import socket
import struct
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from itertools import count
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

from proxy.core.errors import ModelError, ProxyError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_Kind = Literal["notify", "call", "cancel", "arrived", "yield", "return", "raise"]
_LENGTH = struct.Struct("<Q")
_log = logging.getLogger(__name__)


class LinkClosedError(ProxyError):
    """The other process ended before it answered. A call that never `arrived` can be made again."""

    def __init__(self, *, arrived: bool) -> None:
        super().__init__("the other process has ended")
        self.arrived = arrived


class Link(asyncio.Protocol):
    """One end of the socket. A message names a method of the other end's `receiver`.

    Messages arrive in the order in which they were sent, and those of one round of the event loop are
    written together. A `ProxyError` of the method is raised in its caller, and a caller that is
    cancelled cancels the method. `closed` is done once the other end has gone.
    """

    def __init__(self, receiver: object) -> None:
        self._receiver = receiver
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        self._transport: asyncio.Transport | None = None
        self._unread = bytearray()
        self._unsent: list[bytes] = []
        self._ids = count()
        self._replies: dict[int, asyncio.Queue[tuple[_Kind, Any] | None]] = {}
        """For each of our calls that is under way. None says that the link has closed."""
        self._answering: dict[int, asyncio.Task[None]] = {}

    async def open(self, end: socket.socket) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=end)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()

    def notify(
        self, method: Callable[Concatenate[Any, _P], None], *args: _P.args, **kwargs: _P.kwargs
    ) -> None:
        """Have the other end run a plain method. Nothing comes back."""
        self._send("notify", 0, (method.__name__, args, kwargs))

    async def call(
        self,
        method: Callable[Concatenate[Any, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        (result,) = [each async for each in self._exchange(method.__name__, args, kwargs)]
        return cast(_T, result)

    def stream(
        self,
        method: Callable[Concatenate[Any, _P], AsyncGenerator[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> AsyncGenerator[_T]:
        """What the other end's generator yields. That never waits for us to take its items."""
        return self._exchange(method.__name__, args, kwargs)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self.closed.set_result(None)
        for replies in self._replies.values():
            replies.put_nowait(None)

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

    async def _exchange(self, *call: object) -> AsyncGenerator[Any]:
        id, arrived, is_over = next(self._ids), False, False
        replies = self._replies.setdefault(id, asyncio.Queue())
        try:
            self._send("call", id, call)
            while (replies.qsize() or not self.closed.done()) and (reply := await replies.get()):
                kind, value = reply
                arrived, is_over = True, kind in ("return", "raise")
                if kind == "yield":
                    yield value
                elif kind == "raise":
                    raise value
                elif kind == "return":
                    return
            raise LinkClosedError(arrived=arrived)
        finally:
            del self._replies[id]
            reply = value = None  # an error would hold this frame, and so the arguments, in a cycle
            if not is_over:
                self._send("cancel", id)

    def _dispatch(self, kind: _Kind, id: int, value: Any) -> None:
        if kind == "notify":
            # An item that came before it has already scheduled its reader, which thus runs first.
            self._loop.call_soon(self._run, *value)
        elif kind == "call":
            self._send("arrived", id)
            self._answering[id] = task = self._loop.create_task(self._answer(id, value))
            task.add_done_callback(lambda _: self._answering.pop(id))
        elif kind == "cancel":
            if id in self._answering:
                self._answering[id].cancel()
        elif id in self._replies:
            self._replies[id].put_nowait((kind, value))

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return getattr(self._receiver, method)(*args, **kwargs)

    async def _answer(self, id: int, call: Any) -> None:
        try:
            if isinstance(work := self._run(*call), AsyncGenerator):
                async with aclosing(work):
                    async for item in work:
                        self._send("yield", id, item)
            else:
                self._send("yield", id, await work)
            self._send("return", id)
        except ProxyError as error:
            self._send("raise", id, error)
        except MemoryError:
            self._send("raise", id, ModelError("too little memory"))
        except Exception:
            _log.exception("an unforeseen error")
            self._send(
                "raise", id, ModelError("an unforeseen error; the server's log has the cause")
            )

    def _send(self, kind: _Kind, id: int, value: object = None) -> None:
        data = pickle.dumps((kind, id, value))
        if not self._unsent:
            self._loop.call_soon(self._flush)
        self._unsent += (_LENGTH.pack(len(data)), data)

    def _flush(self) -> None:
        data, self._unsent = b"".join(self._unsent), []
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)


class _Packed:
    """A value that is pickled already, and that the other end unpickles as the value itself."""

    def __init__(self, value: object) -> None:
        self._frames: list[bytes] = []
        pickle.dump(value, self)

    def write(self, frame: bytes) -> None:
        """The pickler is in C and holds the GIL, but each call of this lets other threads run."""
        self._frames.append(frame)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (b"".join(self._frames),)


async def packed(value: _T) -> _T:
    """An argument for a call, pickled on a thread since a large request would hold up the event loop."""
    return cast(_T, await asyncio.to_thread(_Packed, value))
