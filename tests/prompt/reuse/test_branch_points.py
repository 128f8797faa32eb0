"""Where the prompt encoder tells an engine with checkpoints that later prompts will diverge."""

import os
from functools import cache

import pytest

from proxy.core.request import Message, PastCall, Request
from proxy.core.settings import ModelSettings
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.prompt.encoder import PromptEncoder
from proxy.prompt.template.sandbox import Template
from tests.common import FAMILIES, FIND, NOW, TEMPLATES, needs_templates
from tests.scripted import vocabulary
from tests.turn.samples import THINKING

TOOLS = read_tools([FIND, NOW])
RULES = " ".join(f"Rule {number} holds." for number in range(100))
STEP = (
    Message("assistant", reasoning="Look it up.", calls=(PastCall("1", "find_bird", {"q": "x"}),)),
    Message("tool", "Go on. " * 5, call_id="1"),
)
REAL = ["Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it", "LFM2.5-8B-A1B"]


compiled = cache(Template)


@pytest.fixture(params=["own", *(pytest.param(name, marks=needs_templates) for name in REAL)])
def encoder(request):
    source, format, words = THINKING, "hermes", vocabulary()
    if request.param != "own":
        family = FAMILIES[f"{request.param}.jinja"]
        source, format = (TEMPLATES / f"{request.param}.jinja").read_text(), family["family"]
        words = vocabulary(["<|end|>"], family["stop"])
    settings = ModelSettings(keep_reasoning=False)
    return PromptEncoder(
        compiled(source), load_format(format), words, settings, finds_branch_points=True
    )


def lost(earlier, later):
    """How many tokens that the two prompts share lie after the last branch point among them."""
    shared = len(os.path.commonprefix([earlier.tokens, later.tokens]))  # noqa: RUF071
    return shared - max(at for at in earlier.branch_points if at <= shared)


def prompt(encoder, system, *later):
    return encoder.render(Request((Message("system", system), *later), TOOLS))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("cwd: /home/a/alpha", "cwd: /home/a/beta"),
        ("cwd: C:\\work\\alpha", "cwd: C:\\work\\beta"),
        ("Today: Fri Dec 25 2026", "Today: Sat Dec 26 2026"),
    ],
)
def test_a_path_or_a_date_in_the_middle_of_the_system_text(encoder, one, other):
    prompts = [
        prompt(encoder, f"{RULES}\n{line}\n{RULES}", Message("user", "Hi")) for line in (one, other)
    ]
    assert lost(*prompts) < 12


def test_the_end_of_a_long_system_text_or_first_message(encoder):
    hello = Message("user", "Hi")
    assert lost(*(prompt(encoder, f"{RULES} {end}", hello) for end in ("Be", "Do"))) <= 512
    questions = (Message("user", f"{RULES} {end}") for end in ("Which?", "Any?"))
    assert lost(*(prompt(encoder, "Be brief.", each) for each in questions)) <= 512


def test_another_first_message(encoder):
    assert lost(*(prompt(encoder, RULES, Message("user", text)) for text in ("Hi", "Well"))) == 0


def test_the_start_of_the_task_whose_reasoning_will_be_dropped(encoder):
    earlier = (Message("user", "Go on."), Message("assistant", "Where to?"))
    task = (*earlier, Message("user", "Go on."), *STEP, *STEP)
    following = (*task, Message("assistant", "Done."), Message("user", "More"))
    assert lost(prompt(encoder, RULES, *task), prompt(encoder, RULES, *following)) < 10


@pytest.mark.parametrize("text", ["Done.", ""])
def test_what_is_prefetched_is_the_next_prompt_up_to_the_unknown(encoder, text):
    task = (Message("system", RULES), Message("user", "Hi"), *STEP)
    ahead = encoder.render_next(Request(task, TOOLS), Message("assistant", text, "So."))
    returned = (Message("assistant", "Done.", "So."), Message("user", "More"))
    real = encoder.render(Request((*task, *returned), TOOLS))
    assert real.tokens[: len(ahead.tokens)] == ahead.tokens
    unknown = real.text[real.text.rindex("More" if text else "Done.") :]
    assert len(real.tokens) - len(ahead.tokens) <= encoder.count(unknown) + 1
