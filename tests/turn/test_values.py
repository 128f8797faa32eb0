"""No altered value: what a model wrote is sent as written, or the model is asked again."""

import json
from itertools import product
from random import Random

import pytest

from proxy.cases.case import Case
from proxy.cases.runner import CaseRunner
from proxy.core.events import ToolCall
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.formats.rules import VALUES, Kind, Rule
from proxy.formats.writing import write_call_up_to, write_calls
from proxy.turn.policy.faults import Fault, FaultKind
from tests.common import CASES, FORMATS, cases, exact, is_valid

RUNNER = CaseRunner()
SHAPES = ["hermes", "mistral", "harmony", "qwen3-coder", "glm", "deepseek-dsml", "lfm2", "gemma4"]
SCHEMA_CASES = [json.loads(line) for line in (CASES / "schemas.jsonl").read_text().splitlines()]
each_choice = pytest.mark.parametrize("choice", ["auto", "required"])


def turn(format, parameters, output, second=None, *, choice="auto", strict=False):
    """`output` and `second` are a call's arguments, or the model's text."""
    loaded = load_format(format)
    output, second = (
        write_calls(loaded, [("t", each)]) if isinstance(each, dict) else each
        for each in (output, second)
    )
    case = Case("", loaded, (Tool("t", "", parameters, strict),), output, second_choice=second)
    return RUNNER.run(case, choice)


def sent(result):
    return [call.arguments for call in result.calls]


def kinds(result):
    return [repair.kind for repair in result.repairs]


def having(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def is_right(case):
    result = RUNNER.run(case)
    calls = [{"name": call.name, "arguments": call.arguments} for call in result.calls]
    texts = {"content", "reasoning"} & case.expect.keys()
    return exact(calls) == exact(case.expect["tool_calls"]) and all(
        getattr(result, field).strip() == case.expect[field].strip() for field in texts
    )


@pytest.mark.parametrize(
    "case", [*cases("constrained"), *cases("invented"), *cases("stalls")], ids=lambda case: case.id
)
def test_turn_cases(case):
    assert is_right(case)


@pytest.mark.parametrize("file", ["damaged", "reported"])
def test_what_the_parser_mends_the_constraint_does_not_spoil(file):
    assert [case.id for case in cases(file) if not is_right(case)] == []


@pytest.mark.parametrize("case", SCHEMA_CASES, ids=lambda case: case["id"])
def test_schema_cases(case):
    loose, strict = (
        turn(case["format"], case["parameters"], case["arguments"], strict=each)
        for each in (False, True)
    )
    assert exact(sent(loose)) == exact([case["arguments"]])
    assert ("invalid-call" in kinds(loose)) != case["valid"]
    assert exact(sent(strict)) == exact([case["arguments"]] if case["valid"] else [])
    if case["kind"].startswith("unsatisfiable"):
        assert ("no value can fit" in strict.error, "relaxed-schema" in kinds(loose)) == (
            True,
            True,
        )


BREAKING = having(
    ["n"],
    n={"type": "integer", "maximum": 500},
    part={"type": "integer"},
    path={"type": "string", "maxLength": 4},
    stage={"enum": ["prod"]},
    guests={"type": "array", "items": {"type": "string"}, "maxItems": 1},
) | {"additionalProperties": False}
BROKEN = {
    "n": 2500,
    "part": 12.75,
    "path": "/a/b/c",
    "stage": "prod-2",
    "guests": ["a", "b"],
    "dry": True,
}


@each_choice
@pytest.mark.parametrize("format", FORMATS)
def test_values_that_break_their_schema_are_sent_as_written(format, choice):
    result = turn(format, BREAKING, BROKEN, choice=choice)
    assert (exact(sent(result)), kinds(result)) == (exact([BROKEN]), ["invalid-call"])


@each_choice
@pytest.mark.parametrize("format", FORMATS)
def test_an_expression_is_written_again_and_never_cut(format, choice):
    schema, good = having(["x"], x={"type": "number"}), {"x": 6.25}
    bad = write_calls(load_format(format), [("t", good)]).replace("6.25", "2 * math.pi")
    assert sent(turn(format, schema, bad, good, choice=choice)) == [good]
    stubborn = turn(format, schema, bad, choice=choice)
    assert sent(stubborn) == [{"x": "2 * math.pi"}] or "2 * math.pi" in stubborn.content
    assert sent(stubborn) in ([], [{"x": "2 * math.pi"}])


def escapes_quotes(name):
    return not load_format(name).kinds(Rule("call")) & {*VALUES, Kind.QUOTED_ARGUMENTS}


@pytest.mark.parametrize("format", [*filter(escapes_quotes, FORMATS)])
@pytest.mark.parametrize(
    "text", ['a["b"]', 'x.split(",")', 's = "}" + t', 'f(")")', 'say "" twice', 're("]x")']
)
def test_a_string_is_never_ended_at_an_inner_quote(format, text):
    schema, good = having(["text"], text={"type": "string"}), {"text": text}
    bad = write_calls(load_format(format), [("t", good)]).replace('\\"', '"')
    assert sent(turn(format, schema, bad, good)) == [good]
    assert sent(turn(format, schema, bad)) == []


@pytest.mark.parametrize("format", [*SHAPES, "minimax-m3"])
@pytest.mark.parametrize("strict", [False, True])
def test_lossless_conversions_come_first(format, strict):
    unit = {"type": "string", "enum": ["Celsius", "Kelvin"]}
    schema = having(
        unit=unit,
        units={"type": "array", "items": unit},
        n={"type": "integer"},
        pages={"type": "integer"},
        layout=unit,
        at=having(x={"type": "integer"}, y={"type": "integer"}),
    )
    written = {"unit": "CELSIUS", "units": ["kelvin"], "n": "4", "pages": None, "layout": ""}
    result = turn(format, schema, written | {"at": {"x": None, "y": 1}}, strict=strict)
    assert sent(result) == [{"unit": "Celsius", "units": ["Kelvin"], "n": 4, "at": {"y": 1}}]
    assert {"wrong-case-value", "unset-optional"} <= set(kinds(result)) - {"regenerated"}


def test_what_is_required_or_allowed_or_ambiguous_is_left_as_written():
    schema = having(["a"], a={"type": "integer"}, b={"type": "string"}, c={"enum": ["ab", "AB"]})
    written = {"a": None, "b": "", "c": "Ab"}
    assert sent(turn("hermes", schema, written)) == [written]


@pytest.mark.parametrize("format", SHAPES)
def test_a_key_with_two_values_is_retried_and_with_one_counts_once(format):
    schema = having(a={"type": "integer"})

    def twice(second):
        return write_calls(load_format(format), [("t", {"a": 1, "zzz": second})]).replace(
            "zzz", "a"
        )

    same = turn(format, schema, twice(1))
    assert (same.calls[0].arguments_json, kinds(same)) == ('{"a": 1}', ["repeated-key"])
    assert sent(turn(format, schema, twice(2), {"a": 2})) == [{"a": 2}]
    assert sent(turn(format, schema, twice(2))) == []


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("given", [{}, {"n": 2500}])
def test_the_model_is_asked_for_a_missing_key(format, given):
    schema = having(["q"], n={"type": "integer", "maximum": 500}, q={"type": "string"})
    result = turn(format, schema, given, given | {"q": "tern"})
    assert sent(result) == [given | {"q": "tern"}]
    assert kinds(result).count("regenerated") == 1


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_is_written_again_with_the_digits_of_its_numbers(format):
    loaded, call = load_format(format), ToolCall("t", '{"n": 1.50, "all": [1e3, 1.50, 7]}')
    whole = write_calls(loaded, [("t", {"n": 4321, "all": [8765, 4321, 7], "q": "VALUE"})])
    wanted = whole.replace("4321", "1.50").replace("8765", "1e3").partition("VALUE")[0]
    assert write_call_up_to(loaded, call, "q", is_string=True) == wanted.rstrip(" ")


@pytest.mark.parametrize(("later", "is_same"), [("1.50", True), ("1.5", False), ('"1.50"', False)])
def test_the_check_at_the_exit_compares_digits(later, is_same):
    first = Fault(FaultKind.INVALID, "", name="t", call=ToolCall("t", '{"n": 1.50}'))
    assert first.is_start_of(ToolCall("t", f'{{"n": {later}, "ok": true}}')) == is_same


@pytest.mark.parametrize("format", ["qwen3-coder", "glm", "minimax-m3"])
def test_a_tag_value_takes_its_type_from_its_branch_even_in_an_invalid_call(format):
    branches = [
        having(["mode"], mode={"const": "size"}, to={"type": "integer"}),
        having(["mode"], mode={"const": "label"}, to={"type": "string", "maxLength": 4}),
    ]
    for written in (
        {"to": "1987", "mode": "label"},
        {"to": "19870", "mode": "label"},
        {"to": 7, "mode": "size"},
    ):
        assert exact(sent(turn(format, {"oneOf": branches}, written))) == exact([written])


@pytest.mark.parametrize("format", FORMATS)
def test_an_undeclared_key_keeps_its_name_and_takes_its_type_from_its_pattern(format):
    schema = {"patternProperties": {"^og:": {"type": "string"}}, "additionalProperties": True}
    written = {"Due date": "Friday", "src/app.py": 2, "og:id": "17", "a:b": {"x:y": 1}}
    result = turn(format, schema, written, strict=True)
    assert (exact(sent(result)), "regenerated" in kinds(result)) == (exact([written]), False)


@pytest.mark.parametrize("first", [1, 9], ids=["valid", "too large"])
@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"llama3-json"}))
def test_a_later_call_keeps_its_undeclared_name_whatever_the_first_ones_values(format, first):
    schema, loaded = having(["n"], n={"type": "integer", "maximum": 5}), load_format(format)
    output = write_calls(loaded, [("pay", {"n": first}), ("xread", {"n": 77})])
    result = RUNNER.run(
        Case("", loaded, (Tool("pay", "", schema), Tool("read", "", schema)), output)
    )
    calls = [(call.name, call.arguments) for call in result.calls]
    assert (calls, result.content) == ([("pay", {"n": first}), ("xread", {"n": 77})], "")


def opener_of(format):
    loaded = load_format(format)
    call = write_calls(loaded, [("t", {})]).lstrip()
    return max(filter(call.startswith, loaded.tags), key=len, default="")


@pytest.mark.parametrize("words", ["17 degrees, fog", "It is 17 (roughly).", "Done."])
@pytest.mark.parametrize("format", list(filter(opener_of, FORMATS)))
def test_an_answer_after_a_calls_opener_is_not_made_into_a_call(format, words):
    tools = (Tool("pay", "", having()), Tool("read", "", having()))
    result = RUNNER.run(Case("", load_format(format), tools, f"{opener_of(format)}\n{words}"))
    assert (result.calls, words in result.content) == ([], True)


def test_a_model_that_put_words_in_a_calls_tags_may_answer_or_call():
    marked = "<tool_call>\n17 degrees, fog</tool_call>"
    answered = turn("hermes", having(), marked, "17 degrees, fog")
    assert (answered.content, kinds(answered)) == ("17 degrees, fog", ["regenerated"])
    assert sent(turn("hermes", having(), marked, {"n": 1})) == [{"n": 1}]


@pytest.mark.parametrize(
    ("body", "choice"), [("call t now", "auto"), ("name: t", "auto"), ("17 degrees", "required")]
)
def test_words_in_a_calls_tags_lead_to_a_call_only_if_the_model_then_writes_one(body, choice):
    text = f"<tool_call>\n{body}</tool_call>"
    assert sent(turn("hermes", having(), text, {}, choice=choice)) == [{}]
    assert sent(turn("hermes", having(), text)) == []


@pytest.mark.parametrize("reader", ["user", "assistant"])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to={}",
        " to={}<|channel|>final",
        " to={}",
        "<|channel|>commentary to={}<|channel|>final",
    ],
)
def test_a_harmony_message_to_a_reader_is_no_call(reader, header):
    result = turn("harmony", having(), f"{header.format(reader)}<|message|>Leave at eleven.")
    assert (result.content, result.calls, result.repairs) == ("Leave at eleven.", [], [])


SCALAR_SCHEMAS = [
    {"type": "integer", "minimum": 10, "maximum": 500},
    {"type": "number", "multipleOf": 5},
    {"type": "string"},
    {"type": "string", "maxLength": 4},
    {"type": "string", "minLength": 8},
    {"type": "string", "pattern": "^w[a-c]+w$"},
    {"type": "string", "format": "date"},
    {"enum": ["w", "waw", 20]},
    {"type": ["boolean", "null"]},
    {"anyOf": [{"type": "string", "format": "email"}, {"type": "integer"}]},
]


def random_pair(random, depth=0):
    """A schema, and a value that mostly has its shape, and often breaks one of its rules."""
    shape = random.choice(["scalar"] * 3 + ["array", "object"] * (depth < 2))
    if shape != "scalar":
        pairs = [random_pair(random, depth + 1) for _ in range(random.randint(1, 3))]
        if shape == "object":
            return having(k=pairs[0][0]), {"k": pairs[0][1]}
        return {"type": "array", "items": pairs[0][0], "maxItems": 2}, [v for _, v in pairs]
    schema, number = random.choice(SCALAR_SCHEMAS), random.randint(-100, 3000)
    word = "w" + "".join(random.choices("abcabcXY9 -_./é", k=random.randint(1, 9))) + "w"
    values = [word, "waw", "2027-02-30", "2027-02-28", "a@b", number, number + 0.25, 20, True]
    fitting = [value for value in values if is_valid(schema, value)]
    return schema, random.choice(random.choice([fitting or values, values]))


def is_as_written(got, written):
    """A string where the model wrote a literal is that literal's text: the conversion of policy."""
    if isinstance(got, str) and not isinstance(written, str):
        return got in (json.dumps(written, ensure_ascii=False), repr(written))
    if isinstance(got, dict) and isinstance(written, dict):
        return got.keys() == written.keys() and all(is_as_written(got[k], written[k]) for k in got)
    if isinstance(got, list) and isinstance(written, list):
        return len(got) == len(written) and all(map(is_as_written, got, written))
    return exact(got) == exact(written)


@pytest.mark.parametrize("format", FORMATS)
def test_every_scalar_that_is_sent_is_one_that_the_model_wrote(format):
    random = Random(format)
    for strict, choice in [*product([False, True], ["auto", "required"])] * 3:
        (first, a), (second, b) = random_pair(random), random_pair(random)
        schema, written = having(["a"], a=first, b=second), {"a": a, "b": b}
        result = turn(format, schema, written, strict=strict, choice=choice)
        seen = (schema, written, strict, choice, result.calls, result.repairs[:5])
        valid = [is_valid(schema, arguments) for arguments in sent(result)]
        if not strict or is_valid(schema, written):
            assert valid == ["invalid-call" not in kinds(result)], seen
        assert all(valid) or not strict, seen
        if "overruled" in kinds(result):
            assert (strict, choice, is_valid(schema, written)) == (True, "required", False), seen
        else:
            assert all(is_as_written(arguments, written) for arguments in sent(result)), seen
