"""The Responses API: from the request body to a `Request`."""

from typing import Any

from pydantic import Field

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import (
    Objects,
    ReasoningFields,
    SamplingBody,
    Skips,
    Verbosity,
    answer_schema,
    with_verbosity,
)
from proxy.api.common.timings import TimingFields
from proxy.api.common.toolset import ToolList, Toolset
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.responses.client_tools import define
from proxy.api.responses.history import HistoryReader, ReasoningOptions
from proxy.api.responses.store import ResponseStore
from proxy.core.request import Message, Request


class _Text(LenientModel):
    format: dict[str, Any] | None = None
    verbosity: Verbosity | None = None


class _CacheOptions(LenientModel):
    prewarm: bool | None = None


class ResponsesBody(SamplingBody, ReasoningFields, TimingFields):
    input: str | Objects = []  # noqa: RUF012 - pydantic copies it
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: ToolList | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: ReasoningOptions | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    metadata: dict[str, Any] | None = None
    prompt_cache_options: _CacheOptions | None = None
    truncation: str | None = None
    # These three are only reported back.
    max_tool_calls: int | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @property
    def only_warms_cache(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def items(self, store: ResponseStore) -> tuple[Objects, Objects]:
        """The stored conversation that this request continues, and what it adds."""
        earlier = store.conversation(self.previous_response_id) if self.previous_response_id else []
        if isinstance(self.input, str):
            return earlier, [{"role": "user", "content": self.input}]
        return earlier, [
            store.item(item.get("id"), f"input[{index}].id") if _is_reference(item) else item
            for index, item in enumerate(self.input)
        ]

    def translated(
        self, earlier: Objects, added: Objects, *, takes_images: bool = False
    ) -> tuple[Request, Toolset]:
        self.refuse_fields(
            {
                "background": "use stream",
                "conversation": "use previous_response_id",
                "prompt": "use instructions",
                "context_management": "use /v1/responses/compact",
                "moderation": "",
            }
        )
        skips = Skips()
        toolset, attachments = Toolset(skips, define), Attachments(skips, takes_images)
        toolset.add(self.tools)
        history = HistoryReader(toolset, skips, attachments)
        # Stored items count up to -1, so that errors give the client's own indexes for the rest.
        for index, item in enumerate([*earlier, *added], -len(earlier)):
            history.read(item, f"input[{index}]")
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += history.messages
        if not messages:
            refuse("input", "must hold at least one message")
        text = self.text or _Text.model_validate({})
        reasoning = self.reasoning or ReasoningOptions.model_validate({})
        reasoning.report_unsupported("reasoning", skips)
        self._report_unsupported(skips)
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        request = Request(
            attachments.resolve(messages),
            parallel_calls=self.parallel_tool_calls is not False,
            answer_schema=answer_schema(history.format or text.format, "text.format"),
            effort=history.effort or reasoning.effort,
            cache_salt=self.cache_salt or "",
            sampling=self.sampling(),
            max_tokens=0 if self.only_warms_cache else self.max_output_tokens,
            logprobs=(self.top_logprobs or 0) if wants_logprobs else None,
            reports_prefill=bool(self.return_progress),
            reports_timings=bool(self.timings_per_token),
            notes=tuple(skips.repairs),
        )
        request = self.with_reasoning(request)
        return toolset.apply(with_verbosity(request, text.verbosity), self.tool_choice), toolset

    def _report_unsupported(self, skips: Skips) -> None:
        extra = self.model_extra or {}
        if isinstance(agents := extra.get("multi_agent"), dict) and agents.get("enabled"):
            skips.field("multi_agent", "this server runs no agents")
        if extra.get("personality"):
            skips.field("personality", "describe it in instructions")


def _is_reference(item: dict[str, Any]) -> bool:
    """Like a message, a reference may leave its type out."""
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)
