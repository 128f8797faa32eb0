"""Loading and unloading: what the routes tell a server whose models have processes of their own."""

import json
import math

import ollama
import pytest

from proxy.api.common.routes import KeepAlive
from proxy.api.http.replies import Failure
from proxy.api.ollama.routes import ollama_routes
from proxy.core.errors import RequestError
from proxy.runtime.catalog import Catalog
from tests.api.ollama.asking import lines, ollama_client, reports
from tests.serving import HELLO, Served

ROUTES = {route.path: route for route in ollama_routes(Catalog([]))}
INPUTS = {"/api/chat": {"messages": HELLO}, "/api/generate": {"prompt": "Hello"}}
ANSWERS = {"/api/chat": ollama.ChatResponse, "/api/generate": ollama.GenerateResponse}


def test_durations_are_read_as_go_writes_them():
    read = ROUTES["/api/chat"].keep_alive
    cases = [(90, 90), (0.5, 0.5), ("5m", 300), ("1h30m", 5400), ("1.5h", 5400), ("+.5s", 0.5)]
    cases += [("1m500ms", 60.5), ("500000µs", 0.5), ("300", 300), ("0", 0), ("-0s", 0)]
    cases += [(never, math.inf) for never in (-1, "-1", "-1m", 10**400, "9999999h")]
    for given, seconds in cases:
        assert read({"messages": HELLO, "keep_alive": given}) == KeepAlive(pytest.approx(seconds))
    assert [read(data) for data in ({}, {"keep_alive": None}, {"keep_alive": ""})] == [None] * 3
    for bad in ("soon", "5d", "1h30", "m", "5 m", "1h-5m", "nan", "1s" * 999, True, [1], {}):
        with pytest.raises(RequestError, match="keep_alive must be"):
            read({"keep_alive": bad})


@pytest.mark.parametrize("path", INPUTS)
def test_only_an_empty_request_with_no_time_is_an_unload(path):
    read = ROUTES[path].keep_alive
    assert read(INPUTS[path] | {"keep_alive": 0}) == KeepAlive(0)
    assert read({"keep_alive": "5m"}) == KeepAlive(300)
    answer = ANSWERS[path](**json.loads(read({"keep_alive": "0s"}).unloaded("big").body))
    assert (answer.model, answer.done, answer.done_reason) == ("big", True, "unload")


@pytest.mark.parametrize(
    ("path", "input", "output"),
    [("/api/embed", "input", "embeddings"), ("/api/embeddings", "prompt", "embedding")],
)
def test_an_embedding_model_is_unloaded_in_the_same_way(path, input, output):
    read = ROUTES[path].keep_alive
    assert read({input: "Hello", "keep_alive": 0}) == KeepAlive(0)
    answer = json.loads(read({input: "", "keep_alive": 0}).unloaded("search").body)
    assert answer == {"model": "search", output: [], "done_reason": "unload"}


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
def test_the_stream_can_be_kept_alive_and_ended_without_the_model(path):
    route = ROUTES[path]
    for unstreamed in ({}, INPUTS[path] | {"stream": False}):
        assert route.stream_writer("big", route.body(**unstreamed)) is None
    writer = route.stream_writer("big", route.body(**INPUTS[path]))
    text = "".join([*writer.begin(), *writer.keep_alive(), *writer.fail(Failure(500, "it\ndied"))])
    *waiting, last, rest = text.encode().split(b"\n")
    assert [ANSWERS[path](**json.loads(line)).done for line in waiting] == [False, False]
    assert (json.loads(last), rest) == ({"error": "it\ndied"}, b"")
