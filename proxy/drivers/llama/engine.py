"""The driver: one thread owns the context, and the event loop never waits on it."""

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from proxy.core.errors import ModelError
from proxy.drivers import Ended, Job, ModelInfo, Output, Prefetch
from proxy.drivers.llama.backend import Backend
from proxy.drivers.llama.cache.blocks import span_size_for
from proxy.drivers.llama.cache.disk import DiskStore
from proxy.drivers.llama.cache.prefetch import Prefetcher
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.slots import Step, Task
from proxy.drivers.llama.cache.store import READERS, BlockStore, Workers
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.device import DeviceSampling
from proxy.drivers.llama.scheduler import Drafting, Scheduler
from proxy.drivers.llama.speculative.proposer import Proposer
from proxy.drivers.llama.speculative.text import TextProposer
from proxy.drivers.llama.vision.encoding import Vision

_log = logging.getLogger(__name__)
_PAUSE_SECONDS = 30.0
"""After this long with no request, the disk gets the checkpoints that were too large for each step."""
_POLL_SECONDS = 0.05
"""How often the engine looks at a thread that it waits for, in case that is stuck."""
_DATE_SECONDS = 1.0
"""How often it looks at the date. A timer for midnight would stand still while the machine sleeps."""
_CHECKPOINT_BUFFERS = 3
"""One for a draft, and two for checkpoints that follow each other closely."""
_CLOSING_SECONDS = 3.0
"""How long a prefetch may go on at shutdown, so that its result reaches the disk."""

_Arrival = Generation | Future[None] | Literal["wake", "close"]
"""What the inbox holds. A future asks for an empty cache, and "wake" says that there is other work."""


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
    proposers: Sequence[Proposer] = ()
    """The sources of drafts beside a request's own text."""
    device_sampling: DeviceSampling | None = None


class Engine:
    """Runs the engine thread, which alone calls the backend, the scheduler and the cache.

    `generate` runs on the event loop. It puts a `Generation` in the inbox, gets its outputs back
    through an asyncio queue, and sets its `cancelled` flag when the caller stops listening. Work
    for idle times goes to the prefetcher. The store's threads, and the one that renders the prompts
    to prefetch, hand back their results as futures.
    """

    def __init__(
        self,
        backend: Backend,
        info: ModelInfo,
        costs: Costs,
        options: EngineOptions,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        vision = options.vision
        capabilities = replace(
            info.capabilities,
            takes_checkpoints=not backend.can_truncate,
            numbers_images=bool(vision and vision.numbers_images),
        )
        image_tokens = vision.tokens if vision else None
        self.info = replace(info, capabilities=capabilities, image_tokens=image_tokens)
        self._inbox: queue.SimpleQueue[_Arrival] = queue.SimpleQueue()
        wake = partial(self._inbox.put, "wake")
        sizes = backend.measure_state()
        span_size = span_size_for(sizes)
        wanted = (READERS + 1) * span_size * sizes.cell + _CHECKPOINT_BUFFERS * sizes.checkpoint
        backend.reserve_buffers(reserved := min(wanted, options.cache_bytes // 4))
        limit = options.cache_bytes - reserved
        self._store = BlockStore(limit, options.disk, span_size, Workers.start(), wake)
        self.cache = PromptCache(backend, sizes, self._store, lambda: costs.prefill.per_token)
        self.scheduler = Scheduler(
            backend,
            self.cache,
            costs,
            options.parallel,
            options.drafting,
            [TextProposer(info.vocabulary), *options.proposers],
            vision,
            self._has_request,
            options.device_sampling,
        )
        self._renderer = ThreadPoolExecutor(1, "prefetch")
        self._prefetcher = Prefetcher(
            backend,
            self.cache,
            costs,
            info.vocabulary.stops,
            self._renderer,
            vision,
            wake,
            self._has_request,
        )
        self._disk = options.disk
        self._backend = backend
        self._banned = options.banned
        self._on_close = on_close
        self._persists_all = False
        self._sent = self._received = 0
        """How many requests the event loop has put into the inbox, and the engine thread taken out."""
        self._idle_since = 0.0
        self._writing_out: Task | None = None
        """What is left to do for the present pause, once it has lasted."""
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
        self._sent += 1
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

    def prefetch(self, answer: Prefetch) -> None:
        self._prefetcher.add(answer)
        self._inbox.put("wake")

    def prefetch_progress(self) -> tuple[int, int]:
        return self._prefetcher.tokens_done, self._prefetcher.tokens_pending

    def store_record(self, record: bytes) -> None:
        if self._disk:
            self._disk.journal.add(record)
            self._store.write_journal()

    def stored_records(self) -> list[bytes]:
        return self._disk.journal.read() if self._disk else []

    def clear(self) -> Future[None]:
        self._inbox.put(cleared := Future[None]())
        return cleared

    def close(self, *, persist_all: bool = False) -> None:
        """Block until the cache is saved and the thread has ended. Unfinished requests fail."""
        if self._thread.is_alive():
            self._persists_all = persist_all
            self._inbox.put("close")
            self._thread.join()
            self._on_close()

    def _serve(self) -> None:
        """Take in all new requests before each step, and each slice of the work for idle times."""
        timeout: float | None = None
        while (arrival := self._receive(timeout)) != "close":
            timeout = 0
            try:
                if isinstance(arrival, Generation):
                    self.scheduler.waiting.append(arrival)
                    self._received += 1
                elif isinstance(arrival, Future):
                    self._prefetcher.clear()
                    self.cache.clear(arrival)
                elif arrival is None:
                    timeout = self._work()
            except Exception as error:  # no one request is to blame, so all fail, and we serve on
                self._fail_all(error)
        self._save_at_close()
        self._fail_all(ModelError("the server is shutting down"))

    def _work(self) -> float | None:
        """Do one step or slice. Returns how long there is then nothing to do, or None for ever."""
        scheduler = self.scheduler
        if scheduler.running or scheduler.waiting:
            step = scheduler.step()
            self._idle_since, self._writing_out = time.monotonic(), self.cache.write_out()
            return 0 if step == "worked" else _POLL_SECONDS
        idle = time.monotonic() - self._idle_since
        waits = [_DATE_SECONDS] if self._prefetcher.follow_date() else []
        for work, due in (
            (self.cache.save, 0.0),
            (self._prefetcher.step, self._prefetcher.idle_seconds),
            (self._write_out, _PAUSE_SECONDS if self._writing_out else None),
        ):
            if due is not None and due > idle:
                waits.append(due - idle)
            elif due is not None and (done := work()):
                if done == "worked":
                    return 0
                waits.append(_POLL_SECONDS)
        return min(waits, default=None)

    def _write_out(self) -> Step | None:
        if not (step := next(self._writing_out or iter(()), None)):
            self._writing_out = None
        return step

    def _has_request(self) -> bool:
        return self._sent > self._received

    def _receive(self, timeout: float | None) -> _Arrival | None:
        try:
            return self._inbox.get(timeout=timeout)
        except queue.Empty:
            return None

    def _save_at_close(self) -> None:
        try:
            deadline = time.monotonic() + _CLOSING_SECONDS
            if self._disk and not self.scheduler.running:
                while time.monotonic() < deadline and (step := self._prefetcher.step()):
                    if step == "waiting":
                        self._receive(_POLL_SECONDS)
            self._renderer.shutdown(cancel_futures=True)
            self.cache.close(short_ones=self._persists_all)
        except Exception:
            _log.exception("the prompt cache could not be saved")

    def _fail_all(self, error: Exception) -> None:
        for generation in [*self.scheduler.running, *self.scheduler.waiting]:
            try:
                self.scheduler.fail(generation, error)
            except Exception:
                _log.exception("a failed request's sequence could not be cleared")
