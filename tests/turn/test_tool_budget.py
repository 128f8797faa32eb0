import pytest

from tests.serving import HELLO, Served, hermes
from tests.support import tool
from tests.turn.test_recall import THINKING


def numbered(number):
    made = tool(
        f"tool_{number}",
        ["value"],
        value={"enum": [number], "description": f"detail-{number} " + "word " * 60},
    )
    made["function"]["description"] = f"Does job {number}. It has more to say."
    return made


TOOLS = [numbered(number) for number in range(120)]
CALLS = f"<think>Hm.</think>Both.\n{hermes('tool_77', value=77)}\n{hermes('tool_9', value=9)}"


def continuing(turn):
    """A script that goes on from wherever the prompt leaves it."""
    return lambda prompt: turn.removeprefix(prompt.rpartition("assistant\n")[2])


def test_the_first_prompt_is_85_percent_smaller_and_names_every_tool():
    whole, budgeted = Served("Hi"), Served("Hi", tool_budget=9000)
    sizes = [
        served.ask(tools=TOOLS).json()["usage"]["prompt_tokens"] for served in (whole, budgeted)
    ]
    assert sizes[1] < 0.15 * sizes[0]
    assert all(
        f"tool_{number}: Does job {number}." in budgeted.driver.prompt() for number in range(1, 120)
    )
    for served in (whole, budgeted):
        served.ask(tools=TOOLS[:3])
    assert whole.driver.prompt() == budgeted.driver.prompt()


@pytest.mark.parametrize("growing", [False, True])
@pytest.mark.parametrize("driver", [{}, {"template": THINKING}])
def test_a_definition_comes_in_when_reached_for_and_the_prefix_holds(driver, growing):
    served = Served(continuing(CALLS), tool_budget=2000, driver=driver, stream_arguments=growing)
    result = served.chat(tools=TOOLS)
    assert result["calls"] == [("tool_77", {"value": 77}), ("tool_9", {"value": 9})]
    assert (result["content"], result["reasoning"], result["repairs"]) == ("Both.", "Hm.", [])
    first, _, last = (served.driver.prompt(index) for index in range(3))
    assert [f"detail-{n} " in prompt for prompt in (first, last) for n in (77, 9)] == [
        False,
        False,
        True,
        True,
    ]
    assert last.startswith(first.rpartition("<|im_end|>")[0])
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "ok"}
        for call in result["message"]["tool_calls"]
    ]
    served.chat(tools=TOOLS, messages=[*HELLO, result["message"], *results])
    assert len(served.driver.jobs) == 4
    assert served.driver.prompt().startswith(last if driver else last.rpartition("assistant\n")[0])


def test_any_tool_is_valid_for_its_schema_in_all_three_apis():
    served = Served(continuing(hermes("tool_5", value=6)), tool_budget=500)
    functions = [each["function"] for each in TOOLS]
    assert served.chat(tools=TOOLS, parallel_tool_calls=False)["calls"] == [
        ("tool_5", {"value": 5})
    ]
    body = {
        "input": "a",
        "tools": functions,
        "tool_choice": {"type": "function", "name": "tool_50"},
    }
    assert "50" in served.post("/v1/responses", json=body).json()["output"][-1]["arguments"]
    body = {
        "messages": HELLO,
        "tools": functions,
        "tool_choice": {"type": "tool", "name": "tool_119"},
    }
    assert served.post("/v1/messages", json=body).json()["content"][-1]["input"]["value"] == 119
