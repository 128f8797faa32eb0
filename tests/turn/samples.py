"""A chat template, a strict tool and an answer's schema that several tests of turns share."""

from tests.common import tool
from tests.serving import hermes

THINKING = """\
{% set ns = namespace(last=0) %}
{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}
{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content and loop.index0 > ns.last %}<think>
{{ m.reasoning_content | trim }}
</think>
{% endif %}{{ m.content }}{% for c in m.tool_calls %}<tool_call>
{{ {"name": c.function.name, "arguments": c.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def strict(name, **properties):
    made = tool(name, list(properties), **properties)
    made["function"]["strict"] = True
    return made


PAY = strict("pay", amount={"type": "integer", "maximum": 500})
BAD, GOOD = hermes("pay", amount="a lot"), hermes("pay", amount=500)
ANSWER = {
    "type": "object",
    "properties": {"story": {"type": "string"}, "amount": {"type": "integer", "maximum": 500}},
    "required": ["story", "amount"],
}


def answer_format(schema, strict=True):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, "strict": strict}}
