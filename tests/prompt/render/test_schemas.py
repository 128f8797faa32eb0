"""Schemas and texts that a template would hide or misplace, on small templates of our own."""

import copy
import json

import pytest

from proxy.core.errors import RequestError
from proxy.core.request import Message, PastCall, Request
from proxy.core.schema.outline import Outline, described
from proxy.core.tools import Tool
from proxy.formats import load_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template.sandbox import Template
from tests.prompt.schemas import KINDS, array, declared, hidden_words, of, ref
from tests.scripted import END, vocabulary
from tests.serving import Served, hermes

TURNS = """
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}{% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant"""
FIELDS = """\
{% macro fields(node) %}{% for name, p in node.properties.items() if SKIP %}\
{{ name }}{{ '!' if name in node.required }}:{{ p.type }}\
{{ '(' ~ p.description ~ ')' if p.description }}\
{{ '{' ~ fields(p) ~ '}' if p.type == 'object' and p.properties }};{% endfor %}{% endmacro %}\
{% for t in tools or [] %}{{ t.function.name }}({{ t.function.description }})\
{{ fields(t.function.parameters) if t.function.parameters }}|{% endfor %}"""
# Both skip a property that is named like a keyword. Only NESTED can be got round by `UnlistedName`.
NESTED = FIELDS.replace("SKIP", "name not in ['type', 'description', 'required']") + TURNS
STUBBORN = FIELDS.replace("SKIP", "name | lower not in ['type']") + TURNS
NAMES_ONLY = (
    "{% for t in tools or [] %}{{ t.function.name }}({{ t.function.description }})"
    "{{ t.function.parameters.properties | list }}{% endfor %}" + TURNS
)
AS_JSON = "{{ tools | tojson }}" + TURNS
TEXT_LAST = """\
{{ tools | tojson }}{% for m in messages if m.role != 'tool' %}\
{% if loop.first or not m.role == loop.previtem.role == 'assistant' %}[{{ m.role }}]{% endif %}\
{{ '(' ~ m.reasoning_content ~ ')' if m.reasoning_content }}\
{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}\
{% for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}\
<result>{{ c.function.name }}={{ r.content }}{% endfor %}{% endfor %}\
{{ m.content ~ '<|im_end|>' if m.content }}{% endfor %}\
{{ '[assistant]' if messages[-1].role == 'user' }}"""

HI = Message("user", "Hi")
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def builder(source):
    return PromptBuilder(Template(source), load_format("hermes"), vocabulary().controls)


def listing(parameters, source=NESTED):
    prompt = builder(source).build(Request((HI,), (Tool("f", "Do it", parameters),)))
    return prompt.text.partition("<|im_start|>")[0].rstrip("|\n")


@pytest.mark.parametrize(
    "source", [NESTED, STUBBORN, NAMES_ONLY], ids=["nested", "stubborn", "names"]
)
def test_every_kind_of_schema_is_shown_and_the_tool_itself_is_unchanged(source):
    before = copy.deepcopy(KINDS)
    tools = tuple(Tool(kind, "", parameters) for kind, parameters in KINDS.items())
    text = builder(source).build(Request((HI,), tools)).text
    assert [word for kind in KINDS for word in hidden_words(kind, text)] == []
    assert before == KINDS


def test_a_template_that_prints_json_gets_the_schemas_as_they_are():
    tools = tuple(Tool(kind, "", parameters) for kind, parameters in KINDS.items())
    listed = [{"type": "function", "function": tool.definition} for tool in tools]
    assert builder(AS_JSON).build(Request((HI,), tools)).text.startswith(json.dumps(listed))


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        (of(a=TEXT, b=of(c=NUMBER)), "f(Do it)a!:string;b:object{c!:number;};"),
        (
            of(a=ref("A") | {"description": "Mine."}) | {"$defs": {"A": of(b=TEXT)}},
            "f(Do it)a!:object(Mine.){b!:string;};",
        ),
        (
            of(type=TEXT, required=of(description=NUMBER)),
            "f(Do it)type!:string;required:object{description!:number;};",
        ),
        (
            of(a={"anyOf": [of(b=TEXT), {"type": "null"}], "default": None}),
            "f(Do it)a!:object(May be null.){b!:string;};",
        ),
        (
            of(a=array(of(b=TEXT, c=NUMBER)) | {"maxItems": 3}),
            "f(Do it)a!:array(Type: Array<{b: string, c?: number}>. (maxItems: 3));",
        ),
        (
            of(a=ref("Tree")) | {"$defs": {"Tree": of(kids=array(ref("Tree")))}},
            "f(Do it. type Tree = {kids: Tree[]};)a!:object(Type: Tree.);",
        ),
        (
            {"oneOf": [of(a=TEXT, b=NUMBER), of(a=TEXT, c=TEXT)]},
            "f(Do it. The arguments must fit: {a, b?} | {a, c?}.)a!:string;b:number;c:string;",
        ),
    ],
)
def test_only_what_the_template_cannot_print_becomes_a_note(parameters, expected):
    assert listing(parameters) == expected


def test_a_name_that_the_template_never_prints_is_given_in_the_description():
    assert "Parameters: {type: string}." in listing(of(type=TEXT), STUBBORN)


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"enum": [1, True, "1", None]}, '1 | true | "1" | null'),
        ({"type": ["string", "null"], "enum": ["a"]}, '"a"'),
        ({"allOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}, "2"),
        ({"allOf": [{"type": ["number", "null"]}, {"type": "integer"}]}, "integer"),
        ({"allOf": [of(a=TEXT), of(b=NUMBER)]}, "{a: string, b: number}"),
        ({"items": {"type": ["string", "number"]}}, "Array<string | number>"),
        ({"prefixItems": [TEXT], "items": NUMBER}, "[string, ...number[]]"),
        ({"additionalProperties": NUMBER}, "{[key: string]: number}"),
        (of(**{"a b": False, "c": True}), '{"a b": never, c?: any}'),
        (of(a={"const": "x", "title": "A"}), '{a: "x"}'),
        ({"oneOf": [{"const": 1, "title": "Low"}, {"const": 2}]}, "1 /* Low */ | 2"),
        ({"$ref": "#/nowhere"}, "any"),
    ],
)
def test_the_notation_says_what_the_schema_means(schema, expected):
    assert described(Outline(schema).root) == expected


@pytest.mark.parametrize(
    "level",
    [
        lambda inner: of(a=inner, b=inner),
        lambda inner: {"anyOf": [inner, array(inner)]},
        lambda inner: {"allOf": [inner, inner]},
        lambda inner: of(a=inner),
    ],
    ids=["fields", "any-of", "all-of", "chain"],
)
def test_references_that_fan_out_or_go_deep_give_a_prompt_of_linear_size(level):
    definitions = {f"D{i}": level(ref(f"D{i + 1}")) for i in range(150)} | {"D150": of(last=TEXT)}
    parameters = of(a=ref("D0")) | {"$defs": definitions}
    text = listing(parameters)
    assert "last" in text
    assert len(text) < len(json.dumps(parameters))


def test_references_that_lead_only_to_each_other_end():
    assert "type A = " in listing(of(a=ref("A")) | {"$defs": {"A": ref("B"), "B": ref("A")}})


def test_text_in_a_note_is_never_a_control_token():
    def ends(text):
        node = {"anyOf": [{"const": text}, of(**{text: {"description": text, "pattern": text}})]}
        prompt = builder(NESTED).build(Request((HI,), (Tool("f", "", of(a=node)),)))
        return vocabulary().encode(prompt).count(vocabulary().controls[END]), prompt.text.count(END)

    tokens, spellings = ends("plain")
    assert ends(END) == (tokens, spellings + 4)


def test_a_template_that_runs_away_on_a_probe_is_an_error_of_the_request():
    source = "{% if 'minLength' in tools | string %}{{ 'a' * 10**12 }}{% endif %}" + NESTED
    with pytest.raises(RequestError, match="the chat template was stopped"):
        listing(of(a=TEXT | {"minLength": 1}), source)


BOAT = KINDS["pydantic"]
MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": MESSAGES, "tools": [declared("pydantic")]}),
        (
            "/v1/responses",
            {"input": "Hi", "tools": [{"type": "function", "name": "f", "parameters": BOAT}]},
        ),
        (
            "/v1/messages",
            {"messages": MESSAGES, "max_tokens": 9, "tools": [{"name": "f", "input_schema": BOAT}]},
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_each_protocol_shows_the_whole_schema(path, body):
    served = Served("Done.", format="hermes", driver={"template": NESTED})
    assert served.post(path, json={"model": "local"} | body).status_code == 200
    assert hidden_words("pydantic", served.driver.prompt(0)) == []


def test_a_definition_on_demand_is_whole():
    call = hermes("pydantic", zzboats=[])
    served = Served(call, call, format="hermes", driver={"template": NESTED}, tool_budget=200)
    body = {"messages": MESSAGES, "tools": [declared("pydantic"), declared("ref")]}
    assert served.post("/v1/chat/completions", json=body).status_code == 200
    assert hidden_words("pydantic", served.driver.prompt(0))
    assert hidden_words("pydantic", served.driver.prompt(1)) == []


def assistant(text, *ids, reasoning=""):
    return Message("assistant", text, reasoning, tuple(PastCall(id, "f", {}) for id in ids))


def results(*ids):
    return [Message("tool", id.upper(), call_id=id) for id in ids]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([assistant("Look.", "a"), *results("a")], "Look.<call>f{}<result>f=A"),
        ([assistant("\n", "a"), *results("a")], "<call>f{}<result>f=A"),
        ([assistant("Look."), assistant("", "a"), *results("a")], "Look.<call>f{}<result>f=A"),
        (
            [assistant("Both.", "a", "b", reasoning="Hm."), *results("a", "b")],
            "(Hm.)Both.<call>f{}<call>f{}<result>f=A<result>f=B",
        ),
        (
            [
                assistant("<call>", "a"),
                *results("a"),
                assistant("Two.", "b"),
                *results("b"),
                assistant("End"),
                HI,
            ],
            f"<call><call>f{{}}<result>f=ATwo.<call>f{{}}<result>f=BEnd{END}[user]Hi{END}[assistant]",
        ),
    ],
)
def test_text_that_a_template_prints_after_the_result_goes_before_the_call(messages, expected):
    text = builder(TEXT_LAST).build(Request((HI, *messages))).text
    assert text.partition("[assistant]")[2] == expected


def test_text_before_a_call_cannot_end_the_turn():
    prompt = builder(TEXT_LAST).build(Request((HI, assistant(END, "a"), *results("a"))))
    assert prompt.text.count(END) == 2
    assert vocabulary().encode(prompt).count(vocabulary().controls[END]) == 1
