from collections import Counter
from random import Random

import numpy as np
import pytest

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Job, Piece
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.rejection import ENVELOPE_SLACK, TokenWeights, sample_by_rejection
from proxy.drivers.llama.sampling.sampler import Sampler, logprobs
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
        # Top-p is a share of all that passes top-k, also of what min-p then leaves out.
        ({"min_p": 0.5, "top_p": 0.55}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.2, "top_p": 0.82}, [0.5, 0.3, 0.15, 0]),
        ({"min_p": 0.2, "top_p": 0.82, "top_k": 3}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.2, "top_p": 0.7}, [0.5, 0.3, 0, 0]),
        ({"min_p": 0.05, "top_k": 2}, [0.5, 0.3, 0, 0]),
        ({"min_p": 1}, [1, 0, 0, 0]),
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


def test_penalties_and_bias_add_up_and_leave_the_logits_as_they_were():
    settings = {"repeat_penalty": 2, "presence_penalty": 0.3, "logit_bias": {0: 0.4}}
    logits = np.array([4, 2.2, 0], np.float32)
    sampler = Sampler(Sampling(temperature=0, **settings), [0], banned=[2], generated=[0])
    assert sampler.sample(logits) == 1  # 4 / 2 - 0.3 + 0.4 is 2.1
    assert sampler.sample(logits - np.float32([0, 0.15, 0])) == 0
    with pytest.raises(ModelError):
        sampler.sample(logits, np.array([False, False, True]))
    assert logits.tolist() == pytest.approx([4, 2.2, 0])


@pytest.mark.parametrize("settings", [{}, {"min_p": 0}, {"min_p": 0, "top_k": 0}])
def test_a_seed_gives_the_same_tokens_again(settings):
    def drawn(seed):
        sampler = Sampler(Sampling(seed=seed, temperature=3, **settings), [])
        return [sampler.sample(logits) for _ in range(30)]

    logits = shaped("peaked", 20_011)
    assert drawn(-7) == drawn(-7) != drawn(7)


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


@pytest.mark.parametrize("size", [100, 4096, 9000])
@pytest.mark.parametrize("top_k", [2, 9])
def test_top_k_takes_exactly_the_best_of_any_vocabulary(size, top_k):
    logits = np.random.default_rng(size).normal(size=size).astype(np.float32)
    logits[[0, 4096 % size, -1]] = 5, 6, 7
    sampler = Sampler(Sampling(**OFF | {"top_k": top_k, "temperature": 50}), [])
    assert {sampler.sample(logits) for _ in range(300)} == set(np.argsort(logits)[-top_k:])
    assert sampler.sample(logits, np.arange(size) == 5) == 5


def plain_distribution(logits, mask, temperature, top_k, top_p, min_p):
    """The documented order of steps, by ranking every token in double precision."""
    scores = np.where(True if mask is None else mask, logits.astype(np.float64), -np.inf)
    ranked = np.sort(scores)[::-1]
    if top_k:
        scores[scores < ranked[top_k - 1]] = -np.inf
    weights = np.exp((scores - ranked[0]) / temperature)
    if top_p < 1:
        reached = np.sort(weights)[::-1].cumsum()
        weights[scores < ranked[reached.searchsorted(top_p * reached[-1])]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def shaped(shape, size):
    random = np.random.default_rng(size)
    logits = random.standard_normal(size, np.float32)
    match shape:
        case "peaked":
            logits *= 2.5
            logits[random.choice(size, 20)] = np.linspace(14, 24, 20)
        case "tied":
            logits = logits.round()
        case "equal":
            logits[:] = 3
        case "rising":
            logits.sort()
        case "mostly banned":
            logits[random.random(size) < 0.7] = -np.inf
    return logits


SHAPES = ["peaked", "flat", "tied", "equal", "rising", "mostly banned"]


@pytest.mark.parametrize("temperature", [0.01, 0.8, 100])
def test_the_envelope_lies_just_above_the_weights(temperature):
    scores = np.linspace(-30 * temperature, 0, 100_003, dtype=np.float32)
    ratios = TokenWeights(scores, scores.max(), temperature).envelope / np.exp(scores / temperature)
    assert 1 <= ratios.min() < ratios.max() < ENVELOPE_SLACK


def test_the_envelopes_excess_does_not_show_in_the_distribution():
    """The envelope of 0.72 is 0.764, which would give the second token 43.3%."""
    random, logits = Random(1), np.log(np.array([1, 0.72], np.float32))
    share = np.mean([sample_by_rejection(logits, 0, 1, 1, None, random) for _ in range(15_000)])
    assert share == pytest.approx(0.72 / 1.72, abs=0.008)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("temperature", "top_p"), [(0.3, 0.95), (1, 0.5), (2, 0.95), (1, 0)])
def test_the_nucleus_ends_where_a_full_ranking_ends_it(shape, temperature, top_p):
    logits = shaped(shape, 20_011)
    inside = plain_distribution(logits, None, temperature, 0, top_p, 0) > 0
    weights, ranked = TokenWeights(logits, logits.max(), temperature), np.argsort(-logits)
    edge = np.count_nonzero(inside)
    indices = ranked.take([0, edge // 2, edge - 1, edge, edge * 2], mode="clip")
    assert [weights.in_nucleus(index, top_p) for index in indices] == inside[indices].tolist()


@pytest.mark.parametrize("allowed", [None, 2e-3, 0.5])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_large_vocabulary_gives_the_plain_distribution(shape, allowed):
    logits, random, quantiles = shaped(shape, 20_011), np.random.default_rng(1), []
    mask, ranked = allowed and random.random(len(logits)) < allowed, np.argsort(-logits)
    for seed, (temperature, top_k, top_p, min_p) in enumerate(
        [
            (1, 0, 1, 0),
            (0.3, 0, 0.95, 0),
            (1, 0, 0.5, 0),
            (2, 0, 0.95, 0.05),
            (1, 0, 1, 0.05),
            (100, 0, 0.9, 0),
            (1, 0, 0, 0),
            (0.8, 40, 0.95, 0.05),
            (2, 40, 0.6, 0.05),
            (5, 40, 1, 0),
            (5, 5000, 0.9, 0),
        ]
    ):
        settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
        expected = plain_distribution(logits, mask, **settings)
        sampler = Sampler(Sampling(**settings, seed=seed), [])
        tokens = [sampler.sample(logits, mask) for _ in range(50)]
        assert expected[tokens].all(), settings
        ends = expected[ranked].cumsum()[np.argsort(ranked)[tokens]]
        quantiles += list(ends - expected[tokens] * random.random(len(tokens)))
    # The Kolmogorov-Smirnov test at the level of 0.1%: the draws' quantiles must be uniform.
    gaps = np.sort(quantiles) - np.linspace(0, 1, len(quantiles))
    assert np.abs(gaps).max() < 1.95 / np.sqrt(len(quantiles))
    assert np.array_equal(logits, shaped(shape, len(logits)))


@pytest.mark.parametrize("top_k", [0, 40])
@pytest.mark.parametrize(("size", "at"), [(100, 0), (9000, 5000), (9000, -1)])
@pytest.mark.parametrize(("odd", "allowed"), [(np.nan, True), (np.inf, True), (0, False)])
def test_logits_without_a_usable_token_are_an_error(odd, allowed, size, at, top_k):
    logits = np.zeros(size, np.float32)
    logits[[1, at]] = 20, odd
    with pytest.raises(ModelError, match="no usable token"):
        Sampler(Sampling(top_k=top_k), []).sample(logits, np.full(size, allowed))
