"""Families that share markers with others: each is told apart, and none finds calls in prose."""

import pytest

from proxy.cases.case import Case
from proxy.cases.runner import CaseRunner
from proxy.core.tools import read_tools
from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.prompt.template.detection import detect
from proxy.prompt.template.probes import CALLS
from proxy.prompt.template.sandbox import Template
from tests.common import FIND, parse

CALL = ("find_bird", {"q": "tern"})


def template_writing(format, respell=("", "")):
    """A template that writes the probe's calls as `format` does, and knows its reasoning markers."""
    loaded = load_format(format)
    calls = [(call.name, call.arguments) for call in CALLS]
    one, two = (write_calls(loaded, calls[:count]).replace(*respell) for count in (1, 2))
    return Template(
        f"{{# {''.join(loaded.reasoning.closers)} #}}{{{{ tools | tojson }}}}"
        "{% for message in messages %}{{ message.role }}: {{ message.content }}"
        f"{{% if message.tool_calls | length == 1 %}}{one}"
        f"{{% elif message.tool_calls %}}{two}{{% endif %}}\n\n"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    )


@pytest.mark.parametrize(
    ("format", "respell"),
    [
        *((name, ("", "")) for name in ("dots", "hunyuan-v4", "longcat", "plamo3", "zaya")),
        *((name, ("", "")) for name in ("apriel", "hunyuan-a13b")),
        ("hunyuan-v4", (":opensource", ":6124c78e")),
        ("hunyuan-v4", (":opensource", "")),
        ("internlm2", ('"parameters"', '"arguments"')),
        ("step3", ("call_begin｜>", "call_begin>｜>")),
    ],
)
def test_a_template_is_detected_in_each_spelling(format, respell):
    assert detect(template_writing(format, respell)).format.name == format


@pytest.mark.parametrize("format", ["hermes", "glm", "dots", "longcat", "hunyuan-v4"])
@pytest.mark.parametrize(
    "text",
    [
        '<answer>{"name": "now", "arguments": {}}</answer>',
        '<p>An <invoke>now</invoke> or <invoke name="other"/> element.</p>',
        "The tags <dots_function_call> and <zyphra_tool_call> are new now.",
        "助手：now",
    ],
)
def test_markup_in_prose_stays_text(format, text):
    result = parse(format, text)
    assert (result["calls"], result["content"]) == ([], text)


def test_a_separator_between_two_calls_is_dropped():
    text = write_calls(load_format("step3"), [CALL, CALL]).replace(
        "call_end｜>", "call_end｜><｜tool_sep｜>", 1
    )
    result = parse("step3", text)
    assert (result["calls"], result["content"]) == ([CALL, CALL], "")
    assert result["repairs"] == ["stray-tag"]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_inside_the_frame_of_the_answer_counts(choice):
    format = load_format("hunyuan-a13b")
    output = f"<think>\nHm.\n</think>\n<answer>\n{write_calls(format, [CALL])}\n</answer>"
    result = CaseRunner().run(Case("", format, read_tools([FIND]), output), choice)
    assert ([(call.name, call.arguments) for call in result.calls], result.content) == ([CALL], "")


@pytest.mark.parametrize(
    ("format", "value"), [("hermes", "\ntern\n"), ("minimax-m2", "\ntern\n"), ("dots", "tern")]
)
def test_line_breaks_in_shared_tags_are_framing_only_for_the_family_that_writes_them(format, value):
    text = '<invoke name="find_bird"><parameter name="q">\ntern\n</parameter></invoke>'
    assert parse(format, text)["calls"] == [("find_bird", {"q": value})]
