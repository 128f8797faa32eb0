import json

import pytest

from proxy.constraint.guide import GuideCompiler
from proxy.constraint.plan import Demand
from proxy.errors import RequestError
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.tools import Tool
from tests.constraint.test_every_format import guide_for, overruled
from tests.scripted import vocabulary_for

TREE = {
    "type": "object",
    "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}},
    "additionalProperties": False,
}
SHAPES = ("hermes", "qwen3-coder", "lfm2", "gemma4", "deepseek-dsml", "minimax-m3")
KINDS = {
    "enum": ({"enum": ["é", "b"]}, "é", "c"),
    "bounds": ({"type": "integer", "minimum": -9007199254740991, "exclusiveMaximum": 5}, -7, 5),
    "fraction": ({"type": "number", "maximum": 1}, 0.25, 1.5),
    "pattern": ({"type": "string", "pattern": r"^\d+-\d+$"}, "1-20", "1-x"),
    "two-patterns": (
        {"type": "string", "allOf": [{"pattern": "^a"}, {"pattern": "z$"}]},
        "abz",
        "ab",
    ),
    "length": ({"type": "string", "minLength": 2, "maxLength": 524288}, "ab", "a"),
    "date": ({"type": "string", "format": "date"}, "2026-01-31", "31.1.2026"),
    "union": ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, None, "x"),
    "recursion": (
        {"$ref": "#/$defs/tree"},
        {"kids": [{"kids": [{"kids": []}]}]},
        {"kids": [{"x": 1}]},
    ),
    "items": (
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
        [True, False],
        [True] * 3,
    ),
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
    return overruled(guide_for(load_format(format), words, (tool,)), words, text) is not None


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
    guide = guide_for(load_format("hermes"), words, (one({}),), required=True, reasoning_budget=0)
    assert guide.allowed(list(b"<tool_call>")) == 0
    assert guide.allowed([words.controls["<tool_call>"]]) == 1


ODD = {
    "pattern": {"type": "string", "pattern": "^(?!x)"},
    "uniqueItems": {"type": "array", "uniqueItems": True},
    "$ref": {"$ref": "https://schemas.invalid/thing.json"},
    "not": {"not": {"type": "string"}},
}


@pytest.mark.parametrize("keyword", ODD)
def test_an_odd_keyword_is_relaxed_at_its_place_or_refused_if_strict(keyword):
    compiler = GuideCompiler(vocabulary_for("hermes", True), load_format("hermes"))
    (relaxed,) = compiler.compile(Demand((one(ODD[keyword]),))).relaxed
    assert (relaxed.keyword, relaxed.path) == (keyword, "$.v")
    assert refuses("hermes", one(ODD[keyword]), written("hermes", w=1))
    with pytest.raises(RequestError) as refusal:
        compiler.compile(Demand((one(ODD[keyword], strict=True),)))
    assert "'t'" in str(refusal.value)
    assert repr(keyword) in str(refusal.value)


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
def test_a_senseless_schema_fails_no_request(schema):
    good = Tool("good")
    words = vocabulary_for("hermes", True)
    guide = guide_for(load_format("hermes"), words, (one(schema), good))
    assert overruled(guide, words, write_calls(load_format("hermes"), [("good", {})])) is None


def test_a_compiled_constraint_is_kept():
    compiler = GuideCompiler(vocabulary_for("hermes", True), load_format("hermes"))
    assert compiler.compile(Demand((one({}),))) is compiler.compile(Demand((one({}),)))
