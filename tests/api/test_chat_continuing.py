"""vLLM's `continue_final_message` and `add_generation_prompt`."""

import openai
import pytest

from proxy.prompt.template.sandbox import CHATML
from tests.api.sdks import openai_client, repairs
from tests.serving import HELLO, Served, frames

CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def create(served, *more, fields=CONTINUE, **options):
    return openai_client(served).chat.completions.create(
        model="any", messages=[*HELLO, *more], extra_body=fields, **options
    )


def assistant(content, **more):
    return {"role": "assistant", "content": content} | more


@pytest.mark.parametrize("fields", [CONTINUE, {"continue_final_message": True}])
def test_the_final_message_is_continued_and_repeated_only_by_echo(fields):
    served, start = Served(" a tern."), assistant("It is")
    assert create(served, start, fields=fields).choices[0].message.content == " a tern."
    assert served.driver.prompt().endswith("<|im_start|>assistant\nIt is")
    shown = served.post("/apply-template", json={"messages": [*HELLO, start]} | fields)
    assert shown.json()["prompt"] == served.driver.prompt()
    echoing = {"messages": [*HELLO, start], "echo": True, "stream": True} | fields
    chunks = frames(served.post("/v1/chat/completions", json=echoing))
    assert "".join(c["choices"][0]["delta"].get("content", "") for c in chunks) == "It is a tern."


@pytest.mark.parametrize("opened", ["", "<think>\n"])
@pytest.mark.parametrize(
    ("start", "prefill", "script", "reasoning", "content"),
    [
        (assistant("", reasoning_content="It dives"), "<think>\nIt dives", ", so.</think>A tern.", ", so.", "A tern."),
        (assistant("<think>\nIt dives"), "<think>\nIt dives", ", so.</think>A tern.", ", so.", "A tern."),
        (assistant("A", reasoning_content="It dives."), "<think>\nIt dives.\n</think>\n\nA", " tern.", None, " tern."),
    ],
)  # fmt: skip
def test_its_reasoning_is_kept_or_continued(opened, start, prefill, script, reasoning, content):
    served = Served(script, driver={"template": CHATML + "{{ opened }}"})
    answer = create(served, start, fields=CONTINUE | {"chat_template_kwargs": {"opened": opened}})
    message = answer.choices[0].message
    assert served.driver.prompt().endswith(f"<|im_start|>assistant\n{prefill}")
    assert (getattr(message, "reasoning_content", None), message.content) == (reasoning, content)


@pytest.mark.parametrize(
    "opened", ["", "<|start|>assistant", "<|start|>assistant<|channel|>final<|message|>"]
)
def test_the_markers_before_the_text_stand_once_whatever_the_template_wrote(opened):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}" + opened
    served = Served(" tern.", format="harmony", driver={"template": template})
    assert create(served, assistant("A")).choices[0].message.content == " tern."
    assert served.driver.prompt() == "Hello<|start|>assistant<|channel|>final<|message|>A"


def test_reasoning_and_answer_are_two_messages_where_the_format_has_them_so():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}<|start|>assistant"
    served = Served(" tern.", format="harmony", driver={"template": template})
    answer = create(served, assistant("A", reasoning_content="It dives."))
    assert answer.choices[0].message.content == " tern."
    assert served.driver.prompt().endswith(
        "<|channel|>analysis<|message|>It dives.<|end|><|start|>assistant<|channel|>final<|message|>A"
    )


@pytest.mark.parametrize(
    ("last", "fields"),
    [
        (HELLO[0], CONTINUE),
        (assistant("", tool_calls=[{"id": "a", "function": {"name": "now"}}]), CONTINUE),
        (assistant("It is"), CONTINUE | {"add_generation_prompt": True}),
        (assistant("{"), CONTINUE | {"response_format": {"type": "json_object"}}),
    ],
)
def test_what_cannot_be_continued_is_refused(last, fields):
    with pytest.raises(openai.BadRequestError) as raised:
        create(Served("Hi"), last, fields=fields)
    assert raised.value.param == "continue_final_message"


def test_without_a_generation_prompt_the_model_opens_the_next_turn_itself():
    served = Served("<|im_start|>user\nMore")
    answer = create(served, assistant("Hi"), fields={"add_generation_prompt": False})
    assert served.driver.prompt().endswith("Hi<|im_end|>\n")
    assert (answer.choices[0].message.content, repairs(answer)) == ("<|im_start|>user\nMore", [])
