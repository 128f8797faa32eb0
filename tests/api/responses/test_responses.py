import json

import openai
import pytest

from proxy.api.responses import store
from proxy.core.errors import RequestError
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FIND, FORMATS
from tests.serving import Served, frames, hermes, listening

TOOL = {"type": "function", **FIND["function"]}
TURN = f"<think>Hm.</think>Looking.\n{hermes(q='tern')}"
PATCH = r"""
start: "*** Begin" LF hunk+ "*** End" LF?
hunk: "*** Add: " /(.+)/ LF line+
line: "+" /(.*)/ LF -> added
%import common.LF
"""


def respond(served, **fields):
    response = served.post(
        "/v1/responses", json={"input": "Hello", "max_output_tokens": 600} | fields
    )
    assert response.status_code == 200, response.text
    return response.json()


def custom(syntax, definition):
    return {
        "type": "custom",
        "name": "edit",
        "format": {"type": "grammar", "syntax": syntax, "definition": definition},
    }


@pytest.mark.parametrize("stream_arguments", [False, True])
def test_the_official_client_makes_a_round_trip(stream_arguments):
    served = Served(TURN, "A tern.", stream_arguments=stream_arguments)
    with listening(served.app) as url:
        client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="any", _strict_response_validation=True
        )
        with client.responses.stream(
            model="any", input="Hello", instructions="Be kind.", tools=[TOOL | {"strict": False}]
        ) as stream:
            done = [event.item for event in stream if event.type == "response.output_item.done"]
            first = stream.get_final_response()
        assert (
            [item.type for item in done]
            == [item.type for item in first.output]
            == ["reasoning", "message", "function_call"]
        )
        assert (done[0].content[0].text, first.output_text, done[2].arguments) == (
            "Hm.",
            "Looking.",
            '{"q": "tern"}',
        )
        assert first.usage.output_tokens_details.reasoning_tokens > 0
        result = {"type": "function_call_output", "call_id": done[2].call_id, "output": "Seen."}
        second = client.responses.create(
            model="any",
            previous_response_id=first.id,
            input=[result],
            tools=[TOOL | {"strict": False}],
        )
    assert second.output_text == "A tern."
    assert all(text in served.driver.prompt() for text in ("Hello", '{"q": "tern"}', "Seen."))
    assert "Be kind." not in served.driver.prompt()


def test_a_conversation_too_large_to_keep_evicts_no_other(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 200)
    responses = store.ResponseStore()
    responses.save(store.Stored({"id": "small", "output": []}, [{"id": "a"}]))
    responses.save(store.Stored({"id": "large", "output": []}, [{"id": "a" * 200}]))
    assert responses.conversation("small") == [{"id": "a"}]
    with pytest.raises(RequestError, match="was not found"):
        responses.conversation("large")


def test_a_long_conversation_of_references_is_stored_once_and_deleted_whole(monkeypatch):
    monkeypatch.setattr(store, "MAX_BYTES", 1 << 20)
    responses, items = store.ResponseStore(), []
    for step in range(300):
        output = [{"id": f"msg_{step}_0", "text": f"{step} " * 200}]
        response = {"id": f"resp_{step}", "output": output, "instructions": "Be kind. " * 1000}
        responses.save(store.Stored(response, items))
        items = [*items, *output]
    assert [responses.item(item["id"], "id") for item in items] == items
    assert responses.get("resp_299") == (response, items[:-1])
    for step in range(300):
        responses.delete(f"resp_{step}")
    assert (responses._texts.size, responses._texts._kept) == (0, {})


def test_the_store_is_bounded_and_an_unknown_id_is_named(monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    served = Served("Hi")
    answers = [respond(served) for _ in range(3)] + [respond(served, store=False)]
    replies = [
        served.post(
            "/v1/responses", json={"input": "a", "previous_response_id": a["id"], "store": False}
        )
        for a in answers
    ]
    assert [reply.status_code for reply in replies] == [400, 200, 200, 400]
    assert replies[0].json()["error"]["param"] == "previous_response_id"
    respond(
        served,
        input=[
            {"type": "item_reference", "id": answers[2]["output"][0]["id"]},
            {"role": "user", "content": "b"},
        ],
    )
    assert "assistant\nHi" in served.driver.prompt()


def test_a_call_into_a_namespace_has_both_names_and_a_hosted_tool_is_reported():
    tools = [{"type": "namespace", "name": "birds", "tools": [TOOL]}, {"type": "web_search"}]
    body = respond(Served(hermes("birds.find_bird", q="a")), tools=tools)
    assert (body["output"][0]["namespace"], body["output"][0]["name"]) == ("birds", "find_bird")
    assert [repair["kind"] for repair in body["toolcall_proxy"]["repairs"]] == ["skipped-tool"]


def test_a_tool_that_a_search_found_can_be_called_and_the_prompts_prefix_is_unchanged():
    served = Served(hermes("tool_search", query="birds"), hermes(q="a"))
    tools = [{"type": "tool_search", "execution": "client"}, TOOL | {"defer_loading": True}]
    (search,) = respond(served, tools=tools)["output"]
    assert (search["type"], search["arguments"]) == ("tool_search_call", {"query": "birds"})
    assert "find_bird" not in served.driver.prompt()
    found = {"type": "tool_search_output", "call_id": search["call_id"], "tools": [TOOL]}
    (call,) = respond(
        served, tools=tools[:1], input=[{"role": "user", "content": "Hello"}, search, found]
    )["output"]
    assert call["name"] == "find_bird"
    assert served.driver.prompt(1).startswith(served.driver.prompt(0))
    assert "find_bird" in served.driver.prompt(1)


@pytest.mark.parametrize("control", [True, False])
@pytest.mark.parametrize("format", FORMATS)
def test_a_custom_tools_input_comes_back_as_written(format, control):
    text = '*** Begin\n*** Add: a/b.txt\n+say </b> <c> "é"\t\\n\n+\n*** End\n'
    served = Served(
        write_calls(load_format(format), [("edit", {"input": text})]),
        format=format,
        control=control,
    )
    body = respond(served, tools=[custom("lark", PATCH)])
    assert [(item["type"], item["input"]) for item in body["output"]] == [
        ("custom_tool_call", text)
    ]
    assert body["toolcall_proxy"]["repairs"] == []


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "lfm2", "gemma4", "minimax-m3"])
@pytest.mark.parametrize(
    ("syntax", "definition", "allowed"),
    [
        ("regex", r'^"[ab]\n\\$', ['"a\n\\', '"b\n\\']),
        ("lark", 'start: WORD ("1".."2")~1\nWORD: "x" "/"', ["x/1", "x/2"]),
    ],
)
def test_a_custom_tools_grammar_is_enforced(format, syntax, definition, allowed):
    wrong, right = (
        write_calls(load_format(format), [("edit", {"input": text})])
        for text in ("zzz", allowed[1])
    )
    fields = {"tools": [custom(syntax, definition)], "tool_choice": "required"}
    assert (
        respond(Served(wrong, right, format=format), **fields)["output"][0]["input"] == allowed[1]
    )
    stubborn = Served(wrong, format=format).post("/v1/responses", json={"input": "a"} | fields)
    assert "leaves the tool's grammar" in stubborn.json()["error"]["message"]


@pytest.mark.parametrize(
    "definition",
    ["start: missing", "start: /(?=a)/", "%import .secret.A\nstart: A", "a: (", 'other: "a"'],
)
def test_a_grammar_that_cannot_be_enforced_is_refused(definition):
    response = Served("Hi").post(
        "/v1/responses", json={"input": "a", "tools": [custom("lark", definition)]}
    )
    assert response.status_code == 400
    assert "'edit'" in response.json()["error"]["message"]


def test_a_truncated_call_is_never_done():
    served = Served(hermes(q="x" * 200), stream_arguments=True)
    events = frames(
        served.post(
            "/v1/responses",
            json={"input": "a", "tools": [TOOL], "stream": True, "max_output_tokens": 90},
        )
    )
    assert "response.output_item.done" not in [event["type"] for event in events]
    assert (events[-1]["type"], events[-1]["response"]["output"]) == ("response.incomplete", [])
    assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_text_format_and_images():
    served = Served("No.", "7")
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"enum": [7]}}}
    assert (
        json.loads(
            respond(served, text=text, reasoning={"effort": "none"})["output"][-1]["content"][0][
                "text"
            ]
        )
        == 7
    )
    image = [{"type": "input_image", "image_url": "data:,"}]
    respond(served, input=[{"type": "function_call_output", "call_id": "a", "output": image}])
    assert "[image left out" in served.driver.prompt()
    refused = served.post("/v1/responses", json={"input": [{"role": "user", "content": image}]})
    assert (refused.status_code, "image" in refused.json()["error"]["message"]) == (400, True)


def test_a_custom_tools_input_may_use_unicode_escapes():
    body = respond(Served(hermes("edit", input="é🌊")), tools=[custom("regex", ".+")])
    assert (body["output"][0]["input"], body["toolcall_proxy"]["repairs"]) == ("é🌊", [])
