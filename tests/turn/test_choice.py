"""What a request may demand of a turn, against a model that wishes otherwise."""

import pytest

from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_call_start, write_calls
from tests.common import FIND, FORMATS, tool
from tests.serving import HELLO, Served, frames, hermes
from tests.turn.scripted_turn import run, spelled

TERN = ("find_bird", {"q": "tern"})
CALL = hermes(q="tern")
PICK = tool("pick", ["n"], n={"enum": [1, 2]})
PICK["function"]["parameters"]["additionalProperties"] = False
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": PICK["function"]["parameters"]},
}
both = pytest.mark.parametrize("control", [True, False])


def test_a_valid_turn_is_left_alone():
    result = Served(f"<think>Try {hermes(q=1)} no.</think>Like `<tool_call>x`.\n{CALL}").chat()
    assert (result["calls"], result["repairs"], result["finish"]) == ([TERN], [], "tool_calls")


@pytest.mark.parametrize("constrain", [True, False])
def test_a_bad_call_is_passed_on_and_reported(constrain):
    result = Served(hermes("pick", n=3), constrain=constrain).chat(tools=[PICK])
    assert (result["calls"], result["repairs"]) == ([("pick", {"n": 3})], ["invalid-call"])


@both
@pytest.mark.parametrize("format", FORMATS)
def test_required_gives_a_call_and_no_prose(format, control):
    """The model talks until the server has begun the call for it."""
    loaded = load_format(format)
    call = write_calls(loaded, [("pick", {"n": 2})])
    start = write_call_start(loaded, None)
    rest = call[len(start) :]
    served = Served("I would rather talk.", "No.", rest, format=format, control=control)
    result = served.chat(tools=[PICK, FIND], tool_choice="required")
    assert (result["calls"], result["content"]) == ([("pick", {"n": 2})], None)
    assert result["repairs"].count("regenerated") == 2
    assert served.driver.prompt().endswith(start)


def test_a_model_that_makes_no_call_at_all_keeps_its_words():
    served = Served("I would rather talk.")
    result = served.chat(tool_choice="required")
    assert (result["content"], result["repairs"][-1]) == ("I would rather talk.", "missing-call")


@pytest.mark.parametrize("fields", [{"tool_choice": "required"}, {"response_format": SCHEMA}])
def test_a_call_that_follows_words_is_sent_without_them_and_stays_cached(fields):
    served = Served(f"Let me look.\n{CALL}", "{}")
    result = served.chat(**fields)
    assert (result["calls"], result["content"], result["repairs"]) == ([TERN], None, [])
    served.chat(messages=[*HELLO, result["message"], {"role": "tool", "content": "a"}], **fields)
    assert served.driver.prompt(1).startswith(f"{served.driver.prompt(0)}Let me look.\n{CALL}")


def test_a_call_that_has_its_result_is_never_the_servers_doing():
    sent = {"id": "1", "function": {"name": "find_bird", "arguments": '{"q": "Tern."}'}}
    history = [
        *HELLO,
        {"role": "assistant", "tool_calls": [sent]},
        {"role": "tool", "content": "a"},
    ]

    def ask(*scripts):
        return Served(*scripts).chat(messages=history, tool_choice="required")

    assert ask("Found.", CALL, hermes("now"))["calls"] == [("now", {})]
    assert ask("Found.", CALL)["calls"] == []
    assert ask(CALL)["calls"] == [TERN]


def test_an_answer_in_words_becomes_the_json_answer_and_never_a_call():
    served = Served("There are two.", CALL, '"n": 2}')
    result = served.chat(response_format=SCHEMA)
    assert (result["calls"], result["content"]) == ([], '{"n": 2}')
    assert 'You answered: "There are two."' in served.driver.prompt()


@both
def test_a_model_may_think_before_a_required_call(control):
    result = Served("<think>Hm.</think>The end", hermes("pick", n=1), control=control).chat(
        tools=[PICK], tool_choice={"type": "function", "function": {"name": "pick"}}
    )
    assert (result["reasoning"], result["content"], len(result["calls"])) == ("Hm.", None, 1)


def test_a_named_tool_is_the_only_one_and_the_prompt_stays_the_same():
    served = Served(CALL, hermes("now"), CALL, "No.")
    served.chat()
    choice = {"type": "function", "function": {"name": "now"}}
    served.chat(tool_choice=choice)
    named = Served(CALL, hermes("now")).chat(tool_choice=choice)
    served.chat(tool_choice="required")
    served.chat(tool_choice="none")
    assert [name for name, _ in named["calls"]] == ["now"]
    assert len({served.driver.prompt(i) for i in range(4)}) == 1


@both
@pytest.mark.parametrize("format", FORMATS)
def test_none_gives_text_and_no_call(format, control):
    call = write_calls(load_format(format), [TERN])
    result = Served(call, "Words.", format=format, control=control).chat(
        tool_choice="none", max_tokens=200
    )
    assert result["calls"] == []
    assert result["content"] or result["reasoning"]
    assert "find_bird" not in result["content"]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("constrain", [True, False])
def test_one_call_only(format, constrain):
    calls = write_calls(load_format(format), [TERN, ("now", {})])
    result = Served(calls, format=format, constrain=constrain).chat(parallel_tool_calls=False)
    assert (result["calls"], result["content"], result["finish"]) == ([TERN], None, "tool_calls")


@both
@pytest.mark.parametrize("constrain", [True, False])
def test_an_empty_list_is_generated_again_as_an_answer(control, constrain):
    result = Served(
        "<tool_call>[]</tool_call>",
        "Hello there.",
        format="smollm2",
        control=control,
        constrain=constrain,
    ).chat()
    assert (result["content"], result["finish"]) == ("Hello there.", "stop")
    assert "regenerated" in result["repairs"]
    assert "tool_calls" not in result["message"]


def test_an_empty_list_beside_text_is_dropped():
    result = Served("No need.<tool_call>[]</tool_call>", format="smollm2").chat()
    assert (result["content"], result["repairs"]) == ("No need.", ["empty-call-list"])


@pytest.mark.parametrize(
    "foreign",
    [
        '[TOOL_CALLS]find_bird[ARGS]{"n": 1}',
        "<function=find_bird><parameter=n>1</parameter></function>",
    ],
)
def test_an_invalid_call_in_foreign_syntax_is_generated_once_more(foreign):
    result = Served(f"Well.\n{foreign}", CALL).chat()
    assert (result["content"], result["calls"], result["repairs"]) == (
        "Well.",
        [TERN],
        ["regenerated"],
    )


def test_a_valid_call_in_foreign_syntax_stands():
    result = Served('[TOOL_CALLS]find_bird[ARGS]{"q": "tern"}', "unused").chat()
    assert (result["calls"], result["repairs"]) == ([TERN], ["format-drift"])


@both
@pytest.mark.parametrize("format", ["hermes", "harmony", "llama3-json", "command-r", "kimi-k3"])
def test_a_response_format_is_enforced_alone_or_beside_tools(format, control):
    def ask(*scripts, **fields):
        return Served(*scripts, format=format, control=control).chat(
            response_format=SCHEMA, reasoning_budget=9, **fields
        )

    assert ask("Sure, one.", "Yes.", '"n": 1}', tools=[])["content"] == '{"n": 1}'
    assert ask('{"n": 2}')["content"] == '{"n": 2}'
    assert ask(write_calls(load_format(format), [TERN]))["calls"] == [TERN]


def test_json_object_is_any_object():
    served = Served('{"a": [1, {"b": "<tool_call>"}]}')
    assert (
        served.chat(response_format={"type": "json_object"})["content"]
        == '{"a": [1, {"b": "<tool_call>"}]}'
    )


def test_a_stop_string_ends_text_but_never_a_value():
    result = Served(hermes(q="a STOP b") + "Then STOP more").chat(stop="STOP")
    assert (result["calls"], result["content"]) == ([("find_bird", {"q": "a STOP b"})], "Then ")


def test_a_cut_call_is_not_sent():
    result = Served(CALL + hermes(q="x" * 500)).chat(max_tokens=150)
    assert (result["calls"], result["finish"], result["repairs"]) == (
        [TERN],
        "length",
        ["truncated-call"],
    )


@pytest.mark.parametrize("format", ["hermes", "smollm2", "qwen3-coder", "lfm2", "gemma4"])
def test_a_misnamed_required_key_is_rewound(format):
    def written(*calls):
        return write_calls(load_format(format), [TERN, *calls])

    def corrected(prompt):
        return written(("pick", {"n": 2})).removeprefix(prompt.rpartition("assistant\n")[2])

    tools = [FIND, tool("pick", ["n"], n="integer")]
    result = Served(written(("pick", {"count": 2})), corrected, format=format).chat(tools=tools)
    assert (result["calls"], result["repairs"]) == ([TERN, ("pick", {"n": 2})], ["regenerated"])
    valid = ("pick", {"count": 2, "n": 2})
    assert Served(written(valid), format=format).chat(tools=tools)["calls"] == [TERN, valid]


def test_a_streamed_call_with_a_misnamed_key_stands():
    chunks = frames(
        Served(hermes("pick", count="2"), stream_arguments=True).ask(tools=[PICK], stream=True)
    )
    parts = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    assert "".join(part["function"]["arguments"] for part in parts) == '{"count": "2"}'
    assert "invalid-call" in str(chunks)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("worse", ["fewer keys", "unknown name", "unreadable", "nothing"])
def test_a_second_try_is_never_worse(format, worse):
    item = tool("", ["name"], name="string")["function"]["parameters"]
    order = tool("order", ["to", "items"], to="string", items={"type": "array", "items": item})
    first = ("order", {"to": "Ann", "items": [{"name": "lamp"}, {"size": 3}]})
    second = {
        "fewer keys": ("order", {"items": [{"name": "lamp"}, {"name": "made up"}]}),
        "unknown name": ("buy", {"to": "Ann"}),
        "unreadable": spelled(format, ("order", {"to": "Ann", "zzz": "Bo"})).replace("zzz", "to"),
        "nothing": " ",
    }[worse]
    result = run(first, second, format=format, tools=read_tools([order]))
    if result.content.strip():  # Where calls have no markers, one with an unknown name is text.
        assert (worse, result.calls) == ("unknown name", [])
    else:
        assert (result.calls, result.kinds[-1]) == ([first], "invalid-call")
