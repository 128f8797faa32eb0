"""What a trace shows of a request's images, and how little it keeps of them."""

import base64
import pickle
from unittest.mock import patch

import pytest

from proxy.bench.replay.recording import read_run
from proxy.drivers import Started
from proxy.inspector.traces import Traces
from proxy.support.images import examine
from tests.api.conversations import APIS, CALL, File, reports, send
from tests.pictures import plain, saved, speckled
from tests.serving import Served

SHOTS = [File(saved(speckled(640, 480, seed))) for seed in range(2)]
ANSWER = ("assistant", "A tern.")
SMALL = File(plain(32, 16))


def newest(served, view=""):
    id = served.get("/inspector/requests").json()["requests"][0]["id"]
    return served.get(f"/inspector/requests/{id}{view}")


def test_a_trace_shows_each_image_and_counts_its_tokens():
    served = Served("Hi", sees=True)
    send(served, "chat", ("user", SMALL), CALL, ("tool", *SHOTS))
    trace = newest(served).json()
    assert [(each["width"], each["tokens"], each["source"]) for each in trace["images"]] == [
        (32, 3, "user message"),
        *[(640, 1201, "result of now")] * 2,
    ]
    thumbnail = trace["images"][1]["thumbnail"].removeprefix("data:image/jpeg;base64,")
    assert examine(base64.b64decode(thumbnail))[:3] == (240, 180, "image/jpeg")
    parts = [["result of now", 2402], ["user message", 3]]
    assert trace["context"][0] == {"name": "images", "tokens": 2405, "parts": parts}
    assert sum(share["tokens"] for share in trace["context"]) == trace["prompt_tokens"]
    assert trace["topic"] == "[image]"
    assert all(each["label"] in trace["prompt"] for each in trace["images"])


def test_the_matched_text_ends_before_an_image_that_is_new():
    served = Served("Hi", sees=True)
    send(served, "chat", ("user", "Look:", SHOTS[0], "Well?"))
    before = next(at for at, token in enumerate(served.driver.jobs[-1].tokens) if token < 0)
    with patch("tests.scripted.Started", lambda *_: Started(before, before)):
        send(served, "chat", ("user", "Look:", SHOTS[1], "Well?"))
    trace = newest(served).json()
    assert trace["prompt"][: trace["matched_characters"]].endswith("user\nLook:")


def test_an_image_tells_two_conversations_apart():
    served = Served("Hi", sees=True)
    for shot in SHOTS:
        send(served, "chat", ("user", shot, "Well?"))
    send(served, "chat", ("user", SHOTS[0], "Well?"), ("assistant", "Hi"), ("user", "More."))
    rows = served.get("/inspector/requests").json()["requests"]
    assert [row["conversation"] for row in rows] == [1, 2, 1]


@pytest.mark.parametrize("sees", [True, False])
def test_a_trace_keeps_no_image_file(sees):
    with patch("proxy.api.app.Traces", return_value=(traces := Traces(100))):
        served = Served("Hi", sees=sees)
    id = send(served, "responses", ("user", SHOTS[0]), ANSWER, ("user", "Well?")).json()["id"]
    send(served, "responses", CALL, ("tool", SHOTS[1]), previous_response_id=id)
    *_, trace = traces.kept.values()
    assert len(pickle.dumps(trace)) < trace.size + 10_000 < len(SHOTS[0].source) // 10


@pytest.mark.parametrize("api", APIS)
def test_an_exported_run_has_blank_images_that_take_the_same_tokens(api, tmp_path):
    served = Served("Hi", sees=True)
    cut_off = File(SHOTS[0].source[:-1000])
    send(served, api, ("user", cut_off, SMALL), ANSWER, ("user", *SHOTS, SHOTS[0]))
    (tmp_path / "run.jsonl").write_bytes(exported := newest(served, "/run.jsonl").content)
    [recorded] = read_run(tmp_path / "run.jsonl")
    assert len(exported) < 5000
    assert len(reports(served.post(recorded.path, json=recorded.body))) == 1
    sent, replayed = (job.images for job in served.driver.jobs)
    assert [len(image.tokens) for image in replayed] == [len(image.tokens) for image in sent]
    assert replayed[0] == sent[0]
    assert replayed[1] == replayed[3] != replayed[2]


def test_a_refusal_shows_and_logs_only_the_start_of_an_image(caplog):
    served = Served("Hi")
    send(served, "chat", ("user", "Before.", SHOTS[0], "After."))
    [row] = served.get("/inspector/requests").json()["refusals"]
    body = served.get(f"/inspector/requests/{row['id']}/output").json()["body"]
    assert all(text in body for text in ("Before.", "base64,iVBORw0KGgo", "After."))
    assert len(body) + len(caplog.text) < 1000
