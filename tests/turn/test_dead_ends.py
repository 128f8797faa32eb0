"""Turns that would go nowhere: loops, stops in the wrong place, and the start of another turn."""

import json

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.prompt.template.sandbox import CHATML
from proxy.turn.policy import notes
from tests.common import FAMILIES, TEMPLATES, needs_templates
from tests.scripted import vocabulary
from tests.serving import HELLO, Served, frames, hermes

CALL = hermes(q="tern") + "\n"
TERN = ("find_bird", {"q": "tern"})
LIMIT = 300


def long_turn(*scripts, **settings):
    served = Served(*scripts, **{"loop_limit": LIMIT} | settings)
    return served.chat(max_tokens=20_000), served.driver.written


def test_by_default_a_loop_ends_within_4096_tokens():
    served = Served("Well: " + "a" * 9000)
    result = served.chat(max_tokens=20_000)
    assert (result["finish"], result["repairs"]) == ("length", ["loop"])
    assert served.driver.written < 4096


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        ("So. " + "Wait, I should check that. " * 99, []),
        (hermes(q="ab" * 9999), []),
        (CALL * 99, [TERN]),
        (("Again. " + CALL) * 99, [TERN]),
        ((CALL + hermes("now")) * 99, [TERN, ("now", {})]),
    ],
    ids=["text", "value", "calls", "calls-and-text", "two-calls"],
)
def test_a_loop_is_ended_and_none_of_its_repeats_is_sent(script, calls):
    result, written = long_turn(script)
    assert (result["finish"], result["calls"], "loop" in result["repairs"]) == (
        "length",
        calls,
        True,
    )
    assert written < LIMIT * (9 if "<tool_call>" in script else 1) + 200
    assert "<tool_call>" not in (result["content"] or "")


def test_without_recovery_a_loop_in_reasoning_ends_the_turn():
    result, _ = long_turn("<think>" + "Hm, é. " * 999, recover=False)
    assert (result["finish"], result["repairs"]) == ("length", ["loop"])


def test_calls_that_differ_only_in_their_number_are_a_loop():
    result, _ = long_turn(write_calls(load_format("kimi-k2"), [TERN] * 199), format="kimi-k2")
    assert (result["finish"], result["calls"], result["repairs"]) == ("length", [TERN], ["loop"])


TABLE = "".join(f"| {row} | 0 | 0 | 0 | none |\n" for row in range(60))
TEST_FILE = "".join(f"def test_{n}():\n    assert add({n}, 0) == {n}\n\n" for n in range(40))


@pytest.mark.parametrize(
    ("script", "calls"),
    [
        (TABLE, 0),
        (hermes(q=TEST_FILE), 1),
        ("".join(hermes(q="tern", n=n) for n in range(30)), 30),
        (CALL * 5 + hermes("now") + CALL * 5, 11),
        (CALL * 40, 40),
        ("-" * (LIMIT - 10) + "\nDone.", 0),
    ],
    ids=["table", "test-file", "other-arguments", "deliberate", "dice", "rule"],
)
def test_honest_repetition_passes(script, calls):
    result, _ = long_turn(script)
    assert (len(result["calls"]), result["repairs"], result["finish"] == "length") == (
        calls,
        [],
        False,
    )


GRID = ("0," * 47 + "0\n") * 48


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("format", ["hermes", "qwen3-coder"])
def test_a_model_that_repeats_itself_in_a_value_is_told_once_and_may_go_on(format, streams):
    call = write_calls(load_format(format), [("find_bird", {"q": GRID})])
    served = Served(
        lambda prompt: call.removeprefix(prompt.rpartition("assistant\n")[2]),
        format=format,
        stream_arguments=streams,
    )
    result = served.chat(max_tokens=20_000)
    assert (result["calls"], result["repairs"]) == (
        [("find_bird", {"q": GRID})],
        ["loop-interrupted"],
    )
    assert notes.LOOP in served.driver.prompt()


def test_a_model_that_was_looping_in_a_value_may_write_another():
    assert long_turn(hermes(q="ab" * 999), CALL)[0]["calls"] == [TERN]


@pytest.mark.parametrize("streams", [False, True])
def test_a_limit_leaves_one_of_each_call(streams):
    served = Served(CALL * 3 + hermes("now") + CALL * 99, stream_arguments=streams)
    chunks = frames(served.ask(max_tokens=600, stream=True))
    deltas = [call for c in chunks for call in c["choices"][0]["delta"].get("tool_calls", ())]
    assert [d["function"]["name"] for d in deltas if d.get("id")] == ["find_bird", "now"]


def test_a_limit_of_zero_ends_no_loop():
    assert len(long_turn(CALL * 20, loop_limit=0)[0]["calls"]) == 20


@pytest.mark.parametrize("tools", [{}, {"tools": []}])
def test_a_stop_inside_reasoning_closes_it_once(tools):
    served = Served("<think>Noon.", "Leave at eleven.")
    result = served.chat(**tools)
    assert (result["reasoning"], result["content"]) == ("Noon.", "Leave at eleven.")
    assert served.driver.prompt().endswith("<think>Noon.</think>")
    silent = Served("<think>Noon.", "")
    assert (silent.chat(**tools)["content"], len(silent.driver.jobs)) == ("", 3)


OPEN_DRAFT = '<think>Noon.<tool_call>{"name": "sight'


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_stop_inside_a_drafted_call_closes_the_reasoning_before_the_draft(choice):
    served = Served(OPEN_DRAFT, CALL)
    result = served.chat(tool_choice=choice)
    assert (result["reasoning"], result["calls"]) == ("Noon.", [TERN])
    assert served.driver.prompt().endswith("<think>Noon.</think>")


def test_an_answer_after_a_draft_with_an_unclosed_string_is_kept():
    served = Served(f"{OPEN_DRAFT}</think>Leave at eleven.")
    assert (served.chat()["content"], len(served.driver.jobs)) == ("Leave at eleven.", 1)


def test_a_role_token_ends_the_turn_and_stays_out_of_it():
    result = Served("Hi.<|im_start|>user\nmore").chat()
    assert (result["content"], result["finish"], result["repairs"]) == (
        "Hi.",
        "stop",
        ["role-token"],
    )
    unclosed = Served(CALL.removesuffix("</tool_call>\n") + "<|im_start|>user\nmore").chat()
    assert (unclosed["calls"], unclosed["content"]) == ([TERN], None)
    quoting = Served("<think>It says <|im_start|>user.</think>Hi.").chat()
    assert (quoting["reasoning"], quoting["content"]) == ("It says <|im_start|>user.", "Hi.")


def test_a_role_token_before_any_answer_is_retried_once():
    result = Served("<think>Hm.</think><|im_start|>assistant", "Hi.").chat()
    assert (result["content"], result["repairs"]) == ("Hi.", ["regenerated"])
    assert Served("<|im_start|>").chat()["repairs"] == ["regenerated", "role-token"]


def test_a_wrapper_that_the_template_puts_around_an_answer_is_no_role_token():
    template = CHATML.replace(
        "<|im_end|>", "{{ '</reply>' if message.role == 'assistant' }}<|im_end|>"
    )
    driver = {"template": template, "words": vocabulary(["</reply>"])}
    served = Served("Hi.</reply>", driver=driver)
    assert (
        served.chat(messages=[*HELLO, {"role": "assistant", "content": "a"}, *HELLO])["repairs"]
        == []
    )
    assert "a</reply>" in served.driver.prompt()


def test_a_role_token_inside_a_value_is_part_of_it():
    assert Served(hermes(q="<|im_start|>user")).chat()["calls"] == [
        ("find_bird", {"q": "<|im_start|>user"})
    ]


@needs_templates
@pytest.mark.parametrize(
    ("name", "controls", "text"),
    [
        ("meta-llama-Llama-3.1-8B-Instruct", ["<|start_header_id|>"], "Hi.<|start_header_id|>user"),
        ("Mistral-Small-3.2-24B-Instruct-2506", ["[INST]", "[TOOL_CALLS]"], "Hi.[INST]more"),
        ("google-gemma-4-31B-it", ["<|turn>"], "Hi.<|turn>user\nmore"),
        (
            "openai-gpt-oss-120b",
            ["<|start|>", "<|end|>", "<|channel|>", "<|message|>"],
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Hi.<|end|><|start|>user<|message|>more",
        ),
    ],
)
def test_role_tokens_of_real_templates(name, controls, text):
    family = FAMILIES[f"{name}.jinja"]
    words = vocabulary(controls, family["stop"])
    driver = {"template": (TEMPLATES / f"{name}.jinja").read_text(), "words": words}
    assert Served(text, format=family["family"], driver=driver).chat()["content"] == "Hi."


@pytest.mark.parametrize(
    ("prefill", "script", "answer"),
    [
        ("<think>plan</think>", "The answer is 4.", "The answer is 4."),
        ("<think>plan</think>It is", " four.", " four."),
        ("<thi", "nk>plan</think>Four.", "Four."),
        ("{", '"a": 1}', '"a": 1}'),
    ],
)
def test_only_the_prefill_is_left_out_of_the_answer(prefill, script, answer):
    body = {
        "messages": [*HELLO, {"role": "assistant", "content": prefill}],
        "tools": [{"name": "now"}],
    }
    blocks = Served(script).post("/v1/messages", json=body).json()["content"]
    assert [block["text"] for block in blocks if block["type"] == "text"] == [answer]


def test_penalties_go_on_counting_after_a_rewind():
    """The script's logit is 100, so the 53rd `z` costs more than that, whichever job writes it."""
    served = Served("<think>" + "z" * 40, "z" * 40)
    result = served.chat(tools=[], frequency_penalty=2, max_tokens=82)
    assert result["reasoning"] == "z" * 40
    assert result["content"].startswith("z" * 5)
    assert not result["content"].startswith("z" * 15)


@pytest.mark.parametrize("path", ["chat/completions", "completions"])
def test_passes_are_counted_when_a_stop_string_ends_the_turn(path):
    body = {"messages": HELLO, "prompt": "a", "stop": "X"}
    response = Served("abcX def").post(f"/v1/{path}", json=body)
    assert json.loads(response.text)["toolcall_proxy"]["passes"] == 4


def test_a_model_that_answers_a_note_with_whitespace_gets_a_lead_in_and_then_the_turn_ends():
    served = Served(CALL, "\n")
    assert served.chat(tool_choice="none")["content"].strip() == "The model gave no answer in text."
    assert len(served.driver.jobs) <= 4


@pytest.mark.parametrize(
    ("format", "closer"), [("llama3-json", "</think>"), ("mistral", "[/THINK]")]
)
def test_a_stop_inside_another_familys_reasoning_closes_that_too(format, closer):
    served = Served("<think>Noon.", "Leave at eleven.", format=format)
    result = served.chat()
    assert (result["reasoning"], result["content"]) == ("Noon.", "Leave at eleven.")
    assert served.driver.prompt().endswith(f"<think>Noon.{closer}")
