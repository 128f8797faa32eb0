"""What sampling a token costs on a large vocabulary. The logits are made up, so no model is needed."""

import statistics
from collections.abc import Iterator
from time import thread_time

import numpy as np

from proxy.bench.speed.figures import Figure
from proxy.core.request import Sampling
from proxy.drivers import Mask
from proxy.drivers.llama.backend import Logits
from proxy.drivers.llama.sampling.sampler import Sampler

_VOCABULARY_SIZE = 262_144
_TARGET_MS = 3
_SAMPLES = 20
"""One measurement is the mean of this many tokens."""
_WITHOUT_TOP_K = [
    Sampling(temperature=temperature, top_k=0, top_p=top_p, min_p=min_p)
    for temperature in (0.8, 2.0)
    for top_p in (1.0, 0.95)
    for min_p in (0.0, 0.05)
]


def sampling_figures(repeats: int) -> Iterator[Figure]:
    """Each figure is the worst of its settings, on peaked and on flat logits."""
    random = np.random.default_rng(0)
    flat = random.standard_normal(_VOCABULARY_SIZE, np.float32)
    # As in a real model, a few tokens stand far above the rest.
    peaked = flat * 2.5
    peaked[random.choice(_VOCABULARY_SIZE, 20)] = np.linspace(14, 24, 20)
    # These masks allow one token in 10,000, half of the tokens, and 99% of them.
    narrow, half, wide = (random.random(_VOCABULARY_SIZE) < share for share in (1e-4, 0.5, 0.99))
    all_settings = [Sampling(), *_WITHOUT_TOP_K]
    rows: list[tuple[str, list[Sampling], list[Mask | None]]] = [
        ("Sampling with the defaults", [Sampling()], [None]),
        ("Sampling with top_k 0", _WITHOUT_TOP_K, [None]),
        ("Resampling under a narrow mask", all_settings, [narrow]),
        ("Resampling under a wide mask", all_settings, [half, wide]),
    ]
    for name, settings, masks in rows:
        cases = [(s, logits, mask) for s in settings for logits in (peaked, flat) for mask in masks]
        rounds = [[_milliseconds(*case) for case in cases] for _ in range(repeats)]
        worst = max(map(statistics.median, zip(*rounds, strict=True)))
        yield Figure(f"{name}, {_VOCABULARY_SIZE:,} tokens", worst, "ms of CPU", most=_TARGET_MS)


def _milliseconds(settings: Sampling, logits: Logits, mask: Mask | None) -> float:
    sampler = Sampler(settings, [])
    began = thread_time()
    for _ in range(_SAMPLES):
        sampler.sample(logits, mask)
    return 1000 * (thread_time() - began) / _SAMPLES
