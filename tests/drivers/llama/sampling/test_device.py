"""Sampling from a row's best tokens gives what its whole row gives. The samplers run on a CPU too."""

from types import SimpleNamespace

import numpy as np
import pytest

from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama.backend import CANDIDATE_ROWS, CANDIDATES, Candidates, Feed
from proxy.drivers.llama.sampling.device import DeviceSampling, SamplingTimes, time_sampling
from proxy.drivers.llama.sampling.sampler import Sampler
from tests.drivers.llama.rig import STATES, Running, on, text

EASY = [
    {},
    {"temperature": 0, "top_k": 0},
    {"top_k": 64, "min_p": 0},
    {"temperature": 5, "top_p": 0.5},
]
HARD = [
    {"top_k": 0},
    {"top_k": 128},
    {"repeat_penalty": 1.1},
    {"presence_penalty": 1.5},
    {"temperature": 0, "logit_bias": {5: 3}},
]


@pytest.mark.parametrize("settings", EASY, ids=str)
@pytest.mark.parametrize("spread", [0.5, 4])
def test_a_seed_draws_the_same_tokens_from_candidates(settings, spread):
    random = np.random.default_rng(0)
    row = spread * random.standard_normal(20_000, np.float32)
    ranked = np.argsort(-row).astype(np.int32)
    best = random.permutation(ranked[:CANDIDATES])
    banned, mask = ranked[[0, 3, 500]].tolist(), np.arange(len(row)) != ranked[1]

    def draws(logits):
        sampler = Sampler(Sampling(seed=1, **settings), [], banned)
        return [sampler.sample(logits, mask if n % 2 else None) for n in range(400)]

    assert draws(Candidates(best, row[best])) == draws(row)


def start(rig, prompt, count=24, guide=None, logprobs=None, **sampling):
    job = Job(
        prompt, Sampling(**{"seed": 3, "temperature": 1.5} | sampling), count, logprobs, guide
    )
    running = Running(job, rig.banned)
    rig.scheduler.waiting.append(running.generation)
    return running


@pytest.fixture
def rigs(new_rig):
    """One that keeps whole rows, and one with samplers that are back after eight rows."""
    plain, picking = (new_rig(parallel=3) for _ in range(2))
    picking.kinds, decode = [], picking.backend.decode

    def watched(feeds):
        results = decode(feeds)
        picking.kinds += [isinstance(row, Candidates) for rows in results for row in rows]
        return results

    picking.backend.decode = watched
    switch = picking.backend.outputs.pick_on_device
    picking.scheduler.device_sampling = DeviceSampling(switch, SamplingTimes(1, 2))
    plain.banned = picking.banned = [258]
    return plain, picking


@on(*STATES)
def test_streams_get_the_same_tokens(rigs):
    answers = []
    for rig in rigs:
        asked = [start(rig, text(n, 20 + 70 * n), **each) for n, each in enumerate(EASY)]
        rig.finish()
        answers.append([each.tokens for each in asked])
    assert answers[0] == answers[1]
    assert rigs[1].kinds == [True] * 24 * len(EASY)


@on(*STATES)
@pytest.mark.parametrize("needs", [*HARD, {"logprobs": 3}], ids=str)
def test_a_request_that_needs_whole_rows_gets_them_even_for_a_cached_prompt(rigs, needs):
    answers = []
    for rig in rigs:
        answers.append([])
        for settings in ({}, needs, {"seed": 4}):
            running = start(rig, text(0, 60), 16, **settings)
            rig.finish()
            assert running.error is None
            answers[-1].append(running.tokens)
    assert answers[0] == answers[1]
    assert rigs[1].kinds == [True] * 16 + [False] * (16 + 8) + [True] * 7


@on("attention")
def test_a_grammar_can_reach_a_token_that_is_no_candidate(rigs):
    def choose(_token, resample):
        return resample(np.arange(259) == len(chosen))

    chosen = []
    guide = SimpleNamespace(has_grammar=True, choose=choose, accept=chosen.append, forced=list)
    running = start(rigs[1], text(0, 20), 40, guide)
    rigs[1].finish()
    assert running.tokens == list(range(40))


def test_only_a_draft_longer_than_the_samplers_take_removes_them():
    switches, generation = [], SimpleNamespace(needs_whole_rows=False)
    sampling = DeviceSampling(switches.append, SamplingTimes(1, 100))
    for outputs, expected in ((CANDIDATE_ROWS, [True]), (CANDIDATE_ROWS + 1, [True, False])):
        sampling.prepare([generation], [Feed(0, 0, [], outputs)])
        assert switches == expected


@on("attention")
def test_every_row_of_a_draft_has_its_own_best_tokens(new_rig):
    backend = new_rig().backend
    feeds = [Feed(2, 0, text(0, 30), CANDIDATE_ROWS), Feed(0, 0, [5], 0), Feed(1, 0, text(1, 4), 3)]
    whole = [row.copy() for rows in backend.decode(feeds) for row in rows]
    for feed in feeds:
        backend.truncate(feed.sequence, 0)
    backend.outputs.pick_on_device(True)
    picked = [row for rows in backend.decode(feeds) for row in rows]
    for row, (tokens, scores) in zip(whole, picked, strict=True):
        assert set(tokens) == set(np.argsort(-row)[:CANDIDATES])
        assert np.allclose(scores, row[tokens], atol=1e-4)


@on("attention")
def test_the_two_ways_are_timed_and_the_context_is_left_empty(new_rig, monkeypatch):
    backend, now, state = new_rig().backend, [0.0], {}
    decode = backend.decode

    def timed(feeds):
        now[0] += (10 if state["on"] else 12) + 30 * state.pop("switched", 0)
        return decode(feeds)

    backend.decode = timed
    monkeypatch.setattr("proxy.drivers.llama.sampling.device.perf_counter", lambda: now[0])
    times = time_sampling(backend, lambda on: state.update(on=on, switched=1), 5, 4)
    assert times == SamplingTimes(0.5, 30)
    assert (state["on"], backend.length(3)) == (False, 0)
