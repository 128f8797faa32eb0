import random

import numpy as np
import pytest

from tests.drivers.fake import POISON, Rig, cold, text

kinds = pytest.mark.parametrize("rewinds", [True, False], ids=["attention", "recurrent"])


def test_streams_share_each_pass():
    rig = Rig(parallel=4)
    asked = [rig.start(text(seed, 10), 30) for seed in range(4)]
    rig.finish()
    assert [each.tokens for each in asked] == [cold(text(seed, 10), 30) for seed in range(4)]
    assert len(rig.backend.batches) <= 31


def test_a_long_prompt_is_read_in_pieces_beside_a_stream():
    rig = Rig()
    rig.start(text(0, 10), 200)
    rig.scheduler.step()
    rig.start(text(1, 1000), 1)
    rig.finish()
    reading = [batch for batch in rig.backend.batches[1:] if len(batch[-1].tokens) > 1]
    assert len(reading) > 8
    assert all(len(batch) == 2 for batch in reading)


@kinds
def test_an_abandoned_prompt_stops_at_once_and_keeps_what_was_read(rewinds):
    rig = Rig(rewinds=rewinds)
    abandoned = rig.start(text(0, 1000))
    for _ in range(3):
        rig.scheduler.step()
    abandoned.generation.cancelled, read = True, rig.backend.evaluated
    rig.finish()
    assert 0 < rig.backend.evaluated == read < 1000
    assert rig.ask(text(0, 1000)).cached == read


@kinds
def test_requests_that_do_not_fit_together_take_turns(rewinds):
    rig = Rig(size=700, rewinds=rewinds)
    asked = [rig.start(text(seed, 20), 600) for seed in range(2)] + [rig.start(text(2, 600), 50)]
    rig.finish()
    assert [each.tokens for each in asked] == [
        cold(text(0, 20), 600),
        cold(text(1, 20), 600),
        cold(text(2, 600), 50),
    ]
    assert rig.backend.evaluated == 619 + 619 + 649


@kinds
def test_one_failure_harms_no_other_request(rewinds):
    rig = Rig(parallel=3, rewinds=rewinds)
    before, bad, after = rig.start(text(0, 9), 9), rig.start([POISON] * 9), rig.start(text(1, 9), 9)
    rig.finish()
    assert str(bad.error) == "poisoned"
    assert (before.tokens, after.tokens) == (cold(text(0, 9), 9), cold(text(1, 9), 9))


@kinds
def test_requests_that_arrive_together_read_their_shared_start_once(rewinds):
    rig, system = Rig(parallel=4, rewinds=rewinds), text(0, 500)
    prompts = [system + [200 + i] * 20 for i in range(3)] + [system + [200] * 20]
    asked = [rig.start(prompt, 1) for prompt in prompts]
    rig.finish()
    assert [each.tokens for each in asked] == [cold(prompt, 1) for prompt in prompts]
    assert rig.backend.evaluated == 560


def test_drafts_save_passes_and_change_no_token():
    assert Rig(drafting="full").ask(text(0, 60), 200).passes < 150


def test_drafts_leave_the_sampling_distribution_alone():
    def sampled(drafting):
        rig = Rig(drafting=drafting)
        running = rig.start(text(0, 60), 200, temperature=0.8, min_p=0)
        running.generation.sampler._random = np.random.default_rng(1)
        rig.finish()
        return running

    plain, drafted = sampled("off"), sampled("full")
    assert drafted.tokens == plain.tokens != cold(text(0, 60), 200)
    assert drafted.passes < plain.passes


@pytest.mark.parametrize(("second_token_costs", "drafts"), [(1.0, False), (0.01, True)])
def test_the_draft_length_follows_the_cost_of_a_batch(second_token_costs, drafts):
    rig = Rig(drafting="measured")
    rig.costs.set_ratios({size: 1 + (size - 1) * second_token_costs for size in (1, 2, 16)})
    assert (rig.ask(text(0, 60), 200).passes < 200) == drafts


@kinds
@pytest.mark.parametrize("seed", range(6))
def test_any_traffic_gives_the_cold_answers_and_leaks_nothing(rewinds, seed, tmp_path):
    rng = random.Random(seed)
    rig = Rig(
        parallel=3,
        drafting="full",
        size=900,
        sequences=4,
        memory=4000,
        disk=tmp_path,
        rewinds=rewinds,
    )
    known, asked = [text(0, 300), text(1, 40)], []
    for turn in range(60):
        base = rng.choice(known)
        prompt = (
            base[: rng.choice([len(base), rng.randrange(len(base))])]
            + text(turn + 2, rng.randint(1, 60))
        )[:700]
        asked.append((prompt, rig.start(prompt, count := rng.randint(1, 40)), count))
        known.append(prompt + cold(prompt, count))
        for _ in range(rng.randint(0, 25)):
            rig.scheduler.step()
        rng.choice(asked)[1].generation.cancelled |= rng.random() < 0.2
        rig.cache.persist()
        assert rig.cache.memory <= 4000
    rig.finish()
    for prompt, running, count in asked:
        assert running.error is None
        assert running.tokens == cold(
            prompt, len(running.tokens) if running.generation.cancelled else count
        )
    assert not any(slot.busy for slot in rig.cache.slots)
    assert [len(cells) for cells in rig.backend.cells] == [
        len(slot.tokens) for slot in rig.cache.slots
    ]
