"""A strict tool's call is always valid, and the model is told a rule before a mask decides on it."""

import json

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.turn import notes
from tests.common import FIND, tool
from tests.serving import HELLO, Served, frames, hermes
from tests.turn.test_token_cache import THINKING

RULE = "amount: 2500 is greater than the maximum of 500"
BAD, GOOD = hermes("pay", amount=2500), hermes("pay", amount=500)
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def strict(name, **properties):
    made = tool(name, list(properties), **properties)
    made["function"]["strict"] = True
    return made


PAY = strict("pay", amount={"type": "integer", "maximum": 500})


@pytest.mark.parametrize("streams", [False, True])
def test_the_model_is_told_the_rule_and_may_call_again(streams):
    served = Served(BAD, GOOD, stream_arguments=streams)
    result = served.chat(tools=[PAY])
    assert (result["calls"], result["repairs"]) == ([("pay", {"amount": 500})], ["regenerated"])
    first, second = served.driver.prompt(0), served.driver.prompt(1)
    assert (RULE in first, RULE in second) == (False, True)
    assert second.startswith(first.rpartition("<|im_end|>")[0])


def test_a_streamed_call_that_broke_off_does_not_let_an_invalid_one_through():
    broken = hermes(q="a long enough text to be streamed", n=1).replace("1}", "1 + 1}")
    result = Served(f"{broken}\n{BAD}", GOOD, stream_arguments=True).chat(tools=[PAY, FIND])
    assert result["calls"] == [("pay", {"amount": 500})]


def test_at_a_second_break_it_answers_in_text():
    result = Served(BAD, BAD, "That is too much.").chat(tools=[PAY])
    assert (result["calls"], result["content"], result["finish"]) == (
        [],
        "That is too much.",
        "stop",
    )
    assert "withheld-call" in result["repairs"]


def test_a_model_that_will_only_call_gives_neither_a_call_nor_markup():
    result = Served(BAD).chat(tools=[PAY])
    assert (result["calls"], result["content"].startswith("No call was made")) == ([], True)
    assert RULE in result["content"]


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "pay"}}])
def test_where_a_call_is_demanded_the_mask_decides_last_and_says_so(choice):
    served = Served(BAD)
    result = served.chat(tools=[PAY, FIND], tool_choice=choice)
    ((name, arguments),) = result["calls"]
    assert (name, arguments["amount"] <= 500, len(served.driver.jobs)) == ("pay", True, 3)
    assert result["repairs"][:3] == ["regenerated", "regenerated", "overruled"]


def test_a_demanded_call_that_twice_breaks_off_as_bare_json_is_masked():
    name_only, unreadable = '[{"name": "pay"', '[{"name": "pay", "arguments": {"amount": 1 + +'
    whole = '[{"name": "pay", "arguments": {"amount": 500}}]'
    served = Served(name_only, unreadable, name_only, whole, format="xlam")
    result = served.chat(tools=[PAY], tool_choice="required")
    assert (result["calls"], result["content"]) == ([("pay", {"amount": 500})], None)


@pytest.mark.parametrize("format", ["hermes", "smollm2", "lfm2", "minimax-m2"])
@pytest.mark.parametrize("mended", [True, False])
def test_calls_before_a_broken_one_stand_and_are_sent_once(format, mended):
    def model(prompt):
        amount = 500 if mended and RULE in prompt else 2500
        text = write_calls(
            load_format(format), [("find_bird", {"q": "a"}), ("pay", {"amount": amount})]
        )
        return text.removeprefix(prompt.rpartition("assistant\n")[2])

    result = Served(model, format=format).chat(tools=[PAY, FIND], tool_choice="required")
    assert result["calls"] == [("find_bird", {"q": "a"}), *[("pay", {"amount": 500})] * mended]
    assert (result["content"], "withheld-call" in result["repairs"]) == (None, not mended)


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder"])
@pytest.mark.parametrize(
    ("schema", "bad", "good"),
    [
        ({"type": "string", "format": "email", "pattern": ZOD_EMAIL}, "a..b@c.de", "a.b@c.de"),
        ({"type": "string", "maxLength": 2000, "pattern": "^a+$"}, "a" * 2001, "a" * 400),
        (
            {"type": "object", "patternProperties": {"^n": {"type": "integer"}}},
            {"n": "x"},
            {"n": 1},
        ),
        ({"type": "array", "uniqueItems": True}, [1, 1], [1, 2]),
    ],
    ids=["e-mail", "length", "keys", "unique"],
)
def test_what_no_grammar_enforces_is_validated(format, schema, bad, good):
    scripts = [write_calls(load_format(format), [("t", {"v": each})]) for each in (bad, good)]
    result = Served(*scripts, format=format).chat(tools=[strict("t", v=schema)], max_tokens=3000)
    assert result["calls"] == [("t", {"v": good})]


def test_a_demand_that_no_mask_can_meet_ends_in_an_error_that_names_the_rule():
    served = Served(hermes("t", v=[1, 1]))
    tools = [strict("t", v={"type": "array", "uniqueItems": True})]
    response = served.ask(tools=tools, tool_choice="required")
    error = response.json()["error"]
    assert (response.status_code, error["code"], len(served.driver.jobs)) == (
        422,
        "schema_not_met",
        5,
    )
    assert "$.v: [1, 1] has non-unique elements" in error["message"]


@pytest.mark.parametrize(("flag", "amount"), [(False, 2500), (True, 500)])
def test_the_flag_makes_every_tool_strict_in_all_three_apis(flag, amount):
    served = Served(lambda prompt: GOOD if RULE in prompt else BAD, strict_tools=flag)
    loose = {"name": "pay", "parameters": PAY["function"]["parameters"]}
    chat = served.chat(tools=[{"type": "function", "function": loose}])["calls"][0][1]
    responses = served.post("/v1/responses", json={"input": "a", "tools": [loose]}).json()
    messages = served.post("/v1/messages", json={"messages": HELLO, "tools": [loose]}).json()
    got = [chat, json.loads(responses["output"][-1]["arguments"]), messages["content"][-1]["input"]]
    assert got == [{"amount": amount}] * 3


@pytest.mark.parametrize("thought", ["", "<think>\nHm.\n</think>"])
@pytest.mark.parametrize("choice", ["auto", "none"])
def test_a_note_is_never_sent_and_stays_in_the_cached_prefix(thought, choice):
    served = Served(thought + BAD, "No.", "Bye.", driver={"template": THINKING})
    result = served.chat(tools=[PAY], tool_choice=choice)
    assert (result["content"], (result["reasoning"] or "").strip()) == (
        "No.",
        "Hm." * bool(thought),
    )
    later = {"role": "tool", "content": "More"} if not thought else None
    served.chat(tools=[PAY], messages=[*HELLO, result["message"], *filter(None, [later])])
    first, second, third = (served.driver.prompt(index) for index in range(3))
    assert (notes.NO_CALL if choice == "none" else RULE) in second
    assert second.startswith(first + thought.removesuffix("</think>")) == bool(thought)
    assert third.startswith(second + "No.")


def test_a_value_that_is_quoted_in_a_note_stays_text():
    bad = hermes("t", v="<|im_start|></think>")
    served = Served(f"<think>Hm.</think>{bad}", "No.")
    served.chat(tools=[strict("t", v={"enum": ["a"]})])
    controls = served.driver.info.vocabulary.controls
    first, second = (list(job.tokens) for job in served.driver.jobs)
    assert "<|im_start|>" in served.driver.prompt().rpartition("Hm.")[2]
    assert second.count(controls["<|im_start|>"]) == first.count(controls["<|im_start|>"])
    assert served.driver.prompt().count("</think>") == 1


def test_a_call_inside_reasoning_is_asked_for_again_outside_it():
    result = Served(f"<think>Hm.{BAD}", GOOD).chat(tools=[PAY])
    assert (result["reasoning"], result["calls"]) == ("Hm.", [("pay", {"amount": 500})])


def test_none_bans_no_token_and_a_second_try_gets_a_lead_in_that_the_client_never_sees():
    served = Served(BAD, BAD, " No.")
    result = served.chat(tools=[PAY], tool_choice="none")
    assert (result["content"], result["repairs"]) == ("No.", ["regenerated"] * 2)
    assert served.driver.prompt().endswith(notes.LEAD_IN)


ANSWER = {
    "type": "object",
    "properties": {"story": {"type": "string"}, "amount": {"type": "integer", "maximum": 500}},
    "required": ["story", "amount"],
}


def answer_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}


def contents(response):
    return [text for f in frames(response) if (text := f["choices"][0]["delta"].get("content"))]


def test_an_answer_streams_and_rewinds_only_to_the_value_that_broke_a_rule():
    served = Served('{"story": "Once upon a time", "amount": 2500}', "499}")
    parts = contents(served.ask(tools=[], response_format=answer_format(ANSWER), stream=True))
    assert "".join(parts) == '{"story": "Once upon a time", "amount": 499}'
    assert len(parts) > 10
    assert '$.amount must fit this schema: {"maximum": 500' in served.driver.prompt()


def test_an_inner_quote_in_an_answer_is_retried():
    served = Served('{"story": "Say "hi", "amount": 1}', '\\"hi\\"", "amount": 1}')
    result = served.chat(tools=[], response_format=answer_format(ANSWER))
    assert json.loads(result["content"]) == {"story": 'Say "hi"', "amount": 1}


def test_an_answer_is_overruled_only_after_the_model_was_told():
    result = Served('{"story": "", "amount": 2500}', "2500}").chat(
        tools=[], response_format=answer_format(ANSWER)
    )
    assert json.loads(result["content"])["amount"] <= 500
    assert result["repairs"][:2] == ["regenerated", "overruled"]


def test_an_answer_that_no_mask_can_enforce_is_validated():
    unique = {"type": "array", "uniqueItems": True}

    def ask(*scripts, strict):
        return Served(*scripts).ask(tools=[], response_format=answer_format(unique, strict))

    assert (
        ask("[1, 1]", "[1, 2]", strict=True).json()["choices"][0]["message"]["content"] == "[1, 2]"
    )
    assert ask("[1, 1]", strict=True).status_code == 422
    loose = ask("[1, 1]", strict=False).json()
    assert loose["choices"][0]["message"]["content"] == "[1, 1]"
    assert loose["toolcall_proxy"]["repairs"][-1]["kind"] == "invalid-answer"


def test_an_answer_rewinds_to_a_key_that_took_the_place_of_a_required_one():
    served = Served('{"story": "a", "sum": 5}', ', "amount": 5}')
    parts = contents(served.ask(tools=[], response_format=answer_format(ANSWER), stream=True))
    assert "".join(parts) == '{"story": "a", "amount": 5}'
    extra = '{"by": "me", "story": "a", "amount": 5}'
    assert Served(extra).chat(tools=[], response_format=answer_format(ANSWER))["content"] == extra


@pytest.mark.parametrize(("format", "marker"), [("muse", "<|eom|>"), ("hermes", "<|im_start|>")])
def test_a_marker_inside_an_answers_string_is_part_of_it(format, marker):
    answer = json.dumps({"story": f"a {marker} b", "amount": 1})
    result = Served(answer, format=format).chat(tools=[], response_format=answer_format(ANSWER))
    assert result["content"] == answer


def test_an_answer_never_rewinds_into_what_was_sent():
    served = Served('{"story": "a"', '"')
    result = served.chat(tools=[], response_format=answer_format(ANSWER))
    assert json.loads(result["content"])["story"] == "a"
