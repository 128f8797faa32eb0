"""A request's tools, of any protocol and kind, as the functions that the model sees."""

import json
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from proxy.api.common.fields import Objects
from proxy.api.http.bodies import LenientModel, refuse, validated
from proxy.core.events import Repair, RepairKind, ToolCall
from proxy.core.request import Request
from proxy.core.tools import Tool, read_tool, read_tools

MAX_TOOLS = 1024

ToolList = Annotated[Objects, Field(max_length=MAX_TOOLS)]


class _Grammar(LenientModel):
    syntax: Literal["lark", "regex"]
    definition: str = Field(max_length=100_000)


class _Namespace(LenientModel):
    name: str
    description: str | None = None
    tools: ToolList


class _Allowed(LenientModel):
    mode: Literal["auto", "required"] = "auto"
    tools: ToolList


@dataclass(frozen=True)
class Origin:
    """How the client declared a tool, which the model sees as a plain function.

    `kind` is "function", "custom" or "tool_search". For example, the model's `birds.find` may be
    `Origin("find", "function", "birds")`.
    """

    name: str
    kind: str = "function"
    namespace: str | None = None


@dataclass
class Toolset:
    """Owns one request's tools as plain functions, and what is needed to translate calls back.

    Each of `tools` has an entry in `origins`, under the name that the model sees. `notes` reports
    the hosted tools that were skipped: those that a provider would run itself, such as web search.
    A worker thread fills it while it translates the request. After that the writer only reads it,
    on the event loop.
    """

    tools: list[Tool] = field(default_factory=list)
    origins: dict[str, Origin] = field(default_factory=dict)
    notes: list[Repair] = field(default_factory=list)
    searchable: bool = False
    """Whether the model has a way to search for deferred tools, which the prompt leaves out.

    If it has none, they are listed in the prompt like the others.
    """

    def add(
        self, declared: Objects | None, where: str = "tools", namespace: str | None = None
    ) -> None:
        for index, item in enumerate(declared or ()):
            place, kind = f"{where}[{index}]", item.get("type") or "function"
            if kind == "namespace" and not namespace:
                self._add_namespace(validated(item, _Namespace, place), place)
            elif kind == "function" or "input_schema" in item:
                self._register(read_tool(item, place), "function", namespace)
            elif kind == "custom":
                self._register(_custom_tool(item, place), "custom", namespace)
            elif kind == "tool_search" and item.get("execution") == "client":
                self._register(read_tool(item | {"name": "tool_search"}, place), "tool_search")
            else:
                skipped = f"{place}: the hosted tool {str(kind)[:60]!r} does not exist here"
                self.notes.append(Repair(RepairKind.SKIPPED_TOOL, skipped))
        if len(self.tools) > MAX_TOOLS:
            refuse("tools", f"has more than {MAX_TOOLS} tools")

    def _add_namespace(self, group: _Namespace, where: str) -> None:
        """Templates have no place for a group's description, so it goes before its first tool's."""
        first = len(self.tools)
        self.add(group.tools, f"{where}.tools", group.name)
        if first < len(self.tools):
            tool = self.tools[first]
            description = f"{group.description or ''}\n{tool.description}".strip()
            self.tools[first] = replace(tool, description=description)

    def _register(self, tool: Tool, kind: str, namespace: str | None = None) -> None:
        name = qualified(tool.name, namespace)
        self.origins[name] = Origin(tool.name, kind, namespace)
        self.tools.append(replace(tool, name=name))

    def add_found(self, declared: Objects, where: str) -> list[Tool]:
        """Make the tools that a search found callable, and return them.

        They are marked as deferred. To add them to the list at the top of the prompt would
        invalidate the cached prefix, so the model sees them only in the search's result.
        """
        more = Toolset()
        more.add(declared, where)
        for tool in more.tools:
            if tool.name not in self.origins:
                self.origins[tool.name] = more.origins[tool.name]
                self.tools.append(replace(tool, deferred=True))
        self.searchable = True
        return more.tools

    def origin(self, name: str) -> Origin:
        return self.origins.get(name) or Origin(name)

    def apply(self, request: Request, choice: str | dict[str, Any] | None) -> Request:
        """`request` with these tools, and with a `tool_choice` of Chat Completions or Responses."""
        tools = self.tools if self.searchable else [replace(t, deferred=False) for t in self.tools]
        request = replace(request, tools=read_tools(tools), notes=(*request.notes, *self.notes))
        mode: Any = choice or "auto"
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = validated(choice.get("allowed_tools", choice), _Allowed, "tool_choice")
            request = replace(request, allowed_tools=tuple(map(self._chosen_name, allowed.tools)))
            mode = allowed.mode if allowed.tools else "none"
        elif isinstance(choice, dict):
            request = replace(
                request, allowed_tools=(self._chosen_name(choice),), parallel_calls=False
            )
            mode = "required"
        if mode not in ("auto", "none", "required"):
            refuse("tool_choice", 'must be "auto", "none", "required" or a tool')
        if mode == "required" and not request.tools:
            refuse("tool_choice", "demands a call, and the request has no tools")
        return replace(request, tool_choice=mode)

    def _chosen_name(self, choice: dict[str, Any]) -> str:
        """Chat Completions nests the name, Responses does not, and `tool_search` has only a type."""
        named = choice.get("function") or choice.get("custom") or choice
        name = named.get("name", choice.get("type")) if isinstance(named, dict) else None
        name = qualified(str(name), choice.get("namespace"))
        if name not in self.origins:
            refuse("tool_choice", f"names {name[:100]!r}, which is not among the tools")
        return name


def qualified(name: str, namespace: str | None) -> str:
    """The name that the model sees."""
    return f"{namespace}.{name}" if namespace else name


def search_result_text(tools: list[Tool]) -> str:
    """What a search for tools returns to the model."""
    listed = [json.dumps(tool.definition, ensure_ascii=False) for tool in tools]
    return "\n".join(listed) or "No tool was found."


def custom_tool_input(call: ToolCall) -> str:
    """The text for a custom tool. If the model wrote no such string, all its arguments as JSON."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) else call.arguments_json


def _custom_tool(item: dict[str, Any], where: str) -> Tool:
    """A custom tool takes free text. The model sees it as a function of one string, `input`."""
    inner = item.get("custom", item)
    tool = read_tool(inner, where)  # refuses anything but an object
    text: dict[str, Any] = {
        "type": "string",
        "description": "The tool's whole input, as plain text.",
    }
    format, grammar = inner.get("format"), None
    if isinstance(format, dict) and format.get("type") == "grammar":
        given = validated(format.get("grammar", format), _Grammar, f"{where}.format")
        grammar = (given.syntax, given.definition)
        text["description"] += f" It must match this {given.syntax} grammar:\n{given.definition}"
    parameters = {
        "type": "object",
        "properties": {"input": text},
        "required": ["input"],
        "additionalProperties": False,
    }
    return replace(tool, parameters=parameters, grammar=grammar)
