"""Chat Completions: from its body to a `Request`, and from events to its chunks and its answer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import AliasChoices, Field
from starlette.responses import Response

from proxy.api.common.attachments import Attachments
from proxy.api.common.choices import ChoicesBody, ChoicesWriter
from proxy.api.common.fields import (
    Effort,
    Objects,
    ReasoningFields,
    Skips,
    Thinking,
    Verbosity,
    answer_schema,
    first_given,
    logprob_entry,
    past_arguments,
    with_prefill,
    with_verbosity,
)
from proxy.api.common.responder import PostRoute, Responder
from proxy.api.common.toolset import ToolList, Toolset, custom_tool_input
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.http.failures import Json
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.core.request import Message, PastCall, Request, Role, new_call_id
from proxy.turn.events import Finished, TokenLogprob, TurnEvent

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


@dataclass
class _Answer:
    """What one choice has produced so far. It belongs to its `ChatWriter`.

    `calls` holds the finished calls. `calls_begun` counts those that the stream has given an index,
    so it also counts one that was begun and never finished. The first `logprobs_sent` entries of
    `logprobs` have been streamed, and the rest go with the next chunk.
    """

    content: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[Json] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)
    logprobs_sent: int = 0
    calls_begun: int = 0
    streamed_arguments: list[str] | None = None
    """The pieces sent so far, while a call's arguments are being streamed. Otherwise None."""


class ChatWriter(ChoicesWriter):
    """It has an `_Answer` for each choice."""

    def __init__(
        self,
        model: str,
        choices: int,
        toolset: Toolset,
        *,
        include_usage: bool,
        logprobs: bool,
        echoed: str = "",
    ) -> None:
        """`echoed` is the text with which each answer begins."""
        super().__init__(
            "chatcmpl-",
            "chat.completion.chunk",
            model,
            choices,
            include_usage=include_usage,
            empty={"delta": {}},
        )
        self._answers = [_Answer([echoed]) for _ in range(choices)]
        self._toolset = toolset
        self._logprobs = logprobs

    def begin(self) -> Iterable[str]:
        return (
            self._delta(choice, {"role": "assistant", "content": answer.content[0]})
            for choice, answer in enumerate(self._answers)
        )

    def keep_alive(self) -> Iterable[str]:
        # Some clients time out unless a chunk arrives; a comment line does not count for them.
        waiting = [choice for choice in range(self.count) if choice not in self.finished]
        return (self._delta(choice, {}) for choice in waiting[:1])

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        answer = self._answers[choice]
        match event:
            case Text(text):
                answer.content.append(text)
                yield self._delta(choice, {"content": text})
            case Reasoning(text):
                answer.reasoning.append(text)
                yield self._delta(choice, {"reasoning_content": text})
            case TokenLogprob():
                answer.logprobs.append(logprob_entry(event))
            case CallStart(name):
                # A custom tool's input is text inside the JSON, so its call is only sent whole.
                is_function = self._toolset.origin(name).kind == "function"
                answer.streamed_arguments = [] if is_function else None
                if is_function:
                    yield self._begin_call(choice, self._call(ToolCall(name, "")))
            case ArgumentsDelta(text) if answer.streamed_arguments is not None:
                answer.streamed_arguments.append(text)
                delta = {"index": answer.calls_begun - 1, "function": {"arguments": text}}
                yield self._delta(choice, {"tool_calls": [delta]})
            case ToolCall():
                answer.calls.append(self._call(event))
                # Unless the stream has already carried exactly this call, send it in one piece.
                if "".join(answer.streamed_arguments or ()) != event.arguments_json:
                    yield self._begin_call(choice, answer.calls[-1])
                answer.streamed_arguments = None
            case Finished():
                yield self._delta(choice, {}, event)

    def whole(self) -> Json:
        choices = []
        for index, answer in enumerate(self._answers):
            content = "".join(answer.content)
            message: Json = {
                "role": "assistant",
                "content": content or (None if answer.calls else ""),
                "refusal": None,
                "annotations": [],
            }
            if answer.reasoning:
                message["reasoning_content"] = "".join(answer.reasoning)
            if answer.calls:
                message["tool_calls"] = answer.calls
            logprobs = _logprobs(answer.logprobs) if self._logprobs else None
            reason = self.finished[index].reason
            choices.append(
                {"index": index, "message": message, "logprobs": logprobs, "finish_reason": reason}
            )
        body = {"object": "chat.completion", "choices": choices}
        return self.head | body | self.totals() | self.extension()

    def _call(self, call: ToolCall) -> Json:
        if self._toolset.origin(call.name).kind == "custom":
            kind, body = "custom", {"name": call.name, "input": custom_tool_input(call)}
        else:
            kind, body = "function", {"name": call.name, "arguments": call.arguments_json}
        return {"id": new_call_id("call_", self.request_id), "type": kind, kind: body}

    def _begin_call(self, choice: int, call: Json) -> str:
        answer = self._answers[choice]
        answer.calls_begun += 1
        return self._delta(choice, {"tool_calls": [{"index": answer.calls_begun - 1} | call]})

    def _delta(self, choice: int, delta: Json, finished: Finished | None = None) -> str:
        answer, fields = self._answers[choice], {"delta": delta}
        if logprobs := answer.logprobs[answer.logprobs_sent :]:
            fields["logprobs"], answer.logprobs_sent = _logprobs(logprobs), len(answer.logprobs)
        return self.chunk(choice, fields, finished)


def _logprobs(entries: list[Json]) -> Json:
    return {"content": entries, "refusal": None}


def chat_completions(responder: Responder, body: ChatBody) -> Response:
    model, choices = responder.choose(), body.n or 1
    request, toolset = body.translated(takes_images=model.card.may_take_images)
    writer = ChatWriter(
        model.card.name,
        choices,
        toolset,
        include_usage=body.include_usage,
        logprobs=bool(body.logprobs),
        echoed=request.prefill if body.echo else "",
    )
    return responder.generate(model, request, writer, stream=body.stream, choices=choices)


def apply_template(responder: Responder, body: ChatBody) -> Response:
    model = responder.choose()
    request, _ = body.translated(takes_images=model.card.may_take_images)
    return responder.preview(model, request, lambda text, _: {"prompt": text})


CHAT_ROUTES = (
    PostRoute("/v1/chat/completions", ChatBody, chat_completions),
    PostRoute("/apply-template", ChatBody, apply_template),
)
