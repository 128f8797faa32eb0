"""The servers that a run is sent to, and what can be done to each between two requests."""

import shutil
import subprocess
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import psutil

from proxy.bench.replay import dates
from proxy.bench.replay.client import ReplayClient
from proxy.bench.replay.footprint import Footprint
from proxy.core.errors import InputError
from proxy.support.child import serving
from proxy.support.client import ServerError

_START_SECONDS = 900
"""How long another server may take to load its model."""
_STOP_SECONDS = 60


class Server(ABC):
    """A server that a replay uses. Leaving `running` and entering it again is a restart."""

    can_restart = True
    footprint: Footprint | None = None
    """It is known only of a server that is started here."""

    @abstractmethod
    def running(self) -> AbstractContextManager[ReplayClient]:
        """The block begins once the server is ready."""

    @abstractmethod
    def set_date(self, *, next_day: bool) -> bool:
        """Give the running server the run's first day or the next one. False if that cannot be."""


class OwnServer(Server):
    """Our server in a child process. Each start uses the same `cache_dir`."""

    def __init__(self, model: Path, flags: Sequence[str], cache_dir: Path) -> None:
        # The last value of a flag counts, and the replay depends on these three.
        fixed = ("--cache-dir", cache_dir, "--traces", 1, "--host", "127.0.0.1")
        self._arguments = [model, *flags, *fixed]
        self.footprint = Footprint()

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        with serving(*self._arguments, module=dates.__name__) as child:
            self._process = child.process
            yield ReplayClient(child.url)

    def set_date(self, *, next_day: bool) -> bool:
        self._process.send_signal(dates.NEXT_DAY_SIGNAL if next_day else dates.FIRST_DAY_SIGNAL)
        return True


class OtherServer(Server):
    """The server at a URL. With a `command`, this object starts and stops it, and else it must run."""

    def __init__(self, url: str, key: str | None, command: Sequence[str]) -> None:
        """Fails at once if it can, and not after our own server has had its turn."""
        self._client = ReplayClient(url, key)
        self._command = command
        self.url = self._client.url
        self.can_restart = bool(command)
        self.footprint = Footprint() if command else None
        if not command:
            self._client.model()
        elif not shutil.which(command[0]):
            raise InputError(f"--against-command: there is no program {command[0]!r}")
        elif self._status():
            raise InputError(f"a server already runs at {self.url}; --against-command starts one")

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        if not self._command:
            yield self._client
            return
        with tempfile.NamedTemporaryFile() as log:
            try:
                process = psutil.Popen(
                    list(self._command), stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            except OSError as error:
                raise ServerError(f"cannot run {self._command[0]}: {error.strerror}") from None
            try:
                self._wait_until_ready(process, Path(log.name))
                yield self._client
            finally:
                _stop(process)

    def set_date(self, *, next_day: bool) -> bool:
        return not next_day

    def _status(self) -> int:
        """That of a request for the list of models, or 0 if nothing answers."""
        try:
            self._client.model()
        except ServerError as error:
            return error.status
        return 200

    def _wait_until_ready(self, process: psutil.Popen, log: Path) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._status() in (0, 503):  # llama-server answers 503 while it loads
            if process.poll() is not None:
                last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise ServerError(f"{self._command[0]} ended before it served: {last_line}")
            if time.monotonic() > deadline:
                raise ServerError(f"nothing served at {self.url} after {_START_SECONDS} seconds")
            time.sleep(0.1)


def _stop(process: psutil.Popen) -> None:
    """End its descendants too, since the command may be a script that starts the server."""
    family: list[psutil.Process] = []
    with suppress(psutil.NoSuchProcess):
        family = [*process.children(recursive=True), process]
    for stop in (psutil.Process.terminate, psutil.Process.kill):
        for member in family:
            with suppress(psutil.NoSuchProcess):
                stop(member)
        _, family = psutil.wait_procs(family, _STOP_SECONDS)
