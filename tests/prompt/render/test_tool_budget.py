"""Tools on demand: the prompt has an index, and a definition is injected when its tool is called."""

from functools import cache

import pytest

from proxy.core.request import Message, Request
from proxy.core.settings import ModelSettings
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.prompt.encoder import PromptEncoder
from tests.common import (
    FAMILIES,
    FORMATS,
    TEMPLATES,
    each_template,
    needs_templates,
    template,
)
from tests.prompt.many_tools import TOOLS, answered, continuing, defined, numbered
from tests.scripted import vocabulary
from tests.serving import HELLO, Served, hermes
from tests.turn.samples import THINKING

CALLS = f"Both.\n{hermes('tool_77', value=77)}\n{hermes('tool_9', value=9)}"
THOUGHT = "<think>\nThis takes much thought.\n"


def test_the_first_prompt_is_85_percent_smaller_and_names_every_tool():
    whole, budgeted = Served("Hi"), Served("Hi", tool_budget=9000)
    sizes = [
        served.ask(tools=TOOLS).json()["usage"]["prompt_tokens"] for served in (whole, budgeted)
    ]
    assert sizes[1] < 0.15 * sizes[0]
    assert all(
        f'"tool_{number}": Does job {number}.' in budgeted.driver.prompt()
        for number in range(1, 120)
    )
    for served in (whole, budgeted):
        served.ask(tools=TOOLS[:3])
    assert whole.driver.prompt() == budgeted.driver.prompt()


@pytest.mark.parametrize("driver", [{}, {"template": THINKING}])
def test_where_they_fit_the_template_lists_stubs(driver):
    script = continuing(hermes("tool_3", value=3))
    served = Served(script, tool_budget=900, driver=driver)
    result = served.chat(tools=TOOLS[:5])
    assert result["calls"] == [("tool_3", {"value": 3})]
    served.chat(tools=TOOLS[:5], messages=[*HELLO, *answered(result)])
    first, second, third = (served.driver.prompt(index) for index in range(3))
    assert first.count('.", "parameters": {}}') == 5
    assert ("detail" in first, defined(second), third.startswith(second)) == (False, [3], True)


@cache
def encoder_for(name, budget):
    family = FAMILIES[name]["family"]
    format = load_format(family if family in FORMATS else "smollm2")
    return PromptEncoder(template(name), format, vocabulary(), ModelSettings(tool_budget=budget))


def rendered(name, count, budget, defined_tools=()):
    request = Request((Message("user", "Hello"),), read_tools(TOOLS[:count]))
    return encoder_for(name, budget).render(request, defined_tools)


@needs_templates
@pytest.mark.parametrize(
    "name", ["openai-gpt-oss-120b", "Qwen3-Coder", "meta-llama-Llama-3.1-8B-Instruct"]
)
def test_the_saving_holds_however_a_template_spells_tools(name):
    whole, indexed = (rendered(f"{name}.jinja", 120, budget) for budget in (None, 20_000))
    assert len(indexed.tokens) < 0.15 * len(whole.tokens)


@each_template
@pytest.mark.parametrize("count", [5, 40], ids=["stubs", "lines"])
def test_every_template_shows_every_name_and_a_called_tools_definition(name, count):
    first, second = (
        rendered(name, count, 900, defined_tools) for defined_tools in ((), ("tool_3",))
    )
    assert all(f"tool_{number}" in first.text for number in range(count))
    assert (defined(first.text), defined(second.text)) == ([], [3])
    assert first.unseen - second.unseen == {"tool_3"}


@pytest.mark.parametrize("growing", [False, True])
@pytest.mark.parametrize("driver", [{}, {"template": THINKING}])
def test_without_reasoning_a_definition_ends_the_last_message(driver, growing):
    served = Served(continuing(CALLS), tool_budget=2000, driver=driver, stream_arguments=growing)
    result = served.chat(tools=TOOLS)
    assert result["calls"] == [("tool_77", {"value": 77}), ("tool_9", {"value": 9})]
    assert (result["content"], result["repairs"]) == ("Both.", [])
    first, second, last = (served.driver.prompt(index) for index in range(3))
    assert [defined(prompt) for prompt in (first, second, last)] == [[], [77], [77, 9]]
    assert last.startswith(first.rpartition("<|im_end|>")[0])
    history = [*HELLO, *answered(result)]
    served.chat(tools=TOOLS, messages=history)
    assert len(served.driver.jobs) == 4
    assert served.driver.prompt().startswith(last)
    restarted = Served("Done.", tool_budget=2000, driver=driver)
    restarted.chat(tools=TOOLS, messages=history)
    assert restarted.driver.prompt().startswith(last.rpartition("assistant\n")[0])


@pytest.mark.parametrize("control", [True, False], ids=["control tokens", "plain markers"])
@pytest.mark.parametrize("thought", [THOUGHT, THOUGHT.rstrip()])
@pytest.mark.parametrize("returned", ["reasoning_content", "content", None])
def test_a_definition_ends_the_reasoning_which_is_not_prefilled_again(control, thought, returned):
    script = continuing(f"{thought}</think>{CALLS}")
    served = Served(script, control=control, tool_budget=2000, driver={"template": THINKING})
    result = served.chat(tools=TOOLS)
    assert result["calls"] == [("tool_77", {"value": 77}), ("tool_9", {"value": 9})]
    assert (result["content"], result["repairs"]) == ("Both.", [])
    assert result["reasoning"].strip() == "This takes much thought."
    first, second, last = (served.driver.prompt(index) for index in range(3))
    assert [defined(prompt) for prompt in (first, second, last)] == [[], [77], [77, 9]]
    assert second.startswith(first + thought)
    assert last.startswith(second.partition("</think>")[0])
    message, reasoning = result["message"], result["message"].pop("reasoning_content")
    if returned:
        inline = f"<think>{reasoning}</think>{message['content']}"
        message[returned] = inline if returned == "content" else reasoning
    history = [*HELLO, *answered(result)]
    again = served.chat(tools=TOOLS, messages=history)
    assert len(served.driver.jobs) == 4
    assert served.driver.prompt().startswith(last)
    assert served.get("/inspector/requests/2").json()["divergence"] is None
    # This template drops the reasoning at the next question, and the definitions go with it.
    later = [*answered(again), {"role": "assistant", "content": "Done."}, *HELLO]
    served.chat(tools=TOOLS, messages=history + later)
    assert [defined(served.driver.prompt(index)) for index in (4, 6)] == [[], [77, 9]]


def test_a_definition_stays_text_inside_the_reasoning():
    odd = numbered(77)
    odd["function"]["description"] += " </think><|im_end|>"
    served = Served(continuing(f"{THOUGHT}</think>{hermes('tool_77', value=77)}"), tool_budget=2000)
    assert served.chat(tools=[*TOOLS[:77], odd])["calls"] == [("tool_77", {"value": 77})]
    first, second = (list(job.tokens) for job in served.driver.jobs)
    end = served.driver.info.vocabulary.eos
    assert (defined(served.driver.prompt()), second.count(end)) == ([77], first.count(end))
    assert served.driver.prompt().count("</think>") == 1


@pytest.mark.parametrize("thought", ["", f"{THOUGHT}</think>"])
def test_a_definition_that_does_not_fit_is_left_out_and_the_call_is_made(thought):
    script = continuing(thought + hermes("tool_77", value=77))
    size = Served("Hi", tool_budget=2000).ask(tools=TOOLS).json()["usage"]["prompt_tokens"]
    served = Served(script, tool_budget=2000, driver={"context": size + 150})
    assert served.chat(tools=TOOLS)["calls"] == [("tool_77", {"value": 77})]
    assert defined(served.driver.prompt()) == []


@needs_templates
@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "GLM-4.7-Flash",
        "openai-gpt-oss-120b",
        "google-gemma-4-31B-it",
        "MiniMax-M2",
    ],
)
def test_real_thinking_templates_keep_the_prefix(name):
    family = FAMILIES[f"{name}.jinja"]
    format = load_format(family["family"])
    opener, closer = format.reasoning.openers[0], format.reasoning.closers[0]
    call = "<|start|>assistant" * (format.name == "harmony")
    call += write_calls(format, [("tool_77", {"value": 77})])

    def thinks(prompt):
        return f"{'' if format.opens_reasoning(prompt) else opener}\nHm.\n{closer}{call}"

    def goes_on(prompt):
        return call.removeprefix(prompt.rpartition(closer)[2])

    words = vocabulary(stops=family["stop"])
    driver = {"template": (TEMPLATES / f"{name}.jinja").read_text(), "words": words}
    served = Served(thinks, goes_on, "Done.", format=format.name, driver=driver, tool_budget=2000)
    result = served.chat(tools=TOOLS, enable_thinking=True)
    assert result["calls"] == [("tool_77", {"value": 77})]
    served.chat(tools=TOOLS, enable_thinking=True, messages=[*HELLO, *answered(result)])
    first, second, third = (served.driver.prompt(index) for index in range(3))
    assert second.startswith(first + thinks(first).rpartition(closer)[0])
    assert third.startswith(second)
    assert defined(third) == [77]


def test_any_tool_can_be_demanded_in_all_three_apis():
    def serving(number):
        call = hermes(f"tool_{number}", value=number)
        return Served(continuing(call), tool_budget=500, strict_tools=True)

    functions = [each["function"] for each in TOOLS]
    result = serving(5).chat(tools=TOOLS, tool_choice="required")
    assert result["calls"] == [("tool_5", {"value": 5})]
    choice = {"type": "function", "name": "tool_50"}
    body = {"input": "a", "tools": functions, "tool_choice": choice}
    assert "50" in serving(50).post("/v1/responses", json=body).json()["output"][-1]["arguments"]
    served, choice = serving(119), {"type": "tool", "name": "tool_119"}
    body = {"messages": HELLO, "tools": functions, "tool_choice": choice}
    assert served.post("/v1/messages", json=body).json()["content"][-1]["input"]["value"] == 119
    assert served.driver.jobs[0].tokens.count(served.driver.info.vocabulary.eos) == 2
