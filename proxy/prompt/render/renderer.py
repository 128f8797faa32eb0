"""Rendering messages and tools: they become plain data, in the shape that the template expects.

Everything is copied on its way in, because a template may change its variables.

Two things that a template would get wrong are inserted into its output afterwards. For both, a tag
marks the place, before the message's text or else before the name of its first call.

- Some print the text of a message with calls after their results, take it for the final answer,
  and close the turn. So that text is spliced in where the model wrote it.
- Many show a turn's reasoning while the task lasts, and omit it afterwards. Probing has compared the
  two renderings, and so knows the frame around the reasoning. With that, `--keep-reasoning` puts each
  turn of an earlier task back as the template wrote it in mid-task.
"""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, Self

from proxy.core.errors import TemplateError
from proxy.core.request import Message, PastCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.prompt.render.escaping import Tags
from proxy.prompt.render.history import arrange
from proxy.prompt.template.quirks import Quirks, ReasoningFrame, TurnShape
from proxy.prompt.template.sandbox import Template

RESERVED = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")
"""The variables that the server sets, and that `chat_template_kwargs` therefore cannot."""
NO_GENERATION_PROMPT = {"add_generation_prompt": False}
_as_text = json.JSONEncoder(ensure_ascii=False).encode


@dataclass(frozen=True)
class Renderer:
    """A template, with all that decides its output besides the messages and the tools."""

    template: Template
    format: Format
    quirks: Quirks = field(default_factory=Quirks)
    options: dict[str, Any] = field(default_factory=dict)
    """Further variables, which take precedence."""
    now: datetime = field(default_factory=datetime.now)

    def with_quirks(self, **changes: Any) -> Self:
        return replace(self, quirks=replace(self.quirks, **changes))

    def render(self, messages: tuple[Message, ...], tools: tuple[Tool, ...]) -> str:
        """The prompt's text, with nothing escaped."""
        quirks, past_turns, texts = self.quirks, Tags[Message]("r"), Tags[str]("s")
        turns = arrange(messages, tools, self.format, quirks)
        if quirks.reasoning_frames:
            turns = [_tag_turn(t, past_turns) if t.role == "assistant" else t for t in turns]
        if quirks.text_with_calls == "spliced":
            turns = [_take_text(turn, texts) if turn.calls else turn for turn in turns]
        variables = self._variables([_message(turn, quirks) for turn in turns], tools)
        prompt = self.template.render(quirks.variables | variables | _copied(self.options))
        prompt = _splice_texts(prompt, texts, quirks.call_opener)
        return _restore_reasoning(prompt, past_turns, quirks.reasoning_frames)

    def _variables(self, turns: list[dict[str, Any]], tools: tuple[Tool, ...]) -> dict[str, Any]:
        """The usual variables, and those that a few templates read under names of their own."""
        quirks, names = self.quirks, self.template.variables
        listed = [_tool(tool) for tool in tools] if quirks.tools != "prompt" else []
        variables: dict[str, Any] = {
            "messages": turns,
            "tools": [] if quirks.tools_must_be_list else None,
            "add_generation_prompt": True,
            "strftime_now": lambda pattern: self.now.strftime(pattern),
        }
        if listed and quirks.tools == "system-field":
            turns[0]["tools"] = _as_text([tool["function"] for tool in listed])
        elif listed:
            variables["tools"] = listed
        if "functions" in names and "tools" not in names:
            variables["functions"] = json.dumps(listed, ensure_ascii=False, indent=4)
        if "xml_tools" in names and "tools" not in names:
            variables["xml_tools"] = listed
        if "datetime" in names:
            variables["datetime"] = self.now.date().isoformat()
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


def _with_tagged_call(turn: Message, tag: str) -> Message:
    first, *others = turn.calls
    return replace(turn, content="", calls=(replace(first, name=tag + first.name), *others))


def _take_text(turn: Message, texts: Tags[str]) -> Message:
    return _with_tagged_call(turn, texts.add(turn.content) if turn.content.strip() else "")


def _splice_texts(prompt: str, texts: Tags[str], call_opener: str) -> str:
    """Insert each text before the last call opener that precedes its tag."""
    parts = texts.split(prompt)
    for index in range(1, len(parts), 2):
        before, opener, after = parts[index - 1].rpartition(call_opener)
        if opener:  # a template may repeat the name, as in the call's result
            parts[index - 1] = before + texts.values.pop(parts[index], "") + opener + after
    if texts.values:
        raise TemplateError("the chat template leaves no place for the text before a call")
    return "".join(parts[::2])


def _tag_turn(turn: Message, turns: Tags[Message]) -> Message:
    # Templates trim in different ways, so they are left nothing to trim.
    turn = replace(turn, content=turn.content.lstrip(), reasoning=turn.reasoning.strip())
    if turn.content or not turn.calls:
        return replace(turn, content=turns.add(turn) + turn.content)
    return _with_tagged_call(turn, turns.add(turn))


def _restore_reasoning(
    prompt: str, turns: Tags[Message], frames: tuple[ReasoningFrame, ...]
) -> str:
    parts = turns.split(prompt)
    for index in range(1, len(parts), 2):
        if turn := turns.values.pop(parts[index], None):  # a result may repeat the call's name
            parts[index - 1] = _as_in_mid_task(parts[index - 1], turn, frames)
    return "".join(parts[::2])


def _as_in_mid_task(text: str, turn: Message, frames: tuple[ReasoningFrame, ...]) -> str:
    """`text` leads up to the turn's tag. Its longest known ending says how it was rendered."""
    shape = TurnShape.of(turn)
    endings: dict[str, str] = {}
    for frame in (frame for frame in frames if frame.shape == shape):
        current = frame.before + turn.reasoning + frame.after
        endings |= {frame.past: current, current: current}
    found = max((ending for ending in endings if text.endswith(ending)), key=len, default=None)
    return text if found is None else text.removesuffix(found) + endings[found]
