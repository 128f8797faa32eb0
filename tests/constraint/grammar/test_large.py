"""Tools whose schemas are lazy, and the bounds on what a grammar may cost."""

import pytest

from proxy.constraint.decoding.gbnf_backend import GbnfBackend
from proxy.constraint.grammar.compiler import Scope
from proxy.constraint.grammar.lark import cause_of
from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FORMATS, tool
from tests.constraint.decoding.test_every_format import backend_for, guide_for, overruled
from tests.scripted import vocabulary_for

MANY = read_tools(
    [
        *(tool(f"t{i}", [f"k{i}"], **{f"k{i}": "integer"}) for i in range(140)),
        tool("odd", tags={"type": "array", "uniqueItems": True}),
    ]
)


def relaxed(*tools):
    backend = backend_for(vocabulary_for("hermes", True), load_format("hermes"))
    return [(r.keyword, r.path) for r in backend.compile(ConstraintSpec(read_tools(tools))).relaxed]


@pytest.mark.parametrize("name", FORMATS)
def test_a_lazy_schema_is_enforced_once_its_tool_is_named(name):
    format, words = load_format(name), vocabulary_for(name, True)

    def accepts(tool, **arguments):
        guide = guide_for(format, words, MANY, required=True, reasoning_budget=0)
        return overruled(guide, words, write_calls(format, [(tool, arguments)])) is None

    assert accepts("t12", k12=1)
    assert accepts("t123", k123=1)
    assert not accepts("t123", k12=1)
    assert not accepts("t123", k123="x")
    assert not accepts("t1234", k1234=1)


def test_no_schema_is_compiled_while_the_grammar_decides_only_on_names(monkeypatch):
    format, words = load_format("hermes"), vocabulary_for("hermes", True)
    constraint, compiled = backend_for(words, format).compile(ConstraintSpec(MANY)), []
    constraint.matcher(Scope.BLOCK)
    monkeypatch.setattr(constraint, "_compile", compiled.append)
    guide = guide_for(format, words, MANY, masking=Masking.NAME)
    assert overruled(guide, words, write_calls(format, [("t7", {"k7": "x"})])) is None
    assert compiled == []


def test_what_is_relaxed_among_many_tools_is_reported():
    assert relaxed(*MANY) == [("uniqueItems", "$.tags")]
    (upstream,) = GbnfBackend(load_format("hermes")).compile(ConstraintSpec(MANY)).relaxed
    assert upstream.keyword == "uniqueItems"


@pytest.mark.parametrize("step", [86_400_000, 1_000_003, 99_991, 12_345.678, 1e9, 10**400])
def test_a_step_with_many_remainders_is_left_to_validation(step):
    schema = {"type": "number", "multipleOf": step, "minimum": 0}
    assert relaxed(tool("t", v=schema)) == [("multipleOf", "$.v")]


def test_a_tools_steps_share_one_allowance():
    steps = {"a": 0.01, "b": 9001, "c": 9001, "d": 9002, "e": 9003, "f": 60}
    schemas = {key: {"type": "number", "multipleOf": step} for key, step in steps.items()}
    assert relaxed(tool("t", **schemas)) == [("multipleOf", "$.e")]


def test_a_panic_is_never_quoted():
    assert cause_of("panic: assertion failed: x\n<backtrace>") == "the grammar is too large"
