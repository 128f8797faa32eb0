"""The Messages API: from the request body to a `Request`."""

import re
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import (
    Effort,
    Objects,
    ReasoningFields,
    SamplingBody,
    Skips,
    Stops,
    Thinking,
    answer_schema,
    first_given,
    guaranteed,
    with_prefill,
)
from proxy.api.common.toolset import ToolList, Toolset
from proxy.api.http.bodies import LenientModel
from proxy.api.messages.client_tools import define
from proxy.api.messages.history import HistoryReader, SentMessage
from proxy.core.errors import RequestError
from proxy.core.request import Message, Request

_BILLING_LINE = re.compile(r"(?m)^x-anthropic-billing-header:.*\n*")
"""Claude Code begins its system prompt with this line, which differs in each conversation.

We remove it, or no two conversations would share a cached prefix.
"""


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
    task_budget: Any = None


class _ContextManagement(LenientModel):
    edits: Objects | None = None


class MessagesBody(SamplingBody, ReasoningFields):
    messages: list[SentMessage] = Field(min_length=1)
    system: str | Objects | None = None
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops | None = None
    tools: ToolList | None = None
    tool_choice: _Choice | None = None
    thinking: Thinking | None = None
    output_config: _OutputConfig | None = None
    output_format: dict[str, Any] | None = None
    context_management: _ContextManagement | None = None
    thread: Any = None

    def translated(self, *, takes_images: bool = False, thinks_by_default: bool) -> Request:
        self._refuse_unsupported()
        config, skips = self.output_config or _OutputConfig.model_validate({}), Skips()
        toolset, attachments = Toolset(skips, define), Attachments(skips, takes_images)
        toolset.add(self.tools)
        # We skip Anthropic's hosted tool search. If the request relies on that, the model has no
        # way to find a deferred tool.
        toolset.searchable = not any("tool_search" in str(t.get("type")) for t in self.tools or ())
        system = _BILLING_LINE.sub("", attachments.text_of(self.system, "system", "system"))
        messages = [Message("system", system)] if system else []
        messages += HistoryReader(toolset, skips, attachments).read(self.messages)
        self._report_unsupported(config, skips)
        choice, effort = self.tool_choice or _Choice(type="auto"), self._effort(config)
        wanted = answer_schema(config.format or self.output_format, "output_config.format")
        request = Request(
            attachments.resolve(messages),
            parallel_calls=not choice.disable_parallel_tool_use,
            answer_schema=wanted and guaranteed(wanted.schema),
            thinking=self.thinking.is_on if self.thinking else None,
            reasoning_budget=self.thinking.budget_tokens if self.thinking else None,
            cache_salt=self.cache_salt or "",
            sampling=self.sampling(),
            max_tokens=self.max_tokens,
            stop=tuple(self.stop_sequences or ()),
            notes=tuple(skips.repairs),
        )
        request = toolset.apply(self.with_reasoning(request), choice.as_openai())
        # In this protocol, an effort does not turn thinking on.
        request = replace(
            request,
            thinking=first_given(request.thinking, thinks_by_default),
            effort=request.effort or (None if effort == "none" else effort),
        )
        if messages and messages[-1].role == "assistant" and not messages[-1].calls:
            return with_prefill(request, "messages")
        return request

    def _effort(self, config: _OutputConfig) -> Effort | None:
        """A system message may change it, so the last one that is given counts."""
        later = (message.output_config for message in reversed(self.messages))
        return next((each.effort for each in later if each and each.effort), config.effort)

    def _refuse_unsupported(self) -> None:
        if self.thread is not None:
            # This code makes the official client stop using threads, and send its whole history.
            why = "thread is not supported; send the whole conversation with each request"
            raise RequestError(why, "thread", "thread_unsupported_request")
        self.refuse_fields(
            {"mcp_servers": "this server runs no tool", "container": "", "compaction": ""}
        )

    def _report_unsupported(self, config: _OutputConfig, skips: Skips) -> None:
        """We never edit the history, so each edit is reported, unless it would have kept all."""
        for edit in (self.context_management.edits if self.context_management else None) or ():
            if edit.get("keep") not in ("all", {"type": "all"}):
                skips.edit("context_management", edit.get("type"))
        extra = self.model_extra or {}
        if config.task_budget:
            skips.field("output_config.task_budget", "the model is not trained to pace itself")
        if extra.get("resumption") not in (None, {"type": "disabled"}):
            skips.field("resumption", "to go on with an answer, send it as the last message")
        if extra.get("server_timeout_minutes"):
            skips.field("server_timeout_minutes", "a request runs until its client hangs up")
