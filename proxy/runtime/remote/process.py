"""The front's hold on one model's process: starting it, talking to it, and seeing it end or hang."""

import asyncio
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar

import psutil

from proxy.core.errors import ModelError, ProxyError
from proxy.drivers import MemoryUse
from proxy.drivers.llama.fit.shape import Machine
from proxy.runtime.budget import Budget, MemoryKind
from proxy.runtime.catalog import ModelCard
from proxy.runtime.pool import ProcessEndedError
from proxy.runtime.remote.host import Front, Host
from proxy.runtime.remote.link import Link, LinkClosedError
from proxy.runtime.spec import ModelSpec
from proxy.support.cores import BusyTable
from proxy.support.files import printable

_P = ParamSpec("_P")
_T = TypeVar("_T")
Owed = Literal["answer", "token"]
"""An answer may take as long as the process computes, as a load does. A token may not."""
TICK_SECONDS = 1.0
"""Silence is counted in ticks and not by the clock, so that a pause of the front itself is none."""
IDLE_TICKS = 30
"""A process that owes an answer and computes nothing for this long hangs, as on a file that blocks."""
_IDLE_TICKS_WHEN_STOPPING = 5
"""With no answer to `ping` either, it is not writing its cache, and the server's exit waits for it."""
BUSY_TICKS = 600
"""A process that computes hangs if it gives no token for this long, as when it spins on a lost GPU."""
_IDLE_CPU_SECONDS = 0.1
"""More than a process takes to answer the pings of `IDLE_TICKS`."""
_CLOSING_SECONDS = 120
"""The longest that a process may work at writing its prompt cache."""
_REAPING_SECONDS = 5
"""A process that the kernel holds in a read, as from a lost network drive, outlives its killing."""


class Launcher:
    """Starts the processes of one server, which all inherit its `BusyTable`."""

    def __init__(self, models: int) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it
        self._file.truncate(BusyTable.size(models))
        self.table = BusyTable(self._file.fileno(), models)
        self.machine: Machine | None = None
        """The memory that was free at the start, once that is known."""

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
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,
            )
        return process, ours

    def close(self) -> None:
        self._file.close()


class ModelProcess:
    """A `pool.Process`. `prefetched` is the last `prefetch_progress` that it gave."""

    def __init__(
        self, spec: ModelSpec, launcher: Launcher, slot: int, front: Front | None = None
    ) -> None:
        self.link = Link(front)
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.spec = spec
        self.prefetched = (0, 0)
        self._launcher = launcher
        self._slot = slot
        self._is_loaded = self._is_stopping = False
        self._hang = ""
        self._owed: Counter[Owed] = Counter()
        self._silent_ticks: Counter[Owed] = Counter()

    async def start(self, title: str) -> "ModelProcess":
        try:
            self._process, end = self._launcher.launch(title, self._slot)
        except OSError as error:
            raise ModelError(f"its process cannot be started: {error.strerror}") from None
        self._watcher = asyncio.create_task(self._watch())
        await self.link.open(end)
        return self

    @contextmanager
    def owing(self, what: Owed) -> Iterator[None]:
        """In this block the process's silence counts towards a hang.

        A call that is cancelled leaves the count as it is, since a hung model's clients may each give up
        early. An upstream's silence does not count, since `--upstream-timeout` limits that.
        """
        counts = not self.spec.settings.upstream
        self._owed[what] += counts
        try:
            yield
        except ProxyError:
            self.gave("answer")
            raise
        finally:
            self._owed[what] -= counts
        self.gave("answer")

    def gave(self, what: Owed) -> None:
        self._silent_ticks["answer"] = self._silent_ticks[what] = 0

    async def ask(
        self,
        method: Callable[Concatenate[Any, _P], Awaitable[_T]],
        *args: _P.args,
        **kwargs: _P.kwargs,
    ) -> _T:
        """Call a method of the `Host`. Any failure is a `ModelError`."""
        try:
            with self.owing("answer"):
                return await self.link.call(method, *args, **kwargs)
        except LinkClosedError:
            how = await asyncio.shield(self.ended)
            raise (ModelError if self._hang else ProcessEndedError)(f"its process {how}") from None
        except ProxyError as error:
            raise ModelError(str(error)) from None

    async def plan_budget(self) -> Budget:
        return await self._busy(self.ask(Host.plan_budget, self.spec, self._launcher.machine, None))

    async def missing_memory(self, budget: Budget, loaded: list[MemoryUse]) -> MemoryKind | None:
        return await self._busy(self.ask(Host.missing_memory, self.spec, budget, loaded))

    async def load(
        self, budget: Budget, loaded: list[MemoryUse], unloaded: list[MemoryUse]
    ) -> ModelCard:
        card = await self._busy(self.ask(Host.open, self.spec, budget, loaded, unloaded))
        self._is_loaded = True
        return card

    async def stop(self) -> None:
        """With its cache written, the process has nothing left to lose by being killed."""
        self._is_stopping = True
        if self._is_loaded:
            with suppress(TimeoutError, ModelError):
                tokens = await asyncio.wait_for(self.ask(Host.close), _CLOSING_SECONDS)
                self.prefetched = (tokens, 0)
        self._kill()
        await asyncio.shield(self.ended)

    async def _busy(self, work: Awaitable[_T]) -> _T:
        """Starting and loading take a core too, which the running models must leave."""
        self._launcher.table.until[self._slot] = 0 if self.spec.settings.upstream else math.inf
        try:
            return await work
        finally:
            self._launcher.table.until[self._slot] = 0

    def _kill(self) -> None:
        self._process.kill()
        self.link.abort()

    async def _watch(self) -> None:
        process = self._process
        with suppress(psutil.Error):  # it has ended
            self._hang = await self._wait_for_hang()
        self._kill()  # which changes nothing for one that is exiting, as it should be
        with suppress(subprocess.TimeoutExpired):
            await asyncio.to_thread(process.wait, _REAPING_SECONDS)
        if process.stdin:
            process.stdin.close()
        self._launcher.table.until[self._slot] = 0
        self.ended.set_result(self._hang or _how_it_ended(process.returncode))

    async def _wait_for_hang(self) -> str:
        """How the process hangs, or nothing once its link has closed."""
        watched, ping = psutil.Process(self._process.pid), asyncio.create_task(self._ping())
        silent, unanswered, idle, cpu = self._silent_ticks, 0, 0, 0.0
        while not (await asyncio.wait([self.link.closed], timeout=TICK_SECONDS))[0]:
            unanswered = 0 if ping.done() else unanswered + 1
            ping = asyncio.create_task(self._ping()) if ping.done() else ping
            silent.update(what for what, calls in self._owed.items() if calls)
            now, idle = sum(watched.cpu_times()[:4]), idle + 1
            is_in_doubt = unanswered or silent["answer"]
            # A helper process may be at work in its place, such as the trial of a projector.
            if (
                not is_in_doubt
                or now - cpu > _IDLE_CPU_SECONDS
                or (idle > 1 and watched.children())
            ):
                silent["answer"], idle, cpu = 0, 0, now
            for ticks, limit in (
                (silent["answer"], IDLE_TICKS),
                (
                    min(unanswered, idle),
                    _IDLE_TICKS_WHEN_STOPPING if self._is_stopping else IDLE_TICKS,
                ),
                (max(unanswered, silent["token"]), BUSY_TICKS),
            ):
                if ticks >= limit:
                    return f"hung for {ticks * TICK_SECONDS:.0f} seconds, and was killed"
        return ""

    async def _ping(self) -> None:
        with suppress(LinkClosedError):
            await self.link.call(Host.ping)


def _how_it_ended(status: int | None) -> str:
    if status is None:
        return "was killed"
    if status >= 0:
        return f"exited with status {status}"
    if -status == signal.SIGKILL:
        return "was killed (signal 9, which the system also sends when memory runs out)"
    return f"ended with signal {-status} ({signal.strsignal(-status)})"
