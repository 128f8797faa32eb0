"""A scheduler and its cache, stepped by hand, on the fake model or on real tiny weights."""

from array import array
from concurrent.futures import Executor, Future
from contextlib import closing
from functools import lru_cache

import numpy as np
import pytest

from proxy.core.request import Sampling
from proxy.drivers import Job, Piece, Started
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding.library import api
from proxy.drivers.llama.cache.disk import DiskStore
from proxy.drivers.llama.cache.prompt_cache import PromptCache
from proxy.drivers.llama.cache.store import BlockStore, Workers
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.scheduler import Scheduler
from proxy.drivers.llama.speculative.text import TextProposer
from tests.drivers.llama.fake import WORDS, FakeBackend, cold

STATES = ["attention", "sliding-window", "hybrid"]
"""A hybrid has recurrent layers, and unlike a purely recurrent model its context can be full."""
FAKES = ["fake", "fake-recurrent"]
NOT_LETTERS = [token for token in range(len(WORDS.pieces)) if not 97 <= token <= 122]
TOLERANCE = 0.01
"""The shape of a batch moves a logit by less than this, and a wrong cache by more."""


def on(*kinds):
    """Runs a test with the `new_rig` fixture once for each kind of model."""
    return pytest.mark.parametrize("kind", kinds)


class TinyContext(binding.Context):
    def length(self, sequence):
        return api.llama_memory_seq_pos_max(self._memory, sequence) + 1


def make_caching_pay(engine):
    """A tiny model prefills faster than its state is loaded, so have it count as a slow one.

    No timing then decides which checkpoints are taken, either.
    """
    engine.cache.restorer.seconds_per_token = lambda: 1.0
    engine.scheduler._costs.min_checkpoint_gain = lambda: 0


class AtOnce(Executor):
    """Does its work on the caller's thread."""

    def submit(self, work, *arguments):
        future = Future()
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Held(Executor):
    """Does its work when it is told to, like a slow disk."""

    def __init__(self):
        self.jobs = []

    def submit(self, work, *arguments):
        self.jobs.append((Future(), work, arguments))
        return self.jobs[-1][0]

    def run(self):
        while self.jobs:
            future, work, arguments = self.jobs.pop(0)
            future.set_result(work(*arguments))


class Running:
    """A submitted request, and what has been delivered for it."""

    def __init__(self, job, banned, words=WORDS):
        self.outputs, self.error = [], None
        self.generation = Generation(job, words, self._deliver, banned)

    def _deliver(self, item):
        if isinstance(item, Exception):
            self.error = item
        else:
            self.outputs += item

    @property
    def pieces(self):
        return [output for output in self.outputs if isinstance(output, Piece)]

    @property
    def tokens(self):
        return [piece.token for piece in self.pieces]

    @property
    def cached(self):
        return next(output.cached for output in self.outputs if isinstance(output, Started))

    @property
    def passes(self):
        return self.pieces[-1].passes


class Rig:
    """Owns a backend, a cache and a scheduler, all on the test's thread, and records each batch.

    `model` is a loaded tiny model, or the name of a fake. No timing affects a batch: the costs
    never change, and a state is always worth saving.
    """

    def __init__(
        self,
        model="fake",
        parallel=2,
        drafting="off",
        memory=1 << 26,
        disk=None,
        disk_limit=1 << 26,
        key="key",
        size=4096,
        sequences=6,
        batch_size=128,
        max_outputs=32,
        snapshots=3,
        words=WORDS,
        vision=None,
        span_size=64,
        checkpoint_bytes=16,
        writer=None,
        readers=None,
    ):
        self.model, self.real = model, model not in FAKES
        shape = {"batch_size": batch_size, "max_outputs": max_outputs}
        if self.real:
            self.backend = TinyContext(model, size, sequences, 1, snapshots=snapshots, **shape)
        else:
            self.backend = FakeBackend(size, sequences, model == "fake", **shape)
            self.backend.checkpoint_bytes = checkpoint_bytes
        self.sizes = self.backend.measure_state()
        self.backend.reserve_buffers(1 << 20)
        self.batches = []
        self._decode, self.backend.decode = self.backend.decode, self._watched
        self.costs = Costs()
        self.costs.record = lambda *_, **__: None
        self.costs.background_chunk_size = lambda last=None: 64
        workers = Workers(AtOnce(), writer or AtOnce(), readers or AtOnce())
        self.store = BlockStore(
            memory, disk and DiskStore(disk, key, disk_limit), span_size, workers
        )
        self.cache = PromptCache(self.backend, self.sizes, self.store, lambda: 1.0)
        self.scheduler = Scheduler(
            self.backend, self.cache, self.costs, parallel, drafting, [TextProposer(words)], vision
        )

    def _watched(self, feeds):
        assert 0 < sum(len(feed.tokens) for feed in feeds) <= self.backend.batch_size
        assert sum(feed.outputs for feed in feeds) <= self.backend.max_outputs
        results = self._decode(feeds)
        if results is not None:
            self.batches.append(feeds)
        return results

    @property
    def evaluated(self):
        return sum(len(feed.tokens) for batch in self.batches for feed in batch)

    def start(self, prompt, count=4, checkpoint_tokens=(), **sampling):
        # Without a penalty, random weights write one letter over and over.
        defaults = {"temperature": 0, "frequency_penalty": 1.0 if self.real else 0.0}
        sampling = Sampling(**defaults | sampling)
        job = Job(
            prompt,
            sampling,
            count,
            20 if self.real else None,
            checkpoint_tokens=frozenset(checkpoint_tokens),
        )
        return self.submit(job)

    def submit(self, job):
        running = Running(job, NOT_LETTERS if self.real else ())
        self.scheduler.waiting.append(running.generation)
        return running

    def finish(self):
        for _ in range(3000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.scheduler.step()
        raise AssertionError("the scheduler is stuck")

    def checkpoints(self, tokens):
        return list(self.store.index.match(array("i", tokens)).checkpoints)

    def rest(self):
        """Do the saving of an idle engine, as far as it goes without waiting."""
        while self.cache.save() == "worked":
            pass

    def ask(self, prompt, count=4):
        running = self.start(prompt, count)
        self.finish()
        self.check(running)
        return running

    def alone(self, prompt, count):
        """The greedy answer of a fresh engine that serves nothing else."""
        return _alone(self.model, tuple(prompt), count)

    def check(self, running):
        """Asserts that a request, as far as it came, went as it does alone."""
        job, count = running.generation.job, len(running.tokens)
        assert running.error is None
        assert running.generation.cancelled or count == job.max_tokens
        if not self.real:
            assert running.tokens == cold(job.tokens, count)
        elif count:
            for piece, expected in zip(
                running.pieces, self.alone(job.tokens, count).pieces, strict=True
            ):
                assert np.abs(_scores(piece) - _scores(expected)).max() < TOLERANCE
                if piece.token != expected.token:
                    return  # the logits agree, so this was a tie

    def check_nothing_leaks(self):
        assert not any(slot.busy for slot in self.cache.slots)
        for slot in self.cache.slots:
            assert self.backend.length(slot.sequence) == slot.positions

    def close(self):
        if self.real:
            self.backend.close()


@lru_cache(32)
def _alone(model, prompt, count):
    size = max(len(prompt) + count, 256)
    with closing(Rig(model, 1, memory=0, size=size, sequences=1, snapshots=0)) as fresh:
        running = fresh.start(list(prompt), count)
        fresh.finish()
    return running


def _scores(piece):
    return np.sort([logprob for _, logprob in piece.alternatives])


def text(seed, size):
    """A message of random letters, with the token that ends it."""
    return [*map(int, np.random.default_rng(seed).integers(97, 123, size - 1)), WORDS.eos]
