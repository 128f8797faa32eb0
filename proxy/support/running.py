"""How our commands find the servers that use a cache folder, and prove that they are the owner's.

Each server keeps a file in `servers/` with its URL and its owner's token, which no other user can read.
"""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_log = logging.getLogger("proxy")


class RunningServer(NamedTuple):
    url: str
    token: str
    pid: int


@contextmanager
def announced(cache_dir: Path, url: str, token: str) -> Iterator[None]:
    """This process is among the folder's `running_servers` until the block ends."""
    folder, path = cache_dir / "servers", None
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        running_servers(cache_dir)  # so that the files of killed servers do not pile up
        handle, path = tempfile.mkstemp(".json", dir=folder)  # which only its owner can read
        with os.fdopen(handle, "w") as file:
            json.dump(RunningServer(url, token, os.getpid())._asdict(), file)
    except OSError as error:
        _log.warning("`cache clear` will not find this server: %s", error)
    try:
        yield
    finally:
        if path:
            with suppress(OSError):
                Path(path).unlink()


def running_servers(cache_dir: Path) -> list[RunningServer]:
    """List the servers that use this folder, and delete the files of those that were killed."""
    servers = []
    for path in (cache_dir / "servers").glob("*.json"):
        with suppress(OSError, ValueError, TypeError):
            server = RunningServer(**json.loads(path.read_bytes()))
            if psutil.pid_exists(server.pid):
                servers.append(server)
            else:
                path.unlink()
    return servers
