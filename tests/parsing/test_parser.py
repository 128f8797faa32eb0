import subprocess
import sys

import pytest

from proxy import ArgumentsDelta, Parser, ProxyError, Reasoning, Text, ToolCall
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.parsing import Scanner
from tests.common import FIND, NOW, events, parse, tool


def test_importing_the_library_loads_no_server():
    code = "import proxy, sys; print({'fastapi', 'llama_cpp', 'llguidance'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_events_come_as_soon_as_they_are_certain():
    parser = Parser("hermes", [NOW], prompt_end="<think>\n")
    assert parser.feed("Hm") == [Reasoning("Hm")]
    assert parser.feed("</think>\n\nOne moment <") == [Text("One moment")]
    assert parser.feed('tool_call>{"name": "now", "arguments": {}}') == []
    assert parser.feed("</tool_call>") == [ToolCall("now", "{}")]
    assert parser.finish("stop") == []


def test_a_json_answer_is_not_held_back_once_it_cannot_be_a_call():
    assert Parser("llama3-json", [NOW]).feed('{"kind": "apple"')


@pytest.mark.parametrize(
    ("format", "head"),
    [
        ("hermes", '<tool_call>{"name": "find_bird", "arguments": {"q": "'),
        ("qwen3-coder", "<tool_call><function=find_bird><parameter=q>\n"),
        ("gemma4", '<|tool_call>call:find_bird{q:<|"|>'),
    ],
)
def test_a_long_value_streams(format, head):
    parser = Parser(format, [FIND], stream_arguments=True)
    parser.feed(head + "a" * 40)
    assert parser.feed("a" * 5) == [ArgumentsDelta("a" * 5)]


def test_numbers_keep_their_spelling():
    text = '<tool_call>{"name": "now", "arguments": {"a": 1.10, "b": 12345678901234567890123.5}}</tool_call>'
    assert events("hermes", text) == [
        ToolCall("now", '{"a": 1.10, "b": 12345678901234567890123.5}')
    ]


def test_a_name_that_two_tools_could_mean_is_not_guessed():
    text = '<tool_call>{"name": "READ", "arguments": {}}</tool_call>'
    assert parse("hermes", text, [tool("read"), tool("Read")])["calls"] == [("READ", {})]


def test_misuse_is_named():
    with pytest.raises(ProxyError, match="did you mean 'hermes'"):
        Parser("hermez", [])
    with pytest.raises(ProxyError, match=r"tools\[0\]: the tool has no name"):
        Parser("hermes", [{"function": {}}])
    parser = Parser("hermes", None)
    parser.finish("stop")
    with pytest.raises(ValueError, match="has finished"):
        parser.feed("more")


@pytest.mark.parametrize(
    "unit",
    [
        "<",
        "`",
        "[",
        "<tool_call>",
        "`<tool_call> ",
        "<function=find_bird><parameter=q>",
        "<function=find_bird><parameter=q><parameter=x></parameter></function> a",
        '<tool_call>{"name": "now", "arguments": {"a": "',
        "<|tool_call>call:now{a:b",
    ],
)
@pytest.mark.parametrize("prompt_end", ["", "<think>"])
def test_awkward_text_is_read_a_bounded_number_of_times(unit, prompt_end):
    scanner = Scanner(load_format("qwen3-coder"), read_tools([FIND, NOW]), prompt_end)
    text = unit * (60_000 // len(unit))
    scanner.feed(text)
    scanner.finish("stop")
    assert scanner._source.replayed < 15 * len(text)


@pytest.mark.parametrize("closer", ["", "<|end|>"])
def test_a_call_that_ends_unclosed_reasoning_leaves_no_sketch_open(closer):
    call = "<|channel|>commentary to=functions.now<|message|>{}"
    scanner = Scanner(load_format("harmony"), read_tools([NOW]), "<|start|>assistant")
    found = scanner.feed(f"<|channel|>analysis<|message|>Hm.{call}{closer}")
    found += scanner.feed("<|start|>assistant<|channel|>analysis<|message|>And then we ")
    assert ToolCall("now", "{}") in found
    assert (scanner.thinking, scanner.in_sketch) == (True, False)
