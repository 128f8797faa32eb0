"""Chat Completions: from the request body to a `Request`."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field

from proxy.api.common.choices import Completing
from proxy.api.common.fields import (
    Effort,
    Objects,
    Thinking,
    Verbosity,
    answer_schema,
    past_arguments,
    text_of,
    with_effort,
    with_verbosity,
)
from proxy.api.common.toolset import ToolList, Toolset
from proxy.api.http.bodies import LenientModel, refuse
from proxy.core.request import Message, PastCall, Request


class _Function(LenientModel):
    name: str
    arguments: Any = None
    input: str | None = None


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

    def translated(self, where: str) -> Message:
        if self.role in ("tool", "function"):
            content = text_of(self.content, f"{where}.content", from_tool=True)
            return Message("tool", content, call_id=self.tool_call_id or "")
        parts = self.content if isinstance(self.content, list) and self.role == "assistant" else []
        thoughts = [part for part in parts if part.get("type") in ("thinking", "reasoning")]
        spoken = [part for part in parts if part not in thoughts] if thoughts else self.content
        content = text_of(spoken, f"{where}.content") or self.refusal or ""
        if self.role != "assistant":
            return Message(
                "user" if self.role == "user" else "system", content, name=self.name or ""
            )
        called = [(call.id, call.function) for call in self.tool_calls or ()]
        called += [(None, self.function_call)] if self.function_call else []
        calls = tuple(
            PastCall(
                id or "",
                f.name,
                past_arguments(f.arguments) if f.input is None else {"input": f.input},
            )
            for id, f in called
        )
        thought = "\n".join(
            str(part.get("thinking") or part.get("text") or "") for part in thoughts
        )
        return Message(
            "assistant", content, self.reasoning_content or self.reasoning or thought, calls
        )


class _Reasoning(LenientModel):
    effort: Effort | None = None
    enabled: bool | None = None
    max_tokens: int | None = Field(None, ge=0)


class ChatBody(Completing):
    messages: list[_Message] = Field(min_length=1)
    tools: ToolList | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    reasoning_budget: int | None = Field(
        None,
        ge=-1,
        validation_alias=AliasChoices(
            "reasoning_budget", "thinking_budget_tokens", "thinking_token_budget"
        ),
    )
    reasoning: _Reasoning | None = None
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    verbosity: Verbosity | None = None

    def translated(self) -> tuple[Request, Toolset]:
        self._refuse_unsupported()
        reasoning, thinking = self.reasoning or _Reasoning.model_validate({}), self.thinking
        budgets = (self.reasoning_budget, reasoning.max_tokens, thinking and thinking.budget_tokens)
        switches = (
            self.enable_thinking,
            reasoning.enabled,
            thinking and thinking.type != "disabled",
        )
        basics = self.basics()
        request = replace(
            basics,
            messages=tuple(m.translated(f"messages[{i}]") for i, m in enumerate(self.messages)),
            parallel_calls=self.parallel_tool_calls is not False,
            answer_schema=answer_schema(self.response_format, "response_format"),
            thinking=next((switch for switch in switches if isinstance(switch, bool)), None),
            reasoning_budget=next((budget for budget in budgets if isinstance(budget, int)), None),
            template_kwargs=self.chat_template_kwargs or {},
            logprobs=self.top_logprobs or 0 if self.logprobs else None,
            max_tokens=self.max_completion_tokens or basics.max_tokens,
        )
        toolset = Toolset()
        toolset.add(self.tools)
        request = with_effort(request, self.reasoning_effort or reasoning.effort)
        return toolset.applied(with_verbosity(request, self.verbosity), self.tool_choice), toolset

    def _refuse_unsupported(self) -> None:
        extra = self.model_extra or {}
        self.refuse(
            {
                "functions": "use tools",
                "function_call": "use tool_choice",
                "audio": "this server writes only text",
                "web_search_options": "declare a search tool and run it in the client",
                "chat_template": "start the server with --chat-template",
                "continue_final_message": "/v1/completions continues raw text",
                "documents": "put them in chat_template_kwargs",
            }
        )
        if extra.get("modalities") not in (None, [], ["text"]):
            refuse("modalities", 'can only be ["text"]')
        if extra.get("add_generation_prompt") is False:
            refuse("add_generation_prompt", "cannot be false")
        if self.top_logprobs and not self.logprobs:
            refuse("top_logprobs", "needs logprobs to be true")
