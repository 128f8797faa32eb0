"""What many tests share: tools, cases, templates, and a parser's result as plain data."""

import json
from datetime import datetime
from functools import cache
from pathlib import Path

import jsonschema
import pytest

from proxy import Parser, Reasoning, Repair, Text, ToolCall
from proxy.cases.files import read_cases
from proxy.formats import builtin_formats
from proxy.prompt.template.sandbox import Template
from scripts.llama_source import TEMPLATES

ROOT = Path(__file__).parents[1]
CASES = ROOT / "cases"
FORMATS = list(builtin_formats())
FAMILIES = json.loads((ROOT / "tests/families.json").read_text())
"""The format and the special tokens of each template that is tested, by its name in `TEMPLATES`."""

needs_templates = pytest.mark.templates


def each_template(test):
    return needs_templates(pytest.mark.parametrize("name", FAMILIES)(test))


@cache
def template(name):
    family = FAMILIES[name]
    source = (TEMPLATES / name).read_text()
    return Template(source, family.get("bos_token") or "", family.get("eos_token") or "")


@cache
def cases(name):
    return read_cases(CASES / f"{name}.jsonl")


def tool(name, required=(), /, **properties):
    described = {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


FIND = tool("find_bird", ["q"], q="string", n="integer")
NOW = tool("now")


def is_valid(schema, value):
    """As jsonschema itself judges it, with its own format checkers."""
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=kind.FORMAT_CHECKER).is_valid(value)


def exact(value):
    """For comparing JSON values with their types: in Python, 1 == 1.0 == True."""
    return json.dumps(value, sort_keys=True)


def events(format, text, tools=(FIND, NOW), *, chunk=0, finish="stop", **options):
    parser = Parser(format, tools, **options)
    size = chunk or len(text) or 1
    found = [e for at in range(0, len(text), size) for e in parser.feed(text[at : at + size])]
    return found + parser.finish(finish)


def summary(found):
    return {
        "content": "".join(e.text for e in found if isinstance(e, Text)),
        "reasoning": "".join(e.text for e in found if isinstance(e, Reasoning)),
        "calls": [(e.name, e.arguments) for e in found if isinstance(e, ToolCall)],
        "repairs": [e.kind for e in found if isinstance(e, Repair)],
    }


def parse(*args, **options):
    return summary(events(*args, **options))


@cache
def client_requests():
    paths = sorted((ROOT / "tests" / "client-requests").glob("*.json"))
    return {path.stem: json.loads(path.read_text()) for path in paths}


def set_today(monkeypatch, *day):
    """Stops the clock that templates and reading ahead see."""

    class Clock(datetime):
        now = today = classmethod(lambda _: datetime(*day))

    monkeypatch.setattr("proxy.prompt.render.builder.datetime", Clock)
    monkeypatch.setattr("proxy.drivers.llama.cache.prefetch.date", Clock)
