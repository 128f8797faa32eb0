"""Each kind of damage, done to a call in every format."""

import pytest

from proxy.formats import load_format
from proxy.formats.rules import is_tag
from proxy.formats.writing import write_calls
from tests.common import FIND, FORMATS, parse

CALL = ("find_bird", {"q": ' a "tern" <b> ', "n": 2})
UNMARKED = ("llama3-json", "pythonic", "xlam")
PROSE_MARKED = ("command-r-plus", "firefunction", "functionary-v3.2")
MARKED = [name for name in FORMATS if name not in UNMARKED]
TAGGED = [name for name in MARKED if name not in PROSE_MARKED]
THINKING = [name for name in FORMATS if load_format(name).reasoning.openers]


def written(format, *calls):
    return write_calls(load_format(format), calls or [CALL])


def last_closer(format, text):
    closers = load_format(format).automaton.closers
    return max((closer for closer in closers if text.endswith(closer)), key=len, default="")


def wrapper(format):
    text, openers = written(format).strip(), load_format(format).automaton.outer_openers
    return max(filter(text.startswith, openers), default=""), last_closer(format, text)


WRAPPED = [name for name in TAGGED if all(wrapper(name))]


@pytest.mark.parametrize("format", FORMATS)
def test_what_is_written_reads_back(format):
    calls = [CALL, ("now", {}), ("find_bird", {"q": "007"})]
    assert parse(format, written(format, *calls)) == {
        "content": "",
        "reasoning": "",
        "calls": calls,
        "repairs": [],
    }


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["Find-Bird", "FINDBIRD", "birds.find_bird", "find_bird_3"])
def test_a_misspelt_name_gets_the_declared_spelling(format, name):
    assert parse(format, written(format, (name, CALL[1])))["calls"] == [CALL]


@pytest.mark.parametrize("format", FORMATS)
def test_lost_closers_are_supplied(format):
    text = written(format)
    while (closer := last_closer(format, text.rstrip())) and not any(
        w in closer for w in ("param", "value", "argument")
    ):
        text = text.rstrip().removesuffix(closer)
        result = parse(format, text)
        assert (result["calls"], result["content"]) == ([CALL], ""), text
    assert parse(format, text.rstrip().removesuffix("]"))["calls"] == [CALL]


@pytest.mark.parametrize("format", TAGGED)
def test_a_doubled_closer_stays_out_of_the_content(format):
    text = written(format)
    result = parse(format, text + "\n" + last_closer(format, text))
    assert (result["calls"], result["content"]) == ([CALL], "")


@pytest.mark.parametrize("format", TAGGED)
def test_a_lost_opener_is_supplied(format):
    text = written(format)
    openers = [
        o for o in load_format(format).automaton.start.markers if is_tag(o) and text.startswith(o)
    ]
    result = parse(format, text.removeprefix("".join(openers[:1])))
    assert (result["calls"], result["content"]) == ([CALL], "")


@pytest.mark.parametrize("format", MARKED)
def test_text_around_a_call_is_kept(format):
    result = parse(format, f"Before.\n{written(format).strip()}\nAfter.")
    assert (result["calls"], result["content"]) == ([CALL], "Before.\n\nAfter.")


@pytest.mark.parametrize("format", [name for name in TAGGED if name != "muse"])  # it opens in prose
@pytest.mark.parametrize("own", ["hermes", "qwen3-coder", "glm", "mistral", "gemma4"])
def test_another_familys_call_counts(own, format):
    result = parse(own, written(format))
    assert (result["calls"], result["content"]) == ([CALL], "")


# A frame, with which an inkling call begins, ends the message and any quotation in it.
@pytest.mark.parametrize("format", [name for name in FORMATS if name != "inkling"])
@pytest.mark.parametrize("quoting", ["Like so:\n````\n{}\n````\nSee?", "Like `` {} `` so."])
def test_a_quoted_call_stays_text(format, quoting):
    result = parse(format, quoting.format(written(format)))
    assert result["calls"] == []
    assert "find_bird" in result["content"]


@pytest.mark.parametrize(
    "format", [name for name in THINKING if name in TAGGED and name != "inkling"]
)
def test_a_call_in_reasoning_counts_only_if_the_turn_ends_on_it(format):
    span, call = load_format(format).reasoning, written(format)
    sketch = f"{span.openers[0]}Hm.\n{call}"
    for ending in ("", span.closers[0]):
        result = parse(format, sketch + ending)
        assert (result["calls"], result["reasoning"]) == ([CALL], "Hm.")
    assert parse(format, f"{sketch}\nNo.{span.closers[0]}")["calls"] == []
    real = ("find_bird", {"q": "gull"})
    assert parse(format, sketch + span.closers[0] + written(format, real))["calls"] == [real]


@pytest.mark.parametrize("format", FORMATS)
def test_without_tools_a_call_is_text(format):
    result = parse(format, written(format), tools=[])
    assert result["calls"] == []
    assert "find_bird" in result["content"]


@pytest.mark.parametrize("format", FORMATS)
def test_arguments_inside_a_wrapper_parameter_are_unwrapped(format):
    result = parse(format, written(format, (CALL[0], {"arguments": CALL[1]})))
    assert (result["calls"], result["content"]) == ([CALL], "")


@pytest.mark.parametrize("format", FORMATS)
def test_a_path_with_single_backslashes_keeps_each(format):
    call = ("find_bird", {"q": r"D:\Birds\terns\north.log"})
    assert parse(format, written(format, call).replace("\\\\", "\\"))["calls"] == [call]


@pytest.mark.parametrize("format", FORMATS)
def test_an_integer_may_have_leading_zeros(format):
    text = written(format, ("find_bird", {"q": "tern", "n": 450})).replace("450", "0450")
    assert parse(format, text)["calls"] == [("find_bird", {"q": "tern", "n": 450})]


@pytest.mark.parametrize("format", FORMATS)
def test_a_stop_marker_after_a_call_stays_out_of_the_content(format):
    for stop in load_format(format).stops:
        result = parse(format, written(format) + stop)
        assert (result["calls"], result["content"]) == ([CALL], ""), stop


@pytest.mark.parametrize("format", FORMATS)
def test_think_tags_are_reasoning_in_any_format(format):
    result = parse(format, "<think>Hm.</think>Yes.", tools=[])
    assert (result["reasoning"], result["content"]) == ("Hm.", "Yes.")


@pytest.mark.parametrize("format", THINKING)
@pytest.mark.parametrize("tools", [(), (FIND,)])
def test_a_second_closer_of_reasoning_stays_out_of_the_content(format, tools):
    span = load_format(format).reasoning
    result = parse(format, f"{span.openers[0]}Hm.{span.closers[0]}Yes.\n{span.closers[0]}", tools)
    assert (result["reasoning"], result["content"].strip()) == ("Hm.", "Yes.")


# Without its opener, the second call in these two is written as a parallel call is.
@pytest.mark.parametrize(
    "format", [name for name in WRAPPED if name not in ("inkling", "solar-open")]
)
def test_an_echo_is_sent_once_and_an_empty_wrapper_is_dropped(format):
    text = written(format).strip()
    opener, closer = wrapper(format)
    result = parse(format, text + text.removeprefix(opener))
    assert (result["calls"], result["content"]) == ([CALL], "")
    result = parse(format, f"Wait.\n{opener}\n{closer}")
    assert (result["calls"], result["content"].strip()) == ([], "Wait.")
