"""The ladders of the policy, from the parser's attempts to steps, with no driver."""

import pytest

from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.core.errors import SchemaNotMetError
from proxy.core.request import Request
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.parsing import Scanner
from proxy.turn.faults import find_fault
from proxy.turn.steering import Situation, Steering
from proxy.turn.steps import Finish, Inject, Rewind
from tests.serving import hermes

FORMAT = load_format("hermes")
SCHEMA = {"properties": {"n": {"type": "integer", "maximum": 5}}, "required": ["n"]}
TOO_BIG, EXPRESSION = hermes("t", n=9), hermes("t", n=9).replace("9", "3 * 3")


def ladder(text, *, strict=False, choice="auto", guided=True, **situation):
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


def shapes(rungs):
    return [tuple(map(type, steps)) for steps in rungs]


def test_a_value_that_breaks_a_rule_takes_no_step():
    assert shapes(ladder(TOO_BIG)) == shapes(ladder(TOO_BIG, choice="required")) == []


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_an_ill_formed_value_goes_back_once_with_a_note(choice):
    ((back, note),) = ladder(f"Well.\n{EXPRESSION}", choice=choice)
    assert (back.position, back.plan.call_next, back.plan.masking) == (6, True, Masking.NAME)
    assert "literal" in note.text


def test_only_a_model_that_had_to_be_led_gets_the_mask_for_a_tool_that_is_not_strict():
    rungs = ladder(EXPRESSION, choice="required", forced_tokens=9)
    assert [next(rungs)[0].plan.masking for _ in range(2)] == [Masking.KEYS, Masking.VALUES]


def test_a_strict_call_under_auto_never_comes_under_the_mask():
    rungs = list(ladder(TOO_BIG, strict=True))
    assert shapes(rungs) == [(Rewind, Inject)] * 3 + [(Rewind, Finish)]
    assert [steps[0].plan.no_calls for steps in rungs] == [False, True, True, True]
    assert {steps[0].plan.masking for steps in rungs} == {Masking.NAME}


def test_a_demanded_strict_call_is_told_then_masked_then_an_error():
    rungs = ladder(TOO_BIG, strict=True, choice="required")
    assert [next(rungs)[0].plan.masking for _ in range(4)] == [Masking.NAME, *[Masking.VALUES] * 3]
    with pytest.raises(SchemaNotMetError, match="maximum of 5"):
        next(rungs)


def test_a_required_key_is_written_for_the_model_or_asked_for_upstream():
    (forced,) = next(ladder(hermes("t")))
    assert hermes("t")[: forced.position] + forced.inserted == hermes("t", n=1).partition(" 1")[0]
    ((back, note),) = ladder(hermes("t"), guided=False)
    assert (back.position, back.plan.masking, "'n' is a required" in note.text) == (
        0,
        Masking.KEYS,
        True,
    )
