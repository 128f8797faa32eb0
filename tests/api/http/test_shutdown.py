"""The real command is stopped while requests of every protocol run, wait and arrive."""

import json
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx2
import pytest

from proxy.support.child import ServerProcess
from tests.common import FIND
from tests.drivers.upstream.mock_upstream import STALL, MockUpstream
from tests.serving import HELLO, eventually, hermes, listening

CHAT = "/v1/chat/completions"
BODIES = {
    CHAT: {"messages": HELLO, "tools": [FIND]},
    "/v1/completions": {"prompt": "Hello"},
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 1000},
}
WHY = "the server is shutting down"


@contextmanager
def started(folder, grace, *arguments):
    """Runs `serve` with a grace period of `grace` seconds."""
    program = (
        "import proxy.cli, proxy.cli.server\n"
        f"proxy.cli.server._GRACE_SECONDS = {grace}\n"
        "proxy.cli.main()"
    )
    log = folder / "log"
    command = [sys.executable, "-c", program, "serve", "--port", "0", *map(str, arguments)]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            eventually(lambda: "ready " in log.read_text() or process.poll() is not None)
            ready = re.search(r"ready +(\S+)/v1", log.read_text())
            assert ready, log.read_text()
            yield ServerProcess(ready[1], process, log)
        finally:
            process.kill()


def assert_clean_exit(server):
    """Only our own log has a time before each line, so anything else is a library's complaint."""
    assert server.process.wait(60) == 0
    lines = server.log.read_text().partition("ready ")[2].splitlines()[1:]
    assert [line for line in lines if not re.match(r"\d\d:\d\d:\d\d ", line)] == []


def assert_refused(response):
    assert (response.status_code, response.json()["error"]["message"]) == (503, WHY)
    assert response.headers["retry-after"]


def assert_ends_in_an_error(path, response):
    events = response.text.strip().split("\n\n")
    if path.endswith("completions"):
        assert events.pop() == "data: [DONE]"
    name, _, data = events[-1].partition("data: ")
    wanted = {"/v1/responses": "event: response.failed\n", "/v1/messages": "event: error\n"}
    assert (response.status_code, name) == (200, wanted.get(path, ""))
    last = json.loads(data)
    assert last.get("response", last)["error"]["message"] == WHY


def active_answers(server):
    text = httpx2.get(f"{server.url}/metrics").text
    return float(re.search(r"(?m)^toolcall_proxy_active_answers (\S+)", text)[1])


@contextmanager
def asked_in_every_way(server):
    """Starts a request of each protocol, streamed and not.

    The block must stop the server. After it, each request must have ended in the right error.
    """
    before = active_answers(server)
    with httpx2.Client(base_url=server.url, timeout=60) as http, ThreadPoolExecutor(8) as pool:
        answers = {
            (path, stream): pool.submit(http.post, path, json=body | {"stream": stream})
            for path, body in BODIES.items()
            for stream in (True, False)
        }
        eventually(lambda: active_answers(server) == before + len(answers))
        yield
        for (path, stream), answer in answers.items():
            if stream:
                assert_ends_in_an_error(path, answer.result())
                assert not re.search(r'"(tool_calls|function_call|tool_use)"', answer.result().text)
            else:
                assert_refused(answer.result())


@contextmanager
def raw_request(server, body, missing=0):
    """A connection that has sent a request but for `missing` bytes, and reads only when told to."""
    data = json.dumps(body).encode()
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: "
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", httpx2.URL(server.url).port))
        connection.sendall(f"{head}{len(data) + missing}\r\n\r\n".encode() + data)
        yield connection


def stop(server, how):
    """Sends the signal. A SIGINT is sent again once the server has logged the first."""
    server.process.send_signal(how)
    if how == signal.SIGINT:
        eventually(lambda: "Ctrl-C" in server.log.read_text())
        server.process.send_signal(how)


each_way = pytest.mark.parametrize(
    ("how", "grace"), [(signal.SIGTERM, 0), (signal.SIGINT, 600)], ids=["SIGTERM", "Ctrl-C twice"]
)


@each_way
def test_running_and_queued_requests_end_in_errors_and_the_cache_is_saved(
    tiny, tmp_path, how, grace
):
    flags = ("--parallel", 1, "--threads", 1, "--loop-limit", 0, "--cache-dir", tmp_path / "cache")
    endless = {
        "messages": [{"role": "user", "content": "Tell me of terns. " * 70}],
        "logit_bias": {"97": 100},
        "n": 32,
        "stream": True,
    }
    with (
        started(tmp_path, grace, tiny, *flags) as server,
        httpx2.stream("POST", server.url + CHAT, json=endless, timeout=60) as running,
    ):
        texts, read = running.iter_text(), ""
        while '"content":"a' not in read:
            read += next(texts)
        with asked_in_every_way(server):
            written = set((tmp_path / "cache").rglob("*.state"))
            stop(server, how)
            read += "".join(texts)
        assert_ends_in_an_error(CHAT, httpx2.Response(200, text=read))
        assert_clean_exit(server)
    assert set((tmp_path / "cache").rglob("*.state")) > written


@each_way
def test_streams_from_an_upstream_end_in_errors_and_never_in_half_a_call(tmp_path, how, grace):
    mock = MockUpstream("vllm", ["Well. ", hermes(q="tern")[:-13], STALL])
    with (
        listening(mock.app) as upstream,
        started(tmp_path, grace, "--upstream", upstream, "--format", "hermes") as server,
    ):
        with asked_in_every_way(server):
            eventually(lambda: mock.stalled == 8)
            stop(server, how)
        assert_clean_exit(server)
        eventually(lambda: not mock.running)


def test_no_stuck_client_and_no_stuck_upstream_holds_up_the_exit(tmp_path):
    mock = MockUpstream("vllm", ["more than a socket holds " * 20_000, STALL])
    with ExitStack() as stack:
        upstream = stack.enter_context(listening(mock.app))
        server = stack.enter_context(
            started(tmp_path, 0, "--upstream", upstream, "--format", "hermes")
        )
        uploading = stack.enter_context(raw_request(server, {}, missing=10))
        stack.enter_context(raw_request(server, {"prompt": "Hello", "stream": True, "n": 32}))
        eventually(lambda: mock.stalled == 32)
        mock.tokenizes = False
        post = stack.enter_context(ThreadPoolExecutor(1)).submit
        body = {"messages": [{"role": "user", "content": "Something new"}]}
        tokenizing = post(httpx2.post, server.url + CHAT, json=body, timeout=60)
        eventually(lambda: mock.stalled == 33)
        stop(server, signal.SIGTERM)
        assert_refused(tokenizing.result())
        assert uploading.recv(4096).startswith(b"HTTP/1.1 503")
        assert_clean_exit(server)


def test_another_address_gets_a_key_and_sigterm_lets_an_answer_finish(tiny, tmp_path):
    """The grace period outlasts the test's own limit, so the machine's speed plays no part."""
    flags = ("--host", "0.0.0.0", "--threads", 1, "--cache-dir", tmp_path)
    with started(tmp_path, 6000, tiny, *flags) as server:
        url = server.url.replace("0.0.0.0", "127.0.0.1") + CHAT
        key = server.log.read_text().partition("API key")[2].split()[0]
        never_ends = {"257": -100, "258": -100}  # <|im_start|> ends a turn, as <|im_end|> does
        body = {"messages": HELLO, "stream": True, "max_tokens": 1500, "logit_bias": never_ends}
        assert httpx2.post(url, json=body).status_code == 401
        with httpx2.stream(
            "POST", url, json=body, headers={"x-api-key": key}, timeout=None
        ) as sent:
            server.process.send_signal(signal.SIGTERM)
            assert '"finish_reason":"length"' in sent.read().decode()
        assert server.process.wait() == 0
        assert server.log.read_text().count(key) == 1
