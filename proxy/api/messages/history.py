"""The Messages API: from its messages and their content blocks to our messages."""

import re
from dataclasses import replace
from typing import Any, Literal

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import Effort, Objects, Skips, past_arguments
from proxy.api.common.toolset import Toolset
from proxy.api.http.bodies import LenientModel, refuse, validated
from proxy.core.request import Message, PastCall, Role

_HOSTED_BLOCK = re.compile(r"redacted_thinking|(server|mcp)_tool_use|\w+_tool_result")
"""Blocks that only Anthropic's own servers make. They are left out of the history."""
_RESULT_LABELS = {"running": "Still running: ", "completed": "", "failed": "Error: "}


class _MessageConfig(LenientModel):
    effort: Effort | None = None


class SentMessage(LenientModel):
    role: Literal["user", "assistant", "system"]
    content: str | Objects | None = None
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: _MessageConfig | None = None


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
    status: Literal["running", "completed", "failed"] | None = None


class _Citations(LenientModel):
    enabled: bool | None = None


class _SearchResultBlock(LenientModel):
    title: str | None = None
    source: str | None = None
    content: str | Objects
    citations: _Citations | None = None


class _TextSource(LenientModel):
    data: str | None = None
    content: str | Objects | None = None


class _DocumentBlock(LenientModel):
    title: str | None = None
    context: str | None = None
    source: _TextSource
    citations: _Citations | None = None


class _ChangedTool(LenientModel):
    type: str
    name: str = ""
    definition: dict[str, Any] | None = None


class _ToolChangeBlock(LenientModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: _ChangedTool


class HistoryReader:
    """Translates the messages of one request, in order, on a worker thread.

    It owns nothing. Blocks that add or remove a tool change `toolset`, images and files go to
    `attachments`, and other blocks that the model cannot be given are reported to `skips`.
    """

    def __init__(self, toolset: Toolset, skips: Skips, attachments: Attachments) -> None:
        self._toolset = toolset
        self._skips = skips
        self._attachments = attachments

    def read(self, sent: list[SentMessage]) -> list[Message]:
        last_user = max((i for i, each in enumerate(sent) if each.role == "user"), default=0)
        messages = []
        for index, message in enumerate(sent):
            where, content = f"messages[{index}].content", message.content
            if content is None and not (message.role == "system" and message.output_config):
                refuse(where, "is missing")
            blocks = [{"text": content}] if isinstance(content, str) else content or []
            if message.clear_at == "next_user_message" and index < last_user:
                # Only its text is cleared. A change of tools lasts.
                blocks = [block for block in blocks if block.get("type", "text") != "text"]
            translated = self._messages(Message(message.role), blocks, where)
            messages += [each for each in translated if each.content or each.role != "system"]
        return messages

    def _messages(self, rest: Message, blocks: Objects, where: str) -> list[Message]:
        """One message may become several: a tool message for each result, and then one for the rest."""
        results, texts = [], []
        for index, block in enumerate(blocks):
            kind, place = str(block.get("type")), f"{where}[{index}]"
            if kind == "tool_result":
                results.append(self._result(validated(block, _ToolResultBlock, place), place))
            elif kind == "tool_use" and rest.role == "assistant":
                use = validated(block, _ToolUseBlock, place)
                call = PastCall(use.id, use.name, past_arguments(use.input))
                rest = replace(rest, calls=(*rest.calls, call))
            elif kind == "thinking" and rest.role == "assistant":
                thinking = validated(block, _ThinkingBlock, place).thinking
                rest = replace(rest, reasoning=rest.reasoning + thinking)
            elif kind in ("tool_addition", "tool_removal"):
                if notice := self._change_tool(validated(block, _ToolChangeBlock, place), place):
                    texts.append(notice)
            elif kind == "thinking" or _HOSTED_BLOCK.fullmatch(kind):
                self._skips.input(place, kind)
            elif kind != "fallback":  # it only marks where Anthropic changed models
                part = self._as_text(block, place, rest.role)
                texts.append(self._attachments.text_of([part], where, rest.role, first=index))
        # An assistant's text blocks are pieces of one text that calls interrupted, so they are joined
        # with nothing between them.
        content = "".join(texts) if rest.role == "assistant" else self._attachments.joined(texts)
        has_rest = content or rest.calls or not results
        return results + ([replace(rest, content=content)] if has_rest else [])

    def _result(self, result: _ToolResultBlock, where: str) -> Message:
        blocks, where = result.content, f"{where}.content"
        if isinstance(blocks, list):
            blocks = [self._result_part(part, f"{where}[{i}]") for i, part in enumerate(blocks)]
        label = _RESULT_LABELS["failed" if result.is_error else result.status or "completed"]
        content = self._attachments.text_of(blocks, where, "tool")
        return Message("tool", label + content, call_id=result.tool_use_id)

    def _result_part(self, block: dict[str, Any], where: str) -> dict[str, Any]:
        """A `tool_reference` is how a tool search names a hit. It becomes that tool's definition."""
        if block.get("type") != "tool_reference":
            return self._as_text(block, where, "tool")
        found = self._toolset.tools.get(str(block.get("tool_name")))
        return {"text": self._toolset.search_result([found] if found else [])}

    def _as_text(self, block: dict[str, Any], where: str, sender: Role) -> dict[str, Any]:
        """A search result or a document of text becomes a text block. Any other stays as it is."""
        kind, source = block.get("type"), block.get("source")
        is_text = isinstance(source, dict) and source.get("type") in ("text", "content")
        if kind == "search_result":
            result = validated(block, _SearchResultBlock, where)
            labels = {"Search result": result.title, "Source": result.source}
            text = self._attachments.text_of(result.content, f"{where}.content", sender)
            citations = result.citations
        elif kind == "document" and is_text:
            document = validated(block, _DocumentBlock, where)
            labels = {"Document": document.title, "Context": document.context}
            content = document.source.data or document.source.content
            text = self._attachments.text_of(content, f"{where}.source.content", sender)
            citations = document.citations
        else:
            return block
        if citations and citations.enabled:
            self._skips.field(f"{where}.citations", "an answer has no citations")
        heading = "".join(f"{label}: {value}\n" for label, value in labels.items() if value)
        return {"text": heading + text}

    def _change_tool(self, change: _ToolChangeBlock, where: str) -> str:
        toolset, tool, where = self._toolset, change.tool, f"{where}.tool"
        if change.type == "tool_addition" and tool.definition is not None:
            return toolset.offer([tool.definition], f"{where}.definition")
        if tool.type != "tool_reference" or tool.name not in toolset.tools:
            self._skips.tool(where, tool.name if tool.type == "tool_reference" else tool.type)
            return ""
        is_addition = change.type == "tool_addition"
        return toolset.offer_again([tool.name]) if is_addition else toolset.withdraw([tool.name])
