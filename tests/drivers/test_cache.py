import stat

import pytest

from tests.drivers.fake import WORDS, Rig, cold, text

kinds = pytest.mark.parametrize("rewinds", [True, False], ids=["attention", "recurrent"])
SYSTEM = text(0, 400)


@kinds
@pytest.mark.parametrize("size", [4096, 700], ids=["roomy", "tight"])
def test_side_requests_cost_the_main_conversation_nothing(rewinds, size):
    rig, history = Rig(size=size, sequences=3, rewinds=rewinds), SYSTEM
    for turn in range(4):
        prompt = history + text(turn + 1, 20)
        before = rig.backend.evaluated
        answer = rig.ask(prompt, 10)
        assert rig.backend.evaluated - before <= (20 if turn else 420) + 10
        history = prompt + answer.tokens
        for side in range(5):
            rig.ask(text(100 + turn * 5 + side, 500))


@kinds
def test_a_new_conversation_shares_the_system_prompt_and_spares_the_old(rewinds):
    rig, first = Rig(rewinds=rewinds), SYSTEM + [200] * 50
    rig.ask(first)
    assert rig.ask(SYSTEM + [201] * 50).cached == 400
    assert rig.ask(first).cached == 450


@kinds
def test_text_can_go_in_before_a_landmark(rewinds):
    rig, prompt = Rig(rewinds=rewinds, drafting="full"), SYSTEM + text(1, 300) + [200] * 3
    answer = cold(prompt, 40)
    at = max(answer.index(token) for token in answer)
    rig.start(prompt, 41, landmarks={answer[at], WORDS.eos})
    rig.finish()
    assert rig.ask(prompt + answer[:at] + [201] * 20).cached == len(prompt) + at
    rig = Rig(rewinds=rewinds)
    rig.start(prompt, landmarks={WORDS.eos})
    rig.finish()
    assert rig.ask(prompt[:697] + [201] * 20).cached >= 690


def test_the_store_is_bounded_and_keeps_the_conversation_that_came_back():
    rig = Rig(size=600, memory=2500)
    prompt = SYSTEM + rig.ask(SYSTEM).tokens
    rig.ask(prompt)
    for side in range(20):
        rig.ask(text(side + 1, 500))
        assert rig.cache.memory <= 2500
    assert rig.ask([*prompt, 200]).cached == len(prompt)


def saved(folder, prompt=SYSTEM + [200] * 30, **options):
    rig = Rig(disk=folder, **options)
    rig.ask(prompt)
    rig.cache.persist(closing=True)
    return sorted(folder.iterdir()) if folder.is_dir() else []


@kinds
def test_a_long_prefix_survives_a_restart_in_private(tmp_path, rewinds):
    (file,) = saved(tmp_path / "prompts", rewinds=rewinds)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    assert Rig(disk=file.parent, rewinds=rewinds).ask(SYSTEM + [201] * 30).cached == 400


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data[:99] + b"!" + data[100:],
        lambda data: b"",
        lambda data: data[300:],
    ],
)
def test_a_damaged_file_is_ignored(tmp_path, damage):
    (file,) = saved(tmp_path)
    file.write_bytes(damage(file.read_bytes()))
    assert Rig(disk=tmp_path).ask(SYSTEM).cached == 0


def test_another_models_file_is_ignored_even_under_our_name(tmp_path):
    (file,) = saved(tmp_path, key="other")
    file.rename(file.with_name(file.name.replace("other", "key")))
    assert Rig(disk=tmp_path).ask(SYSTEM).cached == 0


def test_the_folder_is_capped(tmp_path):
    for seed in range(6):
        files = saved(tmp_path, text(seed, 400), disk_limit=7000)
        assert 0 < sum(file.stat().st_size for file in files) <= 7000
    assert Rig(disk=tmp_path).ask(text(5, 400)).cached == 399


def test_a_full_disk_fails_no_request_and_leaves_no_file(tmp_path, caplog):
    rig = Rig(disk=tmp_path, size=600, memory=0)
    rig.backend.save_file = lambda sequence, path: not path.write_bytes(b"half")
    rig.ask(SYSTEM)
    rig.ask(text(1, 400))
    assert list(tmp_path.iterdir()) == []
    assert "cannot be written" in caplog.text
