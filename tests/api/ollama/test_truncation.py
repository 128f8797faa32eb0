from itertools import pairwise

import pytest

from tests.api.ollama.asking import chat, error, generate, lines, reports
from tests.serving import Served

SYSTEM = {"role": "system", "content": "Be brief."}


def small(context=2000):
    return Served("Hi", driver={"context": context})


def talk(turns):
    """The system message, and a conversation that ends with question number `turns`."""
    said = [(role, f"{role[0]}{n:03}. " + "x " * 20) for n in range(turns + 1) for role in ("user", "assistant")]  # fmt: skip
    return [SYSTEM, *({"role": role, "content": text} for role, text in said[:-1])]


def test_the_oldest_turns_go_only_on_request_and_are_reported():
    served, messages = small(), talk(40)
    for truncate in (None, False):
        assert "too long" in error(chat(served, messages=messages, tools=None, truncate=truncate))
    (report,) = reports(chat(served, messages=messages, tools=None, truncate=True))
    prompt = served.driver.prompt()
    kept = [message for message in messages if message["content"] in prompt]
    assert kept == [SYSTEM, *messages[1 - len(kept) :]]
    assert kept[1]["role"] == "user" and len(kept) > 10
    assert report.endswith(f": {len(messages) - len(kept)}")
    assert len(served.driver.jobs[0].tokens) <= 2000 * 7 / 8


def test_what_fits_is_left_alone():
    served = small()
    assert reports(chat(served, messages=talk(3), tools=None, truncate=True)) == []
    assert "u000" in served.driver.prompt()


def test_the_cut_stays_in_place_for_several_requests():
    served = small(4000)
    for turns in range(40, 72):
        lines(chat(served, messages=talk(turns), tools=None, truncate=True))
    prompts = [served.driver.prompt(at) for at in range(32)]
    assert sum(not later.startswith(earlier) for earlier, later in pairwise(prompts)) <= 4


def test_a_long_task_keeps_its_question_and_whole_rounds():
    served, messages = small(), [{"role": "user", "content": "Find them all."}]
    for n in range(40):
        call = {"function": {"name": "find_bird", "arguments": {"q": f"bird{n:02}"}}}
        messages += [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f"seen{n:02}"}]  # fmt: skip
    assert len(reports(chat(served, messages=messages, truncate=True))) == 1
    prompt = served.driver.prompt()
    calls, results = (
        [n for n in range(40) if f"{word}{n:02}" in prompt] for word in ("bird", "seen")
    )
    assert "Find them all." in prompt and calls == results and calls[-1] == 39


@pytest.mark.parametrize("earlier", [[], talk(2)[:-1]])
def test_a_last_message_that_is_too_long_is_never_cut(earlier):
    messages = [*earlier, {"role": "user", "content": "x " * 2000}]
    assert "too long" in error(chat(small(), messages=messages, truncate=True))


def test_a_context_is_truncated_too():
    served, context = small(300), None
    for n in range(6):
        answer = generate(served, prompt=f"{n} " * 30, context=context, truncate=True)
        context = answer.json()["context"]
    assert reports(answer) and "0 0" not in served.driver.prompt()
