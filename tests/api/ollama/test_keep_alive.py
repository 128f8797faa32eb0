"""Loading and unloading: what the routes ask of a server's models."""

import json
import math

import ollama
import pytest
from fastapi.testclient import TestClient

from proxy.api.app import assemble
from proxy.api.ollama.fields import keep_alive_seconds
from proxy.core.errors import RequestError
from proxy.core.settings import ServerSettings
from proxy.runtime.catalog import ModelCard
from tests.api.ollama.asking import Unloadable, lines, ollama_client, reports
from tests.serving import HELLO, Served

INPUTS = {"/api/chat": {"messages": HELLO}, "/api/generate": {"prompt": "Hello"}}
ANSWERS = {"/api/chat": ollama.ChatResponse, "/api/generate": ollama.GenerateResponse}


@pytest.fixture
def models():
    return Unloadable(ModelCard("big", "chat"), ModelCard("search", "embedding"))


@pytest.fixture
def post(models):
    client = TestClient(assemble(models, ServerSettings()), "http://localhost")
    return lambda path, **body: client.post(path, json=body)


def test_durations_are_read_as_go_writes_them():
    cases = [(90, 90), (0.5, 0.5), ("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("+.5s", 0.5)]
    cases += [("1m500ms", 60.5), ("500000µs", 0.5), ("300", 300), ("0", 0), ("-0s", 0)]
    cases += [(never, math.inf) for never in (-1, "-1", "-1m", 10**400, "9999999h")]
    for given, seconds in cases:
        assert keep_alive_seconds(given) == pytest.approx(seconds)
    assert [keep_alive_seconds(nothing) for nothing in (None, "")] == [None] * 2
    for bad in ("soon", "5d", "1h30", "m", "5 m", "1h-5m", "nan", "1s" * 999, True, [1], {}):
        with pytest.raises(RequestError, match="keep_alive must be"):
            keep_alive_seconds(bad)


@pytest.mark.parametrize("path", INPUTS)
def test_only_an_empty_request_with_no_time_is_an_unload(models, post, path):
    post(path, **INPUTS[path], keep_alive=0)
    post(path, keep_alive="5m")
    answer = ANSWERS[path](**post(path, keep_alive="0s").json())
    assert (answer.model, answer.done, answer.done_reason) == ("big", True, "unload")
    assert models.asked == [("big", 0), ("big", 300), ("big", "unload")]


@pytest.mark.parametrize(
    ("path", "input", "output"),
    [("/api/embed", "input", "embeddings"), ("/api/embeddings", "prompt", "embedding")],
)
def test_an_embedding_model_is_unloaded_in_the_same_way(models, post, path, input, output):
    post(path, **{input: "Hello"}, keep_alive=0)
    answer = post(path, **{input: ""}, keep_alive=0).json()
    assert (answer["model"], answer[output], answer["done_reason"]) == ("search", [], "unload")
    assert models.asked == [("search", 0), ("search", "unload")]


@pytest.mark.parametrize("path", INPUTS)
def test_a_model_in_the_servers_own_process_says_that_it_stays(path):
    served = Served("Hi")
    response = served.post(path, json={"keep_alive": 0})
    assert [line["done_reason"] for line in lines(response)] == ["load"]
    assert ["--idle-unload" in detail for detail in reports(response)] == [True]
    assert reports(served.post(path, json=INPUTS[path] | {"keep_alive": 0})) == []


def test_an_empty_request_only_loads():
    served = Served("Hi")
    client = ollama_client(served)
    answers = [client.chat("any"), *client.chat("any", [], stream=True), client.generate("any")]
    assert [(each.model, each.done_reason) for each in answers] == [("scripted", "load")] * 3
    assert served.driver.jobs == []


@pytest.mark.parametrize("path", ANSWERS)
def test_the_stream_is_kept_alive_and_ended_without_the_model(post, path, monkeypatch):
    monkeypatch.setattr("proxy.api.http.replies.KEEP_ALIVE_SECONDS", 0)
    assert post(path, **INPUTS[path], stream=False).status_code == 500
    *waiting, last, rest = post(path, **INPUTS[path]).content.split(b"\n")
    assert {ANSWERS[path](**json.loads(line)).done for line in waiting} == {False}
    assert (json.loads(last), rest) == ({"error": "it\ndied"}, b"")
