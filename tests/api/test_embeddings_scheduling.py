"""Several requests at once, disconnects and failures, on a backend that the test holds up."""

import asyncio
import json
import threading
from contextlib import closing

import numpy as np
import pytest

from proxy.api.app import create_app
from proxy.core.errors import ModelError
from proxy.core.settings import ServerSettings
from proxy.drivers import MemoryUse, ModelFile
from proxy.drivers.embedding import EmbeddingInfo
from proxy.drivers.llama.embedding.engine import EmbeddingEngine, PassLimits
from proxy.runtime.embedding import EmbeddingModel
from tests.serving import eventually

FAILS, NOT_FINITE, ZERO = 997, 998, 0


class Backend:
    """A text's vector is its first token and a 1. No pass ends before `release` is set."""

    def __init__(self):
        self.passes, self.release = [], threading.Event()
        info = EmbeddingInfo("held", "CPU", 100, ModelFile(width=2), MemoryUse(), "mean", 1000)
        self.engine = EmbeddingEngine(self, None, info, PassLimits(tokens=8, texts=4))
        self.app = create_app(EmbeddingModel(self.engine), ServerSettings())
        self.requests, embed = 0, self.engine.embed

        def counted(texts):
            self.requests += 1
            return embed(texts)

        self.engine.embed = counted

    def embed(self, texts):
        self.passes.append(firsts := [int(tokens[0]) for tokens in texts])
        self.release.wait()
        if FAILS in firsts:
            raise ModelError("the device is lost")
        return np.array([[np.nan if n == NOT_FINITE else n, 1] for n in firsts], np.float32)


@pytest.fixture
def backend():
    backend = Backend()
    with closing(backend.engine):
        yield backend
        backend.release.set()


async def ask(backend, texts, gone=None, dimensions=None):
    """The status and body, or None if nothing was sent. Setting `gone` disconnects the client."""
    sent, body = [], json.dumps({"input": texts, "dimensions": dimensions}).encode()
    unread = [{"type": "http.request", "body": body}]

    async def receive():
        if unread:
            return unread.pop()
        await (gone or asyncio.Event()).wait()
        return {"type": "http.disconnect"}

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/v1/embeddings", "query_string": b""}
    await backend.app(scope | {"headers": [(b"host", b"localhost")]}, receive, send)
    return (sent[0]["status"], json.loads(sent[1]["body"])) if sent else None


def vectors(body):
    return [each["embedding"] for each in body["data"]]


async def started(backend, request):
    """The request's task, once it has reached the engine and some pass is running."""
    before, task = backend.requests, asyncio.create_task(request)
    await asyncio.to_thread(eventually, lambda: backend.requests > before and backend.passes)
    return task


def test_a_pass_is_bounded_in_texts_and_in_tokens(backend):
    backend.release.set()
    lengths = [1, 1, 1, 1, 1, 7, 50, 1]
    status, body = asyncio.run(ask(backend, [[n] * size for n, size in enumerate(lengths)]))
    assert backend.passes == [[0, 1, 2, 3], [4, 5], [6], [7]]
    assert (status, body["usage"]["total_tokens"]) == (200, sum(lengths))
    assert [a / b for a, b in vectors(body)] == pytest.approx(range(8))


def test_a_small_request_joins_the_next_pass_of_a_large_one(backend):
    async def run():
        large = await started(backend, ask(backend, [[1]] * 100))
        small = await started(backend, ask(backend, [[2]]))
        backend.release.set()
        return [len(vectors(body)) for _, body in await asyncio.gather(large, small)]

    assert asyncio.run(run()) == [100, 1]
    assert backend.passes[:2] == [[1, 1, 1, 1], [1, 2, 1, 1]]


def test_a_disconnect_stops_the_work(backend):
    async def run():
        gone = asyncio.Event()
        large = await started(backend, ask(backend, [[1]] * 100, gone))
        gone.set()
        assert await large is None
        backend.release.set()
        assert (await ask(backend, [[2]]))[0] == 200

    asyncio.run(run())
    assert backend.passes == [[1, 1, 1, 1], [2]]


@pytest.mark.parametrize(
    ("token", "words"), [(FAILS, "device is lost"), (NOT_FINITE, "not finite")]
)
def test_a_failure_is_reported_and_the_next_request_is_served(backend, token, words):
    backend.release.set()
    status, body = asyncio.run(ask(backend, [[token]] + [[1]] * 9))
    assert status == 500 and words in body["error"]["message"]
    assert asyncio.run(ask(backend, [[1]]))[0] == 200


def test_a_vector_of_zeros_stays_valid_json(backend):
    backend.release.set()
    assert vectors(asyncio.run(ask(backend, [[ZERO]], dimensions=1))[1]) == [[0]]


def test_closing_fails_what_is_unfinished_and_what_comes_later(backend):
    async def run():
        large = await started(backend, ask(backend, [[1]] * 100))
        closer = asyncio.create_task(asyncio.to_thread(backend.engine.close))
        await asyncio.to_thread(eventually, lambda: not backend.engine._inbox.empty())
        backend.release.set()
        await closer
        return [await large, await ask(backend, [[1]])]

    for status, body in asyncio.run(run()):
        assert status == 500 and "unloaded" in body["error"]["message"]
    with pytest.raises(ModelError, match="unloaded"):
        backend.engine.tokenize("a")
