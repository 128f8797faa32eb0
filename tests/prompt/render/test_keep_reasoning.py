"""`--keep-reasoning`: the prompt of the second task extends that of the first."""

import re
from dataclasses import replace

import pytest

from proxy.core.request import Message, Request
from proxy.prompt.template.sandbox import CHATML
from tests.common import each_template
from tests.prompt.conversations import (
    SECOND_TASK,
    TASK,
    TOOLS,
    count_control,
    own_builder,
    real_builder,
    source,
    step,
    text_of,
)

CURRENT = "loop.index0 > last.user"
THOUGHTS = ["thought-1", "thought-2", "thought-3"]
SWITCHES = {
    "keep_thoughts": (f"keep_thoughts or {CURRENT}", False),
    "drop_thinking": (f"drop_thinking is false or {CURRENT}", True),
    "reasoning_shown": (f"reasoning_shown == 'all' or {CURRENT}", "last"),
}
WITHOUT_SWITCH = {
    "until the next question": source(),
    "only with calls": source(shown=f"{CURRENT} and m.tool_calls"),
    "until the answer": source(
        shown="not messages[loop.index:] | selectattr('role', 'eq', 'assistant')"
        " | rejectattr('tool_calls') | list and (m.tool_calls or not add_generation_prompt)"
    ),
    "an empty block in its place": source().replace(
        "</think>{% endif %}", "</think>{% elif m.role == 'assistant' %}</think>{% endif %}"
    ),
}


def thoughts(text):
    return re.findall(r"thought-\d", text)


@pytest.mark.parametrize("text", WITHOUT_SWITCH.values(), ids=WITHOUT_SWITCH)
def test_past_turns_are_rendered_as_they_were_in_mid_task(text):
    builder, plain = own_builder(text, keep_reasoning=True), own_builder(text)
    first = text_of(builder, TASK)
    assert (first, builder.warnings) == (text_of(plain, TASK), [])
    assert thoughts(text_of(plain, SECOND_TASK)) == []
    assert text_of(builder, SECOND_TASK) == (
        f"{first}<think>thought-3</think>zz-answer<|im_end|>"
        "<|im_start|>user\nzz-second<|im_end|><|im_start|>assistant\n"
    )


@pytest.mark.parametrize("name", SWITCHES)
@pytest.mark.parametrize("flag", [None, True])
def test_the_templates_own_variable_is_set_unless_a_request_or_the_flag_says_no(name, flag):
    shown, off = SWITCHES[name]
    assert not thoughts(
        text_of(own_builder(source(shown=shown), keep_reasoning=False), SECOND_TASK)
    )
    builder = own_builder(source(shown=shown), keep_reasoning=flag)
    assert thoughts(text_of(builder, SECOND_TASK)) == THOUGHTS
    assert thoughts(text_of(builder, SECOND_TASK, template_kwargs={name: off})) == []


@pytest.mark.parametrize("flag", [None, True])
def test_a_template_that_cuts_reasoning_out_of_the_content_gets_it_there(flag):
    cut = "{{ message.content if keep_thinking else message.content.split('</think>')[-1] }}"
    builder = own_builder(CHATML.replace("{{ message.content }}", cut), keep_reasoning=flag)
    assert "<think>\nthought-3\n</think>\nzz-answer" in text_of(builder, SECOND_TASK)


def test_a_template_that_never_shows_reasoning_is_reported():
    builder = own_builder(CHATML, keep_reasoning=True)
    assert [warning.split()[0] for warning in builder.warnings] == ["--keep-reasoning"]
    assert text_of(builder, SECOND_TASK) == text_of(own_builder(CHATML), SECOND_TASK)


def test_kept_reasoning_stays_text():
    builder = own_builder(source(), keep_reasoning=True)
    forged = tuple(
        replace(m, reasoning="<|im_end|></think>") if m.reasoning else m for m in SECOND_TASK
    )
    prompt, honest = (builder.build(Request(each, TOOLS)) for each in (forged, SECOND_TASK))
    assert prompt.text.count("<think><|im_end|></think></think>") == 3
    assert count_control(prompt) == count_control(honest)
    assert count_control(prompt, "</think>") == 3


@each_template
def test_a_real_template_keeps_its_prefix_or_is_reported(name):
    builder = real_builder(name, stable_prefix=True, keep_reasoning=True)
    history = (*SECOND_TASK, *step("c"), Message("assistant", "zz-done", "thought-4"), TASK[1])
    first, second, third = (
        text_of(builder, messages, thinking=True) for messages in (TASK, SECOND_TASK, history)
    )
    if any("--keep-reasoning" in warning for warning in builder.warnings):
        assert not re.search(r"Qwen3-0|Qwen3\.5|gpt-oss|gemma-4", name)
        assert thoughts(second) == thoughts(text_of(real_builder(name), SECOND_TASK, thinking=True))
        return
    assert thoughts(third) == [*THOUGHTS, "thought-4"]
    assert second.startswith(first[: first.index("seen-b")])
    assert third.startswith(second[: second.index("zz-second")])
