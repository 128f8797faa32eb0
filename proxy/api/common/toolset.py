"""A request's tools, of any protocol and kind, as the functions that the model sees."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import Field

from proxy.api.common.fields import Objects, Skips
from proxy.api.http.bodies import MAX_BODY_BYTES, LenientModel, refuse, validated
from proxy.core.events import ToolCall
from proxy.core.request import Request
from proxy.core.tools import Tool, read_tool, read_tools


class _Grammar(LenientModel):
    syntax: Literal["lark", "regex"]
    definition: str = Field(max_length=100_000)


class _Documentation(LenientModel):
    input_examples: list[Any] | None = None
    output_schema: dict[str, Any] | None = None


def function_tool(item: dict[str, Any], where: str) -> Tool:
    """Templates have no place for examples or a result's schema, so those end the description."""
    tool, more = read_tool(item, where), validated(item, _Documentation, where)
    lines = [f"Example input: {_json(example)}" for example in more.input_examples or ()]
    if more.output_schema:
        lines.append(f"The result is JSON with this schema: {_json(more.output_schema)}")
    return replace(tool, description="\n".join(filter(None, [tool.description, *lines])))


def custom_tool(item: dict[str, Any], where: str) -> Tool:
    """A custom tool takes free text. The model sees it as a function of one string, `input`."""
    inner = item.get("custom", item)
    tool = read_tool(inner, where)  # refuses anything but an object
    if tool.parameters != Tool("").parameters:
        refuse(
            where, "is a custom tool, which takes free text, but has a schema; make it a function"
        )
    text = parameter("string", "The tool's whole input, as plain text.")
    format, grammar = inner.get("format"), None
    if isinstance(format, dict) and format.get("type") == "grammar":
        given = validated(format.get("grammar", format), _Grammar, f"{where}.format")
        grammar = (given.syntax, given.definition)
        text["description"] += f" It must match this {given.syntax} grammar:\n{given.definition}"
    return replace(tool, parameters=parameters({"input": text}, "input"), grammar=grammar)


def custom_tool_input(call: ToolCall) -> str:
    """The text for a custom tool. If the model wrote no such string, all its arguments as JSON."""
    text = call.arguments.get("input")
    return text if isinstance(text, str) else call.arguments_json


def parameter(kind: str, description: str, **keywords: Any) -> dict[str, Any]:
    """The schema of one parameter of a tool that we define ourselves."""
    return {"type": kind, "description": description} | keywords


def parameters(properties: dict[str, Any], *required: str) -> dict[str, Any]:
    """The schema of all of them. No others are allowed."""
    return {
        "type": "object",
        "properties": properties,
        "required": list(required),
        "additionalProperties": False,
    }


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


MAX_TOOLS = 1024
_DEFAULT_NAMESPACE = "functions"
"""Where OpenAI's API puts a function that was declared in no namespace."""

ToolList = Annotated[Objects, Field(max_length=MAX_TOOLS)]
Define = Callable[[dict[str, Any], str], dict[str, Any] | None]
"""Given a declaration that has only a type, and its place, returns a function's declaration.

A provider's own models know such tools from their training. It returns None for one that we lack.
"""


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

    `kind` is the declaration's type, such as "function", "custom" or "shell". For example, the
    model's `birds.find` may be `Origin("find", "function", "birds")`.
    """

    name: str
    kind: str = "function"
    namespace: str | None = None


class Toolset:
    """One request's tools as plain functions, and what is needed to translate calls back.

    `tools` and `origins` have the same keys: the names that the model sees. The prompt lists tools
    at its top, so to change that list would invalidate the whole cached prefix. A tool that arrives
    in mid-conversation is therefore shown there, and is in `_shown_in_history`. One that is
    withdrawn stays where it was shown, and can no longer be called.

    A worker thread fills it while it translates the request. After that the writer only reads it,
    on the event loop.
    """

    def __init__(self, skips: Skips, define: Define = lambda *_: None) -> None:
        self.tools: dict[str, Tool] = {}
        self.origins: dict[str, Origin] = {}
        self.searchable = False
        """Whether the model has a way to search for deferred tools, which the prompt leaves out.

        If it has none, they are listed in the prompt like the others.
        """
        self._skips = skips
        self._define = define
        self._shown_in_history: set[str] = set()
        self._withdrawn: set[str] = set()
        self._characters_told = 0

    def add(self, declared: Objects | None, where: str = "tools") -> None:
        """Add tools to the list at the top of the prompt."""
        for tool in self._declare(declared or [], where):
            self.tools[tool.name] = tool

    def add_found(self, declared: Objects, where: str) -> str:
        """Make the tools that a search found callable, and return the text of its result."""
        found, self.searchable = self._declare(declared, where), True
        for tool in found:
            if tool.name not in self.tools or not self._is_listed(self.tools[tool.name]):
                self.tools[tool.name] = tool
                self._shown_in_history.add(tool.name)
        return self.search_result(found)

    def offer(self, declared: Objects, where: str) -> str:
        """Add or redefine tools in mid-conversation. Returns what to tell the model there, if anything.

        The first tools of a conversation are listed all the same, since it is with that list that
        a template explains how to call one.
        """
        has_list, shown = any(map(self._is_listed, self.tools.values())), []
        for tool in self._declare(declared, where):
            known = self.tools.get(tool.name)
            if known == tool and tool.name not in self._withdrawn:
                continue
            self.tools[tool.name] = tool
            self._withdrawn.discard(tool.name)
            if has_list and not (tool.deferred and self.searchable):
                shown.append(tool)
                if not known:
                    self._shown_in_history.add(tool.name)
        return self._announcement(shown)

    def offer_again(self, names: list[str]) -> str:
        """Like `offer`, for known tools that were deferred or withdrawn."""
        hidden = [
            n
            for n in dict.fromkeys(names)
            if n in self._withdrawn or not self._is_listed(self.tools[n])
        ]
        self._withdrawn.difference_update(names)
        return self._announcement(self.tools[name] for name in hidden)

    def withdraw(self, names: Iterable[str]) -> str:
        """Forbid calls to known tools. Returns what to tell the model, if anything."""
        new = [name for name in dict.fromkeys(names) if name not in self._withdrawn]
        self._withdrawn.update(new)
        return self._told(f"These tools can no longer be called: {', '.join(new)}") if new else ""

    def search_result(self, found: Iterable[Tool]) -> str:
        """What a search for tools returns to the model."""
        return self._definitions(found) or "No tool was found."

    def names_in(self, declared: Objects, where: str) -> list[str]:
        """The names that the model would see for these declarations."""
        return [tool.name for tool, _ in Toolset(Skips(), self._define)._read(declared, where)]

    def origin(self, name: str) -> Origin:
        return self.origins.get(name) or Origin(name)

    def _announcement(self, tools: Iterable[Tool]) -> str:
        definitions = self._definitions(tools)
        return definitions and f"From now on you can also call these tools:\n{definitions}"

    def _definitions(self, tools: Iterable[Tool]) -> str:
        return self._told("\n".join(json.dumps(t.definition, ensure_ascii=False) for t in tools))

    def _told(self, text: str) -> str:
        """A short reference can stand for a long definition, so a small body could fill the memory."""
        self._characters_told += len(text)
        if self._characters_told > MAX_BODY_BYTES:
            refuse("tools", f"are shown in the history at over {MAX_BODY_BYTES >> 20} MiB in all")
        return text

    def _is_listed(self, tool: Tool) -> bool:
        return tool.name not in self._shown_in_history and not (tool.deferred and self.searchable)

    def _declare(self, declared: Objects, where: str) -> list[Tool]:
        """Read the tools, and remember their origins."""
        read = list(islice(self._read(declared, where), MAX_TOOLS + 1))
        self.origins |= {tool.name: origin for tool, origin in read}
        if max(len(read), len(self.origins)) > MAX_TOOLS:
            refuse("tools", f"has more than {MAX_TOOLS} tools")
        self.searchable |= any(origin.kind == "tool_search" for _, origin in read)
        return list(read_tools((tool for tool, _ in read), where))

    def _read(
        self, declared: Objects, where: str, namespace: str | None = None
    ) -> Iterator[tuple[Tool, Origin]]:
        for index, item in enumerate(declared):
            place, kind = f"{where}[{index}]", item.get("type") or "function"
            if kind == "namespace" and not namespace:
                yield from self._read_namespace(validated(item, _Namespace, place), place)
                continue
            if kind == "function" or "input_schema" in item:
                tool, kind = function_tool(item, place), "function"
            elif kind == "custom":
                tool = custom_tool(item, place)
            elif not (definition := self._define(item, place)):
                self._skips.tool(place, kind)
                continue
            elif any(o is not item and o.get("name") == definition["name"] for o in declared):
                self._skips.tool(place, kind, "has the name of another tool")
                continue
            else:
                tool = function_tool(definition, place)
            callers = item.get("allowed_callers")
            if isinstance(callers, list) and "direct" not in callers:
                self._skips.field(f"{place}.allowed_callers", "the model calls each tool itself")
            yield (
                replace(tool, name=qualified(tool.name, namespace)),
                Origin(tool.name, kind, namespace),
            )

    def _read_namespace(self, group: _Namespace, where: str) -> Iterator[tuple[Tool, Origin]]:
        """Templates have no place for a group's description, so it goes before its first tool's."""
        read = self._read(group.tools, f"{where}.tools", group.name)
        for index, (tool, origin) in enumerate(read):
            description = f"{group.description or ''}\n{tool.description}".strip()
            yield tool if index else replace(tool, description=description), origin

    def apply(self, request: Request, choice: str | dict[str, Any] | None) -> Request:
        """`request` with these tools, and with a `tool_choice` of Chat Completions or Responses."""
        tools = tuple(replace(t, deferred=not self._is_listed(t)) for t in self.tools.values())
        offered = tuple(name for name in self.tools if name not in self._withdrawn)
        request = replace(request, tools=tools, allowed_tools=offered if self._withdrawn else None)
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
        if mode == "required" and not offered:
            refuse("tool_choice", "demands a call, and the request has no tools")
        return replace(request, tool_choice="none" if tools and not offered else mode)

    def _chosen_name(self, choice: dict[str, Any]) -> str:
        """Chat Completions nests the name, Responses does not, and `shell` has only a type."""
        named = choice.get("function") or choice.get("custom") or choice
        name = named.get("name", choice.get("type")) if isinstance(named, dict) else None
        name = qualified(str(name), choice.get("namespace"))
        if name not in self.tools or name in self._withdrawn:
            refuse("tool_choice", f"names {name[:100]!r}, which is not among the tools")
        return name


def qualified(name: str, namespace: str | None) -> str:
    """The name that the model sees."""
    return f"{namespace}.{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name
