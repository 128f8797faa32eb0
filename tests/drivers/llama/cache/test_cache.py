"""Which state a request gets from the context and from RAM."""

from array import array

import pytest

from tests.drivers.llama.fake import WORDS
from tests.drivers.llama.rig import FAKES, STATES, on, text

SYSTEM = text(0, 400)


@on(*FAKES, *STATES)
@pytest.mark.parametrize(("size", "sequences"), [(4096, 3), (768, 3), (4096, 1)])
def test_side_requests_cost_the_main_conversation_nothing(new_rig, size, sequences):
    rig, history = new_rig(size=size, sequences=sequences), SYSTEM
    for turn in range(3):
        prompt = history + text(turn + 1, 20)
        before = rig.evaluated
        answer = rig.ask(prompt, 10)
        assert rig.evaluated - before <= (20 if turn else 420) + 10
        history = prompt + answer.tokens
        for side in range(3):
            rig.start(text(100 + turn * 3 + side, 400), 1)
        rig.finish()


@on(*FAKES, *STATES)
def test_a_new_conversation_shares_the_system_prompt_and_spares_the_old(new_rig):
    rig, first = new_rig(), SYSTEM + [200] * 50
    rig.ask(first)
    assert rig.ask(SYSTEM + [201] * 50).cached == 400
    assert rig.ask(first).cached == 450


@on(*FAKES, *STATES)
def test_a_single_sequence_also_shares_the_system_prompt_and_spares_the_old(new_rig):
    rig, first = new_rig(sequences=1), SYSTEM + [200] * 50
    answer = rig.ask(first).tokens
    assert rig.ask(SYSTEM + [201] * 50).cached == 400
    assert rig.ask(first + answer).cached == 453


@on(*FAKES, *STATES)
def test_text_can_go_in_before_a_checkpoint_token(new_rig):
    rig, prompt = new_rig(drafting="full"), SYSTEM + text(1, 300) + [200] * 3
    answer = rig.alone(prompt, 40).tokens
    at = max(answer.index(token) for token in answer)
    rig.start(prompt, 41, checkpoint_tokens={answer[at], WORDS.eos})
    rig.finish()
    assert rig.ask(prompt + answer[:at] + [201] * 20).cached == len(prompt) + at
    rig = new_rig()
    rig.start(prompt, checkpoint_tokens={WORDS.eos})
    rig.finish()
    assert rig.ask(prompt[:697] + [201] * 20).cached >= 690


def test_the_store_is_bounded_and_keeps_the_conversation_that_came_back(new_rig):
    rig = new_rig(size=600, memory=2500)
    prompt = SYSTEM + rig.ask(SYSTEM).tokens
    rig.ask(prompt)
    for side in range(20):
        rig.ask(text(side + 1, 500))
        assert rig.store.ram_bytes <= 2500
    assert rig.ask([*prompt, 200]).cached == len(prompt)


@pytest.mark.parametrize("rests", [False, True])
def test_ram_drops_the_least_recently_used_conversation(new_rig, rests):
    rig = new_rig(size=600, memory=3300)  # the context holds one conversation, and RAM two
    for seed in range(4):
        rig.ask(text(seed, 400))
        if rests:
            rig.rest()
    assert [rig.cache.reusable_length(array("i", text(n, 400))) for n in range(4)] == [
        0,
        399,
        399,
        400,
    ]
    assert rig.ask(text(2, 400)).cached == 399


def test_a_conversation_that_ram_cannot_hold_keeps_its_start(new_rig):
    rig = new_rig(size=600, memory=1100)
    rig.ask(SYSTEM)
    rig.ask(text(1, 400))
    assert rig.ask(SYSTEM).cached == 256


@on("fake-recurrent")
def test_nothing_is_dropped_for_a_state_that_then_cannot_be_stored(new_rig):
    rig, short = new_rig(size=1024, sequences=1, memory=2000), text(1, 200)
    for prompt in (short, text(2, 900), text(3, 20)):
        rig.ask(prompt)
    assert rig.ask([*short, 200]).cached == 200


@on(*FAKES, *STATES)
def test_each_token_is_copied_once_although_two_conversations_take_turns(new_rig):
    rig, copied = new_rig(size=768), []
    save = rig.backend.save_cells
    rig.backend.save_cells = lambda *given: copied.extend(given[1]) or save(*given)
    histories = [SYSTEM[:100] + text(seed, 400) for seed in (1, 2)]
    for turn in range(6):
        for history in histories:
            answer = rig.ask(history)
            assert not turn or answer.cached == len(history) - 31
            history += answer.tokens + text(turn + 3, 30)
            rig.rest()
    assert len(copied) == sum(len(history) - 31 for history in histories) - 100


@on(*FAKES, *STATES)
def test_a_prompt_that_diverges_within_a_block_uses_its_start(new_rig):
    rig = new_rig(sequences=1)
    rig.ask(SYSTEM + [200] * 100)
    rig.ask(text(1, 50))
    assert rig.ask(SYSTEM + [201] * 100).cached == 400  # the block runs from 384 to 448


def test_a_branch_does_not_sample_from_the_logits_of_the_prompt_that_it_left(new_rig):
    rig, branch = new_rig(), SYSTEM + [201] * 600
    rig.ask(SYSTEM + [200] * 30)
    abandoned = rig.start(branch)
    rig.scheduler.step()
    abandoned.generation.cancelled = True
    assert rig.ask(branch[:430]).cached == 429


@on(*FAKES)
def test_too_little_ram_for_a_saved_state_fails_no_request(new_rig):
    def refuse(*_):
        raise MemoryError

    rig = new_rig(size=600)
    rig.backend.save_cells = rig.backend.save_checkpoint = refuse
    assert [rig.ask(text(seed, 400)).cached for seed in (1, 2)] == [0, 0]
    rig.check_nothing_leaks()


@on("fake-recurrent")
def test_a_checkpoint_that_needs_the_room_of_its_own_source_is_still_used(new_rig):
    rig = new_rig()
    rig.ask(SYSTEM + [200] * 50)
    load = rig.backend.load_checkpoint
    rig.backend.load_checkpoint = lambda *args, **flags: (
        not rig.backend.length(0) and load(*args, **flags)
    )
    assert rig.ask(SYSTEM + [201] * 50).cached == 400


def test_a_fault_in_taking_a_sequence_does_not_lose_it(new_rig):
    rig = new_rig(sequences=2)
    rig.ask(SYSTEM + [200] * 50)
    rig.backend.share_cells = lambda *_: 1 / 0
    failed = rig.start(SYSTEM + [201] * 50)
    rig.finish()
    assert isinstance(failed.error, ZeroDivisionError)
    rig.check_nothing_leaks()
