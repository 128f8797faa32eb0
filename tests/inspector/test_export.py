import json

from proxy.bench.replay.recording import read_run
from proxy.core.settings import Access
from tests.serving import Served


def says(role, text, **more):
    return {"role": role, "content": text} | more


def calls(id, **more):
    call = {"id": id, "type": "function", "function": {"name": "now", "arguments": "{}"}}
    return says("assistant", "", tool_calls=[call], **more)


def exported(served, id):
    response = served.get(f"/inspector/requests/{id}/run.jsonl")
    assert response.status_code == 200, response.text
    return response.text


def conversations(histories, **settings):
    """For each history that is still kept, the numbers of those in its export."""
    served = Served("Hi", **settings)
    for number, messages in enumerate(histories, 1):
        served.chat(messages=messages, user=str(number))
    kept = sorted(trace["id"] for trace in served.get("/inspector/requests").json()["requests"])
    return [
        [int(json.loads(line)["body"]["user"]) for line in exported(served, id).splitlines()]
        for id in kept
    ]


def test_interleaved_conversations_with_the_same_opening_stay_apart():
    here, there = ([says("system", f"In {folder}."), says("user", "Go")] for folder in "ab")
    answered = [says("assistant", "Where?")]
    histories = [
        here,
        there,
        [*here, *answered, says("user", "North")],
        [*there, *answered, says("user", "South")],
        here,
        [*here, *answered, says("user", "North"), *answered, says("user", "Up")],
    ]
    assert conversations(histories) == [[1, 3, 6], [2, 4], [1, 3, 6], [2, 4], [5], [1, 3, 6]]


def test_a_conversation_holds_through_what_clients_change():
    go, result = says("user", "Go"), says("tool", "Noon", tool_call_id="a")
    first = [says("system", "Monday"), go]
    second = [*first, calls("a", reasoning_content="Hm."), result, says("user", "A reminder")]
    third = [says("system", "Tuesday"), go, calls("a"), result | {"content": "[cut]"}]
    third += [says("assistant", "Noon."), says("user", "Thanks")]
    assert conversations([first, second, third]) == [[1, 2, 3]] * 3
    assert conversations([first, second, third], traces=2) == [[2, 3]] * 2


def test_an_export_has_each_body_once_and_no_key(tmp_path):
    served = Served("Hi", access=Access("sk-secret"))
    served.headers["x-api-key"] = "sk-secret"
    body = {"messages": [says("user", "Ol\u00e1\u2028")], "n": 2, "max_tokens": 9, "own": [1.5]}
    text = "\ufeff" + json.dumps(body, indent=2, ensure_ascii=False)
    assert served.post("/v1/chat/completions?key=sk-secret", content=text).status_code == 200
    assert json.loads(exported(served, 1)) == {"path": "/v1/chat/completions", "body": body}
    assert served.get("/inspector/requests/3/run.jsonl").status_code == 404
    del served.headers["x-api-key"]
    assert served.get("/inspector/requests/1/run.jsonl").status_code == 401


def test_an_export_needs_no_stored_response(tmp_path):
    served = Served("Hi")
    first = served.post("/v1/responses", json={"input": "One"}).json()
    served.post("/v1/responses", json={"input": "Two", "previous_response_id": first["id"]})
    (tmp_path / "run.jsonl").write_text(exported(served, 2))
    run = read_run(tmp_path / "run.jsonl")
    assert [[m.content for m in r.request.messages] for r in run] == [["One"], ["One", "Hi", "Two"]]
