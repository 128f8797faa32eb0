"""A custom tool's own grammar: what it means, and what is refused."""

import itertools
import math

import pytest

from proxy.constraint.grammar import custom_checks
from proxy.constraint.grammar.custom_checks import check_grammars, violations
from proxy.core.errors import RequestError
from proxy.core.tools import Tool

WORDS = ["".join(letters) for letters in itertools.product("abcdefghi", repeat=4)]


@pytest.fixture
def no_trial_deadline(monkeypatch):
    """A slow machine must not get a sound grammar refused."""
    monkeypatch.setattr(custom_checks, "_TRIAL_SECONDS", math.inf)


def custom(definition, syntax="lark"):
    return Tool("edit", grammar=(syntax, definition))


def chain(step, count):
    return "start: A0\n" + "".join(step.format(i, i + 1) for i in range(count)) + f'A{count}: "c"'


@pytest.mark.usefixtures("no_trial_deadline")
@pytest.mark.parametrize(
    ("tool", "fitting", "other"),
    [
        (custom('?start: a\n!a.2: "a"i ["b"] // note\n  # note\n  | "c"+ -> x'), "Ab", "ac"),
        (custom('start: A~2..3\nA: /a|b/\n%ignore " "'), " a b", "a"),
        (custom("%import common (INT, WS)\n%ignore WS\nstart: INT INT"), "12 3", "1"),
        (custom('%import common.INT -> N\nstart: N \\\n "a".."c"'), "1b", "1d"),
        (custom('start: "a"\n%extend start: "#//"'), "#//", "b"),
        (custom('start: "a"\r\n%override start: "\\"\\n"\r\n'), '"\n', "a"),
        (custom('start: "ab" | "abc" | "a" | | "ab"'), "abc", "ac"),
        (custom("start: " + " | ".join(f'"{word}"' for word in WORDS)), "hide", "hid"),
        (custom("|".join(word * 3 for word in WORDS), "regex"), "hide" * 3, "hide"),
        (custom(chain("A{0}: A{1} A{1} | A{1}\n", 12)), "ccc", "cd"),
        (custom(r"(?i)a{,2}(?:b|\d)+?$", "regex"), "AaB1", "aaab"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_is_checked_against_the_grammar(tool, fitting, other):
    check_grammars([tool])
    assert violations(tool, {"input": fitting}) == []
    assert "leaves the tool's grammar" in violations(tool, {"input": other})[0].message


@pytest.mark.parametrize(
    ("tool", "cause"),
    [
        (custom(chain('A{0}: "a" A{1} | "b"\n', 2000)), "too long a chain"),
        (custom("start: " + "(" * 999 + '"a"' + ")" * 999), "nested more than 50 deep"),
        (custom("(" * 999 + "a" + ")" * 999, "regex"), "nested more than 50 deep"),
        (custom("".join(f"[a{chr(0x4E00 + i)}]" for i in range(3000)), "regex"), "too many"),
        (custom("a?" * 12_000, "regex"), "too ambiguous"),
        (custom("a{99999999999}", "regex"), "counts"),
        (custom("[" * 99_000, "regex"), "never closed"),
        (custom('start: "a"\nstart: "b"'), "start is defined twice"),
        (custom('start: "ab".."c"'), "malformed"),
        (custom('start: "a"\nb: ("c"'), "line 2 has an unexpected end"),
        (custom('start: x{"a"}'), "templates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_costly_or_malformed_grammar_is_refused_with_its_cause(tool, cause):
    with pytest.raises(RequestError, match=f"tool 'edit': its grammar .*{cause}"):
        check_grammars([tool])


@pytest.mark.usefixtures("no_trial_deadline")
def test_terminals_that_double_are_not_written_out():
    tool = custom(chain("A{0}: A{1} A{1}\n", 60).replace("start: A0", 'start: "x" | A0'))
    assert violations(tool, {"input": "x"}) == []


@pytest.mark.usefixtures("no_trial_deadline")
def test_what_runs_out_of_time_is_not_taken_as_valid(monkeypatch):
    tool = custom('start: start start | "a"')
    monkeypatch.setattr(custom_checks, "_MAX_SECONDS", -1)
    assert "takes too long" in violations(tool, {"input": "aaa"})[0].message
    with pytest.raises(RequestError, match="together take too long"):
        check_grammars([tool])


def test_a_grammar_that_runs_out_of_time_in_its_trial_is_refused(monkeypatch):
    monkeypatch.setattr(custom_checks, "_TRIAL_SECONDS", -1)
    with pytest.raises(RequestError, match="to be matched quickly"):
        check_grammars([custom("slow+", "regex")])
