"""The Responses API: from the request body to a `Request`."""

import json
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from proxy.api.common.fields import (
    Effort,
    Objects,
    SamplingBody,
    Verbosity,
    answer_schema,
    past_arguments,
    text_of,
    with_effort,
    with_verbosity,
)
from proxy.api.common.reminders import fold_reminders
from proxy.api.common.toolset import ToolList, Toolset, qualified, search_result_text
from proxy.api.http.bodies import LenientModel, refuse, validated
from proxy.api.responses.store import ResponseStore
from proxy.core.request import Message, PastCall, Request

_CALL_TYPES = ("function_call", "custom_tool_call", "tool_search_call")


class _Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Objects | None = None


class _ReasoningItem(LenientModel):
    content: Objects | None = None
    summary: Objects | None = None


class _Call(LenientModel):
    call_id: str | None = None
    name: str
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None


class _Output(LenientModel):
    call_id: str | None = None
    output: str | Objects | None = None
    tools: ToolList | None = None


class _Reasoning(LenientModel):
    effort: Effort | None = None


class _Text(LenientModel):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


class ResponsesBody(SamplingBody):
    input: str | Objects = []  # noqa: RUF012 - pydantic copies it
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: ToolList | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    metadata: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def items(self, store: ResponseStore) -> tuple[Objects, Objects]:
        """The stored conversation that this request continues, and what it adds."""
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        if isinstance(self.input, str):
            return earlier, [{"role": "user", "content": self.input}]
        return earlier, [
            store.item(item.get("id"), f"input[{index}].id")
            if item.get("type") == "item_reference"
            else item
            for index, item in enumerate(self.input)
        ]

    def translated(self, earlier: Objects, added: Objects) -> tuple[Request, Toolset]:
        self.refuse_fields(
            {
                "background": "use stream",
                "conversation": "use previous_response_id",
                "prompt": "use instructions",
                "context_management": "compact the history in the client",
                "moderation": "",
            }
        )
        toolset = Toolset()
        toolset.add(self.tools)
        toolset.searchable = any(o.kind == "tool_search" for o in toolset.origins.values())
        messages = [Message("system", self.instructions)] if self.instructions else []
        # Stored items count up to -1, so that errors give the client's own indexes for the rest.
        for index, item in enumerate([*earlier, *added], -len(earlier)):
            _append(messages, _message(item, f"input[{index}]", toolset))
        if not messages:
            refuse("input", "must hold at least one item")
        text = self.text or _Text.model_validate({})
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        request = Request(
            fold_reminders(messages),
            parallel_calls=self.parallel_tool_calls is not False,
            answer_schema=answer_schema(text.format, "text.format"),
            template_kwargs=self.chat_template_kwargs or {},
            sampling=self.sampling(),
            max_tokens=self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
        )
        request = with_effort(request, self.reasoning.effort if self.reasoning else None)
        return toolset.apply(with_verbosity(request, text.verbosity), self.tool_choice), toolset


def _message(item: dict[str, Any], where: str, toolset: Toolset) -> Message:
    kind = item.get("type") or "message"
    if kind == "message":
        message = validated(item, _Message, where)
        role = "system" if message.role == "developer" else message.role
        return Message(role, text_of(message.content, f"{where}.content"))
    if kind == "reasoning":
        reasoning = validated(item, _ReasoningItem, where)
        return Message(
            "assistant", reasoning=text_of(reasoning.content or reasoning.summary, where)
        )
    if kind in _CALL_TYPES:
        named = item | {"name": "tool_search"} if kind == "tool_search_call" else item
        call = validated(named, _Call, where)
        arguments = past_arguments(call.arguments) if call.input is None else {"input": call.input}
        past = PastCall(call.call_id or "", qualified(call.name, call.namespace), arguments)
        return Message("assistant", calls=(past,))
    if kind in ("function_call_output", "custom_tool_call_output", "tool_search_output"):
        result = validated(item, _Output, where)
        content = text_of(result.output, f"{where}.output", from_tool=True)
        if result.tools is not None:
            content = search_result_text(toolset.add_found(result.tools, f"{where}.tools"))
        return Message("tool", content, call_id=result.call_id or "")
    if isinstance(kind, str) and kind.endswith("_call"):
        # A hosted tool's turn, from a conversation that began with another provider.
        return Message(
            "assistant", f"[{kind}: {json.dumps(item.get('action'), ensure_ascii=False)}]"
        )
    refuse(f"{where}.type", f"is {str(kind)[:60]!r}, which is not supported")


def _append(messages: list[Message], new: Message) -> None:
    """Add a message, or merge it into the last one if both belong to the same assistant turn.

    This API gives a turn's reasoning, text and calls as separate items, and templates want them as
    one message. Reasoning that comes after text begins a new turn.
    """
    last = messages[-1] if messages else None
    if not last or not last.role == new.role == "assistant" or (new.reasoning and last.content):
        messages.append(new)
        return
    gap = "\n\n" if last.content and new.content and not last.calls else ""
    messages[-1] = replace(
        last,
        content=last.content + gap + new.content,
        reasoning=last.reasoning + new.reasoning,
        calls=last.calls + new.calls,
    )
