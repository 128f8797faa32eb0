"""What reaches the disk, what comes back from it, and that no request waits for it."""

import os
import shutil
import stat
from types import SimpleNamespace

import pytest

from proxy.drivers.llama.cache import disk, restoring, store
from tests.drivers.llama.rig import FAKES, STATES, Held, on, text

SYSTEM = text(0, 400)
ONE = 3700
"""The bytes that a fake's conversation of 400 tokens takes on disk, and a few more."""


def saved(new_rig, folder, prompt=SYSTEM + [200] * 30, **options):
    rig = new_rig(disk=folder, **options)
    rig.ask(prompt)
    rig.cache.close()
    return in_order(folder)


def in_order(folder):
    """Of one conversation, the first block comes first."""
    return sorted(folder.iterdir(), key=lambda path: -path.stat().st_mtime_ns)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def cached(new_rig, folder, *prompts, **options):
    return [new_rig(disk=folder, **options).ask(prompt).cached for prompt in prompts]


@on(*FAKES, *STATES)
@pytest.mark.parametrize("memory", [0, 1 << 26])
def test_a_long_prefix_survives_a_restart_in_private(new_rig, tmp_path, memory):
    rig = new_rig(disk=(folder := tmp_path / "prompts"), memory=memory)
    history = SYSTEM + rig.ask(SYSTEM).tokens
    rig.cache.close()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()} == {0o600}
    assert cached(new_rig, folder, history + [201] * 30, memory=memory) == [403]


@on(*FAKES, *STATES)
def test_a_branch_point_survives_a_restart(new_rig, tmp_path):
    saved(new_rig, tmp_path)
    assert cached(new_rig, tmp_path, SYSTEM + [201] * 30) == [400]


@on(*FAKES, *STATES)
def test_a_conversation_survives_a_crash_once_the_engine_has_been_idle(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path)
    rig.ask(SYSTEM)
    rig.rest()
    assert cached(new_rig, tmp_path, SYSTEM + [201] * 30) == [400]


def test_a_short_conversation_is_written_only_once_it_has_grown(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path)
    rig.ask(SYSTEM[:200], 1)
    rig.rest()
    assert list(tmp_path.iterdir()) == []
    rig.ask(SYSTEM)
    rig.rest()
    assert cached(new_rig, tmp_path, [*SYSTEM, 201]) == [400]


@on(*FAKES, *STATES)
def test_an_unload_saves_short_conversations_and_those_in_ram(new_rig, tmp_path):
    rig, prompts = new_rig(disk=tmp_path, sequences=2), [text(seed, 60) for seed in range(4)]
    histories = [prompt + rig.ask(prompt).tokens + [200] * 5 for prompt in prompts]
    rig.cache.close(short_ones=True)
    assert cached(new_rig, tmp_path, *histories) == [63] * 4


@on(*FAKES)
@pytest.mark.parametrize("memory", [3000, 1 << 26])
def test_two_conversations_that_take_turns_write_each_cell_once(new_rig, tmp_path, kind, memory):
    """A checkpoint takes as much as the cells of three steps."""
    rig = new_rig(disk=tmp_path, size=2048, memory=memory, checkpoint_bytes=360)
    written, write = [], rig.store.disk.write
    rig.store.disk.write = lambda block, data: written.append(block) or write(block, data)
    histories = [text(seed, 1000) for seed in (1, 2)]
    for turn in range(20):
        for history in histories:
            answer = rig.ask(history)
            assert not turn or answer.cached == len(history) - 27
            history += answer.tokens + text(turn + 3, 26)
            rig.rest()
    rig.cache.close()
    cells = 4 * sum(len(history) - 27 for history in histories)
    assert sum(block.size for block in written if not block.is_checkpoint) == cells
    assert sum(block.size for block in written) <= 2 * cells
    assert cached(new_rig, tmp_path, *histories, checkpoint_bytes=360) == [1573] * 2


@on("fake-recurrent")
def test_a_checkpoint_that_was_too_large_for_each_step_is_written_in_a_pause(new_rig, tmp_path):
    rig, history = new_rig(disk=tmp_path, checkpoint_bytes=40_000), SYSTEM.copy()
    for turn in range(4):
        history += rig.ask(history).tokens + text(turn + 1, 20)
        rig.rest()
    assert cached(new_rig, tmp_path, history, checkpoint_bytes=40_000)[0] < len(history) - 21
    assert list(rig.cache.write_out())
    assert cached(new_rig, tmp_path, history, checkpoint_bytes=40_000) == [len(history) - 21]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-9],
        lambda data: data[:-9] + b"!" + data[-8:],
        lambda data: data[:99] + b"!" + data[100:],
        lambda data: data[:44] + b"!" + data[45:],
        lambda data: b"",
        lambda data: data[300:],
        lambda data: data + b"!",
    ],
)
def test_a_damaged_file_costs_the_tokens_from_its_block_on(new_rig, tmp_path, damage):
    file = saved(new_rig, tmp_path)[2]
    file.write_bytes(damage(file.read_bytes()))
    rig = new_rig(disk=tmp_path)
    assert rig.ask(SYSTEM).cached == 128
    rig.rest()
    assert cached(new_rig, tmp_path, SYSTEM) == [399]


@on("fake-recurrent", "sliding-window", "hybrid")
def test_whichever_file_is_lost_in_mid_run_the_answer_is_that_of_a_cold_server(new_rig, tmp_path):
    prompt, found = text(0, 150) + text(1, 150), set()
    for number in range(len(saved(new_rig, tmp_path / "whole", prompt))):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        rig = new_rig(disk=folder)
        in_order(folder)[number].unlink()
        found.add(rig.ask([*prompt, 200]).cached)
        rig.check_nothing_leaks()
    assert found == {0, 150, 300}


def test_another_models_file_is_ignored_even_under_our_name(new_rig, tmp_path):
    for file in saved(new_rig, tmp_path, key="other"):
        file.rename(file.with_name(file.name.replace("other", "key")))
    assert cached(new_rig, tmp_path, SYSTEM) == [0]


def test_a_file_of_an_earlier_release_is_dropped(new_rig, tmp_path):
    (tmp_path / "key-x1y2z3.state").write_bytes(bytes(5000) + b"tcproxy1")
    assert cached(new_rig, tmp_path, SYSTEM) == [0]
    assert not (tmp_path / "key-x1y2z3.state").exists()


def test_the_folder_is_capped(new_rig, tmp_path):
    for seed in range(6):
        saved(new_rig, tmp_path, text(seed, 400), disk_limit=7000)
        assert 0 < size_of(tmp_path) <= 7000
    assert cached(new_rig, tmp_path, text(5, 400)) == [399]


def test_a_full_folder_drops_the_least_recently_used_conversation(new_rig, tmp_path):
    older, newer, last = (text(seed, 400) for seed in range(3))
    for prompt in (older, newer, older, last):
        saved(new_rig, tmp_path, prompt, disk_limit=2 * ONE)
    assert cached(new_rig, tmp_path, older, newer, last) == [399, 0, 399]


def test_a_conversation_that_the_folder_cannot_hold_keeps_its_start(new_rig, tmp_path):
    saved(new_rig, tmp_path, SYSTEM, disk_limit=2000)
    assert cached(new_rig, tmp_path, SYSTEM) == [192]


def test_at_shutdown_a_conversation_that_goes_on_comes_before_later_requests(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path, disk_limit=ONE + 300)
    history = SYSTEM + rig.ask(SYSTEM).tokens
    rig.ask(history)
    for seed in (1, 2):
        rig.ask(text(seed, 400))
        rig.rest()
    rig.cache.close()
    assert cached(new_rig, tmp_path, [*history, 200]) == [len(history)]


def test_a_nearly_full_disk_keeps_some_room_and_still_takes_new_state(
    new_rig, tmp_path, monkeypatch
):
    total = 3 * ONE
    monkeypatch.setattr(shutil, "disk_usage", lambda at: SimpleNamespace(free=total - size_of(at)))
    for seed in range(4):
        saved(new_rig, tmp_path, text(seed, 400))
        assert size_of(tmp_path) <= total / 2
    assert cached(new_rig, tmp_path, text(3, 400)) == [399]


def test_unfinished_files_count_and_those_of_a_crash_are_deleted(new_rig, tmp_path):
    for name in ("old", "new"):
        (tmp_path / f"{name}.partial").write_bytes(bytes(3000))
    os.utime(tmp_path / "old.partial", (0, 0))
    new_rig(disk=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["new.partial"]
    saved(new_rig, tmp_path, SYSTEM, disk_limit=ONE + 1000)
    assert size_of(tmp_path) <= ONE + 1000
    assert cached(new_rig, tmp_path, SYSTEM) == [399]


def refuse(*_, **__):
    raise OSError(30, "Read-only file system")


def test_a_folder_that_is_read_only_is_read(new_rig, tmp_path, monkeypatch, caplog):
    files = saved(new_rig, tmp_path)
    for name in ("os.utime", "os.unlink", "tempfile.mkstemp"):
        monkeypatch.setattr(name, refuse)
    monkeypatch.setattr(os, "access", lambda *_: False)
    rig = new_rig(disk=tmp_path, size=600, disk_limit=1000)
    for prompt, length in (
        (SYSTEM + [201] * 30, 400),
        (text(1, 400), 0),
        (SYSTEM + [201] * 31, 430),
    ):
        assert rig.ask(prompt).cached == length
        rig.rest()
    assert in_order(tmp_path) == files
    assert caplog.text.count("cannot be written") == 1


@pytest.mark.parametrize(
    ("fault", "logged"), [(refuse, "cannot be written"), (None, "not callable")]
)
def test_a_failed_write_fails_no_request_and_leaves_no_file(
    new_rig, tmp_path, monkeypatch, caplog, fault, logged
):
    monkeypatch.setattr(disk.Path, "replace", fault)
    rig = new_rig(disk=tmp_path, size=600, memory=0)
    assert [rig.ask(text(seed, 400)).cached for seed in (0, 1, 0)] == [0, 0, 0]
    rig.store.collect()
    assert (list(tmp_path.iterdir()), rig.store.ram_bytes) == ([], 0)
    assert logged in caplog.text


@on(*FAKES)
def test_no_request_waits_for_a_write_while_ram_has_room(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path, size=600, writer=(writer := Held()))
    assert [rig.ask([*text(seed, 400), end]).cached for seed, end in ((0, 1), (1, 1), (0, 2))] == [
        0,
        0,
        400,
    ]
    assert writer.jobs and list(tmp_path.iterdir()) == []


@on(*FAKES, *STATES)
def test_a_stream_goes_on_while_another_request_is_loaded(new_rig, tmp_path):
    saved(new_rig, tmp_path)
    rig = new_rig(disk=tmp_path, parallel=3, readers=(readers := Held()))
    loaded = [rig.start([*SYSTEM, token]) for token in (201, 202)]
    stream = rig.start(text(1, 20), 30)
    while not stream.generation.ended:
        rig.scheduler.step()
    assert rig.scheduler.step() == "waiting" and not loaded[0].outputs
    assert len(readers.jobs) == store.READERS  # the second request waits to share the first's cells
    while rig.scheduler.running:
        readers.run()
        rig.scheduler.step()
    assert [each.cached for each in loaded] == [400, 400]
    for each in (*loaded, stream):
        rig.check(each)


def test_a_stream_goes_on_while_room_is_made_for_another_request(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path, size=700, memory=0, writer=(writer := Held()))
    rig.ask(SYSTEM)
    stream, long = rig.start(text(1, 20), 30), rig.start(text(2, 400))
    while not stream.generation.ended:
        rig.scheduler.step()
    assert not long.outputs
    while rig.scheduler.running:
        writer.run()
        rig.scheduler.step()
    rig.check(long)
    assert cached(new_rig, tmp_path, [*SYSTEM, 200]) == [400]


@on(*FAKES)
def test_a_disk_that_does_not_answer_is_given_up(new_rig, tmp_path, monkeypatch):
    saved(new_rig, tmp_path)
    monkeypatch.setattr(restoring, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(store, "_STUCK_SECONDS", -1)
    rig = new_rig(disk=tmp_path, size=600, memory=0, readers=Held(), writer=Held())
    assert [rig.ask([*text(seed, 400), 201]).cached for seed in (0, 1, 2)] == [0, 0, 0]
    rig.check_nothing_leaks()


@on(*FAKES, *STATES)
def test_a_request_that_is_cancelled_during_its_load_leaves_nothing_behind(new_rig, tmp_path):
    saved(new_rig, tmp_path)
    rig = new_rig(disk=tmp_path, readers=(readers := Held()))
    running = rig.start([*SYSTEM, 201])
    for _ in range(2):
        readers.run()
        rig.scheduler.step()
    assert running.generation.is_restoring and running.generation.evaluated
    running.generation.cancelled = True
    rig.finish()
    rig.check_nothing_leaks()
    assert not any(slot.tokens for slot in rig.cache.slots)
