from collections import Counter

import numpy as np
import pytest

from proxy.drivers import Job, Piece
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling import Sampler, logprobs
from proxy.request import Sampling
from tests.scripted import vocabulary

LOGITS = np.log(np.array([0.5, 0.3, 0.15, 0.05], np.float32))
OFF = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "seed": 1}


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [0.25, 0.09, 0.0225, 0.0025]),
        ({"top_k": 3}, [0.5, 0.3, 0.15, 0]),
        ({"top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.2}, [0.5, 0.3, 0.15, 0]),
        ({"logit_bias": {0: -100, 3: 1}}, [0, 0.3, 0.15, 0.05 * np.e]),
        ({"presence_penalty": 1}, [0.5 / np.e, 0.3, 0.15, 0.05]),
        ({"frequency_penalty": 1}, [0.5 / np.e**2, 0.3, 0.15, 0.05]),
        ({"repeat_penalty": 2}, [0.25, 0.3, 0.15, 0.05]),
    ],
)
def test_each_setting_gives_its_distribution(settings, weights):
    sampler = Sampler(Sampling(**OFF | settings), [])
    sampler.accept(0)
    sampler.accept(0)
    counts = Counter(sampler.sample(LOGITS) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.025
    )


def test_log_probabilities_are_the_models_own():
    own, best = logprobs(LOGITS + 7, 2, 2)
    assert (np.exp(own), [token for token, _ in best]) == (pytest.approx(0.15), [0, 1])


def test_a_character_is_never_split():
    words = vocabulary()
    generation = Generation(Job([0], Sampling(temperature=0), 9), words, None)
    for byte in "🌊".encode():
        generation.advance([np.eye(len(words.pieces), dtype=np.float32)[byte]], [])
    assert [piece.text for piece in generation.outputs if isinstance(piece, Piece)] == [
        "",
        "",
        "",
        "🌊",
    ]


@pytest.mark.parametrize("size", [100, 1024, 3000])
@pytest.mark.parametrize("top_k", [2, 9])
def test_top_k_takes_exactly_the_best_of_any_vocabulary(size, top_k):
    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    logits[[0, 512 % size, -1]] = 5, 6, 7
    sampler = Sampler(Sampling(**OFF | {"top_k": top_k, "temperature": 50}), [])
    assert {sampler.sample(logits) for _ in range(300)} == set(np.argsort(logits)[-top_k:])
    assert sampler.sample(logits, np.arange(size) == 5) == 5
