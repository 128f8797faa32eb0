"""Several models behind one port, each in its own process, on generated weights."""

import json
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from proxy.core.errors import ModelError
from proxy.support.child import serving
from tests.runtime.remote.site import APIS, KEY, started
from tests.serving import HELLO, eventually
from tests.tiny import write_model
from tests.tiny_embedding import write_embedding_model

CHAT = "/v1/chat/completions"
LETTERS = {"large": "x", "small": "y", "hybrid": "z"}
CONFIG = """
threads = 1
loop-limit = 0
temperature = 0
no-draft = true
[models.search]
model = "search.gguf"
[models.large]
model = "large.gguf"
[models.small]
model = "small.gguf"
ctx-size = 4096
aliases = ["claude-*haiku*", "local"]
[models.hybrid]
model = "hybrid.gguf"
[models.broken]
model = "broken.gguf"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    for (name, letter), kind in zip(
        LETTERS.items(), ("attention", "sliding-window", "hybrid"), strict=True
    ):
        write_model(folder / f"{name}.gguf", kind, says=letter)
    write_embedding_model(folder / "search.gguf")
    (folder / "broken.gguf").write_bytes((folder / "large.gguf").read_bytes()[:9000])
    (folder / "models.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def site(folder):
    with started(folder, "--config", folder / "models.toml") as site:
        yield site


def ask(site, model, **fields):
    return site.http.post(CHAT, json={"model": model, "messages": HELLO, "max_tokens": 3} | fields)


def test_all_models_are_listed_and_only_the_default_is_loaded(site, folder):
    listed = [(model.id, model.context_length) for model in site.openai.models.list()]
    assert listed == [
        ("large", 8192),
        ("small", 4096),
        ("hybrid", 8192),
        ("broken", 0),
        ("search", 128),
    ]
    assert site.openai.models.retrieve("claude-haiku-5").id == "small"
    assert (
        site.http.get("/props?model=small").json()["default_generation_settings"]["n_ctx"] == 4096
    )
    assert "embedding" in site.ollama.show("search:latest").capabilities
    assert ask(site, None).json()["model"] == "large"
    for name in ("smal", str(folder / "hybrid") + "/../hybrid.gguf", "owner/name"):
        unloading = site.http.post("/api/generate", json={"model": name, "keep_alive": 0})
        for refusal in (ask(site, name), unloading):
            assert refusal.status_code == 404 and "has: large, small, hybrid" in refusal.text
    assert ask(site, "small", messages=[]).json()["error"]["param"] == "messages"
    assert "not valid JSON" in site.http.post(CHAT, content="{").text
    assert "search is an embedding model" in ask(site, "search").text
    assert site.loaded() == site.children().keys() == {"large"}


def test_connect_avoids_a_name_that_leads_to_another_model(site, command):
    printed = command("connect", "claude-code", "--url", site.url, "--api-key", KEY)[1]
    assert "ANTHROPIC_MODEL=large\n" in printed


@pytest.mark.parametrize("api", APIS)
def test_a_stream_waits_for_its_model_and_ends_in_an_error_when_that_is_killed(site, api):
    assert "small" not in site.loaded()
    assert site.streamed(api, "claude-3-haiku", 5) == ("small", "yyyyy")
    child = site.children()["small"]

    def kill():
        with suppress(psutil.NoSuchProcess):
            child.kill()

    with pytest.raises(Exception, match="the process of small was killed"):
        site.streamed(api, "small", 4000, on_text=kill)
    assert site.streamed(api, "large", 2) == ("large", "xx")
    assert site.metric("active_answers") == 0
    _, died, waited = site.rows()[:3]
    assert (died["status"], "small was killed" in died["problems"][0]["text"]) == ("failed", True)
    assert site.http.get(f"/inspector/requests/{died['id']}").json()["content"].startswith("y")
    assert waited["seconds"] > waited["first_seconds"] > waited["load_seconds"] > 0
    assert died["load_seconds"] == 0


def test_a_model_that_cannot_load_gives_its_cause_until_its_file_is_mended(site, folder):
    for _ in range(3):
        response = ask(site, "broken")
        assert response.status_code == 500
        assert "broken could not be loaded: cannot load" in response.json()["error"]["message"]
    assert ("broken" in site.children(), site.http.get("/health").status_code) == (False, 200)
    assert (site.rows("refusals")[0]["model"], site.rows("refusals")[0]["count"]) == ("broken", 3)
    write_model(folder / "broken.gguf", says="w")
    too_long = [{"role": "user", "content": "word " * 2000}]
    *_, error, done = ask(site, "broken", messages=too_long, stream=True).text.strip().split("\n\n")
    assert ('"context_length_exceeded"' in error, done) == (True, "data: [DONE]")
    assert ask(site, "broken", messages=too_long, stream=True).status_code == 400
    assert ask(site, "broken").json()["choices"][0]["message"]["content"] == "www"


@pytest.mark.parametrize("name", LETTERS)
def test_a_conversation_outlives_an_unload(site, name):
    """There is a model for each kind of state. The prompt is too short to be saved at a shutdown."""
    options = {"model": name, "max_output_tokens": 16}
    first = site.openai.responses.create(input=f"Tell {name} about the tide. " * 5, **options)
    generated = site.metric("generated_tokens_total")
    site.unload(name)
    assert site.openai.responses.retrieve(first.id).output_text == LETTERS[name] * 16
    assert site.metric("generated_tokens_total") == generated > 0
    row = site.http.get("/inspector/requests").json()["requests"][0]
    path = f"/inspector/requests/{row['id']}"
    assert "about the tide" in site.http.get(path).json()["prompt"]
    assert json.loads(site.http.get(f"{path}/case").json()["case"])["output"] == first.output_text
    assert name not in site.loaded()

    second = site.openai.responses.create(input="More.", previous_response_id=first.id, **options)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 1
    newest = site.http.get("/inspector/requests").json()["requests"][0]
    assert (newest["model"], newest["conversation"]) == (name, row["id"])
    assert site.http.get(path).json()["context"]
    assert len(site.http.get(f"{path}/run.jsonl").text.splitlines()) == 2


def test_a_deleted_response_leaves_the_inspector(site):
    response = site.openai.responses.create(model="large", input="A secret", max_output_tokens=16)
    id = site.http.get("/inspector/requests").json()["requests"][0]["id"]
    site.openai.responses.delete(response.id)
    assert "A secret" not in site.http.get("/inspector/requests").text
    assert site.http.get(f"/inspector/requests/{id}").status_code == 404


def test_cache_clear_reaches_each_models_process(site, folder, command):
    def cached():
        return ask(site, "large").json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    cached()
    assert cached() > 0
    assert site.url in command("cache", "clear", "--cache-dir", folder)[1]
    assert cached() == 0


def test_ollama_is_told_the_time_of_a_load_and_can_unload_any_kind(site):
    cold, warm = (site.ollama.embed("search", "a tide") for _ in range(2))
    assert cold.total_duration > cold.load_duration > warm.load_duration == 0
    site.unload("search")


def test_a_running_request_is_shown_and_stops_when_its_client_leaves(site):
    body = {"model": "large", "messages": HELLO, "max_tokens": 8000, "n": 2, "stream": True}
    with site.http.stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        next(line for line in lines if '"x' in line)
        rows = site.http.get("/inspector/requests").json()["requests"][:2]
        assert {row["request_id"] for row in rows} == {response.headers["x-request-id"]}
        assert rows[0]["id"] != rows[1]["id"]
        output = f"/inspector/requests/{rows[0]['id']}/output"
        assert site.http.get(output).json()["status"] == "running"
    eventually(lambda: site.http.get(output).json()["status"] == "cancelled")


def test_a_request_that_never_reached_a_dying_process_goes_to_the_next(site):
    ask(site, "hybrid")
    crashes = site.metric('model_crashes_total{model="hybrid"}')
    (child := site.children()["hybrid"]).suspend()
    eventually(lambda: child.status() == psutil.STATUS_STOPPED)
    threading.Timer(0.3, child.kill).start()
    assert ask(site, "hybrid").json()["choices"][0]["message"]["content"] == "zzz"
    assert site.metric('model_crashes_total{model="hybrid"}') == crashes + 1


def test_32_mixed_clients_lose_nothing_but_the_killed_models_running_requests(site):
    def client(number):
        chance, errors = random.Random(number), []
        for _ in range(6):
            name = chance.choice([*LETTERS, "search"])
            if name == "search":
                answer = site.openai.embeddings.create(model="search", input=["a tide", "a ferry"])
                assert (answer.model, len(answer.data)) == (name, 2)
                continue
            try:
                assert site.streamed(APIS[number % 4], name, 20) == (name, LETTERS[name] * 20)
            except Exception as error:
                errors.append((name, str(error)))
        return errors

    ask(site, "small")
    victim, answers = site.children()["small"], site.metric('answers_total{finish="length"}')
    with ThreadPoolExecutor(32) as pool:
        running = pool.map(client, range(32))
        site.ollama.generate("large", keep_alive=0)
        eventually(lambda: site.metric('answers_total{finish="length"}') > answers + 10)
        victim.kill()
        site.ollama.generate("hybrid", keep_alive=0)
        errors = [error for errors in running for error in errors]
    assert all(name == "small" and "small was killed" in text for name, text in errors), errors
    assert len(errors) <= 32


def test_no_child_listens_and_none_outlives_a_killed_server(site):
    children = list(site.children().values())
    sockets = [each for child in children for each in child.net_connections("all")]
    assert children and not any(each.laddr for each in sockets)
    assert site.http.post(CHAT, json={}, headers={"x-api-key": "wrong"}).status_code == 401
    children[0].suspend()
    # The kernel ends an orphaned process only if all its threads have stopped by then.
    threads = [psutil.Process(thread.id) for thread in children[0].threads()]
    eventually(lambda: all(each.status() == psutil.STATUS_STOPPED for each in threads))
    site.process.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            eventually(lambda child=child: child.status() == psutil.STATUS_ZOMBIE)


_TIGHT = """
from proxy.runtime.remote.process import Launcher
from proxy.drivers.llama.fit.shape import MIB, Machine
Launcher.machine = property(lambda _: Machine(280 * MIB), lambda *_: None)
"""


def test_models_without_room_take_turns_and_an_idle_one_is_unloaded(folder, tmp_path):
    models = (folder / "large.gguf", folder / "hybrid.gguf", "--threads", 1, "--loop-limit", 0)
    with started(tmp_path, *models, "--temperature", 0, "--idle-unload", 1, more=_TIGHT) as site:
        site.ollama.generate("large", keep_alive=-1)
        with ThreadPoolExecutor(1) as pool:
            other = []

            def ask_the_other():
                if not other:
                    other.append(pool.submit(site.streamed, "chat", "hybrid", 2))

            assert site.streamed("chat", "large", 3000, ask_the_other) == ("large", "x" * 3000)
            assert other[0].result() == ("hybrid", "zz")
        assert "unloading large: hybrid needs the room" in site.log.read_text()
        eventually(lambda: not site.children())
        assert site.http.get("/health").status_code == 200
        with pytest.raises(Exception, match="the server is shutting down"):
            site.streamed(
                "responses", "large", 8000, lambda: site.process.send_signal(signal.SIGTERM)
            )
        assert site.process.wait(60) == 0


def test_a_default_model_that_cannot_load_stops_the_start(folder, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(b"GGUF" + bytes(100))
    with (
        pytest.raises(ModelError, match="damaged could not be loaded: cannot load"),
        serving(damaged, folder / "large.gguf"),
    ):
        pass


def test_a_client_that_stops_reading_does_not_keep_its_model_from_making_room(folder, tmp_path):
    models = (folder / "large.gguf", folder / "hybrid.gguf", "--threads", 1, "--loop-limit", 0)
    # With its alternatives each token takes a kilobyte, so the answer is more than the sockets hold.
    body = {"model": "large", "messages": HELLO, "max_tokens": 600, "n": 8, "stream": True}
    data = json.dumps(body | {"logprobs": True, "top_logprobs": 20}).encode()
    head = f"POST {CHAT} HTTP/1.1\r\nhost: localhost\r\nx-api-key: {KEY}\r\ncontent-length: "
    with (
        started(tmp_path, *models, "--temperature", 0, more=_TIGHT) as site,
        socket.socket() as stuck,
    ):
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        stuck.connect(("127.0.0.1", site.http.base_url.port))
        stuck.sendall(f"{head}{len(data)}\r\n\r\n".encode() + data)
        eventually(site.rows)
        assert site.streamed("chat", "hybrid", 2) == ("hybrid", "zz")
        assert "unloading large: hybrid needs the room" in site.log.read_text()
