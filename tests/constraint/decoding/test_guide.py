"""The guide's decisions on single tokens, where the rule depends on how the text is tokenized."""

import pytest

from proxy.constraint.decoding.plan import Plan, TurnPrefix
from proxy.constraint.grammar.spec import ConstraintSpec, Masking
from proxy.core.request import AnswerSchema
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.parsing import Scanner
from tests.common import tool
from tests.constraint.decoding.test_every_format import backend_for
from tests.scripted import vocabulary_for

TOOLS = read_tools([tool("find", ["q", "n"], q="string", n="integer")])


def guide_after(text, plan, format="hermes"):
    words, loaded, spec = vocabulary_for(format, True), load_format(format), plan.spec

    def new_scanner():
        return Scanner(loaded, spec.tools, answer_is_data=bool(spec.answer))

    guide = backend_for(words, loaded).for_generation(plan, new_scanner, TurnPrefix([], ""))
    for token in words.tokenize(text, True):
        guide.accept(token)
    return guide, words


def lowest_allowed(mask):
    return int(mask.argmax())


def text_of(words, tokens):
    return "".join(map(words.token_text, tokens))


@pytest.mark.parametrize(("text", "forced"), [('{"u', "nit"), ('{"unit": "m', "")])
def test_an_answers_key_is_forced_but_its_value_is_left_to_the_model(text, forced):
    """A model that means "miles" must get to write its "i", or nobody learns that it was overruled."""
    unit = {"unit": {"enum": ["metres"]}}
    schema = AnswerSchema({"type": "object", "properties": unit, "additionalProperties": False})
    guide, words = guide_after(text, Plan(ConstraintSpec((), schema), required=True))
    assert text_of(words, guide.forced()) == forced


def test_the_reasoning_budget_never_cuts_a_character_in_two():
    guide, words = guide_after("<think>", Plan(ConstraintSpec(TOOLS), reasoning_budget=1))
    for byte in "€".encode():
        assert not guide.forced()
        assert guide.choose(byte, lowest_allowed) == (byte, None)
        guide.accept(byte)
    assert text_of(words, guide.forced()).strip() == "</think>"


def test_the_model_may_stop_after_a_whole_call_in_a_block_that_it_has_not_closed():
    text = '<|tool_call_start|>[find(q="a", n=1)'
    plan = Plan(ConstraintSpec(TOOLS, single=True), required=True, masking=Masking.VALUES)
    guide, words = guide_after(text, plan, "lfm2")
    assert guide.choose(words.eos, lowest_allowed) == (words.eos, None)


def test_a_string_ends_where_the_model_ended_it_although_the_rest_of_its_token_is_refused():
    """`"}` would end the call without `n`. Any other character than a quote would join the string."""
    text = '<tool_call>\n{"name": "find", "arguments": {"q": "tern'
    guide, words = guide_after(text, Plan(ConstraintSpec(TOOLS), masking=Masking.VALUES))
    (refused,) = words.tokenize('"}', True)
    chosen, _ = guide.choose(refused, lowest_allowed)
    assert words.token_text(chosen) == '"'
