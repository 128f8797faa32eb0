"""CRLF frames a call wherever LF does, and values and prose keep the line endings that they have."""

import re

import pytest

from proxy import ArgumentsDelta, Parser, ToolCall
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.parsing import Scanner
from tests.common import FIND, FORMATS, NOW, cases, parse, summary

TOOLS = read_tools([FIND, NOW])
STAND_IN = "stand-in"
VALUES = ["a tern or two", "one\r\ntwo\nthree\r\n", "\r\nends with a lone CR\r", ""]


def crlf(text):
    return text.replace("\n", "\r\n")


def calls_with(value):
    return [("find_bird", {"q": value, "n": 2})]


def framed_with_crlf(format, value):
    """A call in which each newline of the framing is CRLF, and the value is as the format writes it."""
    plain, real = (write_calls(load_format(format), calls_with(v)) for v in (STAND_IN, value))
    before, after = plain.split(STAND_IN)
    assert (real.startswith(before), real.endswith(after)) == (True, True)
    return crlf(before) + real[len(before) : -len(after)] + crlf(after)


def under_every_split(format, text):
    """The result for the whole text, having checked each cut in two and single characters."""
    whole = parse(format, text)
    for pieces in [*([text[:at], text[at:]] for at in range(len(text))), text]:
        parser = Parser(format, TOOLS, stream_arguments=True)
        found = [event for piece in pieces for event in parser.feed(piece)] + parser.finish()
        assert summary(found) == whole, pieces
        streamed = "".join(event.text for event in found if isinstance(event, ArgumentsDelta))
        sent = [event.arguments_json for event in found if isinstance(event, ToolCall)]
        assert not streamed or sent[0].startswith(streamed), pieces
    return whole


@pytest.mark.parametrize("format", FORMATS)
def test_crlf_frames_a_call_and_a_value_keeps_its_bytes(format):
    for value in VALUES:
        text = framed_with_crlf(format, value)
        result = under_every_split(format, text) if value == VALUES[1] else parse(format, text)
        assert result == {"content": "", "reasoning": "", "calls": calls_with(value), "repairs": []}


@pytest.mark.parametrize("format", FORMATS)
def test_a_value_that_is_framed_with_lf_keeps_its_last_cr(format):
    for value in VALUES:
        text = write_calls(load_format(format), calls_with(value))
        result = parse(format, text, chunk=1, stream_arguments=True)
        assert result["calls"] == calls_with(value)


@pytest.mark.parametrize("format", FORMATS)
def test_crlf_frames_reasoning_and_text_and_stays_inside_them(format):
    grammar = load_format(format)
    think = (*grammar.reasoning.openers, "<think>")[0]
    for opener in ("", *grammar.text.openers[:1], *(f for f in grammar.frames if "\n" in f)):
        text = f"{think}\nOne.\nTwo.\n{grammar.reasoning_closer}\n\n{opener}Yes.\nNo."
        result = under_every_split(format, crlf(text))
        assert (result["reasoning"], result["content"]) == ("One.\r\nTwo.", "Yes.\r\nNo.")


def test_each_case_means_the_same_with_crlf():
    def meaning(parsed):
        return (
            parsed.content.replace("\r\n", "\n"),
            parsed.reasoning.replace("\r\n", "\n"),
            [(call.name, call.arguments_json.replace("\\r\\n", "\\n")) for call in parsed.calls],
            [repair.kind for repair in parsed.repairs],
        )

    for file in ("clean", "damaged", "reported", "extra"):
        for case in (case for case in cases(file) if "\n" in case.output):
            cut_in_each_crlf = re.split("(?<=\r)", crlf(case.output))
            assert meaning(case.parse_pieces(cut_in_each_crlf)) == meaning(case.parse()), case.id


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("glm", "<tool_call>find_bird\n<arg_key>q</arg_key>\n<arg_value>a tern or two\n</tool_call>"),
        ("hermes", "<find_bird>\n<q>\na tern or two\n</q>\n</find_bird>"),
        ("hermes", '```json\n{"name": "find_bird", "arguments": {"q": "a tern or two"}}\n```'),
        ("gemma4", "<|tool_call>call:find_bird{q:a tern or two\n}<tool_call|>"),
        ("pythonic", '[find_bird(q="a tern \\\nor two")]'),
    ],
)  # fmt: skip
def test_a_newline_that_a_repair_drops_may_be_crlf(format, text):
    result = under_every_split(format, crlf(text))
    assert result == parse(format, text)
    assert result["calls"] == [("find_bird", {"q": "a tern or two"})]


def test_a_grammar_file_needs_no_crlf_spellings(tmp_path):
    grammar = tmp_path / "lines.lark"
    grammar.write_text(
        'start: call\ncall: "<do>\\n<it>" NAME argument* "</do>"\n'
        'argument: "<with " KEY ">\\n\\n" RAW_VALUE "\\n\\n</with>"\n%declare NAME KEY RAW_VALUE\n'
    )
    text = "<do>\n<it>find_bird<with q>\n\na tern\nor two\n\n</with></do>"
    result = under_every_split(grammar, crlf(text))
    assert (result["calls"], result["repairs"]) == ([("find_bird", {"q": "a tern\r\nor two"})], [])


def test_reasoning_that_began_with_crlf_is_closed_on_a_new_line():
    scanner = Scanner(load_format("hermes"), ())
    scanner.feed("<think>\r\nHm")
    assert scanner.cut_reasoning("Enough.") == "\n\nEnough.\n</think>"
