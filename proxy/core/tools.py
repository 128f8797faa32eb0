"""A declared tool, and the JSON shapes in which clients declare one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from proxy.core.errors import RequestError
from proxy.core.schema import Schema

_SCHEMA_KEYS = {"parameters", "input_schema", "inputSchema"}
_SCHEMA_KEYS |= {"parametersJsonSchema", "parameters_json_schema"}
_NO_PARAMETERS = re.compile("^function$|output|response|return|result", re.IGNORECASE)
"""The fields of a tool that may hold a schema of something else."""
_ROOT_KEYWORDS = {"type", "properties", "$ref", "allOf", "anyOf", "oneOf"}
_ROOT_KEYWORDS |= {"additionalProperties", "patternProperties", "propertyNames", "if", "not"}
_TYPES = ("string", "number", "integer", "boolean", "array", "object")


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    grammar: tuple[str, str] | None = None
    """For a custom tool, whose input is one string: "lark" or "regex", and that grammar's text."""
    deferred: bool = False
    """Whether the prompt's list of tools leaves this one out, although it can be called."""

    @property
    def definition(self) -> dict[str, Any]:
        return {"name": self.name, "description": self.description, "parameters": self.parameters}

    @property
    def must_be_valid(self) -> bool:
        """Whether the client counts on every call to it being valid."""
        return self.strict or self.grammar is not None

    @cached_property
    def schema(self) -> Schema:
        return Schema(self.parameters)


def read_tools(declared: Iterable[Any] | None, param: str = "tools") -> tuple[Tool, ...]:
    """Tools in OpenAI's shape, or bare functions as OpenAI, Anthropic and MCP write them."""
    tools: dict[str, Tool] = {}
    for index, item in enumerate(declared or ()):
        where = f"{param}[{index}]"
        tool = item if isinstance(item, Tool) else read_tool(item, where)
        if tools.setdefault(tool.name, tool) != tool:
            raise RequestError(f"{where}: two different tools are named {tool.name!r}", where)
    return tuple(tools.values())


def read_tool(item: Any, where: str) -> Tool:
    """`where` is the tool's place in the request, such as `tools[2]`, for error messages."""
    function = item.get("function", item) if isinstance(item, Mapping) else None
    if not isinstance(function, Mapping):
        raise RequestError(f"{where}: a tool must be an object with a name", where)
    # What stands beside `function` is meant for it too.
    fields = {key: value for part in (item, function) for key, value in part.items() if value}
    name = fields.get("name")
    if not isinstance(name, str) or not name.strip():
        raise RequestError(f"{where}: the tool has no name", f"{where}.function.name")
    description = fields.get("description", "")
    if not isinstance(description, str):
        raise RequestError(f"{where}: description must be text", f"{where}.function.description")
    strict, deferred = (
        str(fields.get(key)).lower() == "true" for key in ("strict", "defer_loading")
    )
    tool = Tool(name, description, strict=strict, deferred=deferred)
    try:
        parameters = _parameters([*item.items(), *function.items()])
    except ValueError as error:
        message = f"{where}: the parameters of {name!r} {error}"
        raise RequestError(message, f"{where}.function.parameters") from None
    return replace(tool, parameters=parameters) if parameters else tool


def _parameters(fields: list[tuple[str, Any]]) -> dict[str, Any] | None:
    """A schema that went unnoticed would let "12345" become a number, so any doubt is an error."""
    given = [(key, value) for key, value in fields if value and key in _SCHEMA_KEYS]
    if not given:
        for key, value in fields:
            is_schema = key == "properties" or (
                isinstance(value, Mapping) and "properties" in value
            )
            if value and is_schema and not _NO_PARAMETERS.search(key):
                raise ValueError(f"seem to be in {key[:60]!r}; put their schema in `parameters`")
        return None
    (key, schema), *others = given
    for other, value in others:
        if value != schema:
            raise ValueError(f"are given twice, and differently, in {key} and in {other}")
    if not isinstance(schema, Mapping):
        raise ValueError("must be a JSON Schema object")
    if not schema.keys() & _ROOT_KEYWORDS or isinstance(schema.get("type"), Mapping):
        # The AI SDK and Bedrock wrap the schema, and people write only its `properties`.
        if len(schema) == 1 and (wrapped := schema.get("jsonSchema") or schema.get("json")):
            if isinstance(wrapped, Mapping) and "properties" in wrapped:
                return dict(wrapped)
        types = (v.get("type") if isinstance(v, Mapping) else v for v in schema.values())
        if any(str(kind).lower() in _TYPES for kind in types):
            raise ValueError('must be a JSON Schema: {"type": "object", "properties": {...}}')
    return dict(schema)
