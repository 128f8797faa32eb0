"""Learning formats from invented and real templates, and refusing those that cannot be learned."""

import json
import re

import pytest

from proxy.cases.case import Case
from proxy.cases.runner import CaseRunner
from proxy.core.settings import ModelSettings
from proxy.core.tools import read_tools
from proxy.formats.writing import write_call_start, write_calls
from proxy.prompt.template.detection import detect, learn
from proxy.prompt.template.learning import UnlearnableError, turns
from proxy.prompt.template.sandbox import CHATML, Template
from proxy.runtime.model import LoadedModel
from tests.common import FAMILIES as REAL
from tests.common import FIND, NOW, ROOT, TEMPLATES, cases, exact, needs_templates, summary, tool
from tests.constraint.masks import matcher_for, refused
from tests.prompt.template.learning.invented import (
    ARGUMENTS,
    CALLS,
    FAMILIES,
    NAME,
    OBJECT,
    RAW,
    chat,
    each_argument,
)
from tests.scripted import END, ScriptedDriver, vocabulary
from tests.serving import owners_client

each_family = pytest.mark.parametrize("name", FAMILIES)
TOOLS = read_tools([FIND, NOW])
RUNNER = CaseRunner()
ACT = f"<act>{OBJECT}</act>"


def read(format, text, tools=TOOLS, prompt_end="", chunk=0):
    parsed = Case(None, format, tools, text, prompt_end).parse(chunk)
    found = summary([*parsed.calls, *parsed.repairs])
    return found | {"content": parsed.content, "reasoning": parsed.reasoning}


def clean(calls=(), content="", reasoning=""):
    return {"calls": list(calls), "content": content, "reasoning": reasoning, "repairs": []}


def learned(source, *tokens):
    return learn(Template(source), tokens)


@each_family
def test_a_new_family_is_read_at_any_split(name):
    family = FAMILIES[name]
    assert family.format.name == "learned"
    for chunk in (0, 1):
        assert read(family.format, family.output, chunk=chunk) == clean(CALLS)


@each_family
def test_written_calls_are_read_back(name):
    format = FAMILIES[name].format
    given = {"password": " 007\n", "list": [{"k": None if "nested" not in name else 1}], "é": -1.5}
    shape = {"type": "array", "items": {"properties": {"k": {"type": ["integer", "null"]}}}}
    tools = read_tools([tool("a.b-c", password="string", list=shape, é="number"), NOW])
    calls = [("now", {}), ("a.b-c", given), ("now", {})]
    result = read(format, write_calls(format, calls), tools)
    assert (exact(result["calls"]), result["content"]) == (exact(calls), "")


@each_family
def test_a_name_is_repaired_and_a_truncated_call_is_dropped(name):
    family = FAMILIES[name]
    result = read(family.format, family.output.replace("find_bird", "Find-Bird"))
    assert (result["calls"], result["repairs"]) == (CALLS, ["wrong-case-name"])
    cut = Case(None, family.format, TOOLS, family.output.partition("tern")[0], finish="length")
    assert cut.parse().calls == []


@pytest.mark.parametrize(
    ("name", "old", "new", "repair"),
    [
        ("A, one for each marker", "{}}[[/call]]", "{}}", "missing-close-tag"),
        ("A, a list with other keys and ids", '"n": 2', '"n": "2"', "wrong-type"),
        ("B, a sigil and a fence", '"n": 2', "'n': 2,", "malformed-json"),
        ("C, framing newlines", "2\n[[/set]]", "2", "missing-inner-tag"),
        ("C, nested", "<ops>", "", "missing-open-tag"),
        ("D, a list", "<|yp|>", "<|yp|><|yp|>", None),
        ("E", "n:2", "n=2", "custom-quoting"),
    ],
)
def test_damage_is_repaired(name, old, new, repair):
    family = FAMILIES[name]
    assert old in family.output
    result = read(family.format, family.output.replace(old, new))
    assert (result["calls"], result["content"]) == (CALLS, "")
    assert result["repairs"] == [repair or "stray-tag"]


@each_family
def test_the_constraint_lets_the_familys_own_text_through(name):
    family = FAMILIES[name]
    result = RUNNER.run(Case(None, family.format, TOOLS, family.output), "required")
    assert ([(c.name, c.arguments) for c in result.calls], result.repairs) == (CALLS, [])


@pytest.mark.parametrize("name", ["B, in channels", "C, framing newlines", "E"])
def test_a_required_call_can_be_begun_and_masked(name):
    format, (now,) = FAMILIES[name].format, read_tools([NOW])
    start, words = write_call_start(format, "now"), vocabulary()
    rest = write_calls(format, [("now", {})]).removeprefix(start)
    assert refused(matcher_for(words, format, now, start), words, rest) is None
    assert refused(matcher_for(words, format, now, start), words, "No.") == b"N"


@pytest.mark.parametrize(
    ("name", "thought"),
    [
        ("A, a list with other keys and ids", "«hm»\nLook.\n«/hm»\n"),
        ("A, a known call with new reasoning", "<muse>Look.</muse>"),
        ("B, in channels", "<|lane|>inner<|body|>Look.<|done|>"),
        ("C, framing newlines", "<think>Look.</think>"),
    ],
)
def test_the_server_learns_by_itself(name, thought):
    family = FAMILIES[name]
    words = vocabulary(re.findall(r"<\|\w+\|>|«/?\w+»", family.output + thought))
    driver = ScriptedDriver(thought + family.output, "Seen.", words=words, template=family.source)
    client = owners_client(LoadedModel(driver, ModelSettings()))
    body = {"messages": [{"role": "user", "content": "Hello"}], "tools": [FIND, NOW]}
    message = client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
    calls = [call["function"] for call in message["tool_calls"]]
    assert [(call["name"], json.loads(call["arguments"])) for call in calls] == CALLS
    assert (message["reasoning_content"], message["content"]) == ("Look.", None)
    assert "<tools>" not in driver.prompt()
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": "1"} for c in message["tool_calls"]
    ]
    body["messages"] += [message, *results]
    assert (
        client.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"]
        == "Seen."
    )
    assert client.get("/inspector/requests").json()["format"] == "learned"
    assert client.get("/inspector/requests/1").status_code == 200
    pasted = {"format": "learned", "tools": [FIND, NOW], "output": family.output}
    assert "find_bird" in json.dumps(client.post("/inspector/parse", json=pasted).json()["calls"])


SWITCH = "<mind>\n{% if enable_thinking is false %}</mind>\n{% endif %}"
STRIPPING = chat(ACT).replace("m.content }}", "m.content.split('</mind>')[-1] }}", 1)


@pytest.mark.parametrize(
    ("source", "prompt_end"),
    [
        (chat(ACT, think=("<mind>\n", "\n</mind>\n"), prompt="<mind>\n"), "<mind>\n"),
        (chat(ACT, prompt=SWITCH), "<mind>\n"),
        (chat(ACT, prompt="{{ '<mind></mind>' if enable_thinking is false }}"), ""),
        (STRIPPING, ""),
    ],
    ids=["written", "opened by a switch", "closed by a switch", "cut from the history"],
)
def test_reasoning_is_learned_wherever_a_template_shows_it(source, prompt_end):
    text = ("" if prompt_end else "<mind>") + "Hm.</mind>Yes."
    assert read(learned(source).format, text, prompt_end=prompt_end) == clean([], "Yes.", "Hm.")


def test_markers_around_text_stay_out_of_the_answer_although_the_calls_are_known():
    source = chat(f"<tool_call>\n{OBJECT}\n</tool_call>", say=("<reply>", "</reply>"))
    assert read(detect(Template(source)).format, "<reply>Yes.</reply>") == clean([], "Yes.")


def test_what_ends_a_turn():
    source = chat(ACT)
    assert learned(source, END).format.stops == (END,)
    assert learn(Template(source, eos=END)).format.stops == ()
    # An ending that is no token cannot stop the model, and must not reach the client.
    assert read(learned(source, "<|im_start|>").format, f"Yes.{END}") == clean([], "Yes.")
    by_role = learned(
        source.replace(END, "")
        .replace("<|im_start|>{{ m.role }}", "<|{{ m.role }}|>")
        .replace("<|im_start|>assistant", "<|assistant|>")
    )
    assert by_role.format.stops == ("<|user|>", "<|tool|>")
    waiting = source.replace(
        f"{END}\n{{% endfor", "{{ '<|wait|>' if m.tool_calls else '<|over|>' }}\n{% endfor"
    )
    assert learned(waiting).format.stops == ("<|over|>", "<|wait|>")


def test_a_template_that_takes_one_call_and_expects_its_arguments_as_text():
    call = "{{ raise_exception('one') if loop.length > 1 }}<fn " + NAME + ">{{ f.arguments }}</fn>"
    assert 'start: call\ncall: "<fn " NAME ">" ARGUMENTS "</fn>"\n' in learned(chat(call)).source


def test_a_key_may_be_the_name_of_its_tag():
    call = f"<op {NAME}>" + each_argument("<{{ k }}>" + RAW + "</{{ k }}>") + "</op>"
    assert 'argument: "<" KEY ">" RAW_VALUE "</" END_KEY ">"\n' in learned(chat(call)).source


def test_a_name_and_a_counter_are_the_id_that_results_repeat():
    source = learned(chat("<|c|>fn." + NAME + ":{{ loop.index0 }}<|a|>" + ARGUMENTS)).source
    assert 'id: "fn." NAME ":" INDEX\n' in source


def test_a_spelling_that_a_variable_chooses_is_learned_too():
    typed = "{% if style == 'typed' %}<is>{{ 'text' if v is string else 'data' }}</is>{% endif %}"
    source = chat(
        f"<op>{NAME}" + each_argument("<key>{{ k }}</key>" + f"{typed}<val>{RAW}</val>") + "</op>"
    )
    format = learned(source).format
    for middle in ("", "<is>text</is>"):
        text = f"<op>find_bird<key>q</key>{middle}<val>7</val></op>"
        assert read(format, text) == clean([("find_bird", {"q": "7"})])


def test_the_call_that_means_no_tool_is_dropped():
    none = '<act>{"name": "no_tool", "arguments": {}}</act>'
    format = learned(f"If nothing fits, write {none}." + chat(ACT)).format
    assert read(format, none)["calls"] == []


def test_markup_in_the_answers_channel_is_only_quoted():
    quoted = '<tool_call>{"name": "now", "arguments": {}}</tool_call>'
    result = read(FAMILIES["B, in channels"].format, f"<|lane|>outer<|body|>{quoted}<|done|>")
    assert result == clean([], quoted)


def tags(value, closer="</arg>"):
    return chat(f"<op {NAME}>" + each_argument("<arg {{ k }}>" + value + closer) + "</op>")


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (CHATML, "it writes no calls"),
        (chat(f"<op>{ARGUMENTS}</op>"), "does not write the name"),
        (tags(RAW, "\n"), "no marker ends an argument's value"),
        (tags(RAW, ";"), "a value ends at punctuation"),
        (tags("{{ v | e if v is string else v | tojson }}"), "Unicode and punctuation"),
        (tags("{{ v | replace('\\\\', '/') if v is string else v | tojson }}"), "backslashes"),
        (tags("{{ v | join(',') if v is sequence and v is not string else v }}"), "containers"),
        (tags("{{ 'yes' if v is true else v }}"), "booleans"),
        (chat(f"<op>{NAME}(" + each_argument('{{ k }}="{{ v }}"', ", ") + ")</op>"), "ordinary calls"),
        (chat(f"<op {NAME}>" + each_argument(f"<arg>{RAW}</arg>") + "</op>"), "a key and then a value"),
        (chat(f"<op {NAME}>" + each_argument("<arg>{{ k }} is " + RAW + "</arg>") + "</op>"), "plain word"),
        (chat(f"<{'o' * 300}>{OBJECT}"), "more than 200 characters"),
        (chat("<op>" * 100 + OBJECT), "more than 80 markers"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)  # fmt: skip
def test_what_cannot_be_read_back_is_refused_with_the_reason(source, reason):
    with pytest.raises(UnlearnableError, match=reason):
        learned(source)


def test_the_fallback_says_why_nothing_was_learned():
    found = detect(Template(tags(RAW, "\n")))
    assert (found.format.name, "no marker ends an argument's value" in found.reason) == (
        "smollm2",
        True,
    )


def test_a_slow_template_is_given_up_on(monkeypatch):
    monkeypatch.setattr(turns, "_MAX_SECONDS", -1.0)
    assert "its probes take more than" in detect(Template(chat(ACT))).reason


def test_a_templates_text_stays_text_in_the_grammar_file():
    marker = '<a\\"b\x1b[2J\u202e\u2028//%import c>'
    found = learned(chat("{{ " + json.dumps(marker) + " }}" + OBJECT + "</act>"))
    assert all(line.isprintable() for line in found.source.split("\n"))
    assert read(found.format, marker + '{"name": "now", "arguments": {}}</act>') == clean(
        [CALLS[1]]
    )


@pytest.mark.parametrize(
    ("source", "format"),
    [
        (chat('{"name": "' + NAME + '", "parameters": ' + ARGUMENTS + "}", between="; "), "llama3-json"),
        (chat(OBJECT, "[", ", ", "]"), "xlam"),
        ("Say [func_name1(a=1)]." + chat(NAME + "(" + each_argument("{{ k }}={{ v }}", ", ") + ")", "[", ", ", "]"), "pythonic"),
        ("Begin with the functools marker." + chat(OBJECT, between=","), "phi4-mini"),
        ("List of tools: [" + chat(ACT), "learned"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)  # fmt: skip
def test_detection_without_a_known_end_token(source, format):
    assert detect(Template(source)).format.name == format


def test_the_manual_shows_what_is_printed():
    page = (ROOT / "docs" / "formats.md").read_text()
    source, grammar = (
        re.search(rf"```{kind}\n(.*?)```", page, re.DOTALL)[1] for kind in ("jinja", "lark")
    )
    assert learned(source).source == grammar


@needs_templates
@pytest.mark.parametrize(
    "name",
    ["Apriel-1.6-15b-Thinker-fixed", "GigaChat3-10B-A1.8B", "thinkingmachines-Inkling-2-Small", "NVIDIA-Nemotron-Nano-v2", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"],
)  # fmt: skip
def test_real_templates_with_habits_of_their_own(name):
    format = learned((TEMPLATES / f"{name}.jinja").read_text()).format
    own = [case for case in cases("clean") if case.template == f"{name}.jinja"]
    assert own
    for case in own:
        result = read(format, case.output, case.tools, case.prompt_end)
        calls = [(call["name"], call["arguments"]) for call in case.expect["tool_calls"]]
        assert (exact(result["calls"]), result["content"].strip()) == (
            exact(calls),
            case.expect["content"],
        )
        assert "format-drift" not in result["repairs"]


@needs_templates
def test_a_real_template_alone_is_detected_as_its_model_is():
    name = "meta-llama-Llama-3.2-3B-Instruct.jinja"
    assert detect(Template((TEMPLATES / name).read_text())).format.name == REAL[name]["family"]
