"""The front's hold on one model's process: starting it, talking to it, and seeing it end."""

import asyncio
import logging
import math
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar

from starlette.types import Message

from proxy.api.http.middleware import Received
from proxy.api.http.metrics import Metrics
from proxy.api.http.replies import Failure
from proxy.api.http.tallies import Tally
from proxy.api.processes.messages import ToFront, ToHost
from proxy.api.responses.store import ResponseStore
from proxy.core.errors import ModelError
from proxy.drivers import MemoryUse
from proxy.drivers.llama.fit.shape import Machine
from proxy.inspector.trace import Trace
from proxy.inspector.views import TraceViews
from proxy.runtime.budget import Shortage, Survey
from proxy.runtime.card import ModelCard
from proxy.runtime.pool import ProcessEndedError
from proxy.runtime.spec import ModelSpec
from proxy.support.cores import BusyTable
from proxy.support.files import printable
from proxy.runtime.remote.link import Link, LinkClosedError

_P = ParamSpec("_P")
_T = TypeVar("_T")
_CLOSING_SECONDS = 120
"""A process that takes longer than this to write its prompt cache is taken to hang, and is killed."""


class Launcher:
    """Owns what all of one server's processes inherit: the `BusyTable`, and the seed of `hash`.

    The inspector tells a conversation by the hashes of its messages, so these must not change when
    a model is loaded again. `machine` is the memory that was free at the start, once that is known.
    """

    def __init__(self, models: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._file.truncate(BusyTable.size(models))
        self.table = BusyTable(self._file.fileno(), models)
        self.machine: Machine | None = None
        self._environment = os.environ | {
            "PYTHONHASHSEED": str(secrets.randbits(32)),
            "PYTHONPATH": os.pathsep.join(sys.path),
        }

    def launch(self, title: str, slot: int) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """The process and our end of its link. `title` is for its log, and for `ps`.

        It has a process group of its own, so that Ctrl-C reaches only the front, which then stops it.
        """
        ours, theirs = socket.socketpair()
        inherited = (theirs.fileno(), self._file.fileno())
        log_level = logging.getLogger("proxy").getEffectiveLevel()
        arguments = (printable(title), *inherited, slot, len(self.table.until), log_level)
        # -P keeps the working directory off the path, where a folder named `proxy` would replace ours.
        command = [sys.executable, "-P", "-m", __package__, *map(str, arguments)]
        with closing(theirs):
            process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                pass_fds=inherited,
                env=self._environment,
                process_group=0,
            )
        return process, ours

    def close(self) -> None:
        self._file.close()


@dataclass
class Records:
    """What the front keeps for all models, so that it outlasts their processes."""

    metrics: Metrics
    views: TraceViews
    store: ResponseStore
    read_ahead: dict["Child", tuple[int, int]]
    """The figures that each running process gave last."""
    read_ahead_before: int = 0
    """The tokens that were read ahead by processes which have ended."""


@dataclass
class Exchange:
    """One request that a process has been sent. None in `replies` says that the process has ended."""

    replies: "asyncio.Queue[Message | Failure | None]" = field(default_factory=asyncio.Queue)
    is_accepted: bool = False


class Child(ToFront):
    """Owns one model's process, the link to it, and the requests that it has. It is a `pool.Process`.

    `_answers` counts those that have begun and not ended, for the metrics. Only the event loop uses it.
    """

    def __init__(self, spec: ModelSpec, launcher: Launcher, slot: int, records: Records) -> None:
        self._link = Link(self)
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._spec = spec
        self._launcher = launcher
        self._slot = slot
        self._records = records
        self._exchanges: dict[int, Exchange] = {}
        self._ids = count()
        self._answers = 0
        self._is_loaded = False

    async def start(self, title: str) -> "Child":
        try:
            self._process, end = self._launcher.launch(title, self._slot)
        except OSError as error:
            raise ModelError(f"its process cannot be started: {error.strerror}") from None
        self._watcher = asyncio.create_task(self._watch())
        await self._link.open(end)
        return self

    async def ask(
        self,
        method: Callable[Concatenate[Any, _P], Coroutine[Any, Any, _T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Call a method of `ToHost`. If the process ends first, the error says how."""
        try:
            return await self._link.call(method, *args, **kwargs)
        except LinkClosedError:
            raise ProcessEndedError(f"its process {await asyncio.shield(self.ended)}") from None

    async def survey(self) -> Survey:
        return await self._busy(self.ask(ToHost.survey, self._spec, self._launcher.machine, None))

    async def shortage(self, surveyed: Survey, loaded: list[MemoryUse]) -> Shortage | None:
        return await self._busy(self.ask(ToHost.shortage, self._spec, surveyed, loaded))

    async def load(
        self, surveyed: Survey, loaded: list[MemoryUse], unloaded: list[MemoryUse]
    ) -> ModelCard:
        views, name = self._records.views, self._spec.name
        earlier = [trace for trace in views.traces.kept.values() if trace.model == name]
        self._link.notify(ToHost.restore_traces, views.traces.limit, earlier)
        loading = self.ask(ToHost.load, self._spec, surveyed, loaded, unloaded)
        card, case_writer = await self._busy(loading)
        if case_writer:
            views.case_writers[name] = case_writer
        self._is_loaded = True
        return card

    async def stop(self) -> None:
        """With its cache written, the process has nothing left to lose by being killed."""
        if self._is_loaded:
            with suppress(TimeoutError, ModelError):
                read = await asyncio.wait_for(self.ask(ToHost.close), _CLOSING_SECONDS)
                self._records.read_ahead[self] = (read, 0)
        self._process.kill()
        await asyncio.shield(self.ended)

    @contextmanager
    def exchange(self, request: Received) -> Iterator[Exchange]:
        """Send a request. If it is still running when the block ends, it is cancelled."""
        id, exchange = next(self._ids), Exchange()
        self._exchanges[id] = exchange
        self._link.notify(ToHost.answer, id, request)
        if self.ended.done():
            exchange.replies.put_nowait(None)
        try:
            yield exchange
        finally:
            del self._exchanges[id]
            self._link.notify(ToHost.cancel, id)

    def accepted(self, id: int) -> None:
        if exchange := self._exchanges.get(id):
            exchange.is_accepted = True

    def respond(self, id: int, message: Message | Failure) -> None:
        if exchange := self._exchanges.get(id):
            exchange.replies.put_nowait(message)

    def answer_began(self) -> None:
        self._answers += 1
        self._records.metrics.answer_began()

    def answer_ended(self, tally: Tally) -> None:
        self._answers -= 1
        self._records.metrics.answer_ended(tally)

    def keep_trace(self, trace: Trace) -> None:
        self._records.views.traces.keep(trace)

    def write_response(self, id: str, entry: bytes) -> None:
        self._records.store.write(id, entry)

    async def read_response(self, id: str, lines: int | None) -> bytes | None:
        return self._records.store.read(id, lines)

    async def _busy(self, work: Awaitable[_T]) -> _T:
        """Starting and loading take a core too, which the running models must leave."""
        self._launcher.table.until[self._slot] = math.inf
        try:
            return await work
        finally:
            self._launcher.table.until[self._slot] = 0

    async def _watch(self) -> None:
        process, records = self._process, self._records
        await asyncio.shield(self._link.closed)
        process.kill()  # which changes nothing for one that is exiting, as it should be
        status = await asyncio.to_thread(process.wait)
        if process.stdin:
            process.stdin.close()
        self._launcher.table.until[self._slot] = 0
        while self._answers:
            self.answer_ended(Tally())
        records.read_ahead_before += records.read_ahead.pop(self, (0, 0))[0]
        self.ended.set_result(_how_it_ended(status))
        for exchange in self._exchanges.values():
            exchange.replies.put_nowait(None)


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if -status == signal.SIGKILL:
        return "was killed (signal 9, which the system also sends when memory runs out)"
    return f"ended with signal {-status} ({signal.strsignal(-status)})"
