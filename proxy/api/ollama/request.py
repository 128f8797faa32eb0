"""The bodies of the routes that run a model, and the `Request` of those that generate text."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import Field, StrictInt

from proxy.api.common.attachments import Attachments
from proxy.api.common.fields import ReasoningFields, Skips, guaranteed, with_prefill
from proxy.api.common.toolset import ToolList, Toolset
from proxy.api.http.bodies import refuse
from proxy.api.ollama.fields import OllamaBody
from proxy.api.ollama.history import KeptImages, OllamaMessage, attach, read_context, read_history
from proxy.core.events import Repair
from proxy.core.request import AnswerSchema, Message, Request, leading_system

_EXCLUDED = {"raw": ("system", "context", "images", "suffix"), "suffix": ("context", "images")}
"""The fields of `/api/generate` that leave no place for others."""


class AnswerBody(OllamaBody, ReasoningFields):
    """The fields of the two requests that generate text."""

    stream: bool | None = None
    format: str | dict[str, Any] | None = None
    cache_salt: str | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    truncate: bool | None = None
    shift: bool | None = None  # an answer ends when the context is full, whatever this says

    @property
    def streams(self) -> bool:
        return self.stream is not False

    @abstractmethod
    def translated(self, context_size: int | None = None) -> Request: ...

    def reports_without_input(self, context_size: int | None) -> Iterable[Repair]:
        return self.translated(context_size).notes

    def _base_request(self, skips: Skips) -> Request:
        self.refuse_fields({"_debug_render_only": "use /apply-template"})
        if self.top_logprobs and not self.logprobs:
            skips.field("top_logprobs", "it needs logprobs to be true")
        request = replace(
            self.options.base_request() if self.options else Request(),
            answer_schema=self._answer_schema(),
            logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            cache_salt=self.cache_salt or "",
            truncate=bool(self.truncate),
        )
        return self.with_reasoning(request)

    def _answer_schema(self) -> AnswerSchema | None:
        if self.format in ("json", {}):
            return AnswerSchema({"type": "object"})
        if isinstance(self.format, dict):
            return guaranteed(self.format)
        if self.format:
            refuse("format", 'must be "json", or a JSON schema as an object')
        return None


class OllamaChatBody(AnswerBody):
    INPUT: ClassVar[str] = "messages"

    messages: list[OllamaMessage] | None = None
    tools: ToolList | None = None

    def translated(self, context_size: int | None = None, *, takes_images: bool = False) -> Request:
        """As in Ollama, a last message that is the assistant's and has no call is continued.

        The client Continue sends no `tools` with a tool's result, and still expects the next call.
        """
        skips = self.skips(context_size)
        request, toolset = self._base_request(skips), Toolset(skips)
        toolset.add(self.tools)
        messages = (
            read_history(self.messages, skips, Attachments(skips, takes_images))
            if self.messages
            else ()
        )
        request = replace(request, messages=messages, notes=tuple(skips.repairs))
        request = toolset.apply(request, None)
        if messages and messages[-1].role == "assistant" and not messages[-1].calls:
            return with_prefill(request, "messages")
        if messages and messages[-1].role == "tool" and self.tools is None and not self.format:
            return replace(request, has_unlisted_tools=True)
        return request


class OllamaGenerateBody(AnswerBody):
    INPUT: ClassVar[str] = "prompt"

    prompt: str | None = None
    system: str | None = None
    suffix: str | None = None
    raw: bool | None = None
    context: Annotated[list[StrictInt], Field(fail_fast=True)] | None = None
    images: list[Any] | None = None

    @property
    def only_loads(self) -> bool:
        return not (self.prompt or self.images or self.suffix)

    @property
    def is_raw(self) -> bool:
        """Whether the prompt goes to the model without the chat template."""
        return bool(self.raw or self.suffix)

    def translated(
        self,
        context_size: int | None = None,
        *,
        takes_images: bool = False,
        kept: KeptImages | None = None,
    ) -> Request:
        """If it `is_raw`, it has no messages."""
        self._refuse_unsupported()
        skips = self.skips(context_size)
        if self.is_raw and self.think is not None:
            skips.field("think", "a raw prompt has no template that could switch it")
        if self.suffix and self.system:
            skips.field("system", "a prompt with a suffix has no place for it")
        request = replace(self._base_request(skips), suffix=self.suffix or "")
        messages = () if self.is_raw else self._messages(Attachments(skips, takes_images), kept)
        return replace(request, messages=messages, notes=tuple(skips.repairs))

    def _messages(self, attachments: Attachments, kept: KeptImages | None) -> tuple[Message, ...]:
        """A `system` takes the place of the one that the context holds."""
        earlier = read_context(self.context, attachments, kept) if self.context else []
        if self.system:
            earlier[: leading_system(earlier)] = [Message("system", self.system)]
        images = attach(self.images, "images", "user", attachments)
        asked = Message("user", attachments.joined(filter(None, (*images, self.prompt))))
        return attachments.resolve((*earlier, asked))

    def _refuse_unsupported(self) -> None:
        self.refuse_fields(
            {"template": "set raw, or start the server with --chat-template"}
            | dict.fromkeys(("width", "height", "steps"), "this server writes only text")
        )
        for field, others in _EXCLUDED.items():
            for other in others if getattr(self, field) else ():
                if getattr(self, other):
                    refuse(other, f"is not supported together with {field}")


class OllamaEmbedBody(OllamaBody):
    INPUT: ClassVar[str] = "input"

    input: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    dimensions: int | None = None
    truncate: bool | None = None


class OllamaEmbeddingsBody(OllamaBody):
    INPUT: ClassVar[str] = "prompt"

    prompt: str | None = None
