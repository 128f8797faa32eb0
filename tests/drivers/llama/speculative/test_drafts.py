"""Undoing rejected drafts on every kind of state, and what the state is good for afterwards."""

import random
from itertools import product

import numpy as np
import pytest

from proxy.core.request import Sampling
from proxy.drivers import Job
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.speculative.proposer import Pricing
from proxy.drivers.llama.speculative.text import TextProposer
from tests.drivers.llama.rig import FAKES, on, text
from tests.tiny import KINDS

WITH_SNAPSHOTS = ["hybrid", "delta-net"]


class Guesser:
    """A drafter that knows the answer, and gets a seeded share of its tokens wrong."""

    def __init__(self, answer, right, longest):
        self._rest, self._right, self._longest = list(answer), right, longest
        self._random = random.Random(answer[0])

    def accept(self, token, sampled):
        del self._rest[:1]

    def guess(self, limit, *, stop_early):
        return list(map(float, range(min(limit, self._random.randint(1, self._longest)) + 1)))

    def tokens(self, limit):
        return [t if self._random.random() < self._right else 65 for t in self._rest[:limit]]


@pytest.fixture
def guessed(monkeypatch):
    """Starts a request whose drafts come from a `Guesser`."""
    guessers = {}

    def attach(proposer, generation):
        if guesser := guessers.pop(tuple(generation.job.tokens), None):
            proposer._drafters[generation], generation.on_token = guesser, guesser.accept
        else:
            generation.may_draft = False

    monkeypatch.setattr(TextProposer, "start", attach)

    def start(rig, prompt, count, right=0.75, longest=6, **options):
        guessers[tuple(prompt)] = Guesser(rig.alone(prompt, count).tokens, right, longest)
        return rig.start(prompt, count, **options)

    return start


def drafted(rig):
    return sum(max(feed.outputs - 1, 0) for batch in rig.batches for feed in batch)


def run_checking_lengths(rig):
    while rig.scheduler.running or rig.scheduler.waiting:
        rig.scheduler.step()
        for slot in rig.cache.slots:
            assert rig.backend.length(slot.sequence) == len(slot.tokens)


@pytest.mark.parametrize(
    ("kind", "snapshots"),
    [*product(["fake-recurrent", *KINDS], [0]), *product(WITH_SNAPSHOTS, [3, 15])],
)
def test_accepted_and_rejected_drafts_change_no_token(new_rig, guessed, snapshots):
    rig = new_rig(drafting="full", snapshots=snapshots)
    running = guessed(rig, text(0, 150), 60)
    run_checking_lengths(rig)
    rig.check(running)
    assert 20 < 60 - running.passes < drafted(rig) - 10


@on(*WITH_SNAPSHOTS)
def test_with_snapshots_no_accepted_token_is_evaluated_again(new_rig, guessed):
    rig = new_rig(drafting="full", snapshots=6)
    running = guessed(rig, text(0, 50), 60)
    rig.finish()
    assert rig.evaluated == 50 + running.passes - 1 + drafted(rig)
    assert running.passes < 40


@on("attention", "sliding-window", *WITH_SNAPSHOTS)
def test_streams_that_come_and_go_do_not_mix(new_rig, guessed):
    rig, rng, asked = new_rig(parallel=4, drafting="full"), random.Random(0), []
    for number in range(8):
        prompt = text(0, 30) + text(number + 1, rng.randint(2, 30))
        asked.append(guessed(rig, prompt, rng.randint(10, 50)))
    run_checking_lengths(rig)
    for running in asked:
        rig.check(running)
    assert sum(len(batch) > 2 and batch[-1].outputs > 1 for batch in rig.batches) > 5
    for batch in rig.batches if rig.backend.snapshots else ():
        if any(feed.outputs > 1 for feed in batch):
            assert len({len(feed.tokens) for feed in batch}) == 1


@on("attention", "sliding-window", "hybrid")
def test_a_request_whose_guess_fails_is_the_only_one_to_fail(new_rig, guessed):
    rig = new_rig(drafting="full")
    sound, faulty = (guessed(rig, text(seed, 20), 30) for seed in range(2))
    rig.scheduler.step()
    rig.scheduler.proposers[0]._drafters[faulty.generation].tokens = lambda limit: 1 / 0
    rig.finish()
    assert isinstance(faulty.error, ZeroDivisionError)
    rig.check(sound)


@on("recurrent", "hybrid")
def test_without_snapshots_only_a_request_that_is_alone_gets_drafts(new_rig, guessed):
    rig = new_rig(drafting="full", snapshots=0)
    asked = [guessed(rig, text(0, 20), 20), guessed(rig, text(1, 20), 50)]
    rig.finish()
    for running in asked:
        rig.check(running)
    assert {len(batch) for batch in rig.batches if any(f.outputs > 1 for f in batch)} == {1}


@on("recurrent", "hybrid")
@pytest.mark.parametrize("reuse", ["continued", "copied", "checkpointed", "ram", "disk", "moved"])
def test_a_state_that_was_just_rolled_back_can_be_reused(new_rig, guessed, reuse, tmp_path):
    disk = tmp_path if reuse == "disk" else None
    rig = new_rig(parallel=3, drafting="full", disk=disk)
    neighbours = [rig.start(text(1, 9), 1)]
    first = guessed(rig, text(0, 300), 50, right=0, longest=3)
    neighbours.append(rig.start(text(2, 9), 1))
    while first.generation.passes < 4:
        rig.scheduler.step()
    slot = first.generation.slot
    known = slot.tokens.tolist()
    assert rig.batches[-1][0].outputs > 1
    if reuse == "checkpointed":
        rig.cache.checkpoint(slot)
        rig.finish()
    first.generation.cancelled = reuse != "copied"
    if reuse != "copied":
        rig.finish()
    if reuse == "ram":
        while rig.cache.evict():
            pass
    elif reuse == "disk":
        rig.cache.close()
        rig = new_rig(disk=disk, snapshots=0)
    elif reuse == "moved":  # llama.cpp gathers the states of a pass, and moves any between them
        for each in neighbours:
            rig.start([*each.generation.tokens, 100], 3)
        rig.finish()
    assert rig.ask(known + text(3, 2), 6).cached == len(known)
    rig.check(first)


@on("fake-recurrent", "recurrent", "hybrid")
def test_a_checkpoint_is_taken_before_its_token_in_spite_of_drafts(new_rig, guessed):
    rig, prompt = new_rig(drafting="full"), text(0, 30)
    answer = rig.alone(prompt, 40).tokens
    for token in sorted(set(answer[10:]) - set(answer[:10]))[:4]:
        rig = new_rig(drafting="full", snapshots=0)
        at = answer.index(token)
        running = guessed(rig, prompt, 40, right=0.6, checkpoint_tokens=[token])
        while running.generation.evaluated <= len(prompt) + at and not running.generation.ended:
            rig.scheduler.step()
        assert len(prompt) + at in rig.checkpoints(prompt + answer)


@on("fake-recurrent", "recurrent")
def test_an_answer_that_stops_within_a_draft_is_cached_whole(new_rig, guessed):
    rig, prompt = new_rig(drafting="full"), text(0, 30)
    answer = rig.alone(prompt, 40).tokens
    for stop in list(dict.fromkeys(answer))[2:6]:
        running = guessed(rig, prompt, 40, right=1)
        running.generation.stops = {stop}
        rig.finish()
        known = prompt + answer[: answer.index(stop)]
        assert running.tokens == answer[: answer.index(stop) + 1]
        assert rig.ask(known + text(1, 2)).cached == len(known)


@on("fake-recurrent")
def test_a_checkpoint_that_cannot_be_loaded_costs_only_a_prefill(new_rig, guessed):
    rig = new_rig(drafting="full")
    rig.backend.load_checkpoint = lambda *_, **__: False
    running = guessed(rig, text(0, 30), 6, right=0)
    run_checking_lengths(rig)
    rig.check(running)
    assert rig.evaluated > 2 * 30


@pytest.mark.parametrize(
    ("token", "save", "rate", "free", "length"),
    [
        (0.02, 2.0, 0.8, 3, 3),  # a GPU, from which a checkpoint is slow to fetch
        (0.02, 2.0, 0.6, 0, 0),
        (0.02, 0.3, 0.95, 3, 14),
        (0.5, 0.02, 0.65, 3, 1),  # a CPU, where evaluating a token again is what costs
        (0.5, 0.02, 0.65, 0, 0),
    ],
)
def test_a_draft_outgrows_the_snapshots_only_where_a_checkpoint_pays(
    token, save, rate, free, length
):
    costs = Costs()
    costs.set_ratios({1: 1, 16: 1 + 15 * token})
    costs.save_ratio = costs.load_ratio = save
    gains = [sum(rate**k for k in range(1, n + 1)) for n in range(15)]
    assert Pricing(costs, 1, 1.0, free=free).best(gains)[0] == length


def from_easy_to_hard(count):
    """Jobs whose logit bias makes texts in which ever fewer guesses succeed."""
    letters, dice = list(range(97, 123)), {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0}
    for allowed, step, sampling in [
        (26, 100, {"temperature": 0, "frequency_penalty": 26 * 100}),
        (3, 0, {"temperature": 0, "frequency_penalty": 0.1}),
        (2, 0, dice),
        (6, 0, dice),
    ]:
        bias = {token: 1000.0 + step * (count - n) for n, token in enumerate(letters[:allowed])}
        yield Job(letters, Sampling(logit_bias=bias, **sampling), count)


@on(*FAKES)
@pytest.mark.parametrize(("token", "save"), [(0.3, 0.02), (0.03, 1.5)], ids=["cpu", "gpu"])
def test_drafts_cost_under_3_percent_even_right_after_a_text_that_was_easy(new_rig, token, save):
    rig, copies, speeds = new_rig(drafting="measured", memory=0), [], []
    rig.costs.set_ratios({1: 1, 16: 1 + 15 * token})
    rig.costs.save_ratio = rig.costs.load_ratio = save
    for name in ("save_checkpoint", "load_checkpoint"):
        method = getattr(rig.backend, name)
        setattr(rig.backend, name, lambda *a, _m=method, **k: copies.append(1) or _m(*a, **k))
    rig.cache.checkpoint = lambda slot: None
    for job in from_easy_to_hard(250):
        running = rig.submit(job)
        running.generation.sampler._random = np.random.default_rng(0)
        while not running.pieces:
            rig.scheduler.step()
        del rig.batches[:], copies[:]
        rig.finish()
        passes = sum(rig.costs.ratio(len(feed.tokens)) for (feed,) in rig.batches)
        speeds.append(249 / (passes + len(copies) * save))
    assert speeds[0] > 2
    assert min(speeds) > 0.97
