"""Every kind of answer, event and error fits the schema that its API has published."""

import json
from functools import cache
from importlib.resources import files

import pytest
from llm_comply.config import ComplianceConfig
from llm_comply.runner import TestRunner as Runner
from llm_comply.schema import SpecLoader
from llm_comply.tests.anthropic import ANTHROPIC_TESTS
from llm_comply.tests.open_responses import OPEN_RESPONSES_TESTS
from llm_comply.tests.openai_chat import OPENAI_CHAT_TESTS
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from proxy.api.http.failures import Failure
from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from tests.api.conversations import File
from tests.api.specs import ANTHROPIC, OPEN_RESPONSES, OPENAI, check, event_schema
from tests.common import FIND
from tests.pictures import plain
from tests.serving import HELLO, Served, frames, hermes, listening

CALL = hermes(q="tern")
TURNS = {
    "text": (["Hello."], {}, 200),
    "nothing": ([""], {"recover": False}, 200),
    "reasoning": (["<think>Hm.</think>Hello."], {}, 200),
    "calls": ([f"<think>Hm.</think>Look.{CALL}\n{hermes(q='auk')}"], {}, 200),
    "streamed arguments": ([CALL], {"stream_arguments": True}, 200),
    "cut text": (["Hello, and good morning."], {}, 5),
    "cut reasoning": (["<think>Let me think this over.</think>"], {"recover": False}, 5),
    "cut call": ([CALL], {"stream_arguments": True}, 30),
    "slow": (["<think>Hm.</think>Hi"], {"driver": {"pause": 0.004}}, 200),
    "crash": ([ModelError("it broke")], {}, 200),
}
"""Each has the model's scripts, the server's settings and the request's token limit."""
TOOL = FIND["function"]
BODIES = {
    "/v1/chat/completions": {
        "messages": HELLO,
        "tools": [FIND],
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
    },
    "/v1/completions": {
        "prompt": "Hello",
        "logprobs": 2,
        "stream_options": {"include_usage": True},
    },
    "/v1/messages": {
        "messages": HELLO,
        "tools": [{"name": TOOL["name"], "input_schema": TOOL["parameters"]}],
        "thinking": {"type": "adaptive"},
    },
    "/v1/responses": {"input": HELLO, "tools": [{"type": "function"} | TOOL], "top_logprobs": 2},
}
OPENAIS_NAMES = {f"response.reasoning_text.{end}": f"response.reasoning.{end}" for end in ("delta", "done")}  # fmt: skip
"""The two standards name these events differently, and clients read them under OpenAI's names."""


@cache
def adapter(kind):
    return TypeAdapter(kind)


def check_error(body):
    check(body, OPENAI, "ErrorResponse")
    check(body, ANTHROPIC, "ErrorResponse", "BetaErrorResponse")


def check_body(path, body):
    if path == "/v1/chat/completions":
        check(body, OPENAI, "CreateChatCompletionResponse")
    elif path == "/v1/completions":
        check(body, OPENAI, "CreateCompletionResponse")
    elif path == "/v1/messages":
        check(body, ANTHROPIC, "Message", "BetaMessage")
    else:
        check(body, OPEN_RESPONSES, "ResponseResource")
        adapter(Response).validate_python(body)


def check_event(path, event):
    if path == "/v1/responses":
        kind = OPENAIS_NAMES.get(event["type"], event["type"])
        check(event | {"type": kind}, OPEN_RESPONSES, event_schema(kind))
        adapter(ResponseStreamEvent).validate_python(event)
    elif "error" in event:
        check_error(event) if path == "/v1/messages" else check(event, OPENAI, "ErrorResponse")
    elif path == "/v1/chat/completions":
        check(event, OPENAI, "CreateChatCompletionStreamResponse")
    elif path == "/v1/completions":
        # The document has one schema for chunks and whole answers, and forgets the unfinished ones.
        choices = [c | {"finish_reason": c["finish_reason"] or "stop"} for c in event["choices"]]
        check_body(path, event | {"choices": choices})
    elif event != {"type": "ping"}:  # which the document leaves out
        check(event, ANTHROPIC, "MessageStreamEvent", "BetaMessageStreamEvent")


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("path", BODIES)
def test_an_answer_and_its_events(path, turn, monkeypatch):
    scripts, settings, limit = TURNS[turn]
    if turn == "slow":
        monkeypatch.setattr("proxy.api.http.replies.KEEP_ALIVE_SECONDS", 0.001)
    served = Served(*scripts, **settings)
    body = BODIES[path] | {"max_tokens": limit, "max_output_tokens": limit}
    body |= dict.fromkeys(("return_progress", "timings_per_token"), turn == "slow")
    whole = served.post(path, json=body)
    assert whole.status_code == (500 if turn == "crash" else 200)
    check_error(whole.json()) if turn == "crash" else check_body(path, whole.json())
    events = frames(served.post(path, json=body | {"stream": True}))
    assert events and ("it broke" in json.dumps(events[-1])) == (turn == "crash")
    for event in events:
        check_event(path, event)


def test_the_checks_notice_a_missing_key():
    for path, body in BODIES.items():
        answer = Served("Hi").post(path, json=body).json()
        with pytest.raises(AssertionError, match="'model' is a required property"):
            check_body(path, {key: value for key, value in answer.items() if key != "model"})


def test_a_stop_sequence_and_a_full_context_in_messages():
    stopped = Served("a END b").post(
        "/v1/messages", json={"messages": HELLO, "stop_sequences": ["END"]}
    )
    full = Served("ab cd " * 99, driver={"context": 60}).post(
        "/v1/messages", json={"messages": HELLO}
    )
    for response, reason in [(stopped, "stop_sequence"), (full, "model_context_window_exceeded")]:
        check_body("/v1/messages", response.json())
        assert response.json()["stop_reason"] == reason


OPENAIS_OWN = {
    "custom": ({"name": "note"}, hermes("note", input="a")),
    "shell": ({}, hermes("shell", commands=["ls"])),
    "local_shell": ({}, hermes("local_shell", command=["ls"])),
    "apply_patch": ({}, hermes("apply_patch", type="delete_file", path="a")),
    "tool_search": (
        {"execution": "client", "parameters": {"type": "object"}},
        hermes("tool_search"),
    ),
    "namespace": (
        {"name": "birds", "description": "", "tools": [{"type": "function"} | TOOL]},
        hermes("birds.find_bird", q="a"),
    ),
}
"""The kinds of tool that are newer than the documents. OpenAI's SDK has their published types."""


@pytest.mark.parametrize("kind", OPENAIS_OWN)
def test_calls_that_only_openais_types_describe(kind):
    fields, call = OPENAIS_OWN[kind]
    body = {"input": HELLO, "tools": [{"type": kind} | fields], "stream": True}
    events = frames(Served(call).post("/v1/responses", json=body))
    for event in events:
        adapter(ResponseStreamEvent).validate_python(event)
    response = events[-1]["response"]
    assert [item["type"].endswith("_call") for item in response["output"]] == [True]
    check(response | {"tools": [], "output": []}, OPEN_RESPONSES, "ResponseResource")


def test_a_custom_call_in_chat_completions():
    tools = [{"type": "custom", "custom": {"name": "note"}}]
    answer = ChatCompletion.model_validate(
        Served(hermes("note", input="a")).ask(tools=tools).json()
    )
    assert answer.choices[0].message.tool_calls[0].custom.input == "a"


FLAT = {"type": "function", "name": "find_bird"}
NESTED = {"type": "function", "function": {"name": "find_bird"}}


@pytest.mark.parametrize(
    ("field", "sent", "reported"),
    [
        ("tools", [FIND, {"type": "web_search"}], [FLAT | TOOL | {"description": "", "strict": False}]),
        ("tool_choice", NESTED, FLAT),
        ("tool_choice", {"type": "allowed_tools", "tools": [NESTED]}, {"type": "allowed_tools", "mode": "auto", "tools": [FLAT]}),
        ("text", {"verbosity": "low"}, {"verbosity": "low", "format": {"type": "text"}}),
        ("reasoning", {"effort": "max", "summary": "auto"}, {"effort": "xhigh", "summary": "auto"}),
        ("reasoning", {"effort": "none"}, {"effort": "none", "summary": None}),
        ("truncation", "auto", "disabled"),
        ("service_tier", "priority", "default"),
        ("prompt_cache_key", "k", "k"),
    ],
)  # fmt: skip
def test_a_response_reports_its_settings_in_full(field, sent, reported):
    body = {"input": HELLO, "tools": [FIND], field: sent}
    response = Served(CALL).post("/v1/responses", json=body).json()
    check_body("/v1/responses", response)
    assert response[field] == reported


def test_a_response_reports_its_schema_as_openai_does():
    """Open Responses allows only null for the schema, which OpenAI's types forbid."""
    format = {"type": "json_schema", "name": "n", "schema": {"type": "object"}}
    response = Served("{}").post("/v1/responses", json={"input": HELLO, "text": {"format": format}}).json()  # fmt: skip
    assert Response.model_validate(response).text.format.schema_ == format["schema"]
    response["text"]["format"]["schema"] = None
    check(response, OPEN_RESPONSES, "ResponseResource")


def test_every_event_of_a_response_has_the_sampling_that_was_used():
    served = Served("Hi", sampling=Sampling(temperature=0.3, presence_penalty=1.5))
    body = {"input": HELLO, "top_p": 0.5, "stream": True}
    responses = [e["response"] for e in frames(served.post("/v1/responses", json=body)) if "response" in e]  # fmt: skip
    used = served.driver.jobs[0].sampling
    assert (used.temperature, used.top_p, used.presence_penalty) == (0.3, 0.5, 1.5)
    names = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
    assert {tuple(each[name] for name in names) for each in responses} == {(0.3, 0.5, 1.5, 0)}
    assert responses[0]["completed_at"] is None
    assert responses[-1]["completed_at"] >= responses[-1]["created_at"]


def test_usage_counts_the_reasoning():
    served = Served("<think>Hm hm.</think>Hi")
    chat, message, response = (
        served.post(path, json={"messages": HELLO, "input": HELLO}).json()["usage"]
        for path in ("/v1/chat/completions", "/v1/messages", "/v1/responses")
    )
    thought = response["output_tokens_details"]["reasoning_tokens"]
    assert 0 < thought < response["output_tokens"]
    assert chat["completion_tokens_details"] == {"reasoning_tokens": thought}
    assert message["output_tokens_details"] == {"thinking_tokens": thought}


@pytest.mark.parametrize("status", [400, 401, 403, 404, 405, 413, 422, 429, 500, 502, 503, 504])
def test_an_error(status):
    check_error(Failure(status, "it failed").body())


def test_the_other_routes():
    served = Served("Hi", sees=True)
    models = served.get("/v1/models").json()
    check(models, OPENAI, "ListModelsResponse")
    check(models, ANTHROPIC, "ListResponse_ModelInfo_", "BetaListResponse_ModelInfo_")
    counted = served.post("/v1/messages/count_tokens", json={"messages": HELLO}).json()
    check(counted, ANTHROPIC, "CountMessageTokensResponse", "BetaCountMessageTokensResponse")
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{File(plain()).plain}"}
    body = {"model": "any", "input": [*HELLO, {"role": "user", "content": [image]}]}
    check(served.post("/v1/responses/compact", json=body).json(), OPEN_RESPONSES, "CompactResource")
    url = f"/v1/responses/{served.post('/v1/responses', json=body).json()['id']}"
    check_body("/v1/responses", served.get(url).json())
    items = served.get(f"{url}/input_items").json()
    check(items, OPENAI, "ResponseItemList")
    for item in items["data"]:
        check(item, OPEN_RESPONSES, "ItemField")


@pytest.mark.parametrize(
    ("document", "tests"),
    [(OPENAI, OPENAI_CHAT_TESTS), (ANTHROPIC, ANTHROPIC_TESTS), (OPEN_RESPONSES, OPEN_RESPONSES_TESTS)],
    ids=[OPENAI, ANTHROPIC, OPEN_RESPONSES],
)  # fmt: skip
@pytest.mark.filterwarnings("ignore:jsonschema.RefResolver")
def test_llm_complys_own_tests(document, tests):
    """Its bad requests lack only `model` or `max_tokens`, for which this server has defaults."""
    tests = [test for test in tests if not test.id.endswith("error-handling")]
    served = Served(lambda p: hermes("get_weather", location="SF") if "<tools>" in p else "Hi", sees=True)  # fmt: skip
    spec = SpecLoader(str(files("llm_comply.specs") / f"{document}.json"))
    with listening(served.app) as url:
        config = ComplianceConfig(base_url=f"{url}/v1", api_key="any", model="local")
        results = Runner(config, tests, spec).run_all().results
    results = [each for each in results if each.status.name != "SKIPPED"]
    assert len(results) >= 7
    assert {each.id: faults for each in results if (faults := each.errors + each.warnings)} == {}
