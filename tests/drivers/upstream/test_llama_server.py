"""In front of a real llama-server, named by LLAMA_SERVER or found on the PATH."""

import os
import re
import shutil
import signal
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx2
import pytest

from proxy.bench.speed.workloads import short_calls
from proxy.core.errors import ModelError
from proxy.support.child import serving
from proxy.support.client import Client, ServerError
from tests.serving import eventually
from tests.tiny import write_model

PROGRAM = os.environ.get("LLAMA_SERVER") or shutil.which("llama-server")
pytestmark = pytest.mark.skipif(
    not PROGRAM, reason="llama-server is not on the PATH, and LLAMA_SERVER is not set"
)


@contextmanager
def llama_server(folder, *arguments):
    """Its caches are in `folder`, so that a router lists no models but ours."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    log = folder / "log"
    with log.open("w") as file:
        process = subprocess.Popen(
            [PROGRAM, *arguments, "-c", "1024", "-np", "1", "-t", "1", "--port", str(port)],
            stdout=file,
            stderr=file,
            env=os.environ | dict.fromkeys(("LLAMA_CACHE", "HF_HUB_CACHE"), str(folder / "cache")),
            start_new_session=True,
        )
    try:
        eventually(lambda: re.search("listening on", log.read_text()))
        yield f"http://127.0.0.1:{port}", process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # a router has a child for each model
        process.wait()


@pytest.fixture(scope="module")
def far(small, tmp_path_factory):
    with llama_server(tmp_path_factory.mktemp("llama-server"), "-m", small) as started:
        yield started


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


def test_our_token_routes_answer_as_llama_servers_do(client, far, small):
    def ask(url, **options):
        body = {"content": "Añ 🦜 x<|im_end|>\n"} | options
        tokens = httpx2.post(f"{url}/tokenize", json=body).json()["tokens"]
        ids = [each["id"] if "with_pieces" in options else each for each in tokens]
        text = httpx2.post(f"{url}/detokenize", json={"tokens": ids}).json()
        settings = httpx2.get(f"{url}/props").json()["default_generation_settings"]
        return tokens, text, settings["n_ctx"]

    with serving(small, "--ctx-size", 1024, "--cache-disk", 0) as own:
        assert ask(own.url, with_pieces=True) == ask(far[0], with_pieces=True)
        for options in ({}, {"add_special": True}, {"parse_special": False}):
            assert ask(own.url, **options) == ask(client.url, **options) == ask(far[0], **options)
    refused = httpx2.post(f"{client.url}/tokenize", json={"content": "a", "with_pieces": True})
    assert refused.json()["error"]["param"] == "with_pieces"


def test_a_limit_of_zero_warms_the_upstreams_cache(client):
    body = asking("Count these: " + "one two three " * 30)
    warmed = httpx2.post(f"{client.url}/v1/messages", json=body | {"max_tokens": 0}).json()
    assert (warmed["content"], warmed["usage"]["output_tokens"]) == ([], 0)
    answer = client.ask(body)
    assert answer.cached >= answer.usage["prompt_tokens"] - 1 > 90


def test_a_demanded_call_is_begun_for_a_model_that_only_writes_prose(client):
    body = short_calls()[0] | {
        "tool_choice": "required",
        "logit_bias": {"97": 100},
        "max_tokens": 60,
    }
    answer = client.ask(body)
    repairs = [repair["kind"] for repair in answer.extension["repairs"]]
    assert (answer.calls, repairs.count("regenerated") >= 2) == ([], True)


def test_an_overflow_is_ours_and_a_dead_upstream_is_a_502(client, far):
    with pytest.raises(ServerError, match=r"prompt is too long: \d+ tokens > 1024"):
        client.ask(asking("word " * 1100))
    far[1].kill()
    far[1].wait()
    with pytest.raises(ServerError, match="502"):
        client.ask(asking("Hello"))


def test_a_router_serves_the_named_model_on_every_route(tmp_path):
    (models := tmp_path / "models").mkdir()
    for name in ("a", "b one+two"):
        write_model(models / f"{name}.gguf")

    def states():
        return [card["status"]["value"] for card in httpx2.get(f"{url}/v1/models").json()["data"]]

    with_bos = "tokenizer.ggml.add_bos_token=bool:true"  # its text is asked of /detokenize
    with llama_server(tmp_path, "--models-dir", models, "--override-kv", with_bos) as (url, _):
        with serving("--upstream", url, "--upstream-model", "b one+two") as server:
            client, body = Client(server.url), asking("Hello", logit_bias={"97": 100})
            assert (client.ask(body).text, states()) == ("a" * 10, ["unloaded", "loaded"])
            assert client.model()["context_length"] == 1024
            with pytest.raises(ServerError, match="not among this model's tokens"):
                client.ask(asking("Hello", logit_bias={"259": 1}))
            httpx2.post(f"{url}/models/unload", json={"model": "b one+two"})
            eventually(lambda: states() == ["unloaded"] * 2)
            assert client.ask(body).text == "a" * 10
        refused = pytest.raises(ModelError, match=r"--upstream-model .*: a, b one\+two")
        with refused, serving("--upstream", url, "--upstream-model", "c"):
            pass
