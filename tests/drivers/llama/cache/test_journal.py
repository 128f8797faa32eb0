"""The records beside the cache on disk are as private and as bounded as the cache."""

from proxy.drivers.llama.cache.disk import DiskStore
from tests.drivers.llama.rig import text


def store_in(folder, *records, limit=1 << 20, key="key"):
    store = DiskStore(folder, key, limit)
    for record in records:
        store.journal.add(record)
        store.write_journal()
    return store


def test_records_come_back_for_the_same_model_and_only_the_user_can_read_them(tmp_path):
    folder = tmp_path / "prompts"
    path = store_in(folder, b"one two", b"three").journal.path
    assert store_in(folder).journal.read() == [b"one two", b"three"]
    assert store_in(folder, key="other").journal.read() == []
    assert (folder.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_damaged_or_unfinished_line_costs_only_itself(tmp_path):
    path = store_in(tmp_path, b"one", b"two", b"three").journal.path
    path.write_bytes(path.read_bytes().replace(b"one", b"0ne")[:-1])
    assert store_in(tmp_path, b"four").journal.read() == [b"two", b"four"]


def test_a_full_journal_keeps_its_newest_records(tmp_path):
    records = [b"%03d" % number * 10 for number in range(100)]
    journal = store_in(tmp_path, *records, limit=16_000).journal
    kept = journal.read()
    assert 10 < len(kept) < 30 and kept == records[-len(kept) :]
    assert [path.stat().st_mode & 0o777 for path in tmp_path.iterdir()] == [0o600]


def test_the_journal_counts_towards_the_folders_limit(new_rig, tmp_path):
    rig = new_rig(disk=tmp_path, disk_limit=16_000)
    for seed in range(6):
        rig.ask(text(seed, 400))
    rig.cache.close()
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    store_in(tmp_path, b"x" * 200, limit=size + 100)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= size + 100
    assert store_in(tmp_path).journal.read() == [b"x" * 200]


def test_a_folder_that_cannot_be_written_gives_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    store_in(tmp_path / "file" / "prompts", b"one", b"two")
    assert caplog.text.count("cannot be written") == 1
