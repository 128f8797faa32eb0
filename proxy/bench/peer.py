"""Another maker's server, started by its command for as long as a benchmark needs it."""

import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from proxy.support.client import Client, ServerError

_START_SECONDS = 900
"""How long it may take to load its model."""
_STOP_SECONDS = 60


@contextmanager
def running_peer(command: Sequence[str], client: Client) -> Iterator[None]:
    """The block begins once the server answers `client`."""
    with tempfile.NamedTemporaryFile() as log:
        try:
            process = psutil.Popen(list(command), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise ServerError(f"cannot run {command[0]}: {error.strerror}") from None
        try:
            deadline = time.monotonic() + _START_SECONDS
            while status_of(client) in (0, 503):  # llama-server answers 503 while it loads
                if process.poll() is not None:
                    said = Path(log.name).read_text(errors="replace").strip().rpartition("\n")[2]
                    raise ServerError(f"{command[0]} ended before it served: {said}")
                if time.monotonic() > deadline:
                    raise ServerError(
                        f"nothing served at {client.url} after {_START_SECONDS} seconds"
                    )
                time.sleep(0.1)
            yield
        finally:
            _stop(process)


def status_of(client: Client) -> int:
    """That of a request for the list of models, or 0 if nothing answers."""
    try:
        client.model()
    except ServerError as error:
        return error.status
    return 200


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
