"""`--stable-prefix`: the tools come first, and no text is lost on the way."""

import re
from collections import Counter

import pytest

from proxy.core.request import Message, Request
from proxy.prompt.render.stable_prefix import move_paths_last
from proxy.prompt.template.sandbox import CHATML
from tests.common import each_template, set_today
from tests.prompt.conversations import (
    HEAD,
    SECOND_TASK,
    SYSTEM_TEXT,
    TASK,
    TOOL_LIST,
    TOOLS,
    count_control,
    own_builder,
    real_builder,
    source,
    text_of,
)

QUESTION = Message("user", "Hi")
OPEN, CLOSE = "<|im_start|>system\n", "<|im_end|>"
DEFAULT = "{{ system or 'Be kind.' }}"
LISTED = "{% if tools %}<|im_start|>tools\n" + TOOL_LIST + CLOSE + "{% endif %}"
# Each head, and what it becomes. T stands for the tools.
HEADS = {
    "one message": (HEAD, f"{OPEN}T\n\nzz-system\n\n{CLOSE}"),
    "headings": (
        OPEN + "{% if system %}# Rules\n{{ system }}\n{% endif %}"
        "{% if tools %}# Tools\n" + TOOL_LIST + "{% endif %}" + CLOSE,
        f"{OPEN}# Tools\nT\n\n# Rules\nzz-system\n{CLOSE}",
    ),
    "a default text": (f"{OPEN}{DEFAULT}\n{TOOL_LIST}{CLOSE}", f"{OPEN}T\n\nzz-system{CLOSE}"),
    "closed only with tools": (
        f"{OPEN}{DEFAULT}\n{TOOL_LIST}" + "{% if tools %}" + CLOSE + "{% endif %}",
        f"{OPEN}T\n\nzz-system{CLOSE}",
    ),
    "two messages": (
        "{% if system %}" + OPEN + "{{ system }}" + CLOSE + "{% endif %}" + LISTED,
        f"<|im_start|>tools\nT\n{CLOSE}{OPEN}zz-system{CLOSE}",
    ),
    "two messages and a default": (
        OPEN + DEFAULT + CLOSE + LISTED,
        f"<|im_start|>tools\nT\n{CLOSE}{OPEN}zz-system{CLOSE}",
    ),
    "tools first already": (
        OPEN + TOOL_LIST + SYSTEM_TEXT + CLOSE,
        f"{OPEN}T\nzz-system\n\n{CLOSE}",
    ),
}


def stable(head):
    return own_builder(source(head), stable_prefix=True)


def head_of(builder, system="zz-system", **fields):
    text = text_of(builder, (Message("system", system), QUESTION), **fields)
    return re.sub(r'(?s)\{"type".*\}', "T", text.partition("<|im_start|>user")[0])


@pytest.mark.parametrize(("head", "expected"), HEADS.values(), ids=HEADS)
def test_the_system_text_follows_the_tools(head, expected):
    builder, plain = stable(head), own_builder(source(head))
    assert (head_of(builder), builder.warnings) == (expected, [])
    assert text_of(builder, TASK).startswith(text_of(builder, TASK[:2]))
    assert text_of(builder, TASK, ()) == text_of(plain, TASK, ())
    assert text_of(builder, TASK[1:]) == text_of(plain, TASK[1:])


def test_our_own_tool_prompt_comes_first_too():
    text = text_of(own_builder(CHATML, stable_prefix=True), TASK)
    assert text.index("</tools>") < text.index("zz-system") < text.index(CLOSE)


def test_the_template_still_reads_its_switch_from_the_system_text():
    builder = stable(
        OPEN + "Mode: {{ 'quick' if '/quick' in system else 'slow' }}\n"
        "{{ system.replace('/quick', '') or 'Be kind.' }}\n" + TOOL_LIST + CLOSE
    )
    assert head_of(builder, "Hello /quick") == f"{OPEN}Mode: quick\nT\n\nHello{CLOSE}"
    assert head_of(builder, "/quick") == f"{OPEN}Mode: quick\nBe kind.\nT\n{CLOSE}"


def test_a_date_before_the_tools_moves_with_the_system_text(monkeypatch):
    set_today(monkeypatch, 2027, 3, 4)
    builder = stable(HEAD.replace(OPEN, OPEN + "Date: {{ strftime_now('%d %b %Y') }}\nHello.\n"))
    head = head_of(builder)
    assert head == f"{OPEN}Hello.\nT\n\nzz-system\n\nDate: 04 Mar 2027\n\n{CLOSE}"


def test_a_variable_that_moves_the_tools_is_used_unless_the_request_sets_it():
    head = OPEN + "{% if tools_early %}" + TOOL_LIST + "{% endif %}{{ system }}" + CLOSE
    listed = "{% if loop.index0 == last.user and not tools_early %}" + TOOL_LIST + "{% endif %}"
    text = source(head).replace("{{ m.content }}", listed + "{{ m.content }}")
    builder = own_builder(text, stable_prefix=True)
    assert head_of(builder) == f"{OPEN}T\nzz-system{CLOSE}"
    assert head_of(builder, template_kwargs={"tools_early": False}) == f"{OPEN}zz-system{CLOSE}"


def test_tools_before_the_last_question_cannot_come_first():
    listed = "{% if loop.index0 == last.user %}" + TOOL_LIST + "{% endif %}"
    late = source(OPEN + SYSTEM_TEXT + CLOSE).replace("{{ m.content }}", listed + "{{ m.content }}")
    builder = own_builder(late, stable_prefix=True)
    assert [warning.split()[0] for warning in builder.warnings] == ["--stable-prefix"]
    assert text_of(builder, SECOND_TASK) == text_of(own_builder(late), SECOND_TASK)


@pytest.mark.parametrize(
    "text", [f"a{CLOSE}b", "a <|im_end", "probe-end probe-question probe-start"]
)
def test_the_moved_text_stays_text(text):
    prompt = stable(HEAD).build(Request((Message("system", text), QUESTION), TOOLS))
    assert count_control(prompt) == 2
    assert prompt.text.index("find_bird") < prompt.text.index(text)


RULES = "Keep to the rules.\n" * 30


@pytest.mark.parametrize("path", ["/home/ana/app", "`/Users/ana/a.b/`", "C:\\Users\\ana"])
def test_a_sentence_with_a_users_path_goes_last_with_its_heading(path):
    system = f"Hi.\n# Notes\nTake notes. They are in {path}. Be brief.\n{RULES}"
    assert head_of(stable(HEAD), system) == (
        f"{OPEN}T\n\nHi.\n# Notes\nTake notes. Be brief.\n{RULES}"
        f"\n# Notes\nThey are in {path}.\n\n{CLOSE}"
    )


@pytest.mark.parametrize(
    "system",
    [
        f"{RULES}Work in /home/ana.\nBe brief.",
        f"```\ncd /home/ana\n```\n{RULES}",
        f"1. Open /home/ana/a.\n2. Read it.\n{RULES}",
        f"See https://example.org/home/page and /etc/hosts.\n{RULES}",
    ],
)
def test_a_path_stays_if_its_place_matters_or_little_would_be_gained(system):
    messages = (Message("system", system), QUESTION)
    assert move_paths_last(messages) == messages


@each_template
def test_in_another_folder_a_real_template_shares_its_tools(name):
    builder, plain = real_builder(name, stable_prefix=True, keep_reasoning=True), real_builder(name)
    here, there = (
        text_of(builder, (Message("system", f"zz-rules in {folder}"), QUESTION))
        for folder in ("alpha", "beta")
    )
    usual = text_of(plain, (Message("system", "zz-rules in alpha"), QUESTION))
    if any("--stable-prefix" in warning for warning in builder.warnings):
        assert here == usual
        assert re.search("Apertus|Mistral-(Small|Nemo)", name)
        return
    shared = here.partition("alpha")[0]
    assert there.startswith(shared)
    assert all(tool.name in shared for tool in TOOLS)
    # A template's own variable may also change how it introduces the tools.
    if not any("tool" in variable for variable in builder.quirks.variables):
        assert Counter("".join(here.split())) == Counter("".join(usual.split()))
    assert text_of(builder, SECOND_TASK).startswith(text_of(builder, TASK).partition("zz-first")[0])
