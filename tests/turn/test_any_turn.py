"""Whatever a model writes, and whatever the request demands, the turn ends and keeps its promises."""

import json
from random import Random

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FIND, FORMATS, is_valid
from tests.serving import Served, frames
from tests.turn.samples import ANSWER, PAY, answer_format

CALLS = [
    ("pay", {"amount": 2500}),
    ("pay", {"amount": 5}),
    ("pay", {}),
    ("find_bird", {"q": "a long name for a small bird", "n": None}),
    ("find_bird", {"name": "tern"}),
    ("fly", {"to": "Uig"}),
]
TEXTS = [
    "Well.\n",
    '{"story": "a", "amount": 2500}',
    '{"story": "a", "amount": 5}',
    "<|im_start|>",
    "",
]


def random_script(random, format):
    thought = [f"{o}Hm.{format.reasoning.closers[0]}" for o in format.reasoning.openers[:1]]
    calls = write_calls(format, random.choices(CALLS, k=random.randint(0, 2)))
    text = random.choice(["", *thought]) + random.choice(TEXTS) + calls
    at = random.randint(0, len(text))
    return random.choice([text, text, text[:at], text[:at] + random.choice('"}] *') + text[at:]])


@pytest.mark.parametrize("name", FORMATS)
def test_a_turn_ends_with_valid_strict_calls_and_a_valid_answer(name):
    random, format = Random(name), load_format(name)
    served = Served("", format=name, stream_arguments=random.random() < 0.5)
    for _ in range(6):
        served.driver.scripts.clear()
        served.driver.scripts.extend(random_script(random, format) for _ in range(3))
        choice = random.choice(["auto", "auto", "required", "none"])
        is_data = choice != "required" and random.random() < 0.3
        fields = {
            "tool_choice": choice,
            "response_format": answer_format(ANSWER) if is_data else None,
        }
        seen = (list(served.driver.scripts), fields)
        *chunks, last = frames(served.ask(tools=[PAY, FIND], stream=True, max_tokens=500, **fields))
        if "error" in last:
            assert last["error"]["code"] == "schema_not_met", seen
            continue
        deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
        calls = [call["function"] for delta in deltas for call in delta.get("tool_calls", ())]
        assert not calls or choice != "none", seen
        for call in (call for call in calls if call.get("name") == "pay"):
            assert is_valid(PAY["function"]["parameters"], json.loads(call["arguments"])), seen
        if is_data and not calls and last["choices"][0]["finish_reason"] == "stop":
            content = "".join(delta.get("content") or "" for delta in deltas)
            assert is_valid(ANSWER, json.loads(content)), seen
