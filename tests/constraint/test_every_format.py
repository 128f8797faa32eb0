"""The mask in every format, with markers as control tokens and as plain text."""

import json

import pytest

from proxy.api.common.fields import Skips
from proxy.api.common.toolset import Toolset
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_call_start, write_calls
from tests.common import FORMATS, NOW, cases, client_requests, is_valid, tool
from tests.constraint.masks import matcher_for, refused
from tests.scripted import vocabulary, vocabulary_for
from tests.serving import Served

both = pytest.mark.parametrize("control", [True, False], ids=["control", "plain"])
each_format = pytest.mark.parametrize("format", FORMATS)

SHORT = {"type": "string", "maxLength": 6}
PLACE = {
    "type": "object",
    "properties": {"x": {"type": "number"}},
    "required": ["x"],
    "additionalProperties": False,
}
TOOLS = read_tools(
    [
        NOW,
        tool(
            "find",
            ["q", "n"],
            q=SHORT,
            n={"type": "integer", "minimum": 1, "maximum": 9},
            deep="boolean",
        ),
        tool(
            "find_all",
            ["unit"],
            unit={"enum": ["m", "km"]},
            code={"type": "string", "pattern": "^[A-Z]{2}$"},
        ),
        tool(
            "mark", ["at", "tags"], at=PLACE, tags={"type": "array", "items": SHORT, "maxItems": 2}
        ),
        tool("note", ["text"], text="string", due={"type": ["integer", "null"]}),
    ]
)


@both
@each_format
def test_a_strict_call_from_random_logits_is_valid_or_an_error(format, control):
    served = Served(None, format=format, control=control, strict_tools=True)
    for each in TOOLS[:3]:
        fields = {"tool_choice": "required", "reasoning_budget": 5, "max_tokens": 100}
        body = served.ask(tools=[each.definition], **fields).json()
        if "error" in body:
            assert body["error"]["code"] == "schema_not_met"
            continue
        for call in body["choices"][0]["message"].get("tool_calls", ()):
            function = call["function"]
            assert function["name"] == each.name
            assert is_valid(each.parameters, json.loads(function["arguments"]))


@both
@each_format
def test_a_valid_call_is_never_masked(format, control):
    loaded, words = load_format(format), vocabulary_for(format, control)
    own = [case for case in cases("clean") if case.format.name == format]
    calls = [(tool, call) for c in own for call in c.parse().calls for tool in c.tools]
    calls = [(tool, call.arguments) for tool, call in calls if tool.name == call.name]
    calls = [(tool, given) for tool, given in calls if not tool.schema.violation(given)]
    calls = [(tool, given) for tool, given in calls if "</" not in str(given)]  # it may end a value
    for each, arguments in [(TOOLS[0], {}), (TOOLS[1], {"n": 2, "q": "tern"}), *calls[:12]]:
        text, start = (
            write_calls(loaded, [(each.name, arguments)]),
            write_call_start(loaded, each.name),
        )
        assert text.startswith(start)
        assert refused(matcher_for(words, loaded, each), words, text) is None


def test_markers_that_are_made_of_several_control_tokens_are_enforced():
    words = vocabulary(["<|plamo:begin_", "<|plamo:end_", ":plamo|>", "<|plamo:msg|>"])
    loaded = load_format("plamo3")
    text = write_calls(loaded, [("now", {})])
    matcher, written = matcher_for(words, loaded, TOOLS[0]), []
    for wish in words.tokenize(text, True):
        is_control = wish in words.controls.values()
        token = matcher.choose(
            ord("?") if is_control else wish, lambda mask, at=wish: at * mask[at]
        )
        assert matcher.accept([token])
        written.append(token)
    assert written == words.tokenize(text, True)


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "lfm2", "gemma4", "minimax-m3"])
def test_every_real_clients_tools_compile(format):
    words, loaded, tools = vocabulary_for(format, True), load_format(format), {}
    for request in client_requests().values():
        toolset = Toolset(Skips())
        toolset.add(request["body"].get("tools"))
        tools |= {repr(tool): tool for tool in toolset.tools.values()}
    assert len(tools) > 50
    for each in tools.values():
        assert matcher_for(words, loaded, each, write_call_start(loaded, each.name)), each.name
