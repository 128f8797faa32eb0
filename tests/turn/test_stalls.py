"""Recoveries: a stalled turn gets one more try, and a sound one costs no second job."""

import json

import pytest

from proxy.constraint.guide import BUDGET_SENTENCE
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.turn.policy import notes
from tests.common import FIND
from tests.serving import HELLO, Served, frames, hermes

CALL = hermes(q="tern")
TERN = ("find_bird", {"q": "tern"})
BARE = json.dumps({"name": "find_bird", "arguments": {"q": "tern"}})


def outcome(served, **fields):
    result = served.chat(**fields)
    return result["content"], result["calls"], result["repairs"], len(served.driver.jobs)


@pytest.mark.parametrize("silence", ["", "\n\n", "<think>I should look.</think>\n\n"])
def test_an_empty_turn_is_tried_again_after_a_note(silence):
    served = Served(silence, CALL)
    assert outcome(served) == (None, [TERN], ["empty-turn"], 2)
    assert notes.EMPTY in served.driver.prompt()


@pytest.mark.parametrize("fields", [{}, {"tools": []}, {"tool_choice": "none"}])
def test_a_model_may_stay_silent(fields):
    assert outcome(Served(""), **fields) == ("", [], ["empty-turn"], 2)


@pytest.mark.parametrize(
    "said",
    [
        "Let me count the lines:",
        "Ich schaue nach:\n\n",
        "我来查一下\N{FULLWIDTH COLON}",
        "The file is there. Now I'll run the tests.",
        "OK, let me first check setup.py",
    ],
)
@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "mistral"])
def test_a_model_that_announces_an_action_may_add_the_call(said, format):
    served = Served(said, write_calls(load_format(format), [TERN]), format=format)
    content, *rest = outcome(served)
    assert (content.strip(), rest) == (said.strip(), [[TERN], ["announced-action"], 2])
    first, second = (job.tokens for job in served.driver.jobs)
    assert second[: len(first)] == first


@pytest.mark.parametrize(
    "more", ["", "There are 17 lines.", "<tool_call>I cannot.", CALL[:40] + "x" * 99]
)
@pytest.mark.parametrize("streams", [False, True])
def test_nothing_but_a_call_is_added_to_an_announcement(more, streams):
    served = Served("Let me count:", more, stream_arguments=streams)
    choices = [c["choices"][0] for c in frames(served.ask(stream=True, max_tokens=90))]
    assert "".join(each["delta"].get("content") or "" for each in choices) == "Let me count:"
    assert not any(each["delta"].get("tool_calls") for each in choices)
    assert [each["finish_reason"] for each in choices if each["finish_reason"]] == ["stop"]


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        ("There are 17 lines.", {}),
        ("Let me know if you need more.", {}),
        ("I'll delete it once you confirm.", {}),
        ("I will try again later.", {}),
        ("I'll be here.", {}),
        ("Please paste the error here:", {}),
        ("Shall I check the log?", {}),
        ("Let me check. It has 17 lines.", {}),
        ("```python\ndef add(a, b):", {}),
        ("Name:", {"tools": []}),
        ("Name:", {"tool_choice": "none"}),
    ],
)
def test_a_finished_answer_stays_finished(said, fields):
    assert outcome(Served(said, CALL), **fields) == (said, [], [], 1)


def test_an_announcement_that_a_stop_string_ends_stays_ended():
    assert outcome(Served("Thought:END", CALL), stop=["END"]) == ("Thought:", [], [], 1)


def test_a_recovered_turn_goes_back_into_the_prompt_as_it_was_generated():
    served = Served("Let me look:", CALL, "Found.")
    message = served.chat()["message"]
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "One."}
    served.chat(messages=[*HELLO, message, result])
    assert served.driver.prompt().startswith(served.driver.prompt(1) + CALL)


@pytest.mark.parametrize(
    "said",
    [
        f"I will look. {BARE} One moment.",
        f"Like so:\n{json.dumps(json.loads(BARE), indent=2)}",
        f"Like so:\n```json\n{BARE}\n```",
        f"Code:\n```python\nx = 1\n{CALL}",
        "Code:\n```\n" + write_calls(load_format("qwen3-coder"), [TERN]),
    ],
    ids=["amid", "indented", "fenced", "unclosed", "unclosed-xml"],
)
def test_a_call_in_text_is_reported_and_never_made(said):
    assert outcome(Served(said, CALL)) == (said, [], ["call-as-text"], 1)


@pytest.mark.parametrize(
    "said",
    [
        'It is {"name": "find_bird", "description": "Finds birds."}, I think.',
        'Try {"name": "other", "arguments": {}} there.',
        'So {"name": "find_bird", ' + '"a": {' * 300,
    ],
    ids=["definition", "undeclared", "broken"],
)
def test_other_json_is_no_call_in_text(said):
    assert outcome(Served(said), max_tokens=9000) == (said, [], [], 1)


def test_prose_after_an_opener_goes_on_in_the_models_own_words():
    served = Served("<tool_call>I have no data.", "<tool_call>I have no data.", " have no data.")
    assert served.chat()["content"] == "I have no data."
    assert served.driver.prompt().endswith("assistant\nI")
    assert outcome(Served("<tool_call>I have no data.", CALL))[1] == [TERN]


def history(*steps):
    """Each step is a query and its result."""
    messages = [*HELLO]
    for at, (query, result) in enumerate(steps):
        function = {"name": "find_bird", "arguments": json.dumps({"q": query})}
        call = {"id": f"c{at}", "type": "function", "function": function}
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{at}", "content": result})
    return messages


A, B, C = ("tern", "None."), ("gull", "None."), ("skua", "None.")


@pytest.mark.parametrize(
    ("messages", "is_told"),
    [
        (history(A, A), False),
        (history(A, A, A), True),
        (history(A, A, A, A), False),
        (history(A, B, A, B, A, B), True),
        (history(A, B, A, C, A), False),
        (history(("tern", "10%"), ("tern", "20%"), ("tern", "30%")), False),
        ([*history(A, A), {"role": "assistant", "content": "None."}, *history(A)], False),
    ],
    ids=["twice", "thrice", "told-already", "cycle", "progress", "other-results", "new-task"],
)
def test_the_third_equal_result_gets_a_note_and_the_call_may_be_made_again(messages, is_told):
    served = Served(CALL)
    assert outcome(served, messages=messages) == (None, [TERN], ["repeated-call"] * is_told, 1)
    assert (notes.repeated("find_bird", 3) in served.driver.prompt()) == is_told


def test_polling_goes_on_and_each_prompt_extends_the_last():
    served, messages = Served(CALL), [*HELLO]
    for _ in range(8):
        message = served.chat(messages=messages)["message"]
        id = message["tool_calls"][0]["id"]
        messages += [message, {"role": "tool", "tool_call_id": id, "content": "Running."}]
    prompts = [served.driver.prompt(at) for at in range(8)]
    assert all(prompts[at + 1].startswith(prompts[at] + CALL) for at in range(7))
    assert prompts[-1].count("You have got this result") == 2


def test_a_short_loop_in_a_value_is_noticed_early():
    served = Served(hermes(q="tern, " * 999), CALL)
    assert outcome(served) == (None, [TERN], ["loop-interrupted"], 2)
    assert served.driver.written < 400


def test_a_copy_of_repetition_in_the_prompt_is_no_loop():
    grid = '"0", "0"\n' * 80
    served, asked = Served(hermes(q=grid)), [{"role": "user", "content": f"Save:\n{grid}"}]
    assert outcome(served, messages=asked) == (None, [("find_bird", {"q": grid})], [], 1)


@pytest.mark.parametrize(
    "thought", ["Hm, é. ", "Is it a tern, or a gull, or even a skua? Let me see. "]
)
def test_reasoning_that_loops_is_closed_for_an_answer(thought):
    served = Served("<think>" + thought * 999, "A tern.")
    result = served.chat(max_tokens=20_000)
    assert (result["content"], result["finish"]) == ("A tern.", "stop")
    assert result["repairs"] == ["loop-interrupted", "reasoning-cut"]
    assert result["reasoning"].endswith(BUDGET_SENTENCE)


COUNTING = "<think>" + " ".join(map(str, range(999)))


@pytest.mark.parametrize("limit", [200, 1000])
def test_reasoning_ends_in_time_for_an_answer(limit):
    result = Served(COUNTING).chat(max_tokens=limit, seed=1)
    assert "reasoning-cut" in result["repairs"]
    # The scripted model has a token for each byte.
    assert limit * 0.45 < result["reasoning"].index(BUDGET_SENTENCE) < limit * 0.8


def test_reasoning_that_leaves_room_is_not_touched():
    assert outcome(Served(COUNTING[:700] + "</think>A tern."), max_tokens=1000) == (
        "A tern.",
        [],
        [],
        1,
    )


def ollama(served, messages, **fields):
    body = {"model": "scripted", "messages": messages, "stream": False} | fields
    message = served.post("/api/chat", json=body).json()["message"]
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message["content"], [(call["name"], call["arguments"]) for call in calls]


RESULT = [
    *HELLO,
    {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {}}}]},
    {"role": "tool", "content": "Noon."},
]


def test_ollamas_route_takes_a_marked_call_after_a_result_even_without_tools():
    assert ollama(Served(CALL), RESULT) == ("", [TERN])
    assert ollama(Served(BARE), RESULT) == (BARE, [])
    assert ollama(Served(CALL), [*RESULT, *HELLO]) == (CALL, [])
    assert ollama(Served(CALL), RESULT, tools=[]) == (CALL, [])
    assert ollama(Served(CALL, recover=False), RESULT) == (CALL, [])
    assert ollama(Served(CALL), RESULT, tools=[FIND]) == ("", [TERN])
    assert Served(CALL).chat(messages=history(A), tools=None)["content"] == CALL


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        ("", {}),
        ("Let me look:", {}),
        (CALL, {"messages": history(A, A, A)}),
        (hermes(q="tern, " * 200), {}),
        (COUNTING, {"max_tokens": 300}),
    ],
    ids=["empty", "announced", "repeated", "value", "reasoning"],
)
def test_no_recover_turns_each_off(script, fields):
    assert outcome(Served(script, recover=False), **fields)[2:] == ([], 1)
