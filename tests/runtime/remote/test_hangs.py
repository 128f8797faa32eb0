"""A model that neither answers nor dies must not take the other models, or the exit, with it."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest

from tests.drivers.upstream.mock_upstream import MockUpstream
from tests.runtime.remote.site import started
from tests.serving import HELLO, eventually, listening
from tests.tiny import write_model

CHAT = "/v1/chat/completions"
_QUICK = """
import proxy.runtime.remote.process as process
process.TICK_SECONDS = 0.1
process.IDLE_TICKS = {idle}
process.BUSY_TICKS = 10**6
"""
_IMPATIENT_WITH_B = """
import sys
sys.path.insert(0, {folder!r})  # for the sitecustomize.py of the models' processes
load = process.ModelProcess.load
async def load_and_hurry(self, *given):
    card = await load(self, *given)
    process.BUSY_TICKS = 20 if card.name == "b" else 10**6
    return card
process.ModelProcess.load = load_and_hurry
"""
_STUCK = """
import os, time
if os.path.exists({flag!r}):
    from proxy.drivers.llama.scheduler import Scheduler
    def spin(self):
        while True: {body}
    Scheduler.step = spin
"""


@pytest.fixture
def serve(tmp_path):
    def serve(*flags, idle=30, more=""):
        files = [write_model(tmp_path / f"{name}.gguf", says=name) for name in "abc"]
        flags += ("--threads", 1, "--temperature", 0, "--no-draft", "--loop-limit", 0)
        return started(tmp_path, *files, *flags, more=_QUICK.format(idle=idle) + more)

    return serve


def asking(model, **fields):
    return {"model": model, "messages": HELLO, "max_tokens": 2} | fields


def said(site, model):
    return site.http.post(CHAT, json=asking(model)).json()["choices"][0]["message"]["content"]


def block(file):
    """Nobody writes to the pipe, so to open it blocks, as a lost network drive does."""
    file.unlink()
    os.mkfifo(file)


def test_a_load_that_never_ends_fails_and_the_next_load_begins(serve, tmp_path):
    with serve() as site, ThreadPoolExecutor(1) as pool:
        block(tmp_path / "b.gguf")
        blocked = pool.submit(site.http.post, CHAT, json=asking("b"))
        eventually(lambda: "b" in site.children())
        assert said(site, "c") == "cc"
        error = blocked.result().json()["error"]["message"]
        assert "b could not be loaded: its process hung for 3 seconds" in error
        assert site.children().keys() == {"a", "c"}


def test_a_request_that_waits_for_a_load_has_a_row_and_can_be_cancelled(serve, tmp_path):
    with serve(idle=10**6) as site:
        block(tmp_path / "b.gguf")
        with site.http.stream("POST", CHAT, json=asking("b", stream=True)) as response:
            (row,) = site.rows()
            assert (row["request_id"], row["model"]) == (response.headers["x-request-id"], "b")
            assert (row["status"], row["stage"]) == ("running", "loading")
        eventually(lambda: site.rows()[0]["status"] == "cancelled")
        whole = site.http.get(f"/inspector/requests/{row['id']}").json()
        assert (whole["load_seconds"], whole["prompt"]) == (whole["seconds"], "")


def test_a_stopped_process_is_killed_and_started_again(serve):
    with serve() as site:
        once = threading.Lock()
        with pytest.raises(Exception, match="the process of a hung for"):
            site.streamed(
                "chat", "a", 8000, lambda: once.acquire(False) and site.children()["a"].suspend()
            )
        assert said(site, "a") == "aa"
        site.children()["a"].suspend()
        eventually(lambda: site.metric('model_crashes_total{model="a"}') == 2)


def test_a_process_that_computes_and_gives_no_token_is_killed(serve, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        _STUCK.format(flag=str(flag := tmp_path / "spin"), body="pass")
    )
    more = _IMPATIENT_WITH_B.format(folder=str(tmp_path))
    with serve(idle=10**6, more=more) as site:
        flag.touch()
        response = site.http.post(CHAT, json=asking("b"))
        assert (response.status_code, response.json()["error"]["code"]) == (
            502,
            "model_process_ended",
        )
        assert "the process of b hung for 2 seconds" in response.text


def test_a_hung_models_requests_leave_room_for_the_others_and_do_not_delay_the_exit(serve):
    with (
        serve("--parallel", 1, "--max-queue", 1, idle=10**6) as site,
        ThreadPoolExecutor(4) as pool,
    ):
        site.children()["a"].suspend()
        stuck = [pool.submit(site.http.post, CHAT, json=asking("a")) for _ in range(3)]
        eventually(lambda: any(each.done() for each in stuck))
        assert said(site, "b") == "bb"
        site.process.send_signal(signal.SIGTERM)
        assert sorted(each.result().status_code for each in stuck) == [429, 503, 503]
        assert (
            site.process.wait(100) == 0
        )  # a process that works at its cache would get 120 seconds


def test_a_blocked_engine_is_noticed_although_each_client_gives_up_early(serve, tmp_path):
    stuck = _STUCK.format(flag=str(flag := tmp_path / "block"), body="time.sleep(1000)")
    (tmp_path / "sitecustomize.py").write_text(stuck)
    with serve(more=f"import sys; sys.path.insert(0, {str(tmp_path)!r})") as site:
        flag.touch()
        site.ollama.generate("b")
        for _ in range(60):
            with suppress(httpx2.TimeoutException):
                site.http.post(CHAT, json=asking("b"), timeout=1)
            if site.metric('model_crashes_total{model="b"}'):
                break
        assert "the process of b hung" in site.log.read_text()


def test_a_large_request_that_is_refused_after_a_load_evicts_no_trace(serve):
    with serve(idle=10**6) as site:
        said(site, "a")
        huge = [{"role": "user", "content": "word " * 4_000_000}]
        assert site.http.post(CHAT, json=asking("b", messages=huge)).status_code == 400
        assert [row["model"] for row in site.rows()] == ["a"]


def test_a_silent_upstream_holds_up_no_other_load(serve, tmp_path):
    mock, config = MockUpstream("vllm", ["Hi"]), tmp_path / "models.toml"
    with listening(mock.app) as url:
        config.write_text(f'[models.m]\nupstream = "{url}"\nformat = "hermes"\n')
        with serve("--config", config, idle=10**6) as site:
            mock.tokenizes = False
            with site.http.stream("POST", CHAT, json=asking("m", stream=True)):
                eventually(lambda: mock.stalled)
                assert said(site, "b") == "bb"
                assert [row["stage"] for row in site.rows() if row["model"] == "m"] == ["loading"]
