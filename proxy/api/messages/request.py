"""The Messages API: from the request body to a `Request`."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from proxy.api.common.fields import (
    Effort,
    Objects,
    SamplingBody,
    Stops,
    Thinking,
    answer_schema,
    past_arguments,
    text_of,
)
from proxy.api.common.reminders import fold_reminders
from proxy.api.common.toolset import ToolList, Toolset, search_result_text
from proxy.api.http.bodies import LenientModel, refuse, validated
from proxy.core.errors import RequestError
from proxy.core.events import Repair, RepairKind
from proxy.core.request import Message, PastCall, Request

_BILLING_LINE = re.compile(r"(?m)^x-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line, which differs in each conversation.

We remove it, or no two conversations would share a cached prefix.
"""
_HOSTED_BLOCK = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")
"""Blocks that only Anthropic's own servers make. They are left out of the history."""


class _Message(LenientModel):
    role: Literal["user", "assistant", "system"]
    content: str | Objects


class _ThinkingBlock(LenientModel):
    thinking: str = ""


class _ToolUseBlock(LenientModel):
    id: str = ""
    name: str
    input: Any = None


class _ToolResultBlock(LenientModel):
    tool_use_id: str = ""
    content: str | Objects | None = None
    is_error: bool | None = None


class _Choice(LenientModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None

    def as_openai(self) -> str | dict[str, Any]:
        if self.type == "tool":
            return {"name": self.name}
        return "required" if self.type == "any" else self.type


class _OutputConfig(LenientModel):
    effort: Effort | None = None
    format: dict[str, Any] | None = None


class _ContextManagement(LenientModel):
    edits: Objects | None = None


class MessagesBody(SamplingBody):
    messages: list[_Message] = Field(min_length=1)
    system: str | Objects | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops | None = None
    tools: ToolList | None = None
    tool_choice: _Choice | None = None
    thinking: Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: dict[str, Any] | None = None
    context_management: _ContextManagement | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    thread: Any = None

    def translated(self, *, thinks_by_default: bool) -> Request:
        if self.thread is not None:
            # This code makes the official client stop using threads, and send its whole history.
            why = "thread is not supported; send the whole conversation with each request"
            raise RequestError(why, "thread", "thread_unsupported_request")
        self.refuse_fields(
            {"mcp_servers": "this server runs no tool", "container": "", "compaction": ""}
        )
        toolset = Toolset()
        toolset.add(self.tools)
        # We skip Anthropic's hosted tool search. If the request relies on that, the model has no
        # way to find a deferred tool.
        toolset.searchable = not any("tool_search" in str(t.get("type")) for t in self.tools or ())
        messages, prefill = self._history(toolset)
        config = self.output_config or _OutputConfig.model_validate({})
        choice = self.tool_choice or _Choice(type="auto")
        request = Request(
            fold_reminders(messages),
            prefill=prefill.lstrip(),
            parallel_calls=not choice.disable_parallel_tool_use,
            answer_schema=answer_schema(
                config.format or self.output_format, "output_config.format"
            ),
            thinking=self.thinking.type != "disabled" if self.thinking else thinks_by_default,
            effort=None if config.effort == "none" else config.effort,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            template_kwargs=self.chat_template_kwargs or {},
            sampling=self.sampling(),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            notes=self._skipped_edits(),
        )
        if request.prefill and (request.answer_schema or choice.type in ("any", "tool")):
            refuse("messages", "cannot end in a prefill when a tool or a format is demanded")
        return toolset.apply(request, choice.as_openai())

    def _history(self, toolset: Toolset) -> tuple[list[Message], str]:
        """The messages, and the prefill: a last assistant message, which the model is to continue."""
        system = _BILLING_LINE.sub("", text_of(self.system, "system"))
        messages = [Message("system", system)] if system else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages[{index}].content", toolset)
        if messages and messages[-1].role == "assistant" and not messages[-1].calls:
            return messages[:-1], messages[-1].content
        return messages, ""

    def _skipped_edits(self) -> tuple[Repair, ...]:
        """We never edit the history, so each edit is reported, unless it would have kept all."""
        edits = (self.context_management.edits if self.context_management else None) or ()
        return tuple(
            Repair(
                RepairKind.SKIPPED_EDIT,
                f"context_management: {str(edit.get('type'))[:60]!r} was not run",
            )
            for edit in edits
            if edit.get("keep") != "all"
        )


def _messages(message: _Message, where: str, toolset: Toolset) -> list[Message]:
    """One message may become several: a tool message for each result, and then one for the rest."""
    if isinstance(message.content, str):
        return [Message(message.role, message.content)]
    results, rest, texts = [], Message(message.role), []
    for index, block in enumerate(message.content):
        kind, place = str(block.get("type")), f"{where}[{index}]"
        if kind == "tool_result":
            results.append(_tool_message(validated(block, _ToolResultBlock, place), place, toolset))
        elif kind == "tool_use" and message.role == "assistant":
            use = validated(block, _ToolUseBlock, place)
            rest = replace(
                rest, calls=(*rest.calls, PastCall(use.id, use.name, past_arguments(use.input)))
            )
        elif kind == "thinking":
            rest = replace(
                rest, reasoning=rest.reasoning + validated(block, _ThinkingBlock, place).thinking
            )
        elif not _HOSTED_BLOCK.fullmatch(kind):
            texts.append(text_of([_as_text(block)], where, first=index))
    # An assistant's text blocks are pieces of one text that calls interrupted, so they are joined
    # with nothing between them.
    content = ("" if message.role == "assistant" else "\n").join(texts)
    return results + ([replace(rest, content=content)] if content or not results else [])


def _as_text(block: dict[str, Any]) -> dict[str, Any]:
    """A plain-text document becomes a text block. Any other block stays as it is."""
    source = block.get("source")
    if (
        block.get("type") == "document"
        and isinstance(source, dict)
        and source.get("type") == "text"
    ):
        return {"text": source.get("data")}
    return block


def _result_part(block: dict[str, Any], toolset: Toolset) -> dict[str, Any]:
    """A `tool_reference` is how a tool search names a hit. It becomes that tool's definition."""
    if block.get("type") != "tool_reference":
        return _as_text(block)
    found = [tool for tool in toolset.tools if tool.name == block.get("tool_name")]
    return {"text": search_result_text(found)}


def _tool_message(result: _ToolResultBlock, where: str, toolset: Toolset) -> Message:
    blocks = result.content
    if isinstance(blocks, list):
        blocks = [_result_part(block, toolset) for block in blocks]
    content = text_of(blocks, f"{where}.content", from_tool=True)
    return Message("tool", "Error: " * bool(result.is_error) + content, call_id=result.tool_use_id)
