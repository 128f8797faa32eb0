"""Chat Completions: from the request body to a `Request`."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field

from proxy.api.common.attachments import Attachments
from proxy.api.common.choices import ChoicesBody
from proxy.api.common.fields import (
    Effort,
    Objects,
    ReasoningFields,
    Thinking,
    Verbosity,
    answer_schema,
    first_given,
    past_arguments,
    with_prefill,
    with_verbosity,
)
from proxy.api.common.skips import Skips
from proxy.api.common.toolset import ToolList, Toolset
from proxy.api.http.bodies import LenientModel, refuse
from proxy.core.request import Message, PastCall, Request, Role

_WITHOUT_EFFECT = {
    "moderation": "this server has no model that moderates",
    "options": "it is Ollama's; put the sampling fields at the top of the body, or use /api/chat",
    "format": "it is Ollama's; use response_format",
}


class _Function(LenientModel):
    name: str
    arguments: Any = None
    input: str | None = None  # a custom tool's call has this in place of `arguments`

    def translated(self, id: str | None) -> PastCall:
        arguments = past_arguments(self.arguments) if self.input is None else {"input": self.input}
        return PastCall(id or "", self.name, arguments)


class _Call(LenientModel):
    id: str | None = None
    function: _Function = Field(validation_alias=AliasChoices("function", "custom"))


class _Message(LenientModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Objects | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    function_call: _Function | None = None
    tool_call_id: str | None = None
    audio: Any = None

    def translated(self, where: str, skips: Skips, attachments: Attachments) -> Message:
        if self.role in ("tool", "function"):
            content = attachments.text_of(self.content, f"{where}.content", "tool")
            return Message("tool", content, call_id=self.tool_call_id or "", name=self.name or "")
        if self.audio:
            skips.input(where, "audio")
        if self.role == "assistant":
            return self._assistant_message(where, attachments)
        role: Role = "user" if self.role == "user" else "system"
        content = attachments.text_of(self.content, f"{where}.content", role)
        return Message(role, self._with_refusal(content), name=self.name or "")

    def _assistant_message(self, where: str, attachments: Attachments) -> Message:
        """Clients send reasoning back in one of two fields, or as parts of the content."""
        parts = self.content if isinstance(self.content, list) else []
        thinking = [part for part in parts if part.get("type") in ("thinking", "reasoning")]
        answer = [part for part in parts if part not in thinking] if thinking else self.content
        content = self._with_refusal(attachments.text_of(answer, f"{where}.content", "assistant"))
        calls = [call.function.translated(call.id) for call in self.tool_calls or ()]
        if self.function_call:
            calls.append(self.function_call.translated(None))
        in_parts = "\n".join(str(p.get("thinking") or p.get("text") or "") for p in thinking)
        reasoning = self.reasoning_content or self.reasoning or in_parts
        return Message("assistant", content, reasoning, tuple(calls), name=self.name or "")

    def _with_refusal(self, content: str) -> str:
        return "\n".join(filter(None, (content, self.refusal)))


class _Reasoning(LenientModel):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(None, ge=0)


class ChatBody(ChoicesBody, ReasoningFields):
    messages: list[_Message] = Field(min_length=1)
    tools: ToolList | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    reasoning: _Reasoning | None = None
    thinking: Thinking | None = None
    verbosity: Verbosity | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    echo: bool | None = None

    def translated(self, *, takes_images: bool = False) -> tuple[Request, Toolset]:
        self._refuse_unsupported()
        base, skips = self.base_request(), Skips()
        toolset, attachments = Toolset(skips), Attachments(skips, takes_images)
        toolset.add(self.tools)
        messages = attachments.resolve(
            message.translated(f"messages[{index}]", skips, attachments)
            for index, message in enumerate(self.messages)
        )
        for name, why in _WITHOUT_EFFECT.items():
            if (self.model_extra or {}).get(name):
                skips.field(name, why)
        reasoning, thinking = self.reasoning or _Reasoning.model_validate({}), self.thinking
        request = replace(
            base,
            messages=messages,
            generation_prompt=self.continue_final_message
            or self.add_generation_prompt is not False,
            parallel_calls=self.parallel_tool_calls is not False,
            answer_schema=answer_schema(self.response_format, "response_format"),
            thinking=first_given(reasoning.enabled, thinking.is_on if thinking else None),
            effort=reasoning.effort,
            reasoning_budget=first_given(
                reasoning.max_tokens, thinking.budget_tokens if thinking else None
            ),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            max_tokens=self.max_completion_tokens or base.max_tokens,
            notes=tuple(skips.repairs),
        )
        request = with_verbosity(self.with_reasoning(request), self.verbosity)
        request = toolset.apply(request, self.tool_choice)
        return self._continuing(request) if self.continue_final_message else request, toolset

    def _continuing(self, request: Request) -> Request:
        """vLLM's way to give the start of the answer."""
        param, last = "continue_final_message", request.messages[-1]
        if self.add_generation_prompt:
            refuse(param, "cannot be true together with add_generation_prompt")
        if last.role != "assistant" or last.calls:
            refuse(param, "needs the last message to be the assistant's, and to have no tool calls")
        return with_prefill(request, param)

    def _refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        self.refuse_fields(
            {
                "functions": "use tools",
                "function_call": "use tool_choice",
                "audio": "this server writes only text",
                "web_search_options": "declare a search tool and run it in the client",
                "chat_template": "start the server with --chat-template",
                "documents": "put them in chat_template_kwargs",
            }
        )
        if extra.get("modalities") not in (None, [], ["text"]):
            refuse("modalities", 'can only be ["text"]')
        if self.top_logprobs and not self.logprobs:
            refuse("top_logprobs", "needs logprobs to be true")
