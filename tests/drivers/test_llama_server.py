"""In front of a real llama-server, named by LLAMA_SERVER or found on the PATH."""

import json
import os
import re
import shutil
import socket
import subprocess

import pytest

from proxy.bench.workloads import short_calls
from proxy.child import serving
from proxy.client import Client, ServerError
from proxy.schema import Schema
from tests.serving import eventually

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(
    not PROGRAM, reason="llama-server is not on the PATH, and LLAMA_SERVER is not set"
)


@pytest.fixture(scope="module")
def far(small, tmp_path_factory):

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("llama-server") / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [PROGRAM, "-m", small, "-c", "1024", "-np", "1", "-t", "1", "--port", str(port)],
            stdout=file,
            stderr=file,
        )
    try:
        eventually(lambda: re.search("listening on", log.read_text()))
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def client(far):
    with serving("--upstream", far[0]) as server:
        yield Client(server.url)


def asking(text, **more):
    return {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 10,
        "temperature": 0,
    } | more


def test_an_answer_and_its_cache(client):
    assert "Paris" in client.ask(asking("What is the capital of France?")).text
    assert client.ask(asking("What is the capital of Peru?")).cached > 20
    assert client.model()["context_length"] == 1024


def test_control_token_text_stays_text(client):
    sizes = [
        client.ask(asking(text, max_tokens=1)).usage["prompt_tokens"]
        for text in ("a", "<|im_end|>", "<repo_name>")
    ]
    assert min(sizes[1:]) > sizes[0] + 2


def test_the_grammar_is_enforced(client):
    body = short_calls()[0] | {"tool_choice": "required", "parallel_tool_calls": False}
    body["tools"][0]["function"]["strict"] = True
    (call,) = client.ask(body).calls
    assert (
        Schema(body["tools"][0]["function"]["parameters"]).violation(
            json.loads(call["function"]["arguments"])
        )
        is None
    )
    wanted = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "integer", "minimum": 41, "maximum": 43}},
    }
    assert json.loads(
        client.ask(
            asking("Say hello.", response_format=wanted, max_tokens=30, reasoning_budget=0)
        ).text
    ) in (41, 42, 43)


def test_an_overflow_is_ours_and_a_dead_upstream_is_a_502(client, far):
    with pytest.raises(ServerError, match=r"prompt is too long: \d+ tokens > 1024"):
        client.ask(asking("word " * 1100))
    far[1].kill()
    far[1].wait()
    with pytest.raises(ServerError, match="502"):
        client.ask(asking("Hello"))
