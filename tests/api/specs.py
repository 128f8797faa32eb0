"""The published OpenAPI documents, which the package llm-comply ships, as validators."""

import json
from functools import cache
from importlib.resources import files

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

OPENAI, ANTHROPIC, OPEN_RESPONSES = "openai_chat", "anthropic", "openresponses"


def _without_nullable(node):
    """OpenAPI 3.0 has a keyword for what JSON Schema says with `anyOf`."""
    return {"anyOf": [node, {"type": "null"}]} if node.pop("nullable", None) is True else node


@cache
def schemas(document):
    text = files("llm_comply.specs").joinpath(f"{document}.json").read_text("utf-8")
    return json.loads(text, object_hook=_without_nullable)["components"]["schemas"]


@cache
def _validator(document, name):
    root = {"$ref": f"#/components/schemas/{name}", "components": {"schemas": schemas(document)}}
    return Draft202012Validator(root)


def check(value, document, *names):
    for name in names:
        if error := best_match(_validator(document, name).iter_errors(value)):
            raise AssertionError(f"{name} at {error.json_path}: {error.message[:500]}")


@cache
def event_schema(kind):
    """The name of the schema of the Open Responses event of this type."""
    found = (
        name
        for name, schema in schemas(OPEN_RESPONSES).items()
        if name.endswith("StreamingEvent") and kind in schema["properties"]["type"]["enum"]
    )
    return next(found, None)
