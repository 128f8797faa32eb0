"""Engines on a device and on the CPU, and comparing what the two give."""

import asyncio
import re
from collections import Counter
from contextlib import closing, contextmanager
from dataclasses import dataclass

import numpy as np

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import Job, Piece
from proxy.drivers.llama.binding.library import listen_to_log
from proxy.drivers.llama.engine import Engine
from proxy.drivers.llama.loading import load_engine
from tests.drivers.llama.rig import make_caching_pay

END = 258
TOLERANCE = 0.05
"""In log probability. A GPU multiplies in half precision, and adds up in another order."""

_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")


def message(seed, size):
    return [*map(int, np.random.default_rng(seed).integers(0, 256, size - 1)), END]


@dataclass
class Loaded:
    engine: Engine
    buffers: list[tuple[str, str, float]]
    """What llama.cpp says that it allocated: the place, the use and the MiB."""

    def on_device(self, *uses):
        """The MiB for these uses, by device."""
        sizes = Counter()
        for place, use, size in self.buffers:
            if use in uses and not place.startswith(("CPU", "AMX")) and not place.endswith("_Host"):
                sizes[place] += float(size)
        return +sizes

    async def generate(self, prompt, count):
        """The cached count, the greedy tokens, and at each step the best tokens' log probabilities."""
        stops = dict.fromkeys(self.engine.info.vocabulary.stops, -100)
        job = Job(prompt, Sampling(temperature=0, logit_bias=stops), count, logprobs=259)
        outputs = [output async for outputs in self.engine.generate(job) for output in outputs]
        pieces = [output for output in outputs if isinstance(output, Piece)]
        return outputs[0].cached, [p.token for p in pieces], [dict(p.alternatives) for p in pieces]

    def answer(self, prompt, count):
        return asyncio.run(self.generate(prompt, count))


@contextmanager
def loaded(path, **settings):
    lines, defaults = [], {"ctx_size": 2048, "threads": 1, "cache_disk": 0}
    with listen_to_log(lines.append):
        engine = load_engine(path, "model", ModelSettings(**defaults | settings))
    with closing(engine):
        make_caching_pay(engine)
        last_load = "\n".join(lines).rpartition("loaded meta data")[2]
        yield Loaded(engine, _BUFFER.findall(last_load))


@contextmanager
def on_gpu(path, **settings):
    with loaded(path, **settings) as gpu:
        for uses in (["model"], ["KV", "RS"], ["compute"]):
            assert gpu.on_device(*uses), f"no {uses[0]} buffer is on a device: {gpu.buffers}"
        yield gpu


@contextmanager
def on_cpu(path):
    with loaded(path, gpu_layers=0) as cpu:
        assert cpu.buffers
        assert not cpu.on_device("model", "KV", "RS", "compute")
        yield cpu


def distance(ours, theirs):
    return max(abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys())


def assert_greedy_as_on_cpu(gpu, path, prompt, tolerance=TOLERANCE):
    """The CPU is given the device's tokens, so that one close call does not spoil later steps."""
    _, tokens, rows = gpu.answer(prompt, 16)
    with on_cpu(path) as cpu:
        expected = [cpu.answer(prompt + tokens[:step], 1) for step in range(len(tokens))]
    # A close call between two experts may also spoil one step, so two are forgiven.
    agreed = [
        distance(row, theirs) < tolerance and theirs[best] - theirs[token] < tolerance
        for token, row, (_, (best,), (theirs,)) in zip(tokens, rows, expected, strict=True)
    ]
    assert sum(agreed) >= 14, agreed
