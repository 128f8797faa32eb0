"""The start of a model's process. The front runs this, with the arguments that `process.py` gives."""

import os
import signal
import socket
import sys
import threading


def _end_with_the_front() -> None:
    """The front holds the other end of our standard input, and never writes to it.

    This needs no help from the event loop, so it also ends a process that is busy loading.
    """
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


async def _serve(name: str, link: int, table: int, slot: int, slots: int, log_level: int) -> None:
    from proxy.runtime.remote.host import Host
    from proxy.support.cores import BusyTable, core_share
    from proxy.support.logs import start_logging

    start_logging(f"[{name}] ", log_level)
    host = Host(lambda: core_share.join(BusyTable(table, slots), slot))
    await host.link.open(socket.socket(fileno=link))
    await host.link.closed
    os._exit(0)


if __name__ == "__main__":
    import uvloop

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_front, daemon=True).start()
    uvloop.run(_serve(sys.argv[1], *map(int, sys.argv[2:])))
