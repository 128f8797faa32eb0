"""One meaning for a schema, whatever its draft, and validation that always ends."""

import datetime
import ipaddress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.core.schema import Schema
from proxy.core.schema.defects import defects
from proxy.core.schema.outline import Outline
from tests.common import is_valid

DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": "string", "enum": ["a"], "nullable": True}, None, "b"),
        ({"minimum": 5, "exclusiveMinimum": True}, 6, 5),
        ({"minimum": 5, "exclusiveMinimum": False}, 5, 4),
        ({"properties": {"a": {"type": "int"}, "b": {"maximum": 1}}}, {"a": 1}, {"a": 1, "b": 2}),
        ({"type": "any", "required": True, "maxLength": 1, "minimum": "x"}, "a", "ab"),
        ({"maxProperties": 0}, {}, {"a": 1}),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}, {"b": 1}),
        (DRAFT_7 | {"$ref": "#/definitions/s", "maxLength": 1, "definitions": {"s": {"type": "string"}}}, "ab", 1),
        ({"$ref": "#/$defs/s", "maxLength": 1, "$defs": {"s": {"type": "string"}}}, "a", "ab"),
        (DRAFT_7 | {"items": [{"type": "string"}, {"$ref": "#/items/0"}], "additionalItems": False}, ["a", "b"], ["a", 1]),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"$ref": "#n", "$defs": {"x": {"$anchor": "n", "type": "null"}}}, None, 1),
        ({"properties": {"next": {"$ref": "#"}}, "type": "object"}, {"next": {}}, {"next": 1}),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"pattern": r"^\p{L}+$"}, "é", "1"),
        ({"patternProperties": {"^n": {"type": "integer"}}, "additionalProperties": False}, {"n.": 1}, {"m": 1}),
        ({"properties": {"patternProperties": {"type": "integer"}}}, {"patternProperties": 1}, {"patternProperties": ""}),
        ({"format": "duration"}, "P1DT2H", "1 day"),
        ({"format": "hostname"}, "a-b.example", "a_b"),
    ],
)  # fmt: skip
def test_meaning(schema, valid, invalid):
    parsed = Schema(schema)
    assert (parsed.violation(valid), bool(parsed.violation(invalid))) == (None, True)
    assert defects(parsed) == []


INTEGER = {"type": "integer"}


@pytest.mark.parametrize(
    ("reference", "rest"),
    [
        ("#/$defs/a~1b~0c", {"$defs": {"a/b~c": INTEGER}}),
        ("#/$defs/a%20b%25", {"$defs": {"a b%": INTEGER}}),
        ("#/$defs/", {"$defs": {"": INTEGER}}),
        ("#/$defs/a/anyOf/1", {"$defs": {"a": {"anyOf": [{"type": "null"}, INTEGER]}}}),
        ("#/$defs/1", {"$defs": {"0": {"type": "null"}, "1": {"$ref": "#/x/0"}}, "x": [INTEGER]}),
        ("#n", {"$defs": {"a": INTEGER | {"$anchor": "n"}}}),
        ("#n", DRAFT_7 | {"definitions": {"a": INTEGER | {"$id": "#n"}}}),
        ("urn:birds:count", {"$defs": {"a": INTEGER | {"$id": "urn:birds:count"}}}),
    ],
)
def test_every_reader_of_a_schema_follows_a_reference_to_the_same_place(reference, rest):
    schema = {"properties": {"n": {"$ref": reference}}} | rest
    parsed = Schema(schema)
    assert parsed.member("n").types == {"integer"}
    assert [bool(parsed.violations({"n": value})) for value in (1, "a")] == [False, True]
    assert Outline(schema).root["properties"]["n"] == {"type": ["integer"]}


@pytest.mark.parametrize("reference", ["#/$defs/missing", "#missing", "urn:birds:other", "FILE"])
def test_a_reference_to_nowhere_or_to_another_document_is_a_defect(tmp_path, reference):
    (file := tmp_path / "other.json").write_text('{"type": "integer"}')
    parsed = Schema({"properties": {"n": {"$ref": reference.replace("FILE", file.as_uri())}}})
    assert parsed.violations({"n": "a"}) == []
    assert defects(parsed) == ["the keyword '$ref' at $.n cannot be validated"]


def test_a_union_names_the_rule_of_the_closest_branch():
    schema = Schema({"anyOf": [{"type": "null"}, {"type": "string", "maxLength": 2}]})
    assert schema.violation("abc") == "$: 'abc' is too long (maxLength is 2)"


def test_every_day_of_a_leap_cycle_and_no_other():
    date = Schema({"format": "date"})
    for year in (0, 1900, 2000, 2027, 2028):
        for month, day in ((m, d) for m in range(14) for d in (0, 1, 28, 29, 30, 31, 32)):
            text = f"{year:04}-{month:02}-{day:02}"
            assert (not date.violations(text)) == is_valid({"format": "date"}, text), text


SAMPLES = {
    "date-time": st.datetimes(timezones=st.just(datetime.UTC)).map(datetime.datetime.isoformat),
    "ipv4": st.ip_addresses(v=4).map(str),
    "ipv6": st.lists(st.sampled_from([0, 0, 1, 0xFE80]), min_size=8, max_size=8).map(
        lambda groups: str(ipaddress.IPv6Address(":".join(f"{g:x}" for g in groups)))
    ),
    "uri": st.sampled_from(
        ["https://u@a.b:80/c%20d?e=f#g", "mailto:a@b", "file:///a", "x://[::1]/"]
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_format_means_what_it_does_to_jsonschema(name, data):
    text = data.draw(SAMPLES[name])
    at = data.draw(st.integers(0, len(text)))
    changed = text[:at] + data.draw(st.text("09:./ %#", max_size=2)) + text[at + 1 :]
    for each in (text, changed):
        assert (not Schema({"format": name}).violations(each)) == is_valid({"format": name}, each)


EVIL = "a" * 60 + "b"
DOUBLING = {str(n): {"anyOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {
    "60": False
}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^(a+)+$"}, EVIL),
        ({"items": {"pattern": "^(a|a)+$"}}, [EVIL] * 1000),
        ({"patternProperties": {"^(a|a)+$": {}}, "unevaluatedProperties": False}, {EVIL: 1}),
        ({"$ref": "#/$defs/0", "$defs": DOUBLING}, 1),
        ({"$ref": "#"}, 1),
    ],
    ids=["nested", "many", "keys", "references", "cycle"],
)
def test_validation_that_would_take_for_ever_ends_and_counts_as_a_failure(schema, value):
    assert Schema(schema).violations(value)


def test_a_pattern_that_would_take_gigabytes_to_compile_is_reported():
    (defect,) = defects(Schema({"pattern": "((a{999}){999}){999}"}))
    assert "'pattern'" in defect
