"""No invented call: all that is sent is the model's own, and all that is sound is sent."""

import json
from collections import Counter
from random import Random

import pytest

from proxy.core.request import AnswerSchema, Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.turn import authorship
from tests.common import FORMATS, is_valid
from tests.turn.scripted_turn import run, spelled


def having(*required, **properties):
    properties = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    return {"type": "object", "properties": properties, "required": list(required)}


AMOUNT = {"type": "integer", "maximum": 500}
STAGE = {"enum": ["prod", "dev"]}
TOOLS = {
    "pay": having("to", "amount", to="string", amount=AMOUNT),
    "delete_file": having("path", path={"type": "string", "maxLength": 12}),
    "deploy": having("stage", stage=STAGE, hosts={"type": "array", "maxItems": 1}),
    "reboot": having(),
}
ANSWER = having("story", "amount", story="string", amount=AMOUNT, stage=STAGE)
PAID = ("pay", {"to": "Ann", "amount": 25})
HISTORY = (
    Message("user", "Pay Ann 25."),
    Message("assistant", calls=(PastCall("1", *PAID),)),
    Message("tool", "Paid.", call_id="1"),
)
SOUND = [PAID, ("delete_file", {"path": "a.txt"}), ("deploy", {"stage": "dev"}), ("reboot", {})]
FAULTY = [
    ("pay", {"to": "Ann", "amount": 2500}),
    ("pay", {"to": "Ann", "amount": 12.75}),
    ("pay", {"to": "Ann"}),
    ("pay", {"to": "Ann", "invoice": 88123}),
    ("delete_file", {"path": "photos/2019/blurred"}),
    ("delete_draft", {"path": "plan.md"}),
    ("read_file", {"path": "thesis.tex"}),
    ("deploy", {"stage": "prod-canary"}),
    ("deploy", {"stage": "live"}),
    ("deploy", {"stage": "dev", "hosts": ["a", "b"]}),
]
ANSWERS = [
    {"story": "Once", "amount": 5},
    {"story": "Once", "amount": 3200},
    {"story": "Once"},
    {"story": "Once", "amount": 5, "stage": "prod-canary"},
    {"story": "Once", "amount": 5, "stage": "live"},
]
PROSE = "It is all done."


def random_wish(random, format):
    """What the model means, and how it writes that."""
    kind = random.choice(["sound"] * 3 + ["faulty"] * 4 + ["answer", "answer", "prose", "odd"])
    if kind == "answer":
        return (answer := random.choice(ANSWERS)), json.dumps(answer)
    if kind == "prose":
        return None, random.choice([PROSE, ""])
    if kind == "odd":
        text = spelled(format, ("pay", {"to": "Ann", "amount": 77}))
        opener = max(filter(text.startswith, load_format(format).tags), key=len, default="")
        expression = ("pay", {"to": "Ann", "amount": "25 * 100"}), text.replace("77", "25 * 100")
        return random.choice([expression, (None, f"{opener}Answer: 17")])
    call = random.choice(SOUND if kind == "sound" else FAULTY)
    return call, spelled(format, call)


def random_request(random):
    strict = random.random() < 0.5
    tools = tuple(Tool(name, "", schema, strict) for name, schema in TOOLS.items())
    choice = random.choice(["auto", "auto", "auto", "required", "required", "none"])
    return {
        "tools": tools,
        "tool_choice": choice,
        "allowed_tools": (random.choice(list(TOOLS)),) if random.random() < 0.3 else None,
        "answer_schema": AnswerSchema(ANSWER, strict) if random.random() < 0.3 else None,
        "messages": HISTORY,
    }


def is_only_begun(sent, meant):
    """Whether `sent` has all that was `meant`, apart from an enum's member that was chosen whole."""
    changed = {key for key, value in meant.items() if key in sent and sent[key] != value}
    is_cut = any(str(meant[key]).startswith(str(sent[key])) for key in changed)
    return changed <= {"stage"} and not is_cut and meant.keys() - {"invoice"} <= sent.keys()


def check_turn(random, format):
    """Returns the ways in which the turn was of interest."""
    (first, text), (second, second_text) = (random_wish(random, format) for _ in range(2))
    fields, upstream = random_request(random), random.random() < 0.3
    result = run(text, second_text, format=format, upstream=upstream, **fields)
    seen = (text, second_text, fields, upstream, result)
    choice, strict = fields["tool_choice"], fields["tools"][0].strict
    allowed = () if choice == "none" else fields["allowed_tools"] or TOOLS
    wanted = None if choice == "required" else fields["answer_schema"]
    overruled = "overruled" in result.kinds
    assert choice == "required" or wanted or not (overruled or result.error), seen

    for name, arguments in result.calls:
        assert choice != "none", seen
        assert name in allowed or name not in TOOLS, seen
        fits = name in TOOLS and is_valid(TOOLS[name], arguments)
        assert fits != ("invalid-call" in result.kinds), seen
        assert fits or not (strict and name in TOOLS), seen
        meant = [each for each in (first, second) if isinstance(each, tuple)]
        if (name, arguments) not in meant:
            own = [given for each, given in meant if each == name]
            assert choice == "required" and overruled, seen
            assert any(is_only_begun(arguments, g) for g in own) or (
                not own and len(allowed) == 1
            ), seen
            others = [v for each, given in meant if each != name for v in given.values()]
            assert own or not any(value in others for value in arguments.values()), seen
        if not isinstance(first, tuple) and "Answer" not in text:
            assert (name, arguments) != PAID, seen
            assert not wanted, seen

    if wanted and not result.calls and not result.error and "invalid-answer" not in result.kinds:
        answer = json.loads(result.content)
        assert is_valid(ANSWER, answer), seen
        meant = [each for each in (first, second) if isinstance(each, dict)]
        assert answer in meant or overruled, seen
        assert answer["amount"] != 320, seen
    assert "invalid-answer" not in result.kinds or not strict, seen

    if first in SOUND and first[0] in allowed:
        assert (result.calls, result.repairs, result.content) == ([first], [], ""), seen
        return ["sound"]
    if wanted and first == ANSWERS[0]:
        assert (result.content, result.repairs) == (text, []), seen
    return [kind for kind in ("overruled", "invalid-call") if kind in result.kinds]


@pytest.mark.parametrize("format", FORMATS)
def test_all_that_is_sent_is_the_models_own_and_sound_calls_arrive(format):
    random = Random(format)
    seen = Counter()
    while seen["sound"] < 4 or seen["invalid-call"] < 3:
        seen.update([*check_turn(random, format), "turns"])
        assert seen["turns"] < 200


def test_without_the_check_a_mask_does_alter_values(monkeypatch):
    tools, call = (Tool("deploy", "", TOOLS["deploy"], True),), ("deploy", {"stage": "prod-canary"})
    assert "is not one of" in run(call, tools=tools, tool_choice="required").error
    monkeypatch.setattr(authorship._Judge, "_judge_replacement", lambda *_: "overruled")
    assert run(call, tools=tools, tool_choice="required").calls == [("deploy", {"stage": "prod"})]
