"""Which of a server's models are in memory: loading on demand, making room, and unloading."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from proxy.core.errors import ModelError, QueueFullError
from proxy.drivers import MemoryUse
from proxy.runtime.budget import Budget, MemoryKind
from proxy.runtime.catalog import Catalog, ModelCard
from proxy.runtime.spec import ModelSpec

_log = logging.getLogger("proxy")
_ASKED = "a request asked for it"
_LOAD_ATTEMPTS = 2
"""A process that dies while it loads may have been killed from outside, so it gets a second try."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 15, 600
"""After a failed load, requests get its cause for this long. The pause doubles with each failure."""


class ProcessEndedError(ModelError):
    """A model's process ended while it was asked for something. The message says how."""


class Process(Protocol):
    """One model's process. A method raises `ModelError` with the cause if the model cannot load."""

    @property
    def ended(self) -> "asyncio.Future[str]":
        """Done, with a phrase on how it ended, once the process is gone and its memory is free."""

    async def plan_budget(self) -> Budget: ...

    async def missing_memory(
        self, budget: Budget, loaded: list[MemoryUse]
    ) -> MemoryKind | None: ...

    async def load(
        self, budget: Budget, loaded: list[MemoryUse], unloaded: list[MemoryUse]
    ) -> ModelCard: ...

    async def stop(self) -> None:
        """End the process, after it has written its prompt cache to disk if it has a model."""


_P = TypeVar("_P", bound=Process)


@dataclass(frozen=True)
class _FailedLoad:
    cause: str
    pause: float
    until: float
    file: object


@dataclass(eq=False)
class _Model(Generic[_P]):
    """The state of one model. It belongs to the `Pool`.

    `process` is set from the end of its load until it has ended. While it `is_closed`, new requests
    must wait: it is to make room for another once its `users` have left, or it `is_stopping` already.
    """

    spec: ModelSpec
    budget: Budget
    planned_file: object
    idle_seconds: float
    process: _P | None = None
    is_closed: bool = False
    is_stopping: bool = False
    users: set["asyncio.Future[_P]"] = field(default_factory=set)
    waiting: list["asyncio.Future[_P]"] = field(default_factory=list)
    loader: "asyncio.Task[None] | None" = None
    used_at: float = 0
    timer: asyncio.TimerHandle | None = None
    failure: _FailedLoad | None = None


class Pool(Generic[_P]):
    """Has the process of each model, and keeps `catalog` up to date. Only the event loop uses it.

    Models load one at a time, in the order in which they were asked for. A model that must make room
    takes no new request, and a model that has loaded first serves all that waited for it. So two
    models that share the memory take turns. `loads` and `crashes` count by the models' names.
    """

    def __init__(
        self,
        catalog: Catalog,
        budgets: dict[ModelSpec, Budget],
        start: Callable[[ModelSpec], Coroutine[Any, Any, _P]],
        max_queue: int,
    ) -> None:
        """A model is planned again before its load if its planning failed, or its file has changed."""
        self.catalog = catalog
        self.loads: Counter[str] = Counter()
        self.crashes: Counter[str] = Counter()
        self._models: dict[str, _Model[_P]] = {
            spec.name: _Model(spec, budget, _file_state(spec), _idle_limit(spec))
            for spec, budget in budgets.items()
        }
        self._start = start
        self._max_queue = max_queue
        self._turn_to_load = asyncio.Lock()
        self._changed = asyncio.Event()
        """Tells a loader that is waiting for room to look again."""
        self._tasks: set[asyncio.Task[None]] = set()

    def processes(self) -> dict[str, _P]:
        """Those that hold a model and are not stopping. To use one does not keep it loaded."""
        running = (model for model in self._models.values() if not model.is_stopping)
        return {model.spec.name: model.process for model in running if model.process}

    def is_open(self, name: str) -> bool:
        """Whether a lease on the model would be granted at once."""
        model = self._models[name]
        return bool(model.process) and not model.is_closed

    @asynccontextmanager
    async def steady(self) -> AsyncIterator[list[_P]]:
        """The `processes`, once no other is loading or stopping. No load begins in this block."""
        async with self._turn_to_load:
            models = self._models.values()
            while ends := [m.process.ended for m in models if m.process and m.is_stopping]:
                await asyncio.wait(ends)
            yield list(self.processes().values())

    @contextmanager
    def lease(self, name: str, keep_alive: float | None = None) -> Iterator["asyncio.Future[_P]"]:
        """The model's process, once it is loaded. It is not unloaded before the block ends.

        `keep_alive` replaces the model's idle limit until it is next unloaded. The models share one
        queue, but a full queue does not keep a request from a model that has a free slot.
        """
        model = self._models[name]
        if self._queued(model) >= 0:
            if sum(max(self._queued(each), 0) for each in self._models.values()) >= self._max_queue:
                raise QueueFullError
        lease: asyncio.Future[_P] = asyncio.get_running_loop().create_future()
        model.waiting.append(lease)
        if model.process and not model.is_closed:
            self._admit(model, model.process)
        elif not self._refuses(model) and (not model.loader or model.loader.done()):
            model.loader = self._run(self._load_in_turn(model))
        try:
            yield lease
        finally:
            if lease in model.users:
                model.users.remove(lease)
                model.used_at = time.monotonic()
                model.idle_seconds = model.idle_seconds if keep_alive is None else keep_alive
                self._begin_idling(model)
            elif lease in model.waiting:
                model.waiting.remove(lease)
            self._changed.set()

    async def unload(self, name: str) -> None:
        """Unload a model now, or else as soon as it is idle, without waiting for that."""
        model = self._models[name]
        if process := model.process:
            model.idle_seconds = 0
            if not model.users:
                self._unload(model, _ASKED)
                await asyncio.wait([process.ended])

    async def close(self) -> None:
        """Give up any load, and stop every process."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        running = [model for model in self._models.values() if model.process]
        for model in running:
            model.is_closed = model.is_stopping = True
        await asyncio.gather(*(model.process.stop() for model in running if model.process))

    async def _load_in_turn(self, model: _Model[_P]) -> None:
        """Returns once no request waits for the model, because each was admitted, failed or left."""
        deaths = 0
        # An upstream's model takes no memory here, and may be silent for as long as its timeout.
        async with nullcontext() if model.spec.settings.upstream else self._turn_to_load:
            while model.waiting:
                if model.process:  # it is stopping, or it would have admitted them
                    await asyncio.wait([model.process.ended])
                    continue
                try:
                    await self._load(model)
                except ModelError as error:
                    deaths += 1
                    if deaths >= _LOAD_ATTEMPTS or not isinstance(error, ProcessEndedError):
                        self._fail(model, error)

    async def _load(self, model: _Model[_P]) -> None:
        """It is given up if all the requests that wanted it have left before there is room."""
        process, card = await self._start(model.spec), None
        try:
            if model.budget.has_failed or model.planned_file != _file_state(model.spec):
                model.budget, model.planned_file = (
                    await process.plan_budget(),
                    _file_state(model.spec),
                )
            budget = model.budget
            while self._others(model) and model.waiting:
                loaded = self._memory(self._others(model))
                short = await process.missing_memory(budget, loaded)
                is_stale = loaded != self._memory(self._others(model))
                if not short or not (is_stale or await self._evict_for(model, short)):
                    break
            if model.waiting:
                unloaded = [m for m in self._models.values() if m is not model and not m.process]
                given = (self._memory(self._others(model)), self._memory(unloaded))
                card = await process.load(budget, *given)
        finally:
            if not card:
                await process.stop()
        if card:
            self._install(model, process, card)

    async def _evict_for(self, wanted: _Model[_P], short: MemoryKind) -> bool:
        """Wait until one more model has left the memory that is `short`. False if none is in it."""
        holders = [m for m in self._others(wanted) if self._holds(m, short)]
        closed = None
        try:
            while holders and wanted.waiting and all(model.process for model in holders):
                if not any(model.is_stopping for model in holders):
                    oldest = min(holders, key=lambda model: (bool(model.users), model.used_at))
                    if not oldest.users:
                        self._unload(oldest, f"{wanted.spec.name} needs the room")
                    elif not closed:
                        closed, oldest.is_closed = oldest, True
                self._changed.clear()
                await self._changed.wait()
        finally:
            if closed and closed.process and not closed.is_stopping:
                closed.is_closed = False
                self._admit(closed, closed.process)
        return bool(holders)

    def _queued(self, model: _Model[_P]) -> int:
        """How many requests it has beyond those that it runs at once."""
        return len(model.users) + len(model.waiting) - self.catalog.cards[model.spec.name].parallel

    def _holds(self, model: _Model[_P], short: MemoryKind) -> bool:
        memory = self.catalog.cards[model.spec.name].memory
        return bool(memory.gpu if short == "gpu" else memory.ram)

    def _others(self, model: _Model[_P]) -> list[_Model[_P]]:
        return [other for other in self._models.values() if other is not model and other.process]

    def _memory(self, models: list[_Model[_P]]) -> list[MemoryUse]:
        return [self.catalog.cards[model.spec.name].memory for model in models]

    def _install(self, model: _Model[_P], process: _P, card: ModelCard) -> None:
        self.catalog.cards[card.name], self.catalog.loaded[card.name] = card, None
        self.loads[card.name] += 1
        model.process, model.failure, model.used_at = process, None, time.monotonic()
        process.ended.add_done_callback(lambda ended: self._remove(model, ended.result()))
        self._admit(model, process)
        self._begin_idling(model)

    def _remove(self, model: _Model[_P], how: str) -> None:
        name = model.spec.name
        if not model.is_stopping:
            self.crashes[name] += 1
            _log.error("the process of %s %s; the next request starts it again", name, how)
        self._end_idling(model)
        del self.catalog.loaded[name]
        model.process, model.users = None, set()
        model.is_closed = model.is_stopping = False
        model.idle_seconds = _idle_limit(model.spec)
        self._changed.set()

    def _admit(self, model: _Model[_P], process: _P) -> None:
        for lease in model.waiting:
            self._end_idling(model)
            model.users.add(lease)
            lease.set_result(process)
        model.waiting.clear()

    def _fail(self, model: _Model[_P], error: ModelError) -> None:
        pause = model.failure.pause * 2 if model.failure else _FIRST_PAUSE_SECONDS
        pause = min(pause, _LONGEST_PAUSE_SECONDS)
        cause = f"{model.spec.name} could not be loaded: {error}"
        model.failure = _FailedLoad(cause, pause, time.monotonic() + pause, _file_state(model.spec))
        self._refuses(model)

    def _refuses(self, model: _Model[_P]) -> bool:
        """Fail the waiting requests if a load has just failed, unless the file has changed since."""
        failure = model.failure
        if (
            not failure
            or time.monotonic() >= failure.until
            or failure.file != _file_state(model.spec)
        ):
            return False
        for lease in model.waiting:
            lease.set_exception(ModelError(failure.cause))
        model.waiting.clear()
        return True

    def _begin_idling(self, model: _Model[_P]) -> None:
        if not (model.users or model.is_stopping) and math.isfinite(seconds := model.idle_seconds):
            self.catalog.loaded[model.spec.name] = time.time() + seconds
            why = f"it has been idle for {seconds:g} seconds" if seconds else _ASKED
            model.timer = asyncio.get_running_loop().call_later(seconds, self._unload, model, why)

    def _end_idling(self, model: _Model[_P]) -> None:
        if model.timer:
            model.timer.cancel()
            model.timer, self.catalog.loaded[model.spec.name] = None, None

    def _unload(self, model: _Model[_P], why: str) -> None:
        if model.process and not model.is_stopping:
            _log.info("unloading %s: %s", model.spec.name, why)
            self._end_idling(model)
            model.is_closed = model.is_stopping = True
            self._run(model.process.stop())

    def _run(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _idle_limit(spec: ModelSpec) -> float:
    return spec.settings.idle_unload or math.inf


def _file_state(spec: ModelSpec) -> object:
    try:
        status = spec.local.path.stat() if spec.local else None
    except OSError:
        return None
    return status and (status.st_size, status.st_mtime_ns)
