"""Reading ahead: what it gains, and what it must never cost."""

from array import array

import pytest

from proxy.core.request import Sampling
from proxy.drivers import Job, Prefetch
from proxy.drivers.llama.cache.prefetch import Prefetcher
from tests.common import set_today
from tests.drivers.llama.fake import POISON, WORDS
from tests.drivers.llama.rig import FAKES, STATES, AtOnce, Held, on, text
from tests.tiny import KINDS

SYSTEM, TASK = text(0, 300), text(1, 60)
WORK = [ord("<"), *text(2, 499)]
"""The task's steps with their reasoning."""
NEXT = SYSTEM + TASK + text(3, 400)
"""The same conversation, as the template writes it once the user has spoken again."""
REPLY = text(4, 20)
TASK_START = frozenset({len(SYSTEM + TASK)})
ALL = (*FAKES, *STATES)


def prefetcher_of(rig):
    return Prefetcher(rig.backend, rig.cache, rig.costs, WORDS.stops, AtOnce())


def answer(rig, prefetcher, *, complete=True, prompt=SYSTEM + TASK + WORK, following=NEXT):
    """Runs a request, and hands its answer to the prefetcher. Returns the prompt with the answer."""
    running = rig.submit(Job(prompt, Sampling(temperature=0), 3, branch_points=TASK_START))
    rig.finish()
    tokens = prompt + running.tokens
    prefetcher.add(Prefetch(tokens, len(prompt), complete, lambda: Job(following, Sampling(), 0)))
    return tokens


def prefetch_all(rig, prefetcher):
    while prefetcher.step():
        pass
    assert prefetcher.tokens_pending == 0
    rig.check_nothing_leaks()


@on(*ALL)
@pytest.mark.parametrize(("complete", "sequences"), [(True, 1), (True, 6), (False, 6)])
def test_the_next_message_waits_only_for_itself(new_rig, complete, sequences):
    rig = new_rig(sequences=sequences)
    prefetcher = prefetcher_of(rig)
    answer(rig, prefetcher, complete=complete)
    assert prefetcher.tokens_pending > 0
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == len(NEXT) - len(SYSTEM + TASK)
    assert rig.ask(NEXT + REPLY).cached == len(NEXT)


@on(*ALL)
def test_after_midnight_a_prompt_with_a_date_is_read_again(new_rig, monkeypatch):
    set_today(monkeypatch, 2031, 5, 6)
    rig, following = new_rig(sequences=6), [NEXT]
    prefetcher = prefetcher_of(rig)
    assert not prefetcher.follow_date()
    prompt = SYSTEM + TASK + WORK
    tokens = prompt + rig.ask(prompt).tokens
    prefetcher.add(
        Prefetch(tokens, len(prompt), True, lambda: Job(following[0], Sampling(), 0), dated=True)
    )
    prefetch_all(rig, prefetcher)
    following[0] = [*NEXT[:20], ord("7"), *NEXT[21:]]
    assert prefetcher.follow_date() and not prefetcher.tokens_pending
    set_today(monkeypatch, 2031, 5, 7)
    prefetcher.follow_date()
    prefetch_all(rig, prefetcher)
    assert rig.ask(following[0] + REPLY).cached == len(NEXT)


@on(*ALL)
def test_a_request_that_interrupts_gets_what_was_read_and_nothing_is_read_twice(new_rig):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    answer(rig, prefetcher)
    passes = len(rig.batches)
    for _ in range(3):
        prefetcher.step()
    read = prefetcher.tokens_done
    assert 0 < read < 400 and len(rig.batches) == passes + 2
    assert rig.ask(NEXT + REPLY).cached == len(SYSTEM + TASK) + read
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == read


@on(*ALL)
def test_reading_goes_on_after_another_conversation_has_had_its_turn(new_rig):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    answer(rig, prefetcher)
    for _ in range(3):
        prefetcher.step()
    rig.ask(text(9, 100))
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 400
    assert rig.ask(NEXT + REPLY).cached == len(NEXT)


@on(*ALL)
@pytest.mark.parametrize("room", [{"size": 1536}, {"sequences": 2}], ids=["cells", "sequences"])
def test_without_room_it_replaces_its_own_answer_and_no_other_conversation(new_rig, kind, room):
    rig, other = new_rig(**room), text(9, 550)
    prefetcher = prefetcher_of(rig)
    others = rig.ask(other).generation.tokens[:-1]
    tokens = answer(rig, prefetcher)
    prefetch_all(rig, prefetcher)
    assert rig.cache.length_in_context(others) == len(others)
    assert rig.ask(NEXT + REPLY).cached == len(NEXT)
    assert rig.ask(tokens + REPLY).cached == len(tokens) - 1


@on(*FAKES)
@pytest.mark.parametrize("room", [{"size": 1000}, {"sequences": 1}], ids=["cells", "sequences"])
@pytest.mark.parametrize(("complete", "memory"), [(False, 1 << 26), (False, 200), (True, 200)])
def test_an_answer_that_was_cut_or_cannot_be_stored_stays_in_the_context(
    new_rig, room, complete, memory
):
    rig = new_rig(**room, memory=memory)
    prefetcher = prefetcher_of(rig)
    tokens = answer(rig, prefetcher, complete=complete)
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done < 400
    assert rig.cache.length_in_context(array("i", tokens)) == len(tokens) - 1
    assert rig.ask(tokens + REPLY).cached == len(tokens) - 1


@on("fake-recurrent")
def test_a_reading_gets_its_checkpoints_although_ram_is_full_of_others(new_rig):
    """Without the one before the answer, all that was read is lost if the answer comes back changed."""
    rig = new_rig(checkpoint_bytes=10_000, memory=80_000)
    prefetcher = prefetcher_of(rig)
    for seed in range(9, 14):
        rig.ask(text(seed, 20) + text(seed, 20))
    answer(rig, prefetcher, complete=False, following=NEXT + [200] * 9)
    prefetch_all(rig, prefetcher)
    assert rig.ask(NEXT + REPLY).cached == len(NEXT)


@on(*KINDS)
@pytest.mark.parametrize("nodes", [1, 40, 90])
def test_a_pass_that_a_request_aborts_leaves_every_state_as_it_was(new_rig, nodes):
    """The request arrives once llama.cpp has computed some `nodes` of the second pass."""
    rig, other, asked = new_rig(), text(9, 100), []

    def has_request():
        asked.append(prefetcher.tokens_done)
        return asked.count(64) == nodes

    prefetcher = Prefetcher(
        rig.backend, rig.cache, rig.costs, WORDS.stops, AtOnce(), has_request=has_request
    )
    rig.ask(other)
    tokens = answer(rig, prefetcher)
    while asked.count(64) < nodes:
        prefetcher.step()
    assert prefetcher.tokens_done == 64
    rig.check_nothing_leaks()
    assert [rig.ask(each + REPLY).cached for each in (other, tokens)] == [100, len(tokens) - 1]
    prefetch_all(rig, prefetcher)
    assert rig.ask(NEXT + REPLY).cached == len(NEXT)


def test_a_request_does_not_wait_for_the_next_prompt_to_be_rendered(new_rig):
    rig = new_rig()
    prefetcher = Prefetcher(rig.backend, rig.cache, rig.costs, WORDS.stops, renderer := Held())
    answer(rig, prefetcher)
    assert prefetcher.step() == "waiting"
    rig.ask(text(9, 100))
    renderer.run()
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 400


@pytest.mark.parametrize("complete", [True, False])
def test_it_still_runs_once_old_conversations_fill_the_context_and_ram(new_rig, complete):
    rig = new_rig(sequences=3, memory=6000)
    prefetcher = prefetcher_of(rig)
    for seed in range(9, 20):
        rig.ask(text(seed, 300))
        rig.rest()
    tokens = answer(rig, prefetcher, complete=complete)
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 400
    for prompt, length in ((tokens, 862), (text(19, 300), 300), (text(18, 300), 300)):
        assert rig.cache.reusable_length(array("i", prompt + REPLY)) == length


@pytest.mark.parametrize("complete", [True, False])
def test_the_second_state_is_evicted_before_an_older_conversation(new_rig, complete):
    rig, other = new_rig(sequences=3, memory=0), text(9, 100)
    prefetcher = prefetcher_of(rig)
    rig.ask(other)
    answer(rig, prefetcher, complete=complete)
    prefetch_all(rig, prefetcher)
    rig.ask(text(10, 50))
    assert rig.ask(other + REPLY).cached >= len(other)


@on(*FAKES)
def test_a_later_guess_builds_on_an_earlier_one(new_rig):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    tokens = answer(rig, prefetcher, complete=False)
    prefetch_all(rig, prefetcher)
    answer(rig, prefetcher, complete=False, prompt=tokens + REPLY, following=NEXT + text(5, 50))
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 450
    assert sum(bool(slot.tokens) for slot in rig.cache.slots) == 2


@on(*FAKES)
def test_an_earlier_guess_that_had_only_begun_is_given_up(new_rig):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    tokens = answer(rig, prefetcher, complete=False)
    prefetcher.step()
    answer(rig, prefetcher, complete=False, prompt=tokens + REPLY, following=NEXT + text(5, 50))
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 450


def test_nothing_is_read_for_a_conversation_that_has_gone_on(new_rig):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    rig.ask(answer(rig, prefetcher, complete=False) + REPLY)
    prefetch_all(rig, prefetcher)
    assert prefetcher.tokens_done == 0


@on(*ALL)
def test_what_was_read_goes_to_disk(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path)
    prefetcher = prefetcher_of(rig)
    answer(rig, prefetcher)
    prefetch_all(rig, prefetcher)
    rig.cache.close()
    assert new_rig(disk=tmp_path).ask(NEXT + REPLY).cached == len(NEXT)


def test_a_failed_pass_ends_only_the_reading(new_rig, caplog):
    rig = new_rig()
    prefetcher = prefetcher_of(rig)
    tokens = answer(rig, prefetcher, following=[*NEXT, POISON, *REPLY])
    prefetch_all(rig, prefetcher)
    assert "reading ahead failed" in caplog.text
    assert rig.ask(tokens + REPLY).cached == len(tokens) - 1
