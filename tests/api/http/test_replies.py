"""A fault of our own must reach the client, and a large body must not hold up the event loop."""

import gc
import threading
import weakref
from itertools import pairwise

import pytest

from proxy.api.chat import ChatWriter
from proxy.api.common import responder
from tests.serving import Served, frames

FAILED = "the server failed on this request; its log has the cause"


def broken(*_):
    raise KeyError("a secret")


@pytest.mark.parametrize("method", ["begin", "accept", "write", "end", "whole"])
def test_an_exception_in_a_writer_is_a_500(monkeypatch, caplog, method):
    monkeypatch.setattr(ChatWriter, method, broken)
    served = Served("Hi")
    response = served.ask()
    assert (response.status_code, response.json()["error"]["message"]) == (500, FAILED)
    assert "a secret" in caplog.text
    shown = served.get("/inspector/requests").json()
    (row,) = shown["requests"] + shown["refusals"]
    assert [problem["text"] for problem in row["problems"] if problem["fatal"]] == [FAILED]
    assert served.driver.running == 0


@pytest.mark.parametrize("method", ["write", "end"])
def test_an_exception_in_a_writer_ends_a_stream_with_an_error(monkeypatch, method):
    monkeypatch.setattr(ChatWriter, method, broken)
    assert frames(Served("Hi").ask(stream=True))[-1]["error"]["message"] == FAILED


def test_a_stream_whose_error_cannot_be_written_does_not_end_as_if_it_were_whole(monkeypatch):
    monkeypatch.setattr(ChatWriter, "end", broken)
    monkeypatch.setattr(ChatWriter, "fail", broken)
    with pytest.raises(KeyError):
        Served("Hi").ask(stream=True)


def test_a_body_is_parsed_beside_the_event_loop(monkeypatch):
    threads = []
    for owner, name in ((responder, "load_body"), (responder, "validated"), (ChatWriter, "begin")):

        def recorded(*arguments, function=getattr(owner, name)):  # noqa: B008
            threads.append(threading.current_thread())
            return function(*arguments)

        monkeypatch.setattr(owner, name, recorded)
    Served("Hi").chat()
    assert [a is b for a, b in pairwise(threads)] == [True, False]


def test_a_finished_request_is_freed_without_the_garbage_collector(monkeypatch):
    responders, handle = weakref.WeakSet(), responder.Responder.handle

    def recorded(self, route):
        responders.add(self)
        return handle(self, route)

    monkeypatch.setattr(responder.Responder, "handle", recorded)
    served = Served("Hi")
    gc.disable()
    try:
        served.chat()
        assert not responders
    finally:
        gc.enable()
