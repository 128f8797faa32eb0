"""The blocks outside the context, in two tiers: RAM, and a disk that gets a copy in the background."""

import logging
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from proxy.drivers.llama.backend import State, new_buffer
from proxy.drivers.llama.cache.blocks import Block, BlockIndex
from proxy.drivers.llama.cache.disk import DiskStore

READERS = 4
"""The files that are read at once."""

_log = logging.getLogger(__name__)
_MAX_COPIES = 2
"""The reserved buffers that saving may hold. The others stay free for checkpoints and for reading."""
_MAX_BLOCKS = 20_000
"""Bounds the time that it takes to choose one to drop."""
_STUCK_SECONDS, _SLOWEST_BYTES_PER_SECOND = 2.0, 50e6
"""Nothing waits for a disk that takes longer over one file than these two allow together."""
_WRITER_NICENESS = 10


class Workers(NamedTuple):
    copier: Executor
    """Moves a block from a reserved buffer to memory of its own."""
    writer: Executor
    """The one thread that changes the cache folder."""
    readers: Executor

    @classmethod
    def start(cls) -> "Workers":
        return cls(
            ThreadPoolExecutor(1, "cache-copier", _yield_to_the_model),
            ThreadPoolExecutor(1, "cache-writer", _yield_to_the_model),
            ThreadPoolExecutor(READERS, "cache-reader"),
        )


class BlockStore:
    """Keeps the blocks, with those in RAM within `limit` bytes.

    A block that waits to be written stays in RAM until it is. Where RAM has no room, one such block at
    a time may exceed the limit. `wake` is called on a worker's thread whenever one has finished.
    """

    def __init__(
        self,
        limit: int,
        disk: DiskStore | None,
        span_size: int,
        workers: Workers,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.limit = limit
        self.disk = disk
        self.span_size = span_size
        self.ram_bytes = 0
        self.index = BlockIndex(disk.key if disk else "", span_size, self._exists)
        self._workers = workers
        self._wake = wake
        self._in_ram: dict[str, Block] = {}
        self._copies: deque[Future[None]] = deque()
        self._writes: dict[Block, Future[None]] = {}
        self._writer_seen_at = 0.0
        """When the oldest of those writes began."""
        self._added = 0
        for block in disk.stored_blocks() if disk else ():
            self.index.add(block)

    def is_busy(self, size: int, *, urgent: bool) -> bool:
        """Whether a block of this size should wait for the workers, before it is saved.

        One that is `urgent` holds up a request, so it waits only if unwritten blocks fill all RAM.
        """
        self.collect()
        if len(self._copies) >= _MAX_COPIES and not urgent:
            return True
        unwritten = sum(block.size for block in self._writes)
        allowed = self.limit if urgent else self.limit // 2
        return bool(unwritten) and unwritten + size > allowed and not self._is_stuck()

    def can_write(self) -> bool:
        return bool(self.disk) and not self._is_stuck()

    def make_room(
        self, size: int, priority: float, in_context: Callable[[], Collection[Block]] = tuple
    ) -> bool:
        """Drop blocks from RAM until `size` more bytes fit, but none if that would not be enough.

        Blocks that the disk or the context has too go first, and then those below `priority`.
        """
        self.collect()
        return self._drop_for(size, priority, in_context)

    def could_hold(self, size: int, priority: float) -> bool:
        """Whether `make_room` would succeed, even if the context had none of the blocks."""
        staying = (block for block in self._only_in_ram() if block.priority >= priority)
        return size + sum(block.size for block in staying) <= self.limit

    def add(self, block: Block, data: State) -> None:
        """Keep a block for which there is room in RAM, or else one that is then written."""
        if earlier := self._in_ram.get(block.name):
            self._drop(earlier)
        block.data, block.size = data, len(data)
        self._in_ram[block.name] = block
        self.ram_bytes += block.size
        self.index.add(block)
        self._added += 1
        if self._added % 1024 == 0:
            self.index.forget_lost()
        if self.ram_bytes <= self.limit:
            self._copies.append(self._submit(self._workers.copier, _move_to_own_memory, block))

    def write(self, block: Block) -> None:
        """Have the block written to disk, unless it is there, on its way, or no longer in RAM."""
        if self.disk and block.data is not None and block not in self._writes:
            if not self.disk.has(block):
                if not self._writes:
                    self._writer_seen_at = time.monotonic()
                self._writes[block] = self._submit(self._workers.writer, _write, self.disk, block)
            block.written = True

    def blocks_in_ram(self) -> list[Block]:
        """The most recently used come first, and of one conversation's the earliest."""
        return sorted(self._in_ram.values(), key=lambda block: (-block.used, block.end))

    def touch(self, blocks: Iterable[Block], used: int) -> None:
        """Note that a conversation used these blocks at that time."""
        touched = [block for block in blocks if block.used < used]
        for block in touched:
            block.used = used
        if self.disk and (written := [block for block in touched if block.written]):
            self._submit(self._workers.writer, self.disk.touch, written)

    def fetch(self, block: Block, take_buffer: Callable[[int], State]) -> "Future[State | None]":
        """The block's data, or None if its file cannot be read. Then `remove` the block."""
        if block.data is None and self.disk:
            return self._submit(
                self._workers.readers, _read, self.disk, block, take_buffer(block.size)
            )
        ready: Future[State | None] = Future()
        ready.set_result(block.data)
        return ready

    def remove(self, block: Block) -> None:
        """Drop the block from both tiers."""
        self.index.remove(block)
        if block.data is not None:
            self._drop(block)
        if self.disk and block.written:
            self._submit(self._workers.writer, self.disk.delete, block)

    def clear(self, done: "Future[None]") -> None:
        for block in list(self._in_ram.values()):
            self._drop(block)
        self.index.clear()

        def delete_files() -> None:
            try:
                if self.disk:
                    self.disk.clear()
            finally:
                if done.set_running_or_notify_cancel():
                    done.set_result(None)

        self._submit(self._workers.writer, delete_files)

    def write_journal(self) -> None:
        """Any thread may call this."""
        if self.disk:
            with suppress(RuntimeError):  # the store has been closed
                self._submit(self._workers.writer, self.disk.write_journal)

    def collect(self) -> None:
        """Take note of what the workers have finished."""
        while self._copies and self._copies[0].done():
            self._copies.popleft()
        while (block := next(iter(self._writes), None)) and self._writes[block].done():
            del self._writes[block]
            self._writer_seen_at = time.monotonic()
            if self.ram_bytes > self.limit and not self._drop_for(0, 0) and block.data is not None:
                self._drop(block)  # it was over the limit, and the disk did not take it

    def close(self) -> None:
        """Block until all that was sent to the disk is there."""
        for worker in self._workers:
            worker.shutdown()

    def _exists(self, block: Block) -> bool:
        return block.data is not None or self._is_on_disk(block)

    def _is_on_disk(self, block: Block) -> bool:
        return bool(block.written and self.disk and self.disk.has(block))

    def _only_in_ram(self) -> list[Block]:
        blocks = self._in_ram.values()
        return [b for b in blocks if b not in self._writes and not self._is_on_disk(b)]

    def _is_stuck(self) -> bool:
        oldest = next(iter(self._writes), None)
        allowed = _STUCK_SECONDS + (oldest.size if oldest else 0) / _SLOWEST_BYTES_PER_SECOND
        return bool(oldest) and time.monotonic() - self._writer_seen_at > allowed

    def _drop_for(
        self, size: int, priority: float, in_context: Callable[[], Collection[Block]] = tuple
    ) -> bool:
        excess = self.ram_bytes + size - self.limit
        if excess <= 0 and len(self._in_ram) < _MAX_BLOCKS:
            return True

        def candidates() -> Iterable[Block]:
            yield from sorted(filter(self._is_on_disk, self._in_ram.values()), key=_dropping_order)
            others = sorted(self._only_in_ram(), key=_dropping_order)
            held = in_context() if others else ()
            yield from (block for block in others if block in held)
            yield from (block for block in others if block.priority < priority)

        chosen: dict[Block, None] = {}
        for block in candidates():
            if block not in chosen:
                chosen[block] = None
                excess -= block.size
            if excess <= 0:
                break
        else:
            return False
        for block in chosen:
            self._drop(block)
        return True

    def _drop(self, block: Block) -> None:
        del self._in_ram[block.name]
        self.ram_bytes -= block.size
        with _DATA_LOCK:
            block.data = None

    def _submit(self, worker: Executor, work: Callable[..., Any], *arguments: Any) -> "Future[Any]":
        future = worker.submit(work, *arguments)
        future.add_done_callback(self._finished)
        return future

    def _finished(self, future: "Future[Any]") -> None:
        if error := future.exception():
            _log.error("the prompt cache could not be saved or read", exc_info=error)
        self._wake()


_DATA_LOCK = threading.Lock()
"""Keeps the copier from giving data back to a block that the engine thread has just dropped."""


def _dropping_order(block: Block) -> tuple[float, int]:
    """Of one conversation the last block goes first, so that what is left of it is a prefix."""
    return block.priority, -block.end


def _move_to_own_memory(block: Block) -> None:
    if (data := block.data) is not None:
        with suppress(MemoryError):  # then it keeps the buffer that it has
            (own := new_buffer(len(data)))[:] = data
            with _DATA_LOCK:
                block.data = None if block.data is None else own


def _write(disk: DiskStore, block: Block) -> None:
    if (data := block.data) is not None:
        disk.write(block, data)


def _read(disk: DiskStore, block: Block, buffer: State) -> State | None:
    return buffer if disk.read(block, buffer) else None


def _yield_to_the_model() -> None:
    """On a CPU, a pass waits for its slowest thread. Only Linux gives a thread a priority of its own."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.nice(_WRITER_NICENESS)
