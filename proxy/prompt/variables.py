"""The variables that a template reads: messages and tools as plain data, in its own spelling."""

import copy
import json
from datetime import date
from typing import Any

from proxy.formats import Format
from proxy.prompt.history import arrange
from proxy.prompt.quirks import Quirks
from proxy.prompt.template import Template
from proxy.request import Message
from proxy.schema import Schema
from proxy.tools import Tool

RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
_MAX_DEPTH = 6


def render(
    template: Template,
    messages: tuple[Message, ...],
    tools: tuple[Tool, ...],
    format: Format,
    quirks: Quirks,
    options: dict[str, Any] | None = None,
) -> str:
    listed = [_tool(tool) for tool in tools] if quirks.tools != "prompt" else []
    turns = [_message(turn, quirks) for turn in arrange(messages, tools, format, quirks)]
    variables: dict[str, Any] = {"messages": turns, "tools": None, "add_generation_prompt": True}
    if listed and quirks.tools == "system-field":
        turns[0]["tools"] = json.dumps([tool["function"] for tool in listed], ensure_ascii=False)
    elif listed:
        variables["tools"] = listed
    if "functions" in template.variables and "tools" not in template.variables:
        variables["functions"] = json.dumps(listed, ensure_ascii=False, indent=4)
    if "xml_tools" in template.variables and "tools" not in template.variables:
        variables["xml_tools"] = listed
    if "datetime" in template.variables:
        variables["datetime"] = date.today().isoformat()
    if variables["tools"] is None and quirks.tools_must_be_list:
        variables["tools"] = []
    return template.render(variables | copy.deepcopy(options or {}))


def _tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": copy.deepcopy(tool.definition)}


def _message(turn: Message, quirks: Quirks) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.role == "tool":
        message |= {"tool_call_id": turn.call_id, "name": turn.name}
    elif turn.name:
        message["name"] = turn.name
    if turn.calls:
        message["content"] = turn.content or (None if quirks.null_content else "")
        message["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False)
                    if quirks.arguments_as_text
                    else copy.deepcopy(call.arguments),
                },
            }
            for call in turn.calls
        ]
    if turn.reasoning and quirks.reasoning == "parts":
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}]
        message["content"] += [{"type": "text", "text": turn.content}] if turn.content else []
    elif turn.role == "assistant" and quirks.reasoning == "blocks":
        blocks = [("thoughts", turn.reasoning), ("response", turn.content)]
        message["content"] = {"blocks": [{"type": k, "text": text} for k, text in blocks if text]}
    elif turn.reasoning or (turn.role == "assistant" and quirks.reasoning_required):
        message[quirks.reasoning] = turn.reasoning
    return message


def simplified(tool: Tool) -> Tool:
    """The tool as the strictest template takes it: one type and a description everywhere."""
    parameters = _simple(tool.schema, 0) | {"type": "object"}
    parameters.setdefault("properties", {})
    parameters.setdefault("required", [])
    return Tool(tool.name, tool.description, parameters, tool.strict)


def _simple(schema: Schema, depth: int) -> dict[str, Any]:
    options = schema.options or [{}]
    main = next((o for o in options if o.get("type") != ["null"]), options[0])
    types = [name for name in main.get("type", ()) if name != "null"]
    kind = types[0] if types else "object" if "properties" in main else "string"
    description = schema.node.get("description") if isinstance(schema.node, dict) else ""
    notes = [description] if isinstance(description, str) and description else []
    if depth and schema.types != {kind}:
        notes.append(f"({' or '.join(sorted(schema.types)) or 'any type'})")
    node: dict[str, Any] = {"type": kind, "description": " ".join(notes)}
    if kind == "string" and main.get("enum"):
        node["enum"] = [value for value in main["enum"] if isinstance(value, str)]
    if kind == "array":
        node["items"] = _simple(schema.item(0) if depth < _MAX_DEPTH else Schema(), depth + 2)
    if kind == "object":
        keys = schema.keys if depth < _MAX_DEPTH else ()
        node["properties"] = {key: _simple(schema.member(key), depth + 2) for key in keys}
        node["required"] = [key for key in main.get("required", ()) if key in keys]
        node["additionalProperties"] = {"type": "string"} if depth else False
    return node
