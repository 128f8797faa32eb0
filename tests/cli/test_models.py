import io
import re
import sys

import pytest
from filelock import FileLock
from huggingface_hub import scan_cache_dir, try_to_load_from_cache

from proxy.core.errors import ModelError
from proxy.models.convert import converter as convert
from proxy.models.hub import client as hub
from proxy.models.hub.address import Address
from proxy.models.hub.fetching import address_stem
from proxy.models.resolve import resolve
from tests.disk import MAIN, OLD, write

pytestmark = pytest.mark.usefixtures("disk")
MIB = 1 << 20
Q4, Q8 = "name-Q4_K_M.gguf", "name-Q8_0.gguf"


@pytest.fixture
def rm(command, disk, monkeypatch):
    """Runs `models rm`. Gives its exit status, its output, and the files that it deleted."""

    def run(*arguments, answer=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(answer))
        before = disk.files()
        status, output = command("models", "rm", *arguments)
        assert not disk.files() - before
        assert not disk.hub.exists() or not scan_cache_dir(disk.hub).warnings
        return status, output, before - disk.files()

    return run


def rows(output):
    return [re.split(r"  +", line) for line in output.partition("\n\n")[0].splitlines()[1:]]


def with_blobs(*links):
    return {*links, *(link.resolve() for link in links)}


def with_lock(conversion):
    return {conversion, conversion.with_suffix(".lock")}


def test_the_list_has_every_place_with_its_size(command, disk):
    conversion = disk.convert("owner--name-Q8_0", b"GGUF" * (MIB // 2))
    weights = disk.download("model.safetensors", data=b"w" * 3 * MIB)
    parts = [
        disk.download(f"m-Q4_0-0000{n}-of-00002.gguf", "owner/split", data=bytes([n]) * 2 * MIB)
        for n in (1, 2)
    ]
    blob = disk.pull_with_ollama("registry.ollama.ai/library/qwen3/8b", b"GGUF" * (MIB // 4))
    disk.pull_with_ollama("registry.ollama.ai/library/qwen3/latest", b"GGUF" * (MIB // 4))
    disk.download("README.md", "owner/no-weights")
    write(disk.models / "mine-Q4_0.gguf")
    write(disk.cache / "prompts" / "key-1.state", b"s" * 5 * MIB)
    status, output = command("models")
    assert (status, output) == command("models", "list")
    assert rows(output) == [
        ["owner/name", "3 MiB", "hub safetensors", str(weights.parent)],
        ["owner/name:Q8_0", "2 MiB", "conversion", str(conversion)],
        ["owner/split:Q4_0", "4 MiB", "hub GGUF", str(parts[0])],
        ["qwen3:8b", "1 MiB", "Ollama", str(blob)],
        ["qwen3:latest", "1 MiB", "Ollama", str(blob)],
    ]
    assert "The models take 10 MiB.\nThe prompt cache takes 5 MiB" in output


def test_a_projector_is_not_listed_as_a_model(command, disk):
    disk.download("mmproj-F16.gguf")
    assert rows(command("models")[1])[0][::2] == ["owner/name/mmproj-F16.gguf", "hub projector"]


def test_serve_and_rm_take_every_listed_name(command, disk, rm, monkeypatch):
    for name in (Q4, "other/name-Q4_K_M.gguf", "no tag.gguf", "name-UD-Q2_K_XL.gguf"):
        disk.download(name)
    disk.download(Q8, commit=OLD, ref=None)
    disk.download(Q8, commit="c" * 40, ref="refs/pr/1")
    disk.convert(f"{address_stem(Address('owner/name', revision='refs/pr/1'))}-F16")
    disk.convert("folder-0123456789ab-Q8_0")
    disk.pull_with_ollama("hf.co/someone/else/Q8_0")
    disk.pull_with_ollama("registry.ollama.ai/someone/tiny/latest", b"GGUF tiny")
    listed = rows(command("models")[1])
    assert len(listed) == 10

    def offline(repository, revision=None):
        raise hub.HubError("offline")

    def download(repository, names, revision=None):
        return [disk.root / try_to_load_from_cache(repository, names[0], revision=revision)]

    with monkeypatch.context() as patch:
        patch.setattr(hub, "list_files", offline)
        patch.setattr(hub, "download", download)
        patch.setattr("huggingface_hub.scan_cache_dir", lambda: scan_cache_dir(disk.hub))
        for name, _, _, place in listed:
            assert str(resolve(name, disk.cache).path) == place
    for name, _, kind, place in listed:
        removed = {str(path) for path in rm(name, "--yes")[2]}
        assert removed & {row[3] for row in listed} == (set() if kind == "Ollama" else {place})
    assert [*disk.models.iterdir(), *disk.hub.iterdir()] == []


def test_an_empty_disk_and_a_damaged_repository_are_explained(command, disk):
    assert "No models are on disk" in command("models")[1]
    disk.download(Q4).resolve().unlink()
    status, output = command("models", "rm", "owner/name", "--yes")
    assert status == 1
    assert f"cannot read {disk.repository()}, which is damaged" in output


def test_a_files_name_stays_text(command, disk, rm):
    disk.convert("\x1b[2Jx-0123456789ab-Q8_0")
    disk.download("\x1b[2J\nx.gguf")
    output = command("models")[1]
    assert len(rows(output)) == 2
    assert "\x1b" not in output + rm("owner/name", "--yes")[1]


@pytest.mark.parametrize("answer", ["", "\n", "n\n", "maybe\n"])
def test_without_a_yes_nothing_goes(disk, rm, answer):
    disk.convert("owner--name-Q8_0")
    disk.point("owner--name-DEFAULT", disk.repository() / "snapshots" / OLD / Q4)
    disk.download("model.safetensors")
    status, output, removed = rm("owner/name", answer=answer)
    assert (status, removed) == (0, set())
    assert "Converted here:\n  owner/name:Q8_0" in output
    assert "were kept" in output
    assert "Still on disk: owner/name (hub safetensors" in output


def test_a_bare_name_takes_the_whole_repository_and_no_other(disk, rm):
    for other in ("owner/name-GGUF", "owner/name-0123456789ab", "owner/name2"):
        disk.point(f"{other.replace('/', '--')}-DEFAULT", disk.download(Q4, other))  # same commit
        disk.convert(f"{other.replace('/', '--')}-Q8_0")
    write(disk.hub / "datasets--owner--name" / "snapshots" / MAIN / "data.csv")
    write(disk.models / "owner--name-notes.json", b"{}")
    others = disk.files()
    disk.point("owner--name-DEFAULT", disk.download(Q4))
    disk.download("model.safetensors", commit=OLD, ref="v1")
    disk.convert(f"{address_stem(Address('owner/name', revision='v1'))}-Q8_0")
    write(disk.repository() / "blobs" / "abc.incomplete")
    write(disk.models / "owner--name-F16.partial" / "unquantised")
    status, output, _ = rm("owner/name", answer="Y\n")
    assert (status, disk.files()) == (0, others)
    assert "Removed 3 files from the hub's cache" in output
    assert not disk.repository().exists()


@pytest.mark.parametrize(
    "name",
    [
        "owner/name:Q4_K_M",
        " owner/name:q4_k_m ",
        "hf.co/owner/name:Q4_K_M",
        f"owner/name@{MAIN}:Q4_K_M",
        "owner/name/Q4_K_M/name-Q4_K_M-00002-of-00002.gguf",
        "https://huggingface.co/owner/name/tree/main/Q4_K_M",
        "https://huggingface.co/owner/name/resolve/main/Q4_K_M/name-Q4_K_M-00001-of-00002.gguf?download=true",
        f"hub/models--owner--name/snapshots/{MAIN}/Q4_K_M/name-Q4_K_M-00001-of-00002.gguf",
    ],
)
def test_one_quantisation_goes_however_it_is_named(disk, rm, name):
    parts = [disk.download(f"Q4_K_M/name-Q4_K_M-0000{n}-of-00002.gguf") for n in (1, 2)]
    pointers = {disk.point(f"owner--name-{tag}", parts[0]) for tag in ("DEFAULT", "Q4_K_M")}
    disk.point("owner--name-Q8_0", disk.download(Q8))
    disk.download("mmproj-Q4_K_M.gguf")
    expected = with_blobs(*parts) | pointers
    assert rm(name, "--yes")[::2] == (0, expected)


def test_one_conversion_goes_without_its_source(disk, rm):
    disk.download("model.safetensors")
    disk.convert("owner--name-Q8_0")
    conversion = disk.convert("owner--name-Q4_0")
    assert rm("owner/name:q4_0", "--yes")[::2] == (0, with_lock(conversion))
    status, output, removed = rm("owner/name:Q4_0", "--yes")
    assert (status, removed) == (1, set())
    assert "did you mean owner/name:Q8_0" in output


def test_the_page_of_a_readme_stands_for_its_repository(disk, rm):
    conversion = disk.convert("owner--name-Q8_0")
    assert rm("https://huggingface.co/owner/name/blob/main/README.md")[2] == with_lock(conversion)


def test_a_blob_stays_while_another_snapshot_uses_it(disk, rm):
    new, old = disk.download(Q4), disk.download(Q4, commit=OLD, ref="v1")
    _, output, removed = rm("owner/name:Q4_K_M", "--yes")
    assert removed == {new, disk.repository() / "refs" / "main"}
    assert "Still on disk: owner/name@v1:Q4_K_M" in output
    assert old.read_bytes()


def test_a_blob_stays_while_another_repository_links_to_it(disk, rm):
    blob = disk.download(Q4).resolve()
    borrower = disk.download(Q4, "fork/name")
    borrower.unlink()
    borrower.symlink_to(blob)
    assert rm("owner/name", "--yes")[0] == 0
    assert borrower.read_bytes()


def test_the_file_that_is_served_goes_after_the_branch_has_moved_on(command, disk, rm):
    served = disk.download(Q4, commit=OLD, ref=None)
    expected = with_blobs(served) | {disk.point("owner--name-DEFAULT", served)}
    disk.download(Q8)
    assert [row[0] for row in rows(command("models")[1])] == [
        "owner/name:Q4_K_M",
        "owner/name:Q8_0",
    ]
    assert rm("owner/name:Q4_K_M", "--yes")[2] == expected


def test_a_running_download_of_another_file_is_left_alone(disk, rm):
    expected = with_blobs(disk.download(Q4, commit=OLD, ref="v1"))
    (disk.repository() / "snapshots" / MAIN).mkdir()
    write(disk.repository() / "refs" / "main", MAIN.encode())
    write(disk.repository() / "blobs" / "abc.incomplete")
    assert rm("owner/name@v1:Q4_K_M", "--yes")[2] == expected | {disk.repository() / "refs" / "v1"}


def test_a_folder_loses_its_conversions_and_keeps_its_files(disk, rm, monkeypatch):
    monkeypatch.setattr(convert, "convert", lambda source, work, kind: write(work / "done"))
    weights = write(disk.root / "tuned" / "model.safetensors")
    write(disk.root / "else" / "tuned" / "model.safetensors")
    q4, q8, _ = (resolve(name, disk.cache).path for name in ("tuned:Q4_0", "tuned", "else/tuned"))
    assert rm("tuned:q4_0")[2] == with_lock(q4)
    weights.write_bytes(b"trained further")
    newer = resolve("tuned", disk.cache).path
    assert rm("./tuned/")[2] == with_lock(newer)
    status, output, removed = rm("tuned", "--yes")
    assert (status, removed) == (1, set())
    assert str(q8) in output
    assert rm(q8)[2] == with_lock(q8)


def test_the_users_files_and_ollamas_are_refused(disk, rm):
    blob = disk.pull_with_ollama("registry.ollama.ai/library/qwen3/8b")
    disk.pull_with_ollama("hf.co/owner/name/Q8_0")
    (disk.root / "link.gguf").symlink_to(disk.convert("some--model-Q8_0"))
    write(disk.root / "qwen3" / "mine.gguf")
    for name, cause in [
        ("qwen3:8b", "run: ollama rm qwen3:8b"),
        ("hf.co/owner/name:Q8_0", "belongs to Ollama"),
        (blob, "no other file is ever removed"),
        ("qwen3/mine.gguf", "no other file is ever removed"),
        ("link.gguf", "no other file is ever removed"),
        (write(disk.models / "mine-Q4_0.gguf"), "no other file is ever removed"),
        ("qwen3", "own files are never removed"),
        ("", "is empty"),
        ("some/*", "no conversion or download"),
        ("x" * 5000, "cannot remove"),
    ]:
        status, output, removed = rm(name, "--yes")
        assert (status, removed) == (1, set())
        assert cause in output


@pytest.mark.parametrize("name", ["owner/name", "owner/name:Q8_0"])
def test_a_link_is_removed_and_not_followed(disk, rm, name):
    mine = write(disk.root / "mine" / "model.gguf")
    disk.download(Q4)
    links = [disk.repository() / "snapshots" / MAIN / Q8, disk.models / "owner--name-Q8_0.gguf"]
    for link in links:
        link.symlink_to(mine)
    (disk.models / "owner--name-Q8_0.partial").symlink_to(mine.parent)
    assert rm(name, "--yes")[2] >= set(links)
    assert mine.exists()


def test_a_snapshot_that_is_a_link_to_the_users_folder_is_refused(disk, rm):
    mine = write(disk.root / "mine" / Q4)
    disk.download(Q8)
    (disk.repository() / "snapshots" / OLD).symlink_to(mine.parent)
    status, output, removed = rm("owner/name", "--yes")
    assert (status, removed) == (1, set())
    assert "lies behind a link" in output


@pytest.mark.parametrize("file", ["owner--name-Q8_0.gguf", "mine-202501011200-Q4_0.gguf"])
def test_a_users_file_that_is_named_like_a_conversion_stays(command, disk, rm, file):
    mine = write(disk.models / file)
    assert "No models are on disk" in command("models")[1]
    assert resolve(str(mine), disk.cache).path == mine
    for name in (mine, "owner/name", "owner/name:Q8_0"):
        assert rm(name, "--yes")[::2] == (1, set())


def test_a_failed_conversion_leaves_no_claim_on_its_name(disk, rm):
    write(disk.root / "tuned" / "model.safetensors")
    with pytest.raises(ModelError, match=r"no config\.json"):
        resolve("tuned", disk.cache)
    assert list(disk.models.iterdir()) == []


def test_a_conversion_that_is_being_made_stays(disk, rm):
    write(disk.models / "owner--name-Q8_0.partial" / "unquantised")
    with FileLock(disk.models / "owner--name-Q8_0.lock"):
        status, output, removed = rm("owner/name")
    assert (status, removed) == (1, set())
    assert "another process is making" in output


@pytest.mark.parametrize("at", [1, 2])
def test_the_cache_dir_flag_wins_over_its_variable(command, disk, at):
    kept = disk.convert("owner--name-Q8_0")
    given = write(disk.root / "given" / "models" / kept.name)
    write(given.with_suffix(".lock"), b"")
    arguments = ["models", "rm", "owner/name"]
    arguments[at:at] = ["--cache-dir", "given"]
    assert command(*arguments)[0] == 0
    assert (kept.exists(), given.exists()) == (True, False)
