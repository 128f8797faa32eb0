"""The guide's decisions on single tokens, where the rule depends on how the text is tokenized."""

import pytest

from proxy.core.tools import read_tools
from proxy.formats import load_format
from tests.common import tool
from tests.constraint.masks import guide_for, lowest_allowed, matcher_for
from tests.scripted import vocabulary_for

TOOLS = read_tools([tool("find", ["q", "n"], q="string", n="integer")])
FORMAT, WORDS = load_format("hermes"), vocabulary_for("hermes", True)
OPEN_STRING = '<tool_call>\n{"name": "find", "arguments": {"q": "tern'


def guide_after(text, **options):
    guide = guide_for(FORMAT, WORDS, TOOLS, **options)
    for token in WORDS.tokenize(text, True):
        guide.accept(token)
    return guide


def test_nothing_in_a_call_is_forced_or_refused_without_a_mask():
    for end in range(len(OPEN_STRING)):
        guide = guide_after(OPEN_STRING[:end])
        assert (guide.forced(), guide.choose(ord("?"), lowest_allowed)) == ([], ord("?"))


def test_the_reasoning_budget_never_cuts_a_character_in_two():
    guide = guide_after("<think>", reasoning_budget=1)
    for byte in "€".encode():
        assert not guide.forced()
        assert guide.choose(byte, lowest_allowed) == byte
        guide.accept(byte)
    assert "".join(map(WORDS.token_text, guide.forced())).endswith("now.</think>")


@pytest.mark.parametrize("refused", [WORDS.tokenize('"}', True)[0], WORDS.eos])
def test_a_string_ends_where_the_model_ended_it_although_its_token_is_refused(refused):
    """The call still lacks `n`. Any other character than a quote would join the string."""
    guide = guide_after(OPEN_STRING, matcher=matcher_for(WORDS, FORMAT, TOOLS[0]))
    assert WORDS.token_text(guide.choose(refused, lowest_allowed)) == '"'
