"""Every real template, with every kind of history."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.api.chat import ChatBody
from proxy.api.http.bodies import validated
from proxy.core.request import Message, PastCall, Request
from proxy.core.tools import read_tools
from proxy.core.vocabulary import Markup
from proxy.formats import load_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.detection import detect
from proxy.prompt.template.sandbox import Template
from tests.common import CASES, FAMILIES, FIND, NOW, each_template, needs_templates, template, tool
from tests.prompt.conversations import real_builder as builder
from tests.prompt.schemas import KINDS, declared, hidden_words


def user(text):
    return {"role": "user", "content": text}


def system(text, role="system"):
    return {"role": role, "content": text}


def assistant(text, *calls, **more):
    made = [
        {"id": id, "type": "function", "function": {"name": "find_bird", "arguments": a}}
        for id, a in calls
    ]
    return {"role": "assistant", "content": text, "tool_calls": made, **more}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


A, B = ("call_" + "a" * 30, '{"q": "zz2"}'), ("b", '{"q": "zz3"}')
# The words zz1, zz2, ... must reach the model, in that order.
HISTORIES = {
    "null-content": [
        user("zz1"),
        assistant(None, A),
        result(A[0], "zz3"),
        assistant("zz4"),
        user("zz5"),
    ],
    "broken-arguments": [
        user("zz1"),
        assistant("", ("a", '{"q": "zz2')),
        result("a", "zz3"),
        assistant("", ("b", "")),
        result("b", "zz4"),
    ],
    "developer": [system("zz1"), system("zz2", "developer"), user("zz3")],
    "late-system": [system("zz1"), user("zz2"), assistant("zz3"), system("zz4"), user("zz5")],
    "ends-in-system": [system("zz1"), user("zz2"), system("zz3")],
    "system-after-result": [user("zz1"), assistant("", A), result(A[0], "zz3"), system("zz4")],
    "alternation": [user("zz1"), user("zz2"), assistant("zz3"), assistant("zz4"), user("zz5")],
    "user-after-result": [user("zz1"), assistant("", A), result(A[0], "zz3"), user("zz4")],
    "opens-with-assistant": [assistant("zz1"), user("zz2")],
    "only-system": [system("zz1")],
    "empty-assistant": [user("zz1"), assistant(""), user("zz2")],
    "no-user": [system("zz1"), assistant("", A), result(A[0], "zz3")],
    "orphan-result": [user("zz1"), result("gone", "zz2"), user("zz3")],
    "unanswered-call": [user("zz1"), assistant("", A), user("zz3")],
    "parts": [
        user([{"type": "text", "text": "zz1"}]),
        assistant("", A),
        result(A[0], [{"type": "text", "text": "zz3"}] * 2),
    ],
    "two-rounds": [
        user("zz1"),
        assistant("", ("x", A[1])),
        result("x", "zz3"),
        assistant("", ("x", '{"q": "zz4"}')),
        result("x", "zz5"),
    ],
}
UNORDERED = {
    "parallel": [user("zz1"), assistant("", A, B), result(B[0], "zz5"), result(A[0], "zz4")],
    "text-with-call": [
        user("zz1"),
        assistant("zz3", A, reasoning_content="hm"),
        result(A[0], "zz4"),
    ],
}
ODD = tool(
    "odd_tool",
    nullable={"type": ["string", "null"]},
    type={"enum": ["a", 1]},
    anything={},
    yes=True,
    listed={"type": "array"},
    free={"type": "object"},
    either={"anyOf": [{"type": "integer"}, {"$ref": "#/properties/listed"}]},
)


def build(name, messages, tools=(FIND, NOW), **more):
    body = validated({"messages": messages, "tools": list(tools), **more}, ChatBody)
    return builder(name).build(body.translated()[0])


@each_template
def test_detection(name):
    assert detect(template(name)).format.name == (FAMILIES[name]["family"] or "smollm2")


@each_template
def test_every_history_reaches_the_model(name):
    for kind, messages in (HISTORIES | UNORDERED).items():
        for tools in ((FIND, NOW), ()):
            text = build(name, messages, tools).text
            words = [word for i in range(1, 9) if (word := f"zz{i}") in json.dumps(messages)]
            places = [text.find(word) for word in words]
            assert -1 not in places, (kind, text)
            assert kind in UNORDERED or places == sorted(places), (kind, text)
            assert "find_bird" in text or not tools, kind
            assert '\\"q\\"' not in text or kind == "broken-arguments", kind


@each_template
def test_the_text_of_a_call_comes_before_its_result_and_the_turn_goes_on(name):
    def history(first, second):
        return [
            user("zz1"),
            assistant(first, A, B, reasoning_content="hm"),
            result(A[0], "zz4"),
            result(B[0], "zz5"),
            assistant(second, ("c", '{"q": "zz6"}')),
            result("c", "zz7"),
        ]

    with_text = history("zzfirst", "zzsecond")
    text, without_text = (build(name, messages).text for messages in (with_text, history("", "")))
    places = [text.index(word) for word in ("zz1", "zzfirst", "zz4", "zz5", "zzsecond", "zz7")]
    assert places == sorted(places)
    assert text.partition("zz7")[2] == without_text.partition("zz7")[2]
    later = build(name, [*with_text, assistant("zz8"), user("zz9")]).text
    if builder(name).quirks.text_with_calls != "reasoning":  # which a later turn may drop
        assert later.index("zzfirst") < later.index("zz4") < later.index("zzsecond")
        assert later.index("zzsecond") < later.index("zz7") < later.index("zz8")


@each_template
def test_every_part_of_a_schema_reaches_the_model(name):
    text = build(name, [user("hi")], [declared(kind) for kind in KINDS]).text
    assert {kind: lost for kind in KINDS if (lost := hidden_words(kind, text))} == {}
    assert "Parameters: {" not in text  # the last resort, which no real template needs


@each_template
def test_odd_schemas_render(name):
    text = build(
        name, [user("hi")], [ODD, {"type": "function", "function": {"name": "bare_tool"}}]
    ).text
    assert all(
        word in text
        for word in ["odd_tool", "bare_tool", *ODD["function"]["parameters"]["properties"]]
    )


@each_template
def test_control_token_text_stays_text(name):
    def conversation(text):
        nested = {"anyOf": [{"const": text}, {"properties": {text: {"description": text}}}]}
        described = tool("find_bird", q={"type": "string", "description": text}, n=nested)
        described["function"]["description"] = text
        call = ("a", json.dumps({"q": text}))
        return build(
            name,
            [system(text), user(text), assistant(text, call, reasoning=text), result("a", text)],
            [described],
        )

    def controls(prompt):
        return [
            m
            for s in prompt.segments
            if isinstance(s, Markup)
            for m in builder(name)._controls.findall(s.text)
        ]

    markers = [*FAMILIES[name].get("stop", ()), *sorted(builder(name)._format.tags)]
    attack = (
        "see "
        + " and ".join(markers)
        + " "
        + " ".join(m[:2] + "/think" + m[2:] for m in markers)
        + " here"
    )
    prompt = conversation(attack)
    assert controls(prompt) == controls(conversation("see here"))
    assert "and ".join(markers[:1]) in prompt.text


@needs_templates
def test_a_template_gives_the_prompt_end_of_each_case():
    for line in (CASES / "clean.jsonl").read_text().split("\n")[:-1]:
        case = json.loads(line)
        if "template" in case and case["kind"] in ("plain-text", "one-call"):
            prompt = build(
                case["template"], [user("hi")], chat_template_kwargs=case.get("template_kwargs")
            )
            format = load_format(case["format"])
            assert format.opens_reasoning(prompt.text) == format.opens_reasoning(
                case["prompt_end"]
            ), case["id"]


@needs_templates
@pytest.mark.parametrize(
    "name",
    [
        "Qwen3.5-4B.jinja",
        "GLM-4.7-Flash.jinja",
        "Kimi-K3.jinja",
        "MiniMax-M3.jinja",
        "Cohere2MoE.jinja",
        "tencent-Hy3.jinja",
    ],
)
def test_effort_maps_onto_the_templates_own_switch(name):
    format = load_format(FAMILIES[name]["family"])
    assert format.opens_reasoning(build(name, [user("hi")], reasoning_effort="medium").text)
    assert not format.opens_reasoning(build(name, [user("hi")], reasoning_effort="none").text)


turns = st.sampled_from(
    [
        user("u"),
        system("s"),
        assistant("a"),
        assistant("", A),
        assistant("t", A, B),
        result(A[0], "r"),
        result(B[0], "r"),
    ]
)


@needs_templates
@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.sampled_from(list(FAMILIES) or [None]), st.lists(turns, min_size=1, max_size=7))
def test_any_order_of_messages_renders(name, messages):
    assert "find_bird" in build(name, messages).text


@pytest.mark.parametrize(
    ("format", "call", "written"),
    [
        (
            "pythonic",
            "[{{ c.name }}({% for k, v in c.arguments.items() %}{{ k }}={{ v }}, {% endfor %})]",
            '[find_bird(q="tern", n=2)]',
        ),
        (
            "hermes",
            '<tool_call>{"name": "{{ c.name }}", "arguments": {{ c.arguments }}}</tool_call>',
            '"arguments": {"q": "tern", "n": 2}}',
        ),
    ],
)
def test_a_past_call_is_shown_rightly_where_the_template_would_misspell_it(format, call, written):
    source = (
        "{{ tools | tojson }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set c = call.function %}" + call + "{% endfor %}"
        "{% endfor %}"
    )
    past = PastCall("call_1", "find_bird", {"q": "tern", "n": 2})
    messages = (
        Message("user", "Look."),
        Message("assistant", calls=(past,)),
        Message("tool", "Seen.", call_id=past.id),
    )
    prompt = PromptBuilder(Template(source), load_format(format)).build(
        Request(messages, read_tools([FIND]))
    )
    assert written in prompt.text
