import os
import stat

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
        assert rig.cache.ram_bytes <= 2500
    assert rig.ask([*prompt, 200]).cached == len(prompt)


def test_ram_drops_the_least_recently_used_conversation(new_rig):
    rig = new_rig(size=600, memory=2000)  # the context holds one conversation, and RAM two
    for seed in range(4):
        rig.ask(text(seed, 400))
    assert [rig.ask(text(seed, 400)).cached for seed in (1, 0)] == [399, 0]


def test_a_branch_does_not_sample_from_the_logits_of_the_prompt_that_it_left(new_rig):
    rig, branch = new_rig(), SYSTEM + [201] * 600
    rig.ask(SYSTEM + [200] * 30)
    abandoned = rig.start(branch)
    rig.scheduler.step()
    abandoned.generation.cancelled = True
    assert rig.ask(branch[:430]).cached == 429


def saved(new_rig, folder, prompt=SYSTEM + [200] * 30, **options):
    rig = new_rig(disk=folder, **options)
    rig.ask(prompt)
    rig.cache.persist(closing=True)
    return sorted(folder.iterdir()) if folder.is_dir() else []


@on(*FAKES, *STATES)
def test_a_long_prefix_survives_a_restart_in_private(new_rig, tmp_path):
    (file,) = saved(new_rig, tmp_path / "prompts")
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    assert new_rig(disk=file.parent).ask(SYSTEM + [201] * 30).cached == 400


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data[:99] + b"!" + data[100:],
        lambda data: b"",
        lambda data: data[300:],
    ],
)
def test_a_damaged_file_is_ignored(new_rig, tmp_path, damage):
    (file,) = saved(new_rig, tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert new_rig(disk=tmp_path).ask(SYSTEM).cached == 0


def test_another_models_file_is_ignored_even_under_our_name(new_rig, tmp_path):
    (file,) = saved(new_rig, tmp_path, key="other")
    file.rename(file.with_name(file.name.replace("other", "key")))
    assert new_rig(disk=tmp_path).ask(SYSTEM).cached == 0


def test_the_folder_is_capped(new_rig, tmp_path):
    for seed in range(6):
        files = saved(new_rig, tmp_path, text(seed, 400), disk_limit=7000)
        assert 0 < sum(file.stat().st_size for file in files) <= 7000
    assert new_rig(disk=tmp_path).ask(text(5, 400)).cached == 399


def test_a_full_folder_drops_the_least_recently_used_file(new_rig, tmp_path):
    older, newer, last = (text(seed, 400) for seed in range(3))
    (older_file,) = saved(new_rig, tmp_path, older)
    (newer_file,) = set(saved(new_rig, tmp_path, newer)) - {older_file}
    os.utime(older_file, (1000, 1000))
    os.utime(newer_file, (2000, 2000))
    new_rig(disk=tmp_path).ask(older)
    saved(new_rig, tmp_path, last, disk_limit=9500)  # room for two files
    assert [new_rig(disk=tmp_path).ask(each).cached for each in (older, newer)] == [399, 0]


def test_a_full_disk_fails_no_request_and_leaves_no_file(new_rig, tmp_path, caplog):
    rig = new_rig(disk=tmp_path, size=600, memory=0)
    rig.backend.save_file = lambda sequence, path: not path.write_bytes(b"half")
    rig.ask(SYSTEM)
    rig.ask(text(1, 400))
    assert list(tmp_path.iterdir()) == []
    assert "cannot be written" in caplog.text


def test_a_fault_in_writing_to_disk_fails_no_request(new_rig, tmp_path, caplog):
    rig = new_rig(disk=tmp_path, size=600, memory=0)
    rig.backend.save_file = lambda sequence, path: 1 / 0
    rig.ask(SYSTEM)
    rig.ask(text(1, 400))
    assert list(tmp_path.iterdir()) == []
    assert "division by zero" in caplog.text


@on(*FAKES)
def test_too_little_ram_for_a_saved_state_fails_no_request(new_rig):
    def refuse(sequence, *, partial=False):
        raise MemoryError

    rig = new_rig(size=600)
    rig.backend.state_size, rig.backend.save = lambda *_, **__: 100, refuse
    assert [rig.ask(text(seed, 400)).cached for seed in (1, 2)] == [0, 0]
    rig.check_nothing_leaks()


@on("fake-recurrent")
def test_a_checkpoint_that_needs_the_room_of_its_own_source_is_still_used(new_rig):
    rig = new_rig()
    rig.ask(SYSTEM + [200] * 50)
    load = rig.backend.load
    rig.backend.load = lambda *args, **flags: not rig.backend.length(0) and load(*args, **flags)
    assert rig.ask(SYSTEM + [201] * 50).cached == 400


def test_a_fault_in_taking_a_sequence_does_not_lose_it(new_rig):
    rig = new_rig(sequences=2)
    rig.ask(SYSTEM + [200] * 50)
    rig.backend.copy = lambda source, target: 1 / 0
    failed = rig.start(SYSTEM + [201] * 50)
    rig.finish()
    assert isinstance(failed.error, ZeroDivisionError)
    rig.check_nothing_leaks()


@on(*FAKES, *STATES)
def test_an_unload_saves_short_conversations_and_those_in_ram(new_rig, tmp_path):
    rig, prompts = new_rig(disk=tmp_path, sequences=2), [text(seed, 60) for seed in range(4)]
    histories = [prompt + rig.ask(prompt).tokens for prompt in prompts]
    rig.cache.persist_everything()
    later = new_rig(disk=tmp_path)
    assert [later.ask(history + [200] * 5).cached for history in histories] == [63] * 4
