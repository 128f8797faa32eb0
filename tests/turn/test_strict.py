"""A strict tool's call is valid or is not sent, and the model is told a rule before any mask acts."""

import json

import pytest

from proxy.core.events import ToolCall
from proxy.core.request import AnswerSchema
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_call_up_to, write_calls
from proxy.turn.policy import notes
from tests.common import FIND, FORMATS
from tests.serving import HELLO, Served, frames, hermes
from tests.turn.samples import ANSWER, BAD, GOOD, PAY, THINKING, answer_format, strict
from tests.turn.scripted_turn import run

RULE = 'amount is "a lot", which is not of the type integer'
WITHHELD = f"The call to pay was not made, because {RULE}."
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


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
        f"That is too much.\n\n{WITHHELD}",
        "stop",
    )
    assert "withheld-call" in result["repairs"]


def test_a_model_that_will_only_call_gives_neither_a_call_nor_markup():
    result = Served(BAD).chat(tools=[PAY])
    assert (result["calls"], result["content"]) == ([], WITHHELD)


@pytest.mark.parametrize(
    ("reply", "added"), [("I can't help with that.", f"\n\n{WITHHELD}"), ("What amount?", "")]
)
def test_the_client_learns_why_unless_the_model_has_said_it(reply, added):
    body = Served(BAD, reply).ask(tools=[PAY]).json()
    assert body["choices"][0]["message"]["content"] == reply + added
    assert body["toolcall_proxy"]["repairs"][-1]["detail"] == WITHHELD


@pytest.mark.parametrize(("first", "second"), [(2500, 500), (12.75, 13)])
def test_a_number_that_is_changed_to_fit_is_a_second_break(first, second):
    scripts = [hermes("pay", amount=amount) for amount in (first, second)]
    result = Served(*scripts, "No.").chat(tools=[PAY])
    assert (result["calls"], f"amount is {first}," in result["content"]) == ([], True)
    error = Served(*scripts).ask(tools=[PAY], tool_choice="required").json()["error"]
    assert (error["code"], f"$.amount: {first}" in error["message"]) == ("schema_not_met", True)


def test_another_call_in_between_does_not_let_the_changed_number_through():
    second = hermes(q="tern") + hermes("pay", amount=500)
    result = Served(hermes("pay", amount=2500), second, "").chat(tools=[PAY, FIND])
    assert result["calls"] == [("find_bird", {"q": "tern"})]


def test_an_unknown_name_is_not_sent_where_all_tools_are_strict():
    result = Served(hermes("send", amount=5)).chat(tools=[PAY])
    assert (result["calls"], result["content"]) == (
        [],
        "The call to send was not made, because there is no such tool.",
    )


DATE = {"type": "string", "format": "date"}
MASKED = {
    "a required key": ({"enum": ["x"]}, {}, {"v": "x"}),
    "a member": ({"enum": ["low", "high"]}, {"v": "hot"}, {"v": "high"}),
    "a first character": ({"type": "string", "pattern": "^[0-9]+$"}, {"v": "#17"}, {"v": "17"}),
    "a cut member": ({"enum": ["prod"]}, {"v": "prod-canary"}, None),
    "a cut string": ({"type": "string", "pattern": "^[0-9]+$"}, {"v": "17b"}, None),
    "a bent string": (DATE, {"v": "3 March 2027"}, None),
    "a long string": ({"type": "string", "maxLength": 2}, {"v": "abc"}, None),
    "a long list": ({"type": "array", "maxItems": 1}, {"v": [1, 2]}, None),
    "another number": ({"enum": [100, 500]}, {"v": 5000}, None),
}


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "lfm2", "gemma4", "answer"])
@pytest.mark.parametrize("case", MASKED)
def test_where_it_is_demanded_a_mask_may_begin_a_value_and_no_more(format, case):
    schema, written, expected = MASKED[case]
    (tool,) = read_tools([strict("t", v=schema)])
    if format == "answer":
        result = run(json.dumps(written), answer_schema=AnswerSchema(tool.parameters, True))
        sent = None if result.error else json.loads(result.content)
    else:
        result = run(("t", written), format=format, tools=(tool,), tool_choice="required")
        sent = result.calls[0][1] if result.calls else None
    assert (sent, "overruled" in result.kinds) == (expected, bool(expected))
    assert expected or "does not fit its schema at $.v" in result.error


@pytest.mark.parametrize("format", FORMATS)
def test_a_key_that_a_demanded_call_still_lacks_is_written_for_the_model(format):
    loaded, given = load_format(format), {"to": "Ann"}
    first, whole = (write_calls(loaded, [("t", each)]) for each in (given, given | {"amount": 25}))
    call = ToolCall("t", json.dumps(given))
    rest = whole.removeprefix(write_call_up_to(loaded, call, "amount", is_string=False))
    tools = [strict("t", to="string", amount="integer"), FIND]
    result = Served(first, first, rest, format=format).chat(tools=tools, tool_choice="required")
    assert (result["calls"], result["repairs"][-1]) == (
        [("t", given | {"amount": 25})],
        "overruled",
    )


def test_so_is_one_that_an_answer_still_lacks():
    served = Served('{"story": "a"}', '"}', " 25}")
    result = served.chat(tools=[], response_format=answer_format(ANSWER))
    assert (result["content"], result["repairs"][-1]) == (
        '{"story": "a", "amount": 25}',
        "overruled",
    )


@pytest.mark.parametrize("rate", ["1.50", "0.12345678901234567890123", "1e3"])
def test_a_number_keeps_its_digits_when_the_server_writes_a_key(rate):
    first = hermes("t", rate=4321).replace("4321", rate)
    served = Served(first, first, " 25}}\n</tool_call>")
    tools = [strict("t", rate="number", amount="integer"), FIND]
    result = served.chat(tools=tools, tool_choice="required")
    assert result["calls"] == [("t", {"rate": float(rate), "amount": 25})]
    assert served.driver.prompt().endswith(f'{{"rate": {rate}, "amount":')


def test_a_required_key_never_gets_the_value_of_the_key_that_it_replaces():
    (pay,) = read_tools([strict("pay", amount="integer")])
    pay.parameters["additionalProperties"] = False
    result = run(("pay", {"invoice": 88123}), tools=(pay,), tool_choice="required")
    assert (result.calls, "amount" in result.error) == ([], True)


@pytest.mark.parametrize("path", ["/v1/messages", "/api/chat"])
def test_a_schema_is_strict_in_an_api_that_has_no_such_field(path):
    served = Served('{"story": "", "amount": 3200}', " 3200}")
    format = {"type": "json_schema", "schema": ANSWER}
    fields = {"format": ANSWER} if path == "/api/chat" else {"output_config": {"format": format}}
    body = {"model": "scripted", "messages": HELLO, "stream": False} | fields
    assert served.post(path, json=body).status_code == 422


@pytest.mark.parametrize("format", ["hermes", "smollm2", "lfm2", "minimax-m2"])
@pytest.mark.parametrize("mended", [True, False])
def test_calls_before_a_broken_one_stand_and_are_sent_once(format, mended):
    def model(prompt):
        amount = 500 if mended and RULE in prompt else "a lot"
        text = write_calls(
            load_format(format), [("find_bird", {"q": "a"}), ("pay", {"amount": amount})]
        )
        return text.removeprefix(prompt.rpartition("assistant\n")[2])

    result = Served(model, format=format).chat(tools=[PAY, FIND], tool_choice="required")
    assert result["calls"] == [("find_bird", {"q": "a"}), *[("pay", {"amount": 500})] * mended]
    assert (result["content"], "withheld-call" in result["repairs"]) == (
        None if mended else WITHHELD,
        not mended,
    )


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
        2,
    )
    assert "$.v: [1, 1] has non-unique elements" in error["message"]


@pytest.mark.parametrize(("flag", "amount"), [(False, "a lot"), (True, 500)])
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
    served = Served(thought + BAD, "No amount.", "Bye.", driver={"template": THINKING})
    result = served.chat(tools=[PAY], tool_choice=choice)
    assert (result["content"], (result["reasoning"] or "").strip()) == (
        "No amount.",
        "Hm." * bool(thought),
    )
    later = {"role": "tool", "content": "More"} if not thought else None
    history = [*HELLO, result["message"], *filter(None, [later])]
    served.chat(tools=[PAY], tool_choice=choice, messages=history)
    first, second, third = (served.driver.prompt(index) for index in range(3))
    assert (notes.NO_CALL if choice == "none" else RULE) in second
    assert second.startswith(first + thought.removesuffix("</think>")) == bool(thought)
    assert third.startswith(second + "No amount.")


@pytest.mark.parametrize("thought", ["", "<think>\nHm.\n</think>"])
@pytest.mark.parametrize(
    ("rule", "scripts", "note"),
    [
        ({"tool_choice": "none"}, [BAD, "No."], notes.NO_CALL),
        ({}, [BAD, BAD, BAD, "No."], "Do not call a tool"),
        ({"tool_choice": "required"}, ["Hi.", hermes("pay", amount=3)], "must be a"),
        ({"response_format": {"type": "json_object"}}, ["Hi.", "{}"], "as JSON that fits"),
    ],
    ids=["no calls", "a withheld call", "a demanded call", "a demanded format"],
)
def test_a_note_does_not_outlive_the_rule_that_it_states(thought, rule, scripts, note):
    served = Served(thought + scripts[0], *scripts[1:], driver={"template": THINKING})
    answer = served.chat(tools=[PAY], **rule)["message"]
    assert note in served.driver.prompt()
    body = {"messages": [*HELLO, answer, {"role": "tool", "content": "More"}], "tools": [PAY]}
    prompt = served.post("/apply-template", json=body).json()["prompt"]
    assert note not in prompt and "More" in prompt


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


def contents(response):
    return [text for f in frames(response) if (text := f["choices"][0]["delta"].get("content"))]


def test_an_answer_streams_and_rewinds_only_to_the_value_that_broke_a_rule():
    served = Served('{"story": "Once upon a time", "amount": "a lot"}', " 499}")
    parts = contents(served.ask(tools=[], response_format=answer_format(ANSWER), stream=True))
    assert "".join(parts) == '{"story": "Once upon a time", "amount": 499}'
    assert len(parts) > 10
    assert RULE in served.driver.prompt()


def test_an_inner_quote_in_an_answer_is_retried():
    served = Served('{"story": "Say "hi", "amount": 1}', '\\"hi\\"", "amount": 1}')
    result = served.chat(tools=[], response_format=answer_format(ANSWER))
    assert json.loads(result["content"]) == {"story": 'Say "hi"', "amount": 1}


@pytest.mark.parametrize("second", [" 3200}", " 400}"])
def test_a_number_in_an_answer_is_never_changed(second):
    def ask(strict):
        served = Served('{"story": "", "amount": 3200}', second)
        return served.ask(tools=[], response_format=answer_format(ANSWER, strict)).json()

    assert "3200 is greater than the maximum of 500" in ask(True)["error"]["message"]
    loose = ask(False)
    assert json.loads(loose["choices"][0]["message"]["content"])["amount"] == 3200
    assert [each["kind"] for each in loose["toolcall_proxy"]["repairs"]] == ["invalid-answer"]


@pytest.mark.parametrize(
    "written",
    [
        '{"story": "a\nb", "amount": 1}',
        '{"story": "a\\nb", "amount": 1}\n\nThat is all.',
        '{"story": "a\\nb", "amount": 1,}',
    ],
    ids=["a raw line break", "words after it", "a spare comma"],
)
@pytest.mark.parametrize("strict", [False, True])
def test_an_answers_punctuation_is_ours(written, strict):
    whole = '{"story": "a\\nb", "amount": 1}'
    assert run(written, whole, answer_schema=AnswerSchema(ANSWER, strict)).content == whole


def test_an_answer_in_single_quotes_is_written_again():
    assert run("'a'", '"a"', answer_schema=AnswerSchema({"type": "string"})).content == '"a"'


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
    served = Served('{"story": "a", "sum": 5}', '", "amount": 5}')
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
    served = Served('{"story": "a"', '", "amount": 1}')
    result = served.chat(tools=[], response_format=answer_format(ANSWER))
    assert json.loads(result["content"])["story"] == "a"
