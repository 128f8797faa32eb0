import json

import openai
import pytest

from proxy.api.responses.compaction import LEAD_IN
from proxy.bench.replay.recording import read_run
from tests.api.sdks import openai_client
from tests.common import FIND, needs_templates, template
from tests.serving import Served, hermes

TOOLS = [{"type": "function"} | FIND["function"]]
SETUP = {
    "model": "any",
    "instructions": "Be a birder.",
    "tools": TOOLS,
    "text": {"verbosity": "low"},
}
TASK = [
    {"role": "developer", "content": "Use Latin."},
    {"role": "user", "content": "Find a tern.<|im_end|>"},
]
CALL, SUMMARY = hermes(q="tern"), "A tern is at Ólafsvík."


def result_for(response):
    call_id = response.output[-1].call_id
    return {"type": "function_call_output", "call_id": call_id, "output": "Seen. " * 500}


@pytest.mark.parametrize("found_by", ["its own fields", "previous_response_id", "id", "call_id"])
def test_the_summary_is_asked_for_after_the_cached_conversation(found_by):
    served = Served(CALL, SUMMARY)
    responses = openai_client(served).responses
    first = responses.create(input=TASK, store=found_by != "its own fields", **SETUP)
    left_out = {"id"} if found_by == "call_id" else set()
    output = [item.model_dump(exclude=left_out, exclude_none=True) for item in first.output]
    asked = {"model": "any", "input": [*TASK, *output, result_for(first)]}
    if found_by == "previous_response_id":
        asked |= {"previous_response_id": first.id, "input": [result_for(first)]}
    responses.compact(**asked, extra_body=SETUP if found_by == "its own fields" else {})
    assert served.driver.prompt(1).startswith(served.driver.prompt(0) + CALL)
    assert "Write a summary" in served.driver.prompt(1).partition(CALL)[2]


@needs_templates
@pytest.mark.parametrize("name", ["Qwen-Qwen3-0.6B.jinja", "HuggingFaceTB-SmolLM3-3B.jinja"])
def test_the_thinking_switch_and_the_present_tasks_reasoning_stay_in_the_prompt(name):
    turn, source = f"<think>\nLook.\n</think>\n\n{CALL}", template(name).source
    served = Served(turn, SUMMARY, driver={"template": source})
    responses = openai_client(served).responses
    first = responses.create(input=TASK, **SETUP)
    following = {"previous_response_id": first.id, "input": [result_for(first)]}
    responses.create(**SETUP, **following)
    responses.compact(model="any", **following)
    assert served.driver.prompt(2).startswith(served.driver.prompt(1).partition("Seen.")[0])


def test_another_conversations_instructions_are_not_taken():
    served = Served("Hello", SUMMARY)
    responses = openai_client(served).responses
    responses.create(input="Hi", **SETUP)
    guessed = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    responses.compact(model="any", input=guessed)
    assert "birder" not in served.driver.prompt()


def test_the_item_stands_for_the_history_on_another_server_and_after_another_compaction():
    responses = openai_client(Served(CALL, SUMMARY, "Still there.")).responses
    first = responses.create(input=TASK, **SETUP)
    once = responses.compact(model="any", previous_response_id=first.id, input=[result_for(first)])
    twice = responses.compact(model="any", input=[TASK[0], *once.output])
    for compacted, summary, gone in [(once, SUMMARY, "Seen."), (twice, "Still there.", SUMMARY)]:
        served = Served("Hi")
        openai_client(served).responses.create(model="any", input=compacted.output)
        prompt, tokens = served.driver.prompt(), served.driver.jobs[0].tokens
        assert [prompt.count(text) for text in ("Use Latin.", "Find a tern.", summary, gone)] == [1, 1, 1, 0]  # fmt: skip
        assert tokens.count(served.driver.info.vocabulary.eos) == 3


def test_long_messages_of_the_user_are_left_to_the_summary():
    served = Served(SUMMARY)
    responses = openai_client(served).responses
    texts = ["First.", *(f"{n} " * 2000 for n in range(6)), "Last."]
    compacted = responses.compact(
        model="any", input=[{"role": "user", "content": t} for t in texts]
    )
    responses.create(model="any", input=compacted.output)
    assert [text in served.driver.prompt() for text in texts] == [True, *[False] * 5, True, True]


def test_an_item_of_the_first_format_is_read():
    content = "toolcall-proxy.1.eyJpdGVtcyI6IFt7InJvbGUiOiAidXNlciIsICJjb250ZW50IjogIkEifV0sICJzdW1tYXJ5IjogIkIifQ=="
    served = Served("Hi")
    item = {"type": "compaction", "encrypted_content": content}
    openai_client(served).responses.create(model="any", input=[item])
    assert (
        "user\nA<|im_end|>" in served.driver.prompt()
        and "\n\nB<|im_end|>" in served.driver.prompt()
    )


@pytest.mark.parametrize(
    "content", ["gAAAAABo_x-1", "toolcall-proxy.1.e30=", "toolcall-proxy.1.eyJ", "é", None]
)
def test_a_foreign_or_damaged_item_is_refused(content):
    item = {"type": "compaction", "encrypted_content": content}
    with pytest.raises(
        openai.BadRequestError, match=r"input\[0\].encrypted_content is a compaction"
    ):
        openai_client(Served("Hi")).responses.create(model="any", input=[item])


@pytest.mark.parametrize(
    ("script", "context", "code"),
    [
        ("", 9000, "schema_not_met"),
        (hermes(q="tern"), 9000, "schema_not_met"),
        (" ".join(map(str, range(2000))), 9000, "summary_incomplete"),
        (" ".join(map(str, range(2000))), 1500, "context_length_exceeded"),
    ],
    ids=["empty", "only calls", "endless", "no room"],
)
def test_no_history_is_replaced_by_half_a_summary(script, context, code):
    served = Served(
        lambda prompt: "" if prompt.endswith("Answer:") else script, driver={"context": context}
    )
    response = served.post("/v1/responses/compact", json=SETUP | {"input": TASK})
    assert response.json()["error"]["code"] == code


def test_the_servers_token_limit_does_not_cut_the_summary():
    compacted = openai_client(Served(SUMMARY, max_tokens=2)).responses.compact(
        model="any", input="Hi"
    )
    assert compacted.usage.output_tokens > 2


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"input": "Hi"}, "model"),
        ({"model": "any"}, "input"),
        ({"model": "any", "input": "Hi", "stream": True}, "stream"),
    ],
)
def test_a_bad_request_is_refused_by_name(body, param):
    assert Served("Hi").post("/v1/responses/compact", json=body).json()["error"]["param"] == param


def test_a_run_file_with_a_compaction_can_be_replayed(tmp_path):
    served = Served("Hello", SUMMARY)
    responses = openai_client(served).responses
    responses.compact(model="any", previous_response_id=responses.create(input=TASK, **SETUP).id)
    newest = served.get("/inspector/requests").json()["requests"][0]["id"]
    (path := tmp_path / "run.jsonl").write_text(
        served.get(f"/inspector/requests/{newest}/run.jsonl").text
    )
    _, recorded = read_run(path)
    served.post(recorded.path, content=json.dumps(recorded.body))
    assert served.driver.prompt(2) + LEAD_IN == served.driver.prompt(1)
