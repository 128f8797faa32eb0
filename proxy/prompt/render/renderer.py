"""The variables that a template reads: messages and tools as plain data, in the shape that it expects.

Everything is copied on its way in, because a template may change its variables.
"""

import json
from datetime import datetime
from typing import Any

from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.prompt.render.history import arrange
from proxy.prompt.render.retention import ReasoningKeeper
from proxy.prompt.render.splicing import Splicer
from proxy.prompt.template.quirks import Quirks
from proxy.prompt.template.sandbox import Template

RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
"""The variables that the server sets, and that `chat_template_kwargs` therefore cannot."""
_as_text = json.JSONEncoder(ensure_ascii=False).encode


def render(
    template: Template,
    messages: tuple[Message, ...],
    tools: tuple[Tool, ...],
    format: Format,
    quirks: Quirks,
    options: dict[str, Any] | None = None,
    now: datetime | None = None,
) -> str:
    """The prompt's text, with nothing escaped.

    `options` are further variables, and take precedence. `now` replaces the real date and time.
    """
    listed = [_tool(tool) for tool in tools] if quirks.tools != "prompt" else []
    splicer = Splicer(quirks.call_opener)
    keeper = ReasoningKeeper(quirks.reasoning_frames)
    arranged = [keeper.mark(turn) for turn in arrange(messages, tools, format, quirks)]
    if quirks.text_with_calls == "spliced":
        arranged = [splicer.take_text(turn) for turn in arranged]
    turns = [_message(turn, quirks) for turn in arranged]
    variables = _variables(template, turns, listed, quirks) | _clock(
        template, now or datetime.now()
    )
    text = template.render(quirks.variables | variables | _copied(options or {}))
    return keeper.put_back(splicer.put_back(text))


def _variables(
    template: Template, turns: list[dict[str, Any]], listed: list[dict[str, Any]], quirks: Quirks
) -> dict[str, Any]:
    """The usual variables, and those that a few templates read under names of their own."""
    variables: dict[str, Any] = {"messages": turns, "tools": None, "add_generation_prompt": True}
    if listed and quirks.tools == "system-field":
        turns[0]["tools"] = json.dumps([tool["function"] for tool in listed], ensure_ascii=False)
    elif listed:
        variables["tools"] = listed
    if "functions" in template.variables and "tools" not in template.variables:
        variables["functions"] = json.dumps(listed, ensure_ascii=False, indent=4)
    if "xml_tools" in template.variables and "tools" not in template.variables:
        variables["xml_tools"] = listed
    if variables["tools"] is None and quirks.tools_must_be_list:
        variables["tools"] = []
    return variables


def _clock(template: Template, now: datetime) -> dict[str, Any]:
    """The two ways in which templates ask for the date."""
    variables: dict[str, Any] = {"strftime_now": lambda pattern: now.strftime(pattern)}
    if "datetime" in template.variables:
        variables["datetime"] = now.date().isoformat()
    return variables


def _copied(value: Any) -> Any:
    """A deep copy of JSON data, which `copy.deepcopy` takes five times as long to make."""
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value


def _tool(tool: Tool) -> dict[str, Any]:
    return {"type": "function", "function": _copied(tool.definition)}


def _call(call: PastCall, quirks: Quirks) -> dict[str, Any]:
    arguments = _as_text(call.arguments) if quirks.arguments_as_text else _copied(call.arguments)
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _message(turn: Message, quirks: Quirks) -> dict[str, Any]:
    message: dict[str, Any] = {"role": turn.role, "content": turn.content}
    if turn.role == "tool":
        message |= {"tool_call_id": turn.call_id, "name": turn.name}
    elif turn.name:
        message["name"] = turn.name
    if turn.calls:
        message["content"] = turn.content or (None if quirks.null_content else "")
        message["tool_calls"] = [_call(call, quirks) for call in turn.calls]
    if turn.reasoning and quirks.reasoning == "parts":
        message["content"] = [{"type": "thinking", "thinking": turn.reasoning}]
        message["content"] += [{"type": "text", "text": turn.content}] if turn.content else []
    elif turn.role == "assistant" and quirks.reasoning == "blocks":
        blocks = [("thoughts", turn.reasoning), ("response", turn.content)]
        message["content"] = {"blocks": [{"type": k, "text": text} for k, text in blocks if text]}
    elif turn.reasoning or (turn.role == "assistant" and quirks.reasoning_required):
        message.setdefault(quirks.reasoning, turn.reasoning)
    if isinstance(message["content"], str) and (quirks.content_as_parts or turn.images):
        # Only a probe still has images here, to see what the template makes of such a part.
        images = [{"type": "image"} for _ in turn.images]
        message["content"] = [{"type": "text", "text": message["content"]}, *images]
    return message
