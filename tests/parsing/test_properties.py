import json

from hypothesis import given, settings
from hypothesis import strategies as st

from proxy import ArgumentsDelta, CallStart, ToolCall
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FORMATS, cases, events, exact, parse, summary, tool

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)
formats = st.sampled_from(FORMATS)
finishes = st.sampled_from(["stop", "length"])
SCRAPS = ['{"name": "find_bird"', ', "arguments": ', '{"q": "', "find_bird", "now", "q", *"{}[]()\"'\\,:=<>`\n x1", "```", "~~~"]  # fmt: skip
SAVE = tool(
    "save",
    ["text"],
    text="string",
    count="integer",
    tags={"type": "array", "items": {"type": "string"}},
)
awkward = st.text(st.sampled_from("ab \n\t\"'\\<>/{}[](),:=`é🌊1"), max_size=24)


@st.composite
def damaged(draw):
    """A real call, cut up and mixed with markers."""
    name = draw(formats)
    format = load_format(name)
    text = write_calls(format, [("find_bird", {"q": "a", "n": 1}), ("now", {})])
    scraps = st.sampled_from(sorted(format.tags) + SCRAPS)
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(text)))
        text = (
            text[:at]
            + "".join(draw(st.lists(scraps, max_size=4)))
            + text[at + draw(st.integers(0, 25)) :]
        )
    return name, text


@seeded
@given(damaged() | st.tuples(formats, st.text()), finishes, st.integers(1, 9), st.booleans())
def test_any_text_parses_and_the_same_under_any_split(written, finish, chunk, stream):
    whole = parse(*written, finish=finish)
    assert parse(*written, finish=finish, chunk=chunk, stream_arguments=stream) == whole


@seeded
@given(formats, st.text() | awkward, finishes, st.integers(0, 5))
def test_text_with_no_call_comes_back_unchanged(format, text, finish, chunk):
    result = parse(format, text, finish=finish, chunk=chunk)
    assert (result["content"], result["calls"]) == (text, [])


@seeded
@given(formats, awkward, st.integers(), st.lists(awkward, max_size=2), st.integers(1, 5))
def test_values_survive_and_stream_as_the_same_json(format, text, count, tags, chunk):
    arguments = {"text": text, "count": count, "tags": tags}
    output = write_calls(load_format(format), [("save", arguments)])
    found = events(format, output, [SAVE], chunk=chunk, stream_arguments=True)
    assert exact(summary(found)["calls"]) == exact([("save", arguments)])
    if CallStart("save") in found:
        assert (
            json.loads("".join(e.text for e in found if isinstance(e, ArgumentsDelta))) == arguments
        )


def test_no_cut_call_comes_out_with_other_arguments():
    sample = [
        case for case in cases("clean") if case.kind in ("parallel-calls", "marker-in-string")
    ]
    sample = list({(case.format.name, case.kind): case for case in sample}.values())
    sample += [case for case in cases("damaged") if case.kind == "markup-in-value"]
    for case in sample:
        whole = case.parse().calls
        for end in range(len(case.output)):
            found = events(
                case.format.name,
                case.output[:end],
                case.tools,
                prompt_end=case.prompt_end,
                finish="length",
                stream_arguments=True,
            )
            calls = [event for event in found if isinstance(event, ToolCall)]
            assert calls == whole[: len(calls)], (case.id, end)


def test_a_streamed_call_that_is_cut_stays_invalid_json():
    text = '<tool_call>\n{"name": "save", "arguments": {"text": "all of it"}}\n</tool'
    found = events("hermes", text, [SAVE], chunk=3, finish="length", stream_arguments=True)
    assert "".join(e.text for e in found if isinstance(e, ArgumentsDelta)) == '{"text": "all of it"'
    assert summary(found)["repairs"] == ["truncated-call"]
