"""Families that do not exist: each is a chat template, with what its model would write.

The letter in a family's name is its style of call:

- A: one JSON object that holds the name and the arguments.
- B: a name, and then the arguments as JSON.
- C: a tag for each argument.
- D: a Python call.
- E: `{key:value}`, with a string quote of its own.
"""

from dataclasses import dataclass
from functools import cached_property

from proxy.prompt.template.detection import detect
from proxy.prompt.template.sandbox import Template

CALLS = [("find_bird", {"q": 'a "tern"\n', "n": 2}), ("now", {})]
_JSON = r'{"q": "a \"tern\"\n", "n": 2}'
_TEXT = 'a "tern"\n'

# In a family's parts, `f` is the call's function, `c` the call, and `k` and `v` an argument.
_CHAT = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}{% if m.reasoning_content %}THINKING{% endif %}\
{% if m.content %}SPEAKING{% endif %}{% if m.tool_calls %}BEFORE\
{% for c in m.tool_calls %}{% set f = c.function %}CALL{% if not loop.last %}BETWEEN{% endif %}\
{% endfor %}AFTER{% endif %}{% else %}{{ m.content }}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
PROMPT{% endif %}"""

NAME, ARGUMENTS = "{{ f.name }}", "{{ f.arguments | tojson }}"
RAW = "{{ v if v is string else v | tojson }}"


def each_argument(text, between=""):
    joint = "{% if not loop.last %}" + between + "{% endif %}"
    return "{% for k, v in f.arguments.items() %}" + text + joint + "{% endfor %}"


def chat(call, before="", between="", after="", think=None, say=("", ""), prompt="", macros=""):
    parts = {
        "THINKING": "{{ m.reasoning_content }}".join(think) if think else "",
        "SPEAKING": "{{ m.content }}".join(say),
        "BEFORE": before,
        "BETWEEN": between,
        "AFTER": after,
        "PROMPT": prompt,
        "CALL": call,
    }
    source = _CHAT
    for place in parts:
        source = source.replace(place, f"\0{place}\0")
    for place, text in parts.items():
        # Jinja drops a line break after a block, and spaces before one.
        source = source.replace(f"\0{place}\0", "{{ '' }}" + text.replace("\n", "{{ '\\n' }}"))
    return macros + source


@dataclass(frozen=True)
class Family:
    source: str
    output: str
    """The model's text for `CALLS`, spelled out here and not rendered from the template."""

    @cached_property
    def format(self):
        return detect(Template(self.source)).format


OBJECT = '{"name": "' + NAME + '", "arguments": ' + ARGUMENTS + "}"
_OBJECTS = ('{"name": "find_bird", "arguments": ' + _JSON + "}", '{"name": "now", "arguments": {}}')
_QUOTED = """{% macro quoted(v) %}{% if v is string %}¦¦{{ v }}¦¦{% elif v is mapping %}{{ '{' }}\
{% for k, x in v.items() %}{{ k }}:{{ quoted(x) }}{{ ',' if not loop.last }}{% endfor %}}\
{% elif v is iterable %}[{% for x in v %}{{ quoted(x) }}{{ ',' if not loop.last }}{% endfor %}]\
{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"""
_NESTED = """{% macro tag(k, v) %}<~{{ k }}>{% if v is mapping %}\
{% for key, x in v.items() %}{{ tag(key, x) }}{% endfor %}{% elif v is string %}{{ v }}\
{% elif v is iterable %}{% for x in v %}{{ tag('li', x) }}{% endfor %}\
{% else %}{{ v | tojson }}{% endif %}</~{{ k }}>{% endmacro %}"""
_TYPE = "{{ 'str' if v is string else 'num' if v is number else 'data' }}"

FAMILIES = {
    "A, one for each marker": Family(
        chat(f"[[call]]{OBJECT}[[/call]]", between="\n", think=("[[mull]]", "[[/mull]]")),
        "[[call]]{}[[/call]]\n[[call]]{}[[/call]]".format(*_OBJECTS),
    ),
    "A, a list with other keys and ids": Family(
        chat(
            '{"ref": "{{ c.id }}", "action": "' + NAME + '", "with": ' + ARGUMENTS + "}",
            *("«calls»[", ", ", "]«/calls»"),
            think=("«hm»\n", "\n«/hm»\n"),
        ),
        '«calls»[{"ref": "a1", "action": "find_bird", "with": '
        + _JSON
        + '}, {"ref": "a2", "action": "now", "with": {}}]«/calls»',
    ),
    "A, one for each line": Family(
        chat(OBJECT + "\n", before="@@tools\n", after="@@end"),
        "@@tools\n{}\n{}\n@@end".format(*_OBJECTS),
    ),
    "A, the name as key": Family(
        chat('{"' + NAME + '": ' + ARGUMENTS + "}", "<|act|>", " ; ", "<|acted|>"),
        '<|act|>{"find_bird": ' + _JSON + '} ; {"now": {}}<|acted|>',
    ),
    "A, inside an envelope": Family(
        chat('{"kind": "call", "body": ' + OBJECT + "}", "<run>[", ",", "]</run>"),
        '<run>[{{"kind": "call", "body": {}}},{{"kind": "call", "body": {}}}]</run>'.format(*_OBJECTS),
    ),
    "A, a known call with new reasoning": Family(
        chat(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n", think=("<muse>", "</muse>")),
        "<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*_OBJECTS),
    ),
    "B, a sigil and a fence": Family(
        chat(f"@@tool {NAME}\n```json\n{ARGUMENTS}\n```", between="\n"),
        f"@@tool find_bird\n```json\n{_JSON}\n```\n@@tool now\n```json\n{{}}\n```",
    ),
    "B, an index": Family(
        chat(f"<|fn|>{NAME}<|is|>" + "{{ loop.index }}" + f"<|of|>{ARGUMENTS}<|nf|>", "<|go|>", "", "<|og|>"),
        f"<|go|><|fn|>find_bird<|is|>1<|of|>{_JSON}<|nf|><|fn|>now<|is|>2<|of|>{{}}<|nf|><|og|>",
    ),
    "B, an id": Family(
        chat('<use id="{{ c.id }}" tool="' + f'{NAME}">{ARGUMENTS}</use>'),
        f'<use id="x1" tool="find_bird">{_JSON}</use><use id="x2" tool="now">{{}}</use>',
    ),
    "B, no empty arguments": Family(
        chat(f"«call»{NAME}" + "{% if f.arguments %}«args»" + ARGUMENTS + "{% endif %}«/call»"),
        f"«call»find_bird«args»{_JSON}«/call»«call»now«/call»",
    ),
    "A, the arguments first, in a fence": Family(
        chat('```act\n{"args": ' + ARGUMENTS + ', "fn": "' + NAME + '"}\n```', between="\n"),
        '```act\n{"args": ' + _JSON + ', "fn": "find_bird"}\n```\n```act\n{"args": {}, "fn": "now"}\n```',
    ),
    "B, a number before the name": Family(
        chat("{{ loop.index }}. " + f"{NAME} {ARGUMENTS}", "<plan>\n", "\n", "\n</plan>"),
        f"<plan>\n1. find_bird {_JSON}\n2. now {{}}\n</plan>",
    ),
    "C, short and odd markers": Family(
        chat(f"::call {NAME}⟧" + each_argument("<k>{{ k }}【值】" + RAW + "((/v))") + "⟦/call⟧", between="\n"),
        f"::call find_bird⟧<k>q【值】{_TEXT}((/v))<k>n【值】2((/v))⟦/call⟧\n::call now⟧⟦/call⟧",
    ),
    "B, in channels": Family(
        chat(
            f"<|lane|>tool:{NAME}<|body|>{ARGUMENTS}<|done|>",
            think=("<|lane|>inner<|body|>", "<|done|>"),
            say=("<|lane|>outer<|body|>", "<|done|>"),
        ),
        f"<|lane|>tool:find_bird<|body|>{_JSON}<|done|><|lane|>tool:now<|body|>{{}}<|done|>",
    ),
    "C, framing newlines": Family(
        chat(
            f"[[use {NAME}]]\n" + each_argument("[[set {{ k }}]]\n" + RAW + "\n[[/set]]\n") + "[[/use]]",
            between="\n",
        ),
        f"[[use find_bird]]\n[[set q]]\n{_TEXT}\n[[/set]]\n[[set n]]\n2\n[[/set]]\n[[/use]]\n[[use now]]\n[[/use]]",
    ),
    "C, known tags with other framing": Family(
        chat(
            f"<tool_call>\n<function={NAME}>\n"
            + each_argument("<parameter={{ k }}>" + RAW + "</parameter>\n")
            + "</function>\n</tool_call>"
        ),
        f"<tool_call>\n<function=find_bird>\n<parameter=q>{_TEXT}</parameter>\n<parameter=n>2</parameter>\n</function>\n</tool_call>"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "C, a wrapper and separators": Family(
        chat(
            f"<op>{NAME}"
            + "{% if f.arguments %}<in>"
            + each_argument("<k>{{ k }}<v>{{ v }}</v>", "<and>")
            + "</in>{% endif %}</op>"
        ),
        f"<op>find_bird<in><k>q<v>{_TEXT}</v><and><k>n<v>2</v></in></op><op>now</op>",
    ),
    "C, nested": Family(
        chat(f"<!{NAME}>" + each_argument("{{ tag(k, v) }}") + "<!!>", "<ops>", "", "</ops>", macros=_NESTED),
        f"<ops><!find_bird><~q>{_TEXT}</~q><~n>2</~n><!!><!now><!!></ops>",
    ),
    "C, typed": Family(
        chat(f"[[call {NAME}]]" + each_argument("[[arg {{ k }}: " + f"{_TYPE}]]{RAW}[[/arg]]") + "[[/call]]"),
        f"[[call find_bird]][[arg q: str]]{_TEXT}[[/arg]][[arg n: num]]2[[/arg]][[/call]][[call now]][[/call]]",
    ),
    "C, a flag for JSON": Family(
        chat(
            f'<x:use tool="{NAME}">'
            + each_argument("<x:in key=\"{{ k }}\"{{ '' if v is string else ' json' }}>" + RAW + "</x:in>")
            + "</x:use>"
        ),
        f'<x:use tool="find_bird"><x:in key="q">{_TEXT}</x:in><x:in key="n" json>2</x:in></x:use><x:use tool="now"></x:use>',
    ),
    "C, JSON values": Family(
        chat(f"<job>{NAME}\n" + each_argument("<set {{ k }}>{{ v | tojson }}</set>\n") + "</job>"),
        '<job>find_bird\n<set q>"a \\"tern\\"\\n"</set>\n<set n>2</set>\n</job><job>now\n</job>',
    ),
    "D, a list": Family(
        chat(f"{NAME}(" + each_argument("{{ k }}={{ v | tojson }}", ", ") + ")", "<|py|>[", ", ", "]<|yp|>"),
        '<|py|>[find_bird(q="a \\"tern\\"\\n", n=2), now()]<|yp|>',
    ),
    "D, one for each marker": Family(
        chat(f"%%exec {NAME}(" + each_argument("{{ k }}={{ v | pprint }}", ", ") + ")", between="\n"),
        "%%exec find_bird(q='a \"tern\"\\n', n=2)\n%%exec now()",
    ),
    "E": Family(
        chat(f"<|ask>fn:{NAME}" + "{{ quoted(f.arguments) }}<ask|>", macros=_QUOTED),
        f"<|ask>fn:find_bird{{q:¦¦{_TEXT}¦¦,n:2}}<ask|><|ask>fn:now{{}}<ask|>",
    ),
}  # fmt: skip
