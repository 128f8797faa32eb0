from types import SimpleNamespace

import numpy as np
import pytest

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Ended, Job
from tests.drivers.llama.fake import POISON, cold
from tests.drivers.llama.rig import FAKES, STATES, on, text
from tests.tiny import KINDS


def test_streams_share_each_pass(new_rig):
    rig = new_rig(parallel=4)
    asked = [rig.start(text(seed, 10), 30) for seed in range(4)]
    rig.finish()
    assert [each.tokens for each in asked] == [cold(text(seed, 10), 30) for seed in range(4)]
    assert len(rig.batches) <= 31


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_stream(new_rig):
    rig = new_rig()
    rig.start(text(0, 10), 200)
    rig.scheduler.step()
    rig.start(text(1, 1000), 1)
    rig.finish()
    prefills = [batch for batch in rig.batches[1:] if len(batch[-1].tokens) > 1]
    assert len(prefills) > 8
    assert all(len(batch) == 2 for batch in prefills)


@on(*FAKES, *STATES)
def test_an_abandoned_prompt_stops_at_once_and_keeps_what_was_prefilled(new_rig):
    rig = new_rig()
    abandoned = rig.start(text(0, 1000))
    for _ in range(3):
        rig.scheduler.step()
    abandoned.generation.cancelled, prefilled = True, rig.evaluated
    rig.finish()
    assert 0 < rig.evaluated == prefilled < 1000
    assert rig.ask(text(0, 1000)).cached == prefilled


@on(*FAKES)
def test_requests_that_do_not_fit_together_take_turns(new_rig):
    rig = new_rig(size=700)
    asked = [rig.start(text(seed, 20), 600) for seed in range(2)] + [rig.start(text(2, 600), 50)]
    rig.finish()
    assert [each.tokens for each in asked] == [
        cold(text(0, 20), 600),
        cold(text(1, 20), 600),
        cold(text(2, 600), 50),
    ]
    assert rig.evaluated == 619 + 619 + 649


def test_a_short_request_does_not_overtake_a_long_one_that_waits_for_room(new_rig):
    rig = new_rig(size=700, parallel=3)
    first, long, short = (
        rig.start(text(seed, size), 20) for seed, size in enumerate((400, 500, 10))
    )
    for _ in range(10):
        rig.scheduler.step()
    assert [bool(each.outputs) for each in (first, long, short)] == [True, False, False]
    rig.finish()
    for each in (first, long, short):
        rig.check(each)


def test_forced_tokens_stop_at_the_token_limit(new_rig):
    guide = SimpleNamespace(
        has_grammar=False,
        choose=lambda token, resample: token,
        accept=lambda token: None,
        forced=lambda: list(b"12345"),
    )
    rig = new_rig()
    running = rig.submit(Job(text(0, 10), Sampling(temperature=0), 3, guide=guide))
    rig.finish()
    assert running.tokens == [*cold(text(0, 10), 1), *b"12"]
    assert running.outputs[-1] == Ended("length")


@on(*FAKES)
def test_one_failure_harms_no_other_request(new_rig):
    rig = new_rig(parallel=3)
    before, bad, after = rig.start(text(0, 9), 9), rig.start([POISON] * 9), rig.start(text(1, 9), 9)
    rig.finish()
    assert str(bad.error) == "poisoned"
    assert (before.tokens, after.tokens) == (cold(text(0, 9), 9), cold(text(1, 9), 9))


@on(*FAKES)
def test_requests_that_arrive_together_prefill_their_shared_prefix_once(new_rig):
    rig, system = new_rig(parallel=4), text(0, 500)
    prompts = [system + [200 + i] * 20 for i in range(3)] + [system + [200] * 20]
    asked = [rig.start(prompt, 1) for prompt in prompts]
    rig.finish()
    assert [each.tokens for each in asked] == [cold(prompt, 1) for prompt in prompts]
    assert rig.evaluated == 560


def test_drafts_save_passes_and_change_no_token(new_rig):
    assert new_rig(drafting="full").ask(text(0, 60), 200).passes < 150


def test_drafts_leave_the_sampling_distribution_alone(new_rig):
    def sampled(drafting):
        rig = new_rig(drafting=drafting)
        running = rig.start(text(0, 60), 200, temperature=0.8, min_p=0)
        running.generation.sampler._random = np.random.default_rng(1)
        rig.finish()
        return running

    plain, drafted = sampled("off"), sampled("full")
    assert drafted.tokens == plain.tokens != cold(text(0, 60), 200)
    assert drafted.passes < plain.passes


@pytest.mark.parametrize(("second_token_costs", "drafts"), [(1.0, False), (0.01, True)])
def test_the_draft_length_follows_the_cost_of_a_batch(new_rig, second_token_costs, drafts):
    rig = new_rig(drafting="measured")
    rig.costs.set_ratios({size: 1 + (size - 1) * second_token_costs for size in (1, 2, 16)})
    assert (rig.ask(text(0, 60), 200).passes < 200) == drafts


@on("sliding-window")
def test_sub_agents_with_a_long_system_prompt_finish_together(new_rig):
    rig, system = new_rig(parallel=4, size=8192, sequences=8, batch_size=512), text(0, 3500)
    asked = [rig.start(system + text(seed, 20), 8) for seed in (1, 2, 3)]
    rig.finish()
    assert [len(each.tokens) for each in asked] == [8, 8, 8]
    assert rig.evaluated == 3500 + 3 * (20 + 7)
    assert max(map(len, rig.batches)) == 3
    rig.check(asked[-1])


@on(*STATES)
@pytest.mark.parametrize("sequences", [3, 7])
def test_a_system_prompt_is_shared_with_no_ram_for_checkpoints(new_rig, sequences):
    rig, system = new_rig(parallel=3, sequences=sequences, memory=0), text(0, 1200)
    asked = [rig.start(system + [200 + number] * 20, 8) for number in range(3)]
    rig.finish()
    assert rig.evaluated == 1200 + 3 * (20 + 7)
    assert [len(each.tokens) for each in asked] == [8, 8, 8]


@on("fake-recurrent")
def test_a_prompt_that_begins_a_longer_one_waits_for_all_but_its_last_token(new_rig):
    rig, longer = new_rig(), text(0, 500)
    rig.start(longer, 1)
    shorter = rig.start(longer[:300], 1)
    rig.finish()
    rig.check(shorter)
    assert rig.evaluated == 501


@on("fake", *STATES)
@pytest.mark.parametrize(("parallel", "sequences"), [(32, 36), (128, 132)])
def test_every_stream_advances_in_every_pass(new_rig, parallel, sequences):
    rig = new_rig(
        parallel=parallel, sequences=sequences, max_outputs=sequences, size=8192, drafting="full"
    )
    asked = [rig.start(text(seed, 3), 1000) for seed in range(parallel)]
    for _ in range(100):
        if not all(each.generation.passes for each in asked):
            rig.scheduler.step()
    for _ in range(3):
        rig.scheduler.step()
        assert len(rig.batches[-1]) == parallel


def test_streams_take_turns_at_the_rows_that_are_left_for_drafts(new_rig):
    rig = new_rig(parallel=6, max_outputs=8, drafting="full")
    asked = [rig.start(text(seed, 60), 100) for seed in range(6)]
    rig.finish()
    for each in asked:
        rig.check(each)
    passes = [each.passes for each in asked]
    assert max(passes) < min(min(passes) + 20, 95)


def test_many_prompts_take_turns_in_chunks_of_a_useful_size(new_rig):
    rig = new_rig(parallel=32, sequences=32, size=32768)
    for seed in range(32):
        rig.start(text(seed, 200 + seed), 1)
    for _ in range(8):
        rig.scheduler.step()
    feeds = [feed for batch in rig.batches for feed in batch]
    assert len({feed.sequence for feed in feeds}) == 32
    assert min(len(feed.tokens) for feed in feeds) >= 16


def test_a_backend_with_less_room_than_it_says_still_serves_everyone(new_rig):
    rig = new_rig(parallel=3)
    decode = rig.backend.decode
    rig.backend.decode = lambda feeds: decode(feeds) if len(feeds) == 1 else None
    asked = [rig.start(text(seed, 30), 9) for seed in range(3)]
    rig.finish()
    for each in asked:
        rig.check(each)


def test_a_scheduler_that_makes_no_progress_fails_one_request(new_rig):
    rig = new_rig()
    rig.costs.prefill.chunk_size = lambda remaining, *, alone: 0 if remaining > 30 else remaining
    first, second = rig.start(text(0, 30)), rig.start(text(1, 30))
    rig.finish()
    rig.check(first)
    assert isinstance(second.error, ModelError)
    assert "made no progress" in str(second.error)


@on(*FAKES)
def test_requests_share_passes_again_after_a_failed_one(new_rig):
    rig = new_rig(parallel=3)
    innocent = [rig.start(text(seed, 9), 50) for seed in range(2)]
    rig.start([POISON] * 9)
    rig.finish()
    for each in innocent:
        rig.check(each)
    assert len(rig.batches) < 55


@on(*KINDS)
@pytest.mark.parametrize("passes", [0, 1])
def test_a_lone_prompt_gets_long_passes_until_another_request_aborts_one(new_rig, passes):
    rig, nodes = new_rig(batch_size=256), []
    long = rig.start([97, 98, 99] * 300)
    for _ in range(passes):
        rig.scheduler.step()
    rig.scheduler._has_request = lambda: nodes.append(1) or len(nodes) > 40
    rig.scheduler.step()
    assert long.generation.evaluated == rig.evaluated == 256 * passes
    short = rig.start(text(1, 20))
    rig.finish()
    assert max(len(feed.tokens) for batch in rig.batches[passes:] for feed in batch) < 128
    for each in (long, short):
        rig.check(each)
