"""Each keyword of JSON Schema in the grammar: what is enforced, what is relaxed and what is refused."""

import json

import pytest

from proxy.constraint.decoding.llguidance_backend import LlguidanceBackend
from proxy.constraint.grammar.compiler import Scope
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.errors import RequestError
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.constraint.decoding.test_every_format import backend_for, guide_for, overruled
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
    "leap-day": ({"type": "string", "format": "date"}, "2028-02-29", "2100-02-29"),
    "date-time": (
        {"type": "string", "format": "date-time"},
        "2027-06-30T08:15:00Z",
        "2027-06-30T08:15",
    ),
    "uri": ({"type": "string", "format": "uri"}, "https://a.example/b?c=d", "no scheme"),
    "ipv6": ({"type": "string", "format": "ipv6"}, "fe80::1", "fe80::1::2"),
    "nullable": ({"type": "int", "nullable": True}, None, "x"),
    "draft-4": ({"type": "integer", "minimum": 5, "exclusiveMinimum": True}, 6, 5),
    "string-or-null": ({"type": ["string", "null"], "minLength": 8}, None, "short"),
    "string-or-number": ({"type": ["string", "number"], "pattern": "^[0-9]+ kg$"}, 7.5, "7 lb"),
    "odd-keys": (
        {"type": "object", "additionalProperties": {"type": "integer"}},
        {"Due date": 1, "src/app.py": 2, "og:title": 3},
        {"Due date": "b"},
    ),
    "key-patterns": (
        {
            "type": "object",
            "patternProperties": {"^n_": {"type": "integer"}},
            "additionalProperties": False,
        },
        {"n_a": 1},
        {"m_a": 1},
    ),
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
    """Whether the grammar itself refuses the text, whatever a guide would then do about it."""
    words = vocabulary_for(format, True)
    constraint = backend_for(words, load_format(format)).compile(ConstraintSpec((tool,)))
    matcher, tokens = constraint.matcher(Scope.AFTER_REASONING), words.tokenize(text, True)
    return matcher.try_consume_tokens(tokens) < len(tokens) or not matcher.is_accepting()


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
    "not": {"not": {"type": "string"}},
}


@pytest.mark.parametrize("keyword", ODD)
@pytest.mark.parametrize("strict", [False, True])
def test_an_odd_keyword_is_relaxed_at_its_place(keyword, strict):
    backend = LlguidanceBackend(vocabulary_for("hermes", True), load_format("hermes"))
    (relaxed,) = backend.compile(ConstraintSpec((one(ODD[keyword], strict=strict),))).relaxed
    assert (relaxed.keyword, relaxed.path) == (keyword, "$.v")
    assert refuses("hermes", one(ODD[keyword]), written("hermes", w=1))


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
    backend = LlguidanceBackend(vocabulary_for("hermes", True), load_format("hermes"))
    (defect,) = backend.compile(ConstraintSpec((one(schema),))).defects
    with pytest.raises(RequestError) as refusal:
        backend.compile(ConstraintSpec((one(schema, strict=True),)))
    assert all("'t'" in text and named in text for text in (defect, str(refusal.value)))


@pytest.mark.parametrize("format", ["qwen3-coder", "glm", "gemma4", "lfm2", "minimax-m3"])
def test_an_undeclared_parameter_may_have_any_name(format):
    tool = Tool("t", "", {"type": "object", "additionalProperties": {"type": "string"}})
    text = written(format, **{"Due date": "1", "src/app.py": "2", "og:title": "3"})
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
def test_a_senseless_schema_fails_no_request(schema):
    good = Tool("good")
    words = vocabulary_for("hermes", True)
    guide = guide_for(load_format("hermes"), words, (one(schema), good))
    assert overruled(guide, words, write_calls(load_format("hermes"), [("good", {})])) is None


def test_a_compiled_constraint_is_cached():
    backend = LlguidanceBackend(vocabulary_for("hermes", True), load_format("hermes"))
    assert backend.compile(ConstraintSpec((one({}),))) is backend.compile(
        ConstraintSpec((one({}),))
    )
