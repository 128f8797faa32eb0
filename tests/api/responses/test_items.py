"""Items that bring tools, settings and other agents' messages into a conversation."""

import openai
import pytest

from tests.api.sdks import openai_client, repairs
from tests.serving import HELLO, Served, hermes

HI = {"role": "assistant", "content": "Hi"}
MORE = {"role": "user", "content": "More"}


def function(name, **more):
    return {"type": "function", "name": name, "parameters": {}, "strict": False} | more


def additional(*tools):
    return {"type": "additional_tools", "role": "developer", "tools": list(tools)}


def update(**settings):
    return {"type": "configuration_update"} | settings


def create(served, *items, **fields):
    return openai_client(served).responses.create(
        model="any", input=list(items), max_output_tokens=400, **fields
    )


def test_additional_tools_at_the_start_are_the_requests_tools():
    served = Served(hermes(q="a"))
    group = {
        "type": "namespace",
        "name": "functions",
        "description": "",
        "tools": [function("find_bird")],
    }
    (call,) = create(served, additional(group), *HELLO).output
    assert (call.namespace, call.name) == ("functions", "find_bird")
    create(served, *HELLO, tools=[function("find_bird")])
    assert served.driver.prompt(0) == served.driver.prompt(1)


def test_later_additional_tools_are_shown_where_they_came_and_only_once():
    served, tools = Served("Hi", hermes("late")), [function("early")]
    create(served, *HELLO, tools=tools)
    late = additional(function("late", description="It came late."))
    assert create(served, *HELLO, HI, late, MORE, late, tools=tools).output[0].name == "late"
    before, after = served.driver.prompt(0), served.driver.prompt(1)
    assert after.startswith(before)
    assert after.count("It came late.") == 1


def test_a_conversations_first_tools_come_with_the_way_to_call_them():
    served = Served(hermes("late"))
    assert create(served, *HELLO, HI, additional(function("late")), MORE).output[0].name == "late"
    assert "<tool_call>" in served.driver.prompt()


def test_a_tool_that_is_declared_again_has_its_new_schema():
    served = Served(hermes("late", n="7"))
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    again = additional(function("late", parameters=schema))
    (call,) = create(served, *HELLO, HI, again, MORE, tools=[function("late")]).output
    assert call.arguments == '{"n": 7}'


@pytest.mark.parametrize(
    ("changes", "offered"),
    [
        ([{"remove": [{"type": "function", "name": "a"}]}], {"b"}),
        ([{"add": [{"definition": function("c")}]}], {"a", "b", "c"}),
        ([{"replace": [{"definition": function("c")}, {"reference": {"type": "function", "name": "b"}}]}], {"b", "c"}),
        ([{"replace": []}], set()),
        ([{"replace": []}, {"add": [{"reference": {"type": "function", "name": "a"}}]}], {"a"}),
    ],
)  # fmt: skip
def test_an_update_changes_what_can_be_called_and_not_the_prompts_start(changes, offered):
    tools, called = [function("a"), function("b")], set()
    served = Served("Hi")
    create(served, *HELLO, tools=tools)
    for name in "abc":
        served.driver.scripts[0] = hermes(name)
        history = (*HELLO, HI, *(update(tools=change) for change in changes), MORE)
        response = create(served, *history, tools=tools)
        if any(item.type == "function_call" for item in response.output):
            called |= set() if response.toolcall_proxy["repairs"] else {name}
    assert called == offered
    assert served.driver.prompt().startswith(served.driver.prompt(0).rpartition("Hello")[0])


def test_an_update_outlasts_the_requests_own_effort_and_format():
    template = "{% for m in messages %}{{ m.content }}{% endfor %} {{ reasoning_effort }}"
    served = Served("No.", "7", driver={"template": template})
    format = {"type": "json_schema", "name": "n", "schema": {"enum": [7]}, "description": "Luck."}
    changed = update(reasoning={"effort": "high"}, text={"format": format})
    assert create(served, changed, *HELLO, reasoning={"effort": "low"}).output_text.strip() == "7"
    assert served.driver.prompt(0).endswith("high")
    assert "Luck." in served.driver.prompt(0)


def test_a_sub_agent_reads_its_task_unless_it_is_really_encrypted():
    def message(payload):
        parts = [{"type": "encrypted_content", "encrypted_content": payload}]
        return {
            "type": "agent_message",
            "author": "/root",
            "recipient": "/root/a",
            "content": parts,
        }

    served = Served("Hi")
    assert repairs(create(served, message("Count the terns."))) == []
    assert "from /root to /root/a:\nCount the terns." in served.driver.prompt()
    assert [kind for kind, _ in repairs(create(served, message("gAAAAABo")))] == ["skipped-input"]
    assert "gAAAA" not in served.driver.prompt()


def test_prewarming_evaluates_the_prompt_and_answers_nothing():
    served = Served("Hi")
    warmed = create(served, *HELLO, prompt_cache_options={"prewarm": True})
    assert (warmed.status, warmed.output, warmed.usage.output_tokens) == ("completed", [], 0)
    assert "Hello" in served.driver.prompt()


def test_truncation_is_named_when_it_would_have_mattered():
    served = Served("Hi", driver={"context": 100})
    assert create(served, *HELLO, truncation="auto").output_text == "Hi"
    with pytest.raises(openai.BadRequestError, match=r"too long.*truncation") as raised:
        create(served, *HELLO * 20, truncation="auto")
    assert raised.value.code == "context_length_exceeded"
