"""A declared tool, and the JSON shapes in which clients declare one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from proxy.core.errors import RequestError
from proxy.core.schema import Schema


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})
    strict: bool = False
    grammar: tuple[str, str] | None = None
    """For a custom tool, whose input is one string: "lark" or "regex", and that grammar's text."""
    deferred: bool = False
    """It can be called, but the prompt's list of tools leaves it out."""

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
    name = function.get("name")
    if not isinstance(name, str) or not name.strip():
        raise RequestError(f"{where}: the tool has no name", f"{where}.function.name")
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise RequestError(f"{where}: description must be text", f"{where}.function.description")
    keys = ("parameters", "input_schema", "inputSchema")
    parameters = next((function[key] for key in keys if function.get(key)), None)
    strict, deferred = function.get("strict") is True, function.get("defer_loading") is True
    if parameters is None:
        return Tool(name, description, strict=strict, deferred=deferred)
    if not isinstance(parameters, Mapping):
        message = f"{where}: the parameters of {name!r} must be a JSON Schema object"
        raise RequestError(message, f"{where}.function.parameters")
    return Tool(name, description, dict(parameters), strict, deferred=deferred)
