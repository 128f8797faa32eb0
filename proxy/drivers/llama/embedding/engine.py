"""The embedder: one thread owns the context, and takes the texts of all requests in turns."""

import asyncio
import queue
import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from proxy.core.errors import ModelError
from proxy.drivers.embedding import EmbeddingInfo, Tokens, Vectors

_CLOSED = "the embedding model has been unloaded"


class EmbeddingBackend(Protocol):
    def embed(self, texts: Sequence[Tokens]) -> Vectors:
        """One forward pass."""


@dataclass(frozen=True)
class PassLimits:
    tokens: int
    """A text that is longer than this gets a pass of its own."""
    texts: int


@dataclass(eq=False)
class _Request:
    """`taken` counts the texts that have been put into a pass. Their rows are in `vectors`."""

    texts: Sequence[Tokens]
    vectors: Vectors
    taken: int = 0
    future: Future[Vectors] = field(default_factory=Future)
    """It stays pending until the end, so that the caller can cancel it at any time."""

    def finish(self, error: Exception | None = None) -> None:
        if not self.future.done() and self.future.set_running_or_notify_cancel():
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.vectors)


class EmbeddingEngine:
    """Works through a queue of requests, on a thread that alone calls the backend.

    A pass takes one text from each waiting request in turn until it is full. So a small request
    shares the next passes with a large one, and does not wait for its end. Requests arrive through
    `_inbox`, where None ends the thread, and only that thread touches `_waiting`.

    Other threads tokenize with the same model. `_state` guards `_tokenizing`, which counts them,
    and `_closed`, so that `close` never frees the model under one of them.
    """

    def __init__(
        self,
        backend: EmbeddingBackend,
        tokenize: Callable[[str], Tokens],
        info: EmbeddingInfo,
        limits: PassLimits,
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.info = info
        self._backend = backend
        self._tokenize = tokenize
        self._limits = limits
        self._on_close = on_close
        self._state = threading.Condition()
        self._tokenizing = 0
        self._closed = False
        self._inbox: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._waiting: deque[_Request] = deque()
        self._thread = threading.Thread(target=self._serve, name="embedder", daemon=True)
        self._thread.start()

    def tokenize(self, text: str) -> Tokens:
        with self._state:
            if self._closed:
                raise ModelError(_CLOSED)
            self._tokenizing += 1
        try:
            return self._tokenize(text)
        finally:
            with self._state:
                self._tokenizing -= 1
                self._state.notify_all()

    async def embed(self, texts: Sequence[Tokens]) -> Vectors:
        request = _Request(texts, np.empty((len(texts), self.info.file.width), np.float32))
        if not texts:
            return request.vectors
        with self._state:
            if self._closed:
                raise ModelError(_CLOSED)
            self._inbox.put(request)
        return await asyncio.wrap_future(request.future)

    def close(self) -> None:
        """Block until the running pass is over and the model is freed. Unfinished requests fail."""
        with self._state:
            if self._closed:
                return
            self._closed = True
            self._inbox.put(None)
            self._state.wait_for(lambda: not self._tokenizing)
        self._thread.join()
        self._on_close()

    def _serve(self) -> None:
        while True:
            if self._waiting and self._inbox.empty():
                self._run(self._next_pass())
            elif request := self._inbox.get():
                self._waiting.append(request)
            else:
                break
        for request in self._waiting:
            request.finish(ModelError(_CLOSED))

    def _next_pass(self) -> list[tuple[_Request, int]]:
        """Each text by its request and index. A request whose text finds no room is first next time."""
        chosen: list[tuple[_Request, int]] = []
        room = self._limits.tokens
        while self._waiting and len(chosen) < self._limits.texts:
            request = self._waiting.popleft()
            if request.future.done():  # it was cancelled, or an earlier pass failed
                continue
            room -= len(request.texts[request.taken])
            if chosen and room < 0:
                self._waiting.appendleft(request)
                break
            chosen.append((request, request.taken))
            request.taken += 1
            if request.taken < len(request.texts):
                self._waiting.append(request)
        return chosen

    def _run(self, chosen: list[tuple[_Request, int]]) -> None:
        if not chosen:
            return
        try:
            vectors = self._backend.embed([request.texts[index] for request, index in chosen])
        except Exception as error:  # no one text is to blame, so all fail, and we serve on
            for request, _ in chosen:
                request.finish(error)
            return
        for (request, index), vector in zip(chosen, vectors, strict=True):
            request.vectors[index] = vector
            if index == len(request.texts) - 1:
                request.finish()
