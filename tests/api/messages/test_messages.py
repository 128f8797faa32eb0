import anthropic
import pytest

from tests.common import FIND, client_requests
from tests.serving import HELLO, Served, frames, hermes, listening

TOOL = {"name": "find_bird", "input_schema": FIND["function"]["parameters"]}
TURN = f"<think>Hm.</think>Looking.\n{hermes(q='tern')}"
SWITCHED = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{% if enable_thinking %}<think>{% endif %}"
)


def send(served, **fields):
    response = served.post("/v1/messages", json={"messages": HELLO, "max_tokens": 600} | fields)
    assert response.status_code == 200, response.text
    return response.json()


@pytest.mark.parametrize("stream_arguments", [False, True])
def test_the_official_client_makes_a_round_trip(stream_arguments):
    served = Served(TURN, TURN, "A tern.", stream_arguments=stream_arguments)
    with listening(served.app) as url:
        client = anthropic.Anthropic(base_url=url, api_key="any", _strict_response_validation=True)
        asked = {"model": "any", "max_tokens": 600, "tools": [TOOL]}
        with client.messages.stream(messages=HELLO, **asked) as stream:
            streamed = stream.get_final_message()
        for first in (streamed, client.messages.create(messages=HELLO, **asked)):
            thought, text, use = first.content
            assert (thought.thinking, text.text, use.input, first.stop_reason) == (
                "Hm.",
                "Looking.",
                {"q": "tern"},
                "tool_use",
            )
        counted = client.messages.count_tokens(model="any", messages=HELLO, tools=[TOOL])
        assert (
            counted.input_tokens == streamed.usage.input_tokens == len(served.driver.jobs[0].tokens)
        )
        result = {
            "type": "tool_result",
            "tool_use_id": use.id,
            "content": [{"type": "text", "text": "Gone."}, {"type": "image", "source": {}}],
            "is_error": True,
        }
        history = [
            *HELLO,
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        second = client.messages.create(messages=history, **asked)
    assert (second.content[0].text, second.stop_reason) == ("A tern.", "end_turn")
    assert "Error: Gone.\n[image left out" in served.driver.prompt()


def test_the_tool_runner_falls_back_from_threads():
    @anthropic.beta_tool
    def find_bird(q: str) -> str:
        """Find a bird."""
        return f"One {q}."

    served = Served(TURN, "Done.")
    with listening(served.app) as url:
        client = anthropic.Anthropic(base_url=url, api_key="any")
        client.beta.messages.tool_runner(
            model="any", max_tokens=600, messages=HELLO, tools=[find_bird]
        ).until_done()
    assert all(text in served.driver.prompt() for text in ("Hello", "One tern."))


@pytest.mark.parametrize("start", ["The bird is", "{", "The <|im_end|>"])
@pytest.mark.parametrize("format", ["hermes", "harmony", "llama3-json"])
def test_a_prefill_is_continued_and_not_repeated(format, start):
    served = Served(" a tern.", format=format)
    body = send(served, messages=[*HELLO, {"role": "assistant", "content": start}], tools=[TOOL])
    assert body["content"] == [{"type": "text", "text": " a tern.", "citations": None}]
    assert served.driver.prompt().endswith(start)
    assert served.driver.jobs[0].tokens.count(served.driver.info.vocabulary.eos) == 2


def test_tool_choice_and_stop_sequences():
    served = Served(*["One. Two.", hermes("b")] * 2, "One. Two.")
    tools = [
        {"name": name, "input_schema": {"type": "object", "additionalProperties": False}}
        for name in "ab"
    ]
    assert (
        send(served, tools=tools, tool_choice={"type": "tool", "name": "b"})["content"][-1]["name"]
        == "b"
    )
    assert (
        send(served, tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True})[
            "stop_reason"
        ]
        == "tool_use"
    )
    stopped = send(served, stop_sequences=["Two"])
    assert (stopped["stop_reason"], stopped["stop_sequence"], stopped["content"][0]["text"]) == (
        "stop_sequence",
        "Two",
        "One. ",
    )


def test_thinking_is_off_unless_asked_for_and_keeps_its_budget():
    served = Served("x" * 20, driver={"template": SWITCHED})
    assert [block["type"] for block in send(served)["content"]] == ["text"]
    blocks = send(served, thinking={"type": "enabled", "budget_tokens": 5})["content"]
    assert blocks[0]["thinking"].startswith("xxxxx\n\nI have no more time")


def test_a_deferred_tool_is_shown_where_it_was_found():
    body, served = (
        client_requests()["claude-code-2"]["body"],
        Served(hermes("WebSearch", query="terns")),
    )
    before = body | {
        "stream": False,
        "messages": body["messages"][:2],
        "tools": [t for t in body["tools"] if "Web" not in t["name"] and "Note" not in t["name"]],
    }
    send(served, **before)
    assert send(served, **body | {"stream": False})["content"][0]["name"] == "WebSearch"
    first, second = served.driver.prompt(0), served.driver.prompt(-1)
    assert second.startswith(first)
    assert '"name": "WebSearch"' in second
    assert "Placeholder" not in second


def test_a_truncated_call_stays_open_and_numbers_keep_their_digits():
    served = Served(hermes(q="x" * 200), stream_arguments=True)
    events = frames(
        served.post(
            "/v1/messages",
            json={"messages": HELLO, "tools": [TOOL], "stream": True, "max_tokens": 90},
        )
    )
    assert "content_block_stop" not in [event["type"] for event in events]
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"
    served = Served(
        '<tool_call>{"name": "find_bird", "arguments": {"q": "", "x": 0.12345678901234567890}}</tool_call>'
    )
    assert (
        "0.12345678901234567890"
        in served.post("/v1/messages", json={"messages": HELLO, "tools": [TOOL]}).text
    )
