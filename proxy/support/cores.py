"""Dividing the CPU's cores among the model processes that compute at the same moment.

llama.cpp's threads spin while they wait for each other. So two models that each use every core are
several times slower than two that use half each.
"""

import math
import mmap
from time import monotonic

from proxy.support.machine import usable_cores

_SLOT_BYTES = 8
_BUSY_SECONDS = 0.02
"""A model counts as busy for this long after a pass, which covers the gap before its next one."""


class BusyTable:
    """A mapping of a file that the server's processes share, with one slot for each model.

    A slot holds the time until which that model counts as busy. The model's own process writes it,
    and so does the server while that process starts, and when it has ended. A stale value costs one
    slow pass, so there is no lock.
    """

    def __init__(self, descriptor: int, models: int) -> None:
        self.until = memoryview(mmap.mmap(descriptor, self.size(models))).cast("d")

    @staticmethod
    def size(models: int) -> int:
        return models * _SLOT_BYTES


class CoreShare:
    """This process's place in the `BusyTable`. Until it has one, it keeps all its threads.

    The thread that runs the model calls `begin_pass` and `end_pass` around each forward pass.
    """

    def __init__(self) -> None:
        self._until: memoryview[float] | list[float] = [0.0]
        self._slot = 0
        self._cores = 0

    def join(self, table: BusyTable, slot: int) -> None:
        self._until, self._slot, self._cores = table.until, slot, usable_cores()

    def begin_pass(self, threads: int) -> int:
        """How many of its `threads` the model is to use for this pass."""
        self._until[self._slot], now = math.inf, monotonic()
        busy = sum(until > now for until in self._until)
        return threads if busy <= 1 else max(min(threads, self._cores // busy), 1)

    def end_pass(self) -> None:
        self._until[self._slot] = monotonic() + _BUSY_SECONDS


core_share = CoreShare()
