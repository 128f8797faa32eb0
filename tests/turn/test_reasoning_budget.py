"""Reasoning that is cut at its budget, and what the model writes after that."""

import pytest

from proxy.constraint.guide import BUDGET_SENTENCE
from proxy.core.tools import read_tools
from tests.common import FIND
from tests.serving import Served, hermes
from tests.turn.scripted_turn import run

CUT = f"xxxxx\n\n{BUDGET_SENTENCE}"
CALL = hermes(q="tern")
in_process_or_not = pytest.mark.parametrize("upstream", [False, True])


def after_cut(rest, *, upstream, start="<think>"):
    return run(
        f"{start}xxxxx{rest}", upstream=upstream, tools=read_tools([FIND]), reasoning_budget=5
    )


@in_process_or_not
def test_the_reasoning_ends_with_a_sentence_and_the_cut_is_reported(upstream):
    result = after_cut(f"Yes.\n{CALL}", upstream=upstream)
    assert (result.reasoning, result.content) == (CUT, "Yes.")
    assert (result.calls, result.kinds[-1]) == ([("find_bird", {"q": "tern"})], "reasoning-cut")


@in_process_or_not
@pytest.mark.parametrize("closer", ["</think>", "\n</think>\n\n", " </think>\n"])
def test_what_precedes_the_models_own_closer_is_reasoning(upstream, closer):
    thought = f"Or:\n{CALL}\nNo, that is wrong."
    result = after_cut(f"{thought}{closer}A tern.", upstream=upstream)
    assert (result.calls, result.content) == ([], "A tern.")
    assert result.reasoning.strip() == CUT + thought
    usage = result.finished.usage
    assert len(CUT + thought) <= usage.reasoning_tokens < usage.completion_tokens


def test_a_closer_in_a_value_or_in_quotes_changes_nothing():
    result = after_cut(f'Use "</think>".{hermes(q="</think>")}', upstream=False)
    assert (result.content, result.calls) == ('Use "</think>".', [("find_bird", {"q": "</think>"})])


def test_reasoning_that_began_on_a_new_line_is_closed_on_one_and_outside_its_code():
    served = Served("<think>\n```\n" + "x" * 99, reasoning_budget=9)
    served.chat(tools=[], max_tokens=90)
    text = "".join(span["text"] for span in served.get("/inspector/requests/1").json()["spans"])
    assert text.startswith(f"<think>\n```\nxxxx\n```\n\n{BUDGET_SENTENCE}\n</think>")


def test_a_budget_of_zero_leaves_the_reasoning_empty():
    result = run("<think>Yes.", reasoning_budget=0)
    assert (result.reasoning, result.content, result.repairs) == ("", "Yes.", [])


def test_a_rewind_lowers_the_count_of_reasoning_tokens():
    draft = hermes(n=1, note="x" * 200)
    result = run(f"<think>Hm.{draft}", f"<think>Hm.</think>{CALL}", tools=read_tools([FIND]))
    assert (len(result.calls), result.finished.usage.reasoning_tokens) == (1, len("Hm."))
