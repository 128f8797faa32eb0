"""In front of a vLLM with a reasoning parser, which applies a grammar only after the reasoning."""

import pytest

from tests.common import FIND
from tests.constraint.grammar import test_gbnf
from tests.drivers.upstream.mock_upstream import STALL, MockUpstream, grammar_of
from tests.drivers.upstream.test_upstream import ASK, CALL, arguments_of, in_front_of
from tests.serving import HELLO, eventually, hermes

accepts = test_gbnf.accepts
REQUIRED = ASK | {"tool_choice": "required"}
EMPTY = "<think>\n\n</think>"
each_parser = pytest.mark.parametrize("parser", [None, "waits", "opened"])


def vllm(parser, *scripts, prompt_end=""):
    mock = MockUpstream("vllm", *scripts, reasoning_parser=parser)
    mock.template += "{# <think> #}{% if add_generation_prompt %}" + prompt_end + "{% endif %}"
    return mock


def turns(mock):
    """What each request's prompt held of the model's turn."""
    return [mock.spelled(body["prompt"]).rpartition("assistant\n")[2] for body in mock.bodies]


@each_parser
@pytest.mark.parametrize(
    ("prompt_end", "thought", "reasoning"),
    [
        ("", ["\n", "<think>", "Hm.", "</think>"], "Hm."),
        ("<think>\n", ["Hm.", "</think>"], "Hm."),
        (EMPTY + "\n\n", [], ""),
    ],
)
def test_the_grammar_fits_what_it_is_applied_to(accepts, parser, prompt_end, thought, reasoning):
    mock = vllm(parser, [*thought, "\n\n", CALL], prompt_end=prompt_end)
    with in_front_of(mock) as client:
        answer = client.ask(REQUIRED)
    assert (answer.reasoning or "", arguments_of(answer)) == (reasoning, ['{"q": "tern"}'])
    assert turns(mock) == [prompt_end]
    grammar, governed = grammar_of(mock.bodies[0]), mock.governed[0]
    assert governed.endswith(CALL)
    assert accepts(grammar, governed)
    assert not accepts(grammar, governed.replace(CALL, "No."))


@pytest.mark.parametrize("free", [["No", STALL], ["<th", "e", STALL], [*" " * 9, STALL], []])
def test_a_model_that_does_not_reason_starts_again_under_the_grammar(accepts, free):
    mock = vllm("waits", free, ['{"q": ', '"tern"}'])
    wanted = {"type": "json_schema", "json_schema": {"schema": FIND["function"]["parameters"]}}
    with in_front_of(mock) as client:
        answer = client.ask({"messages": HELLO, "response_format": wanted})
        eventually(lambda: not mock.running)
    assert answer.message == {"role": "assistant", "content": '{"q": "tern"}'}
    assert (turns(mock), mock.governed) == (["", EMPTY], ["", '{"q": "tern"}'])
    assert accepts(grammar_of(mock.bodies[1]), mock.governed[1])
    assert (answer.usage["prompt_tokens"], answer.cached) == (len(mock.bodies[1]["prompt"]), 5)


@each_parser
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
def test_a_call_that_is_written_again_is_under_its_grammar(accepts, parser, thought):
    mock = vllm(parser, [thought, "Well.\n", hermes(n=1)], [CALL])
    with in_front_of(mock) as client:
        answer = client.ask(ASK)
    assert (answer.text, arguments_of(answer)) == ("Well.", ['{"q": "tern"}'])
    assert mock.governed == ["", CALL]
    assert accepts(grammar_of(mock.bodies[1]), CALL)
    assert turns(mock)[1].startswith(EMPTY + "Well.") == bool(parser and not thought)


def test_with_no_budget_for_reasoning_one_request_is_enough():
    mock = vllm("waits", [CALL])
    with in_front_of(mock) as client:
        assert arguments_of(client.ask(REQUIRED | {"reasoning_budget": 0})) == ['{"q": "tern"}']
    assert (turns(mock), mock.governed) == ([EMPTY], [CALL])


def test_the_next_prompt_continues_the_one_that_the_upstream_has_cached():
    mock = vllm("waits", [CALL], [CALL], ["Found."])
    with in_front_of(mock) as client:
        first = client.ask(REQUIRED)
        result = {"role": "tool", "tool_call_id": first.calls[0]["id"], "content": "a tern"}
        assert client.ask(ASK | {"messages": [*HELLO, first.message, result]}).text == "Found."
    cached, following = (mock.spelled(body["prompt"]) for body in mock.bodies[1:])
    assert following.startswith(cached + CALL)
