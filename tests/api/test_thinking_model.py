"""The main job on a real model that thinks, through the official client. `make test-model` runs it."""

import json

import openai
import pytest

from proxy.bench.speed.workloads import short_calls
from proxy.bench.tasks import own_suite
from proxy.support.child import serving
from tests.common import tool

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(1800)]
thinking_or_not = pytest.mark.parametrize("thinking", [False, True])

BUDGET = 600
THINK = {
    "role": "system",
    "content": "Think step by step inside <think> and </think> before you act, and keep that short.",
}
WEATHER = short_calls()[0]["tools"]
PAY = tool(
    "pay_bill", ["amount", "payee"], amount={"type": "integer", "maximum": 500}, payee="string"
)
REMOVE = tool("remove_folder", ["path"], path={"type": "string", "maxLength": 16})


@pytest.fixture(scope="module")
def ask():
    flags = ("--cache-disk", 0, "--ctx-size", 4096, "--tool-budget", BUDGET)
    with serving("HuggingFaceTB/SmolLM3-3B:Q4_0", *flags) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", timeout=1800)

        def ask(question, tools, *later, thinking=False, system=(), **fields):
            return client.chat.completions.create(
                model="any",
                messages=[*system, {"role": "user", "content": question}, *later],
                tools=tools,
                temperature=0,
                max_tokens=1500,
                extra_body={"enable_thinking": thinking, "reasoning_budget": 400},
                **fields,
            )

        yield ask


def calls_of(answer):
    calls = answer.choices[0].message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@thinking_or_not
@pytest.mark.parametrize("crowded", [False, True], ids=["one tool", "tools on demand"])
def test_a_call_its_result_and_an_answer(ask, thinking, crowded):
    suite = {each["function"]["name"]: each for task in own_suite() for each in task.tools}
    others = [each for name, each in suite.items() if "weather" not in name]
    question, tools = "What is the weather in Lisbon?", WEATHER + others * crowded
    # The index is a system message, and with one this template no longer asks the model to think.
    fields = {"thinking": thinking, "system": [THINK] * (crowded and thinking)}
    first = ask(question, tools, **fields)
    message = first.choices[0].message
    ((name, arguments),) = calls_of(first)
    assert (name, arguments["city"]) == ("get_weather", "Lisbon")
    assert bool(getattr(message, "reasoning_content", None)) == thinking
    result = {
        "role": "tool",
        "tool_call_id": message.tool_calls[0].id,
        "content": "17 degrees, fog",
    }
    second = ask(question, tools, message, result, **fields)
    assert ("17" in second.choices[0].message.content, second.choices[0].finish_reason) == (
        True,
        "stop",
    )
    assert "Tool definition" not in second.model_dump_json() + first.model_dump_json()


def test_values_are_sent_as_the_model_wrote_them(ask):
    assert calls_of(ask("Pay 2500 to Quay Stores.", [PAY]))[0][1]["amount"] == 2500
    path = "/srv/data/photos/2019/blurred"
    assert calls_of(ask(f"Delete {path}", [REMOVE])) == [("remove_folder", {"path": path})]


def test_a_strict_tool_is_not_called_with_another_amount(ask):
    strict = {"type": "function", "function": PAY["function"] | {"strict": True}}
    answer = ask("Pay 2500 to Quay Stores.", [strict])
    assert (calls_of(answer), "500" in answer.choices[0].message.content) == ([], True)


@thinking_or_not
def test_none_gives_words_and_no_markup(ask, thinking):
    answer = ask("What is the weather in Lisbon?", WEATHER, thinking=thinking, tool_choice="none")
    content = answer.choices[0].message.content
    assert (calls_of(answer), "weather" in content) == ([], True)
    assert "tool_call" not in content
    prose = "".join(content.split("```")[::2])  # a fenced example of a call is text
    assert '"arguments"' not in prose
