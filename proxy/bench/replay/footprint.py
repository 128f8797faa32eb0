"""What a server that the replay starts takes of the machine."""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

_SAMPLE_SECONDS = 0.05
_BLOCK_BYTES = 512


@dataclass
class Footprint:
    """Over all of a server's starts. The fields are part of the JSON file's format."""

    written_bytes: int = 0
    """As the system counts them, which leaves out a file system in RAM."""
    peak_ram_bytes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Count the child processes that are started within the block, and have ended with it."""
        own, ended = psutil.Process(), threading.Event()
        earlier = set(own.children(recursive=True))

        def sample() -> None:
            while not ended.wait(_SAMPLE_SECONDS):
                with suppress(psutil.Error):
                    children = set(own.children(recursive=True)) - earlier
                    size = sum(child.memory_info().rss for child in children)
                    self.peak_ram_bytes = max(self.peak_ram_bytes, size)

        written, sampler = _written_by_children(), threading.Thread(target=sample)
        sampler.start()
        try:
            yield
        finally:
            ended.set()
            sampler.join()
            self.written_bytes += _written_by_children() - written


def _written_by_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * _BLOCK_BYTES
