import json
import random

import pytest

from proxy.api.http import replies
from proxy.core.errors import ModelError
from tests.common import CASES, FAMILIES, TEMPLATES, client_requests, needs_templates
from tests.scripted import vocabulary
from tests.serving import HELLO, Served, frames, hermes

TURN = f"<think>Hm.</think>Both. {hermes(q='a')}\n{hermes('now')}"


@pytest.mark.parametrize("stream_arguments", [False, True])
def test_the_stream_keeps_the_protocols_rules(stream_arguments):
    served = Served(TURN, stream_arguments=stream_arguments)
    *chunks, usage = frames(served.ask(stream=True, stream_options={"include_usage": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    parts = [part for delta in deltas for part in delta.get("tool_calls", ())]
    heads = [part for part in parts if "id" in part]
    assert [(head["index"], head["function"]["name"]) for head in heads] == [
        (0, "find_bird"),
        (1, "now"),
    ]
    assert len({head["id"] for head in heads}) == 2
    assert "".join(p["function"]["arguments"] for p in parts if p["index"] == 0) == '{"q": "a"}'
    assert (len(parts) > 2) == stream_arguments
    assert all(delta.get("tool_calls") != [] for delta in deltas)
    assert [c["choices"][0]["finish_reason"] for c in chunks] == [None] * (len(chunks) - 1) + [
        "tool_calls"
    ]
    assert (
        "".join(delta.get("content", "") for delta in deltas) == served.chat()["content"] == "Both."
    )
    assert usage["usage"] == served.ask().json()["usage"]


@pytest.mark.parametrize(
    ("path", "body", "sign"),
    [
        ("chat/completions", {"messages": HELLO}, '"delta":{}'),
        ("responses", {"input": "Hello"}, "event: response.in_progress"),
        ("messages", {"messages": HELLO}, "event: ping"),
        (
            "messages",
            {"messages": HELLO, "thinking": {"type": "adaptive"}},
            '"thinking_delta","thinking":""',
        ),
    ],
)
def test_a_silent_stream_is_kept_alive(monkeypatch, path, body, sign):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.005)
    served = Served("Hi", driver={"pause": 0.1})
    assert served.post(f"/v1/{path}", json=body | {"stream": True}).text.count(sign) > 2


def test_a_failure_is_an_error_in_each_protocols_stream():
    served = Served(ModelError("it broke"))
    assert served.ask().status_code == 500
    assert frames(served.ask(stream=True))[-1]["error"]["message"] == "it broke"
    assert (
        frames(served.post("/v1/responses", json={"input": "a", "stream": True}))[-1]["type"]
        == "response.failed"
    )
    assert (
        frames(served.post("/v1/messages", json={"messages": HELLO, "stream": True}))[-1]["type"]
        == "error"
    )


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content[0]",
        ),
        ({"temperature": "hot"}, "temperature"),
        ({"tool_choice": {"function": {"name": "gone"}}}, "tool_choice"),
        ({"tool_choice": "required", "tools": []}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ({"tools": [{"name": "a"}] * 1025}, "tools"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"mirostat": 2}, "mirostat"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
    ],
)
def test_bad_input_is_a_400_that_names_the_field(fields, param):
    response = Served("Hi").ask(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"{", 400), (b"[]", 400), (b"\xff", 400), (b'{"a":' * 5000, 400), (b" " * (33 << 20), 413)],
    ids=range(5),
)
def test_a_body_past_the_limits_is_refused(body, status):
    assert Served("Hi").post("/v1/messages", content=body).status_code == status


@pytest.mark.parametrize("path", ["chat/completions", "responses", "messages"])
def test_a_long_prompt_is_refused_before_the_stream_in_words_that_make_clients_compact(path):
    long = [{"role": "user", "content": "x" * 200}]
    served = Served("Hi", driver={"context": 100})
    response = served.post(f"/v1/{path}", json={"messages": long, "input": long, "stream": True})
    size = served.post("/v1/messages/count_tokens", json={"messages": long}).json()["input_tokens"]
    assert (response.status_code, response.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    assert response.json()["error"]["message"] == f"prompt is too long: {size} tokens > 100 maximum"
    assert "x" * 200 in served.post("/apply-template", json={"messages": long}).json()["prompt"]


@pytest.mark.parametrize("name", client_requests())
def test_each_real_clients_request_is_served_and_its_history_reaches_the_model(name):
    request, served = client_requests()[name], Served("Done.")
    response = served.post(request["path"], json=request["body"] | {"tool_choice": None})
    if "thread" in request["body"]:
        assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}
        return
    assert response.status_code == 200, response.text
    prompt = served.driver.prompt(0)
    assert "Write hello to a file." in prompt
    assert prompt.count("<tool_call>") == 2  # the example, and the past call
    assert "is done and returned" in prompt
    assert "billing" not in prompt
    assert served.post(request["path"], json=request["body"]).status_code == 200


@needs_templates
@pytest.mark.parametrize(
    "case",
    [
        json.loads(line)
        for name in ("requests.jsonl", "hidden-schemas.jsonl", "client-habits.jsonl")
        for line in (CASES / name).read_text().splitlines()
    ],
    ids=lambda case: case["id"],
)
def test_request_cases(case):
    family = FAMILIES[case["template"]]
    driver = {
        "template": (TEMPLATES / case["template"]).read_text(),
        "words": vocabulary(stops=family.get("stop") or ["</s>"]),
    }
    served = Served("Done.", format=family["family"] or "smollm2", driver=driver)
    assert (
        served.post(case.get("path", "/v1/chat/completions"), json=case["request"]).status_code
        == case["expect"]["status"]
    )
    for text in case["expect"].get("prompt_contains", ()):
        assert text in served.driver.prompt(0)


def places(value):
    """Every value inside a JSON value, as its container and its key there."""
    children = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if isinstance(value, list)
        else ()
    )
    for key, child in children:
        yield value, key
        yield from places(child)


@pytest.mark.parametrize(
    "name", ["codex-2", "codex-3", "claude-code-2", "openai-2", "anthropic-1", "pydantic-ai-1"]
)
def test_junk_anywhere_in_a_real_request_is_never_a_500(name):
    request, served, rng = client_requests()[name], Served("Done."), random.Random(name)
    junk = [None, True, -1, 1e300, "", "\ud800", [], [[]], [None], {}, {"type": []}, {"a": {}}]
    for _ in range(120):
        body = json.loads(json.dumps(request["body"] | {"tools": request["body"]["tools"][:3]}))
        holder, key = rng.choice(list(places(body)))
        holder[key] = rng.choice(junk)
        body = {"max_tokens": 8, "max_output_tokens": 8} | body | {"stream": False}
        response = served.post(request["path"], content=json.dumps(body))
        assert response.status_code in (200, 400), (key, holder[key])


@pytest.mark.parametrize(
    ("path", "own"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "developer", "content": "Mine."}, *HELLO]}),
        ("/v1/responses", {"instructions": "Mine."}),
        ("/v1/messages", {"system": "Mine."}),
        ("/api/generate", {"system": "Mine."}),
    ],
)
def test_the_servers_system_prompt_is_for_a_request_that_has_none(path, own):
    served = Served("Hi", system="Be a birder.")
    body = {"messages": HELLO, "input": HELLO, "verbosity": "low"}
    body = {"prompt": "Hello"} if path == "/api/generate" else body
    for fields, is_used in (({}, True), (own, False)):
        assert served.post(path, json=body | fields).status_code == 200
        prompt = served.driver.prompt()
        assert ("system\nBe a birder." in prompt, "system\nMine." in prompt) == (
            is_used,
            not is_used,
        )
