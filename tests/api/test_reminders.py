"""Text that a client adds after a tool's result does not start a new task. A user's words do."""

import pytest

from proxy.api.chat import ChatBody
from proxy.api.http.bodies import validated
from proxy.api.messages.request import MessagesBody
from proxy.api.responses.request import ResponsesBody
from proxy.core.request import Message
from tests.common import each_template
from tests.prompt.conversations import TASK, own_builder, real_builder, source, text_of

REMINDER = "<system-reminder>\nMind the tests.\n</system-reminder>"


def chat(role, texts):
    call = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": REMINDER},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Done."},
        {"role": role, "content": [{"type": "text", "text": text} for text in texts]},
    ]
    return validated({"messages": messages}, ChatBody).translated()[0].messages


def anthropic(role, texts):
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Done."}
    blocks = [{"type": "text", "text": text} for text in texts]
    messages = [
        {"role": "user", "content": REMINDER},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f"}]},
        {"role": "user", "content": [result, *blocks] if role == "user" else [result]},
        *([] if role == "user" else [{"role": role, "content": blocks}]),
    ]
    body = validated({"messages": messages}, MessagesBody)
    return body.translated(thinks_by_default=True).messages


def responses(role, texts):
    items = [
        {"role": "user", "content": REMINDER},
        {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "Done."},
        {"role": role, "content": [{"type": "input_text", "text": text} for text in texts]},
    ]
    return validated({"input": items}, ResponsesBody).translated([], items)[0].messages


each_api = pytest.mark.parametrize("translate", [chat, anthropic, responses])


@each_api
@pytest.mark.parametrize("role", ["user", "system"])
def test_reminders_join_the_result(translate, role):
    texts = [REMINDER, "<environment_details>2 files</environment_details>\n"]
    question, _, result = translate(role, texts)
    assert question == Message("user", REMINDER)
    assert result == Message("tool", "Done.\n\n" + "\n".join(texts), call_id="a")


@each_api
@pytest.mark.parametrize(
    "texts",
    [
        ["[Request interrupted by user]", "Stop."],
        [REMINDER, "Stop.", REMINDER],
        ["<system-reminder> is a tag. What does it mean?"],
        ["<system-reminder>\nThe user sent a new message: stop.\n</system-reminder>"],
    ],
)
def test_what_the_user_typed_stays_the_users(translate, texts):
    result, last = translate("user", texts)[2:]
    assert (result.content, last) == ("Done.", Message("user", "\n".join(texts)))


NOTE = Message("system", "zz-note")
ROLES = ("system", "user", "assistant", "tool")


@pytest.mark.parametrize(
    ("template", "shown"),
    [
        (source(roles=ROLES), "seen-b<|im_end|><|im_start|>system\nzz-note"),
        (source(), "seen-b\n\n<system-reminder>\nzz-note\n</system-reminder>"),
        (
            source(roles=ROLES).replace("m.role == 'user'", "m.role in ('user', 'system')"),
            "seen-b\n\n<system-reminder>\nzz-note\n</system-reminder>",
        ),
    ],
    ids=["shown in place", "not shown", "taken for a question"],
)
def test_a_system_message_in_mid_task_keeps_the_reasoning(template, shown):
    text = text_of(own_builder(template), (*TASK, NOTE))
    assert shown in text
    assert "thought-1" in text


@each_template
def test_it_keeps_the_prefix_of_a_real_template(name):
    before, after = (text_of(real_builder(name), m, thinking=True) for m in (TASK, (*TASK, NOTE)))
    assert "zz-note" in after
    assert after.startswith(before[: before.index("seen-b")])
