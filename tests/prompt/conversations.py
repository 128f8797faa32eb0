"""An agent's conversation, and small templates of our own that treat it as the real ones do."""

from functools import cache

from proxy.core.request import Message, PastCall, Request
from proxy.core.tools import read_tools
from proxy.core.vocabulary import Markup
from proxy.formats import load_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.sandbox import Template
from tests.common import FAMILIES, FIND, NOW, template

CONTROLS = ("<|im_start|>", "<|im_end|>")
TOOLS = read_tools([FIND, NOW])

SYSTEM_TEXT = "{% if system %}{{ system }}\n\n{% endif %}"
TOOL_LIST = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
HEAD = f"<|im_start|>system\n{SYSTEM_TEXT}{TOOL_LIST}<|im_end|>"


def source(head=HEAD, shown="loop.index0 > last.user", roles=("user", "assistant", "tool")):
    """A template that begins with `head`, and prints a turn's reasoning where `shown` holds."""
    return (
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set last = namespace(user=0) %}{% for m in messages if true %}"
        "{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
        + head
        + "{% for m in messages %}{% if m.role in "
        + repr(list(roles))
        + " and (m.role != 'system' or not loop.first) %}<|im_start|>{{ m.role }}\n"
        + ("{% if m.reasoning_content and (" + shown + ") %}")
        + "<think>{{ m.reasoning_content | trim }}</think>{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
        "<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def own_builder(text, **flags):
    return PromptBuilder(Template(text), load_format("hermes"), CONTROLS, **flags)


@cache
def real_builder(name, **flags):
    format = load_format(FAMILIES[name]["family"] or "smollm2")
    controls = [*FAMILIES[name].get("stop", ()), *format.tags]
    return PromptBuilder(template(name), format, controls, **flags)


def text_of(builder, messages, tools=TOOLS, **fields):
    return builder.build(Request(tuple(messages), tools, **fields)).text


def count_control(prompt, token="<|im_end|>"):
    return sum(s.text.count(token) for s in prompt.segments if isinstance(s, Markup))


def step(id, text="", reasoning=""):
    """A call with its result."""
    call = PastCall(id, "find_bird", {"q": f"bird-{id}"})
    return Message("assistant", text, reasoning, (call,)), Message("tool", f"seen-{id}", call_id=id)


SYSTEM = Message("system", "zz-system")
TASK = (
    SYSTEM,
    Message("user", "zz-first"),
    *step("a", reasoning="thought-1\n"),
    *step("b", "zz-aside", "thought-2"),
)
SECOND_TASK = (*TASK, Message("assistant", "zz-answer", "thought-3"), Message("user", "zz-second"))
