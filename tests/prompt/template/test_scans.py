"""A template's inner loops are rewritten to be quick, and must give what they gave before."""

import json
import random

import pytest

from proxy.core.request import Message, PastCall, Request
from proxy.formats import load_format
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.template import sandbox as template_module
from proxy.prompt.template.probes import TOOLS
from proxy.prompt.template.sandbox import Template
from tests.common import FAMILIES, TEMPLATES, needs_templates, set_today

EACH = "{% for m in messages %}{% set at = loop.index0 %}{% set id = m.id %}BODY|{% endfor %}"
QUICK = {
    "a flag that ends the search": """{% set ns = namespace(found=false) %}
        {% for j in range(at - 1, -1, -1) %}{% if not ns.found %}{% if messages[j].role == 'a' %}
        {% set ns.found = true %}{{ j }}{% endif %}{% endif %}{% endfor %}""",
    "a flag with an empty branch": """{% set ns = namespace(stop=false) %}
        {% for j in range(at + 1, messages | length) %}{% if ns.stop %}
        {% elif messages[j].role == 'a' %}{% set ns.stop = true %}{% else %}{{ j }}{% endif %}{% endfor %}""",
    "the last before this one": """{% set ns = namespace(at=-1) %}{% for o in messages %}
        {% if o.role == 'a' and loop.index0 < at %}{% set ns.at = loop.index0 %}{% endif %}{% endfor %}{{ ns.at }}""",
    "any later one": """{% set ns = namespace(n=0) %}{% for o in messages[loop.index:] %}
        {% if o.role == 'a' %}{% set ns.n = ns.n + loop.index %}{% endif %}{% endfor %}{{ ns.n }}""",
    "all with this id": """{% for o in messages %}{% for c in o.calls %}
        {% if c == id %}{{ loop.index }}{{ o.value }}{% endif %}{% endfor %}{% endfor %}""",
}
OTHERS = {
    "the loop's end": "{% for o in messages %}{% if loop.last %}{{ o.id }}{% endif %}{% endfor %}",
    "a break": "{% for o in messages %}{% if o.id == id %}{% break %}{% endif %}.{% endfor %}",
    "a slice from the end": "{% for o in messages[-3:] %}{{ o.id }}{% endfor %}",
    "a slice to the middle": "{% for o in messages[:at] %}{{ o.value }}{% endfor %}",
    "backwards": "{% for o in messages[::-1] %}{{ o.id }}{% endfor %}",
    "a filter": "{% for o in messages if o.role == 'a' %}{{ loop.index }}{% endfor %}",
    "the whole list": "{% for o in messages %}{{ messages | length }}{% endfor %}",
    "a list in a namespace": """{% set ns = namespace(ids=[]) %}{% for o in messages %}
        {% set ns.ids = ns.ids + [o.id] %}{% endfor %}{{ ns.ids }}""",
    "a change": "{% for o in messages %}{{ o.calls }}{% endfor %}{{ m.calls.append(messages | length) }}",
    "a test of the item": "{% for o in messages %}{% if o.value %}{{ o.id }}{% endif %}{% endfor %}",
    "a flag with an else": """{% set ns = namespace(on=false) %}{% for o in messages %}
        {% if ns.on %}x{% set ns.on = false %}{% else %}{% set ns.on = true %}{% endif %}{% endfor %}""",
}


def as_written(source, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(template_module, "rewrite_loops", lambda tree: False)
        return Template(source)


def message(rng):
    calls = [rng.randrange(9) for _ in range(rng.randrange(3))]
    value = rng.choice([1, True, 1.0, 0])
    return {"role": rng.choice("ab"), "id": rng.randrange(9), "calls": calls, "value": value}


@pytest.mark.parametrize("name", QUICK | OTHERS)
def test_a_history_that_grows_branches_and_is_edited_is_rendered_as_written(name, monkeypatch):
    source, rng = EACH.replace("BODY", (QUICK | OTHERS)[name]), random.Random(0)
    ours, written = Template(source), as_written(source, monkeypatch)
    histories = [[message(rng) for _ in range(16)]]
    for _ in range(20):
        history = [*rng.choice(histories[-3:]), *(message(rng) for _ in range(rng.randrange(3)))]
        if rng.random() < 0.3:
            history[at] = history[(at := rng.randrange(16))] | {"value": rng.choice([1, True])}
        histories.append(history)
        texts = (t.render({"messages": json.loads(json.dumps(history))}) for t in (ours, written))
        assert next(texts) == next(texts)


@pytest.mark.parametrize("name", QUICK)
def test_a_step_takes_a_few_rounds_for_each_message(name, monkeypatch):
    rounds, rng = [], random.Random(0)
    monkeypatch.setattr(template_module, "_check_time", lambda: rounds.append(1))
    template = Template(EACH.replace("BODY", QUICK[name]))
    history = [message(rng) for _ in range(202)]
    template.render({"messages": history[:200]})
    rounds.clear()
    template.render({"messages": history})
    assert len(rounds) < 20 * len(history)


@needs_templates
@pytest.mark.parametrize("name", FAMILIES)
def test_a_real_template_renders_a_growing_history_as_written(name, monkeypatch):
    set_today(monkeypatch, 2030, 1, 1)
    source, format = (
        (TEMPLATES / name).read_text(),
        load_format(FAMILIES[name]["family"] or "hermes"),
    )
    builders = [
        PromptBuilder(t, format) for t in (Template(source), as_written(source, monkeypatch))
    ]
    history = [Message("user", "Go.")]
    for number in range(12):
        ids = [f"id{number % 5}x{index}abcd" for index in range(1 + number % 2)]
        calls = tuple(PastCall(id, TOOLS[0].name, {"n": number}) for id in ids)
        history.append(Message("assistant", reasoning=f"Step {number}.", calls=calls))
        history += (Message("tool", f"{number} < 20", call_id=id) for id in ids)
        if number % 4 == 3:
            history += [Message("assistant", "Done."), Message("user", "Go on.")]
        if number >= 6:
            request = Request(tuple(history), TOOLS)
            assert builders[0].build(request) == builders[1].build(request)
