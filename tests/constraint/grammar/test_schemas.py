"""Each keyword of JSON Schema in the grammar: what a mask holds, what it leaves alone, and what is refused."""

import json

import pytest

from proxy.constraint.grammar.lark import cause_of
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.constraint.masks import lowest_allowed, matcher_for, refused
from tests.scripted import vocabulary_for
from tests.serving import Served

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "additionalProperties": False,
}
SHAPES = ("hermes", "qwen3-coder", "lfm2", "gemma4", "deepseek-dsml", "minimax-m3")
KINDS = {
    "enum": ({"enum": ["é", "b"]}, "é", "c"),
    "pattern": ({"type": "string", "pattern": r"^\d+-\d+$"}, "1-20", "1-x"),
    "two-patterns": (
        {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]},
        "abz",
        "ab",
    ),
    "date": ({"type": "string", "format": "date"}, "2026-01-31", "31.1.2026"),
    "leap-day": ({"type": "string", "format": "date"}, "2028-02-29", "2100-02-29"),
    "date-time": (
        {"type": "string", "format": "date-time"},
        "2027-06-30T08:15:00Z",
        "2027-06-30T08:15",
    ),
    "uri": ({"type": "string", "format": "uri"}, "https://a.example/b?c=d", "no scheme"),
    "ipv6": ({"type": "string", "format": "ipv6"}, "fe80::1", "fe80::1::2"),
    "nullable": ({"type": "int", "nullable": True}, None, "x"),
    "string-or-number": ({"type": ["string", "number"], "pattern": "^[0-9]+ kg$"}, 7.5, "7 lb"),
    "odd-keys": (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"Due date": 1, "src/app.py": 2},
        {"Due date": "b"},
    ),
    "union": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, None, "x"),
    "recursion": (
        {"$ref": "#/$defs/tree"},
        {"kids": [{"kids": [{"kids": []}]}]},
        {"kids": [{"x": 1}]},
    ),
    "items": ({"type": "array", "items": {"type": "boolean"}}, [True, False], [True, 3]),
    "map": ({"type": "object", "additionalProperties": {"type": "integer"}}, {"a": 1}, {"a": "b"}),
}


def one(schema, **more):
    properties = {"v": schema, "w": {"type": "integer"}}
    return Tool(
        "t",
        "",
        {"type": "object", "properties": properties, "required": ["v"], "$defs": {"tree": TREE}},
        **more,
    )


def refuses(format, tool, text):
    words = vocabulary_for(format, True)
    return refused(matcher_for(words, load_format(format), tool), words, text) is not None


def written(format, **arguments):
    return write_calls(load_format(format), [("t", arguments)])


@pytest.mark.parametrize("format", SHAPES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_keyword_admits_the_valid_and_refuses_the_invalid(format, kind):
    schema, valid, invalid = KINDS[kind]
    assert not refuses(format, one(schema), written(format, v=valid, w=1))
    assert not refuses(format, one(schema), written(format, w=1, v=valid))
    assert refuses(format, one(schema), written(format, v=invalid))
    assert refuses(format, one(schema), written(format, w=1))


def test_spacing_is_free_but_cannot_loop():
    body = json.dumps({"name": "t", "arguments": {"v": [1]}}, indent=4)
    assert not refuses("hermes", one({}), f"<tool_call>{body}</tool_call>")
    assert refuses("hermes", one({}), f"<tool_call>{' ' * 500}{body}</tool_call>")


def test_a_marker_that_is_a_control_token_stays_one():
    words = vocabulary_for("hermes", True)
    matcher, opener = (
        matcher_for(words, load_format("hermes"), one({})),
        words.controls["<tool_call>"],
    )
    assert matcher.choose(ord("<"), lowest_allowed) != ord("<")
    assert matcher.choose(opener, lowest_allowed) == opener


@pytest.mark.parametrize("format", SHAPES)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "integer", "maximum": 500}, 2500),
        ({"type": "integer"}, 12.75),
        ({"type": "string", "maxLength": 2}, "three"),
        ({"type": "array", "maxItems": 1}, [1, 2]),
        ({"type": "string", "pattern": "^(?!x)"}, "x"),
    ],
)
def test_a_rule_that_only_a_cut_could_meet_is_left_to_validation(format, schema, value):
    assert not refuses(format, one(schema), written(format, v=value))


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"$ref": "https://schemas.invalid/thing.json"}, "'$ref' at $.v cannot be validated"),
        ({"type": "string", "pattern": "("}, "'pattern' at $.v cannot be validated"),
        ({"type": "array", "items": {"type": "integer", "enum": ["1"]}}, "fit the schema at $.v[]"),
        (
            {"type": "integer", "exclusiveMinimum": 1, "exclusiveMaximum": 2},
            "fit the schema at $.v",
        ),
        (False, "fit the schema at $.v"),
    ],
)
def test_what_no_call_can_be_valid_for_is_reported_or_refused_if_strict(schema, named):
    loose, strict = (
        Served("Hi.").ask(tools=[one(schema).definition | {"strict": each}]).json()
        for each in (False, True)
    )
    (defect,) = loose["toolcall_proxy"]["repairs"]
    assert (defect["kind"], strict["error"]["code"]) == ("relaxed-schema", "unsupported_schema")
    assert all("'t'" in t and named in t for t in (defect["detail"], strict["error"]["message"]))


@pytest.mark.parametrize("format", ["qwen3-coder", "glm", "gemma4", "lfm2", "minimax-m3"])
def test_an_undeclared_parameter_may_have_any_name(format):
    tool = Tool("t", "", {"type": "object", "additionalProperties": {"type": "string"}})
    text = written(format, **{"Due date": "1", "src/app.py": "2"})
    assert not refuses(format, tool, text)


@pytest.mark.parametrize(
    "schema",
    [
        {"$ref": "#/properties/v"},
        {"type": 7, "enum": 1},
        {"type": "integer", "minimum": 5, "maximum": 1},
        False,
        {"enum": []},
        {"type": "string", "pattern": "("},
        {"type": "array", "minItems": 10**9},
    ],
)
def test_a_senseless_schema_compiles(schema):
    assert matcher_for(vocabulary_for("hermes", True), load_format("hermes"), one(schema))


def test_a_panic_is_never_quoted():
    assert cause_of("panic: assertion failed: x\n<backtrace>") == "the grammar is too large"
