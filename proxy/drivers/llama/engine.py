"""The driver: one thread owns the context, and the event loop never waits on it."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from proxy.core.errors import ModelError
from proxy.drivers import Ended, Job, ModelInfo, Output, ReadAhead
from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.disk import DiskStore
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.read_ahead import Reader
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.scheduler import Drafting, Scheduler
from proxy.drivers.llama.vision import Vision

_log = logging.getLogger(__name__)
_IDLE_SECONDS = 0.1
"""Reading ahead and writing to disk begin once no request has run for this long."""
_CLOSING_SECONDS = 3.0
"""How long reading ahead may go on at shutdown, so that its result reaches the disk."""

_Arrival = Generation | Literal["wake", "close"]
"""What the inbox holds. "wake" says that there is new work for idle times."""


@dataclass(frozen=True)
class EngineOptions:
    parallel: int = 4
    drafting: Drafting = "measured"
    cache_bytes: int = 1 << 30
    """The prompt cache's limit in RAM."""
    disk: DiskStore | None = None
    banned: Sequence[int] = ()
    """Tokens that are never sampled."""
    vision: Vision | None = None


class Engine:
    """Owns the engine thread, which alone calls the backend, the scheduler and the cache.

    `generate` runs on the event loop. It puts a `Generation` in the inbox, gets its outputs back
    through an asyncio queue, and sets its `cancelled` flag when the caller stops listening. Work
    for idle times goes into queues of the reader and the journal. Nothing else passes between the
    two threads, so there are no locks.
    """

    def __init__(
        self,
        backend: Backend,
        info: ModelInfo,
        costs: Costs,
        options: EngineOptions,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        capabilities = replace(info.capabilities, takes_checkpoints=not backend.can_truncate)
        vision = options.vision
        image_tokens = vision.tokens if vision else None
        self.info = replace(info, capabilities=capabilities, image_tokens=image_tokens)
        self.cache = PromptCache(
            backend, options.cache_bytes, options.disk, lambda: costs.per_token
        )
        self.scheduler = Scheduler(
            backend, info.vocabulary, self.cache, costs, options.parallel, options.drafting, vision
        )
        self._reader = Reader(backend, self.cache, costs, info.vocabulary.stops, vision)
        self._disk = options.disk
        self._backend = backend
        self._banned = options.banned
        self._on_close = on_close
        self._returns = False
        self._inbox: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        loop = asyncio.get_running_loop()
        delivered: asyncio.Queue[list[Output] | Exception] = asyncio.Queue()

        def deliver(item: list[Output] | Exception) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody listens
                loop.call_soon_threadsafe(delivered.put_nowait, item)

        if not self._thread.is_alive():
            raise ModelError("the engine has stopped")
        room = self._backend.size - len(job.tokens)
        job = replace(job, max_tokens=min(job.max_tokens, room))
        generation = Generation(job, self.info.vocabulary, deliver, self._banned)
        self._inbox.put(generation)
        try:
            while True:
                item = await delivered.get()
                if isinstance(item, Exception):
                    raise item
                yield item
                if item and isinstance(item[-1], Ended):
                    return
        finally:
            generation.cancelled = True

    def read_ahead(self, answer: ReadAhead) -> None:
        self._reader.add(answer)
        self._inbox.put("wake")

    def read_ahead_progress(self) -> tuple[int, int]:
        return self._reader.tokens_read, self._reader.tokens_pending

    def store_record(self, record: bytes) -> None:
        if self._disk:
            self._disk.journal.add(record)
            self._inbox.put("wake")

    def stored_records(self) -> list[bytes]:
        return self._disk.journal.read() if self._disk else []

    def expect_return(self) -> None:
        self._returns = True

    def close(self) -> None:
        """Block until the cache is saved and the thread has ended. Unfinished requests fail."""
        if self._thread.is_alive():
            self._inbox.put("close")
            self._thread.join()
            self._on_close()

    def _serve(self) -> None:
        """Take in all new requests before each step. When idle, read ahead, save, and then sleep."""
        scheduler = self.scheduler
        timeout: float | None = None
        while True:
            try:
                if (scheduler.running or scheduler.waiting) and self._inbox.empty():
                    scheduler.step()
                elif (arrival := self._receive(timeout)) is None:
                    timeout = 0 if self._reader.step() or self._persist() else None
                elif arrival == "close":
                    break
                else:
                    timeout = _IDLE_SECONDS
                    if isinstance(arrival, Generation):
                        scheduler.waiting.append(arrival)
            except Exception as error:  # no one request is to blame, so all fail, and we serve on
                self._fail_all(error)
        self._finish_reading()
        self._persist(closing=True)
        self._fail_all(ModelError("the server is shutting down"))

    def _receive(self, timeout: float | None) -> _Arrival | None:
        try:
            return self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None

    def _finish_reading(self) -> None:
        if self._disk and not self.scheduler.running:
            deadline = time.monotonic() + _CLOSING_SECONDS
            while time.monotonic() < deadline and self._reader.step():
                pass

    def _persist(self, *, closing: bool = False) -> bool:
        try:
            if self._disk:
                self._disk.write_journal()
            if closing and self._returns:
                self.cache.persist_everything()
                return False
            return self.cache.persist(closing=closing)
        except Exception:
            _log.exception("the prompt cache could not be saved")
            return False

    def _fail_all(self, error: Exception) -> None:
        for generation in [*self.scheduler.running, *self.scheduler.waiting]:
            try:
                self.scheduler.fail(generation, error)
            except Exception:
                _log.exception("a failed request's sequence could not be cleared")
