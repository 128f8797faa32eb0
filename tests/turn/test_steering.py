"""The order of the policy's remedies, from the parser's attempts to steps, with no driver."""

import pytest

from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.core.errors import SchemaNotMetError
from proxy.core.request import Request
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.parsing import Scanner
from proxy.turn.faults import find_fault
from proxy.turn.steering import Steering
from proxy.turn.steps import Finish, Inject, Rewind, Situation
from tests.serving import hermes

FORMAT = load_format("hermes")
SCHEMA = {"properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
TOO_BIG, EXPRESSION = hermes("t", n=9), hermes("t", n=9).replace("9", "3 * 3")


def remedies(text, *, strict=False, choice="auto", guided=True, **situation):
    """The steps for a model that writes `text` each time, until there are none or the turn ends."""
    tools = (Tool("t", "", SCHEMA, strict),)
    steering = Steering(Request(tools=tools, tool_choice=choice), FORMAT, guided)
    scanner = Scanner(FORMAT, tools)
    scanner.feed(text)
    scanner.finish("stop")
    (attempt,) = scanner.attempts
    fault = find_fault(attempt, {"t": tools[0]}, FORMAT, scanner)
    plan, rewinds = steering.first_plan(ConstraintSpec(tools)), ()
    while steps := steering.on_attempt(attempt, fault, Situation(plan, rewinds, **situation)):
        yield steps
        if isinstance(steps[-1], Finish):
            return
        plan, rewinds = steps[0].plan, (*rewinds, steps[0])


def shapes(tries):
    return [tuple(map(type, steps)) for steps in tries]


def test_a_value_that_breaks_a_rule_takes_no_step():
    assert shapes(remedies(TOO_BIG)) == shapes(remedies(TOO_BIG, choice="required")) == []


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_ill_formed_value_goes_back_once_with_a_note(choice):
    ((rewind, note),) = remedies(f"Well.\n{EXPRESSION}", choice=choice)
    assert (rewind.position, rewind.plan.call_next, rewind.plan.masking) == (6, True, Masking.NAME)
    assert "literal" in note.text


def test_only_a_model_whose_framing_was_forced_gets_masked_values_for_a_tool_that_is_not_strict():
    tries = remedies(EXPRESSION, choice="required", forced_tokens=9)
    assert [next(tries)[0].plan.masking for _ in range(2)] == [Masking.KEYS, Masking.VALUES]


def test_a_strict_call_under_auto_never_comes_under_the_mask():
    tries = list(remedies(TOO_BIG, strict=True))
    assert shapes(tries) == [(Rewind, Inject)] * 3 + [(Rewind, Finish)]
    assert [steps[0].plan.no_calls for steps in tries] == [False, True, True, True]
    assert {steps[0].plan.masking for steps in tries} == {Masking.NAME}


def test_a_demanded_strict_call_is_told_then_masked_then_an_error():
    tries = remedies(TOO_BIG, strict=True, choice="required")
    assert [next(tries)[0].plan.masking for _ in range(4)] == [Masking.NAME, *[Masking.VALUES] * 3]
    with pytest.raises(SchemaNotMetError, match="maximum of 5"):
        next(tries)


def test_a_required_key_is_written_for_the_model_or_asked_for_upstream():
    (forced,) = next(remedies(hermes("t")))
    assert hermes("t")[: forced.position] + forced.inserted == hermes("t", n=1).partition(" 1")[0]
    ((rewind, note),) = remedies(hermes("t"), guided=False)
    assert (rewind.position, rewind.plan.masking, "'n' is a required" in note.text) == (
        0,
        Masking.KEYS,
        True,
    )
