"""The real command and the real client, against a hub on loopback."""

import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants, file_download, scan_cache_dir

from proxy.core.errors import ModelError
from proxy.models.convert import converter as convert
from proxy.models.hub import client as hub
from proxy.models.resolve import DEFAULT_MODEL, FALLBACK_MODEL, resolve
from tests.disk import write
from tests.serving import eventually

Q4, Q8, COMMIT, MIB = "m-Q4_K_M.gguf", "m-Q8_0.gguf", "c" * 40, 1 << 20
DATA = b"GGUF" + random.Random(0).randbytes(3 * MIB)


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self._begin(200, self._data(), 0)

    def do_GET(self):
        mock = self.server
        if self.path.startswith("/api/"):
            mock.asked.append(self.path)
            listing = {"id": "owner/name", "siblings": [{"rfilename": n} for n in mock.files]}
            self._begin(mock.status, body := json.dumps(listing).encode(), 0)
            return self.wfile.write(body)
        start = int(self.headers.get("Range", "=0-").partition("=")[2].rstrip("-"))
        mock.starts.append(start)
        start *= mock.knows_ranges
        self._begin(206 if start else 200, data := self._data(), start)
        self.wfile.write(data[start : mock.end(start)])
        if mock.stalls:
            self.rfile.read()

    def _data(self):
        return self.server.files[self.path.rpartition("/")[2]]

    def _begin(self, status, data, start):
        self.send_response(status)
        self.send_header("Content-Length", len(data) - start)
        self.send_header("ETag", f'"{hashlib.sha256(data).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(data) - 1}/{len(data)}")
        self.end_headers()

    def log_message(self, *_):
        pass


class MockHub(ThreadingHTTPServer):
    """Every repository has `files`. `end` says where a response ends, and then it `stalls` or drops."""

    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cache, self.files = cache, {Q4: DATA, Q8: DATA + b"8"}
        self.status, self.knows_ranges, self.asked, self.starts = 200, True, [], []
        self.heal()

    def heal(self):
        self.end, self.stalls = lambda start: None, False

    def partials(self):
        return sorted(self.cache.rglob("*.incomplete"))

    def break_off(self, model):
        self.end = lambda start: MIB
        with pytest.raises(hub.HubError, match="broke off, and the same command resumes it"):
            resolve(model, self.cache.parent)
        self.heal()


@pytest.fixture
def mock(tmp_path, monkeypatch):
    with MockHub(tmp_path / "hub") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": server.cache}.items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("TOOLCALL_PROXY_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_killed_download_resumes(mock, tmp_path, command):
    mock.end, mock.stalls = lambda start: start + MIB, True
    for size, number in ((MIB, signal.SIGTERM), (2 * MIB, signal.SIGKILL)):
        pull = subprocess.Popen([sys.executable, "-m", "proxy", "pull", "owner/name"])
        try:
            eventually(lambda size=size: [p.stat().st_size for p in mock.partials()] == [size])
            assert (
                "another process is downloading" in command("models", "rm", "owner/name", "-y")[1]
            )
        finally:
            pull.send_signal(number)
            pull.wait()
    mock.heal()
    assert resolve("owner/name", tmp_path).path.read_bytes() == DATA
    assert (mock.starts, mock.partials()) == ([0, MIB, 2 * MIB], [])
    assert not scan_cache_dir(mock.cache).warnings


def test_a_connection_that_keeps_dropping_gets_there(mock, tmp_path):
    mock.end = lambda start: start + MIB // 4
    assert resolve("owner/name", tmp_path).path.read_bytes() == DATA
    assert mock.starts == list(range(0, len(DATA), MIB // 4))


@pytest.mark.parametrize("trouble", ["damaged", "too long", "replaced", "no ranges", "abandoned"])
def test_an_earlier_part_never_spoils_the_file_or_stays_behind(mock, tmp_path, trouble):
    mock.break_off("owner/name")
    (partial,) = mock.partials()
    if trouble in ("damaged", "too long"):
        partial.write_bytes(bytes(MIB if trouble == "damaged" else 4 * MIB))
    elif trouble == "replaced":
        mock.files[Q4] = b"GGUF new" + DATA
    elif trouble == "abandoned":
        write(partial.with_name(f"{'e' * 64}.0123abcd.incomplete"))
    mock.knows_ranges = trouble != "no ranges"
    assert resolve("owner/name", tmp_path).path.read_bytes() == mock.files[Q4]
    assert mock.partials() == []


def test_rm_takes_the_partial_file_of_its_quantisation(mock, command):
    for tag in ("Q4_K_M", "Q8_0"):
        mock.break_off(f"owner/name:{tag}")
    kept = next(path for path in mock.partials() if Q8 in path.name)
    write(kept.with_name(f"{'e' * 64}.0123abcd.incomplete"))
    assert "owner/name:Q4_K_M  1 MiB  unfinished" in command("models")[1]
    assert command("models", "rm", "owner/name:Q4_K_M", "--yes")[0] == 0
    assert mock.partials() == [kept]
    assert command("models", "rm", "owner/name:Q8_0", "--yes")[0] == 0
    assert not list(mock.cache.glob("models--*"))


def with_free_space(monkeypatch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)


def test_a_download_that_cannot_fit_is_not_begun(mock, tmp_path, monkeypatch):
    with_free_space(monkeypatch, MIB)
    with pytest.raises(ModelError, match="is full: no space is left for 3 MiB, with 1 MiB free"):
        resolve(None, tmp_path)
    assert (mock.starts, len(mock.asked)) == ([], 1)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no device is always full here")
def test_a_disk_that_fills_up_is_named_and_no_other_model_is_taken(mock, tmp_path):
    mock.break_off(DEFAULT_MODEL)
    (partial,) = mock.partials()
    partial.unlink()
    partial.symlink_to("/dev/full")
    with pytest.raises(ModelError, match=r"the disk that holds .* is full"):
        resolve(None, tmp_path)
    assert all("Qwen" in path for path in mock.asked)


def test_a_conversion_names_a_full_disk(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("4096 requested and 0 written")

    write(tmp_path / "m" / "model.safetensors")
    monkeypatch.setattr(convert, "convert", fail)
    with_free_space(monkeypatch, 0)
    with pytest.raises(ModelError, match="is full"):
        resolve(os.fspath(tmp_path / "m"), tmp_path)


def test_a_passing_fault_does_not_change_the_default_model(mock, tmp_path):
    mock.break_off(None)
    mock.status = 500
    with pytest.raises(hub.HubError, match="HTTP 500"):
        resolve(None, tmp_path)
    assert all("Qwen" in path for path in mock.asked)


def test_a_machine_that_has_only_the_fallback_goes_on_with_it_offline(
    mock, tmp_path, tiny, monkeypatch
):
    def offline(repository, revision):
        raise hub.UnreachableError(f"{repository} is not here")

    monkeypatch.setattr(hub, "list_files", offline)
    (tmp_path / "models").mkdir()
    (tmp_path / "models" / f"{FALLBACK_MODEL.replace('/', '--')}-Q8_0.gguf").symlink_to(tiny)
    assert resolve(None, tmp_path).name == FALLBACK_MODEL
    (hub.repository_folder(DEFAULT_MODEL.partition(":")[0]) / "blobs").mkdir(parents=True)
    with pytest.raises(hub.UnreachableError):
        resolve(None, tmp_path)
