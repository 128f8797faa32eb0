"""Building a request's prompt, for one template and format."""

import copy
import json
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

from proxy.core.errors import RequestError, TemplateError
from proxy.core.images import Image
from proxy.core.request import Message, Request
from proxy.core.schema import Schema
from proxy.core.tools import Tool
from proxy.core.vocabulary import Markup, Prompt, any_of
from proxy.formats import Format
from proxy.prompt.render.escaping import ControlTokenEscaper, Tags
from proxy.prompt.render.history import split_reasoning, system_text
from proxy.prompt.render.images import IMAGE_TAG, move_out_of_results, restore_images, tag_images
from proxy.prompt.render.renderer import NO_GENERATION_PROMPT, RESERVED, Renderer
from proxy.prompt.render.schemas import ToolRewriter
from proxy.prompt.render.stable_prefix import move_paths_last, move_tools_first
from proxy.prompt.template.probes import render_probe
from proxy.prompt.template.probing import probe
from proxy.prompt.template.sandbox import Template, TemplateLimitError

_CANNOT_REORDER = (
    "--stable-prefix has no effect: this chat template has no place for the system text "
    "behind the tools"
)
_CANNOT_KEEP = (
    "--keep-reasoning has no effect: this chat template cannot show the reasoning of earlier tasks"
)


class PromptBuilder:
    """Probes one template, and then builds prompts with what it has found out."""

    def __init__(
        self,
        template: Template,
        format: Format,
        controls: Collection[str] = (),
        *,
        stable_prefix: bool = False,
        keep_reasoning: bool | None = None,
    ) -> None:
        """By default, old reasoning is kept if the template has a variable of its own for that."""
        self.quirks = probe(
            template, format, stable_prefix=stable_prefix, keep_reasoning=keep_reasoning
        )
        self.renderer = Renderer(template, format, self.quirks)
        self.warnings: list[str] = []
        """A sentence for each flag that this template cannot follow."""
        if stable_prefix and not self.quirks.tools_first:
            self.warnings.append(_CANNOT_REORDER)
        if keep_reasoning and not self.quirks.keeps_reasoning:
            self.warnings.append(_CANNOT_KEEP)
        self._format = format
        self._tools = ToolRewriter(self.renderer)
        self._set_controls(controls)
        self._fallback_quirks = replace(
            self.quirks,
            native_calls=False,
            native_results=False,
            late_system=False,
            system_after_result=False,
            repeated_roles=False,
            opens_without_user=False,
        )

    def with_controls(self, controls: Collection[str]) -> "PromptBuilder":
        """A copy of this builder that escapes other control tokens. The template is not probed again."""
        other = copy.copy(self)
        other._set_controls(controls)
        return other

    def _set_controls(self, controls: Collection[str]) -> None:
        self._controls = any_of(controls)
        self._markers = any_of(text for text in (*controls, *self._format.tags) if len(text) > 1)
        self._first_characters = any_of(text[0] for text in controls if not text[0].isalnum())

    def build(self, request: Request) -> Prompt:
        """The prompt, in which no text of the request can become a control token."""
        images = Tags[Image](IMAGE_TAG)
        messages = tuple(
            split_reasoning(tag_images(m, images), self._format) for m in request.messages
        )
        if images.values and not self.quirks.images_in_results:
            messages = move_out_of_results(messages, images)
        prompt = self._build_text(messages, request)
        return restore_images(prompt, images) if images.values else prompt

    def _build_text(self, messages: tuple[Message, ...], request: Request) -> Prompt:
        if self.quirks.tools_first and request.tools:
            messages = move_paths_last(messages)
        data = (
            _with_answer_schema(messages, request),
            self._tools.rewrite(tuple(tool for tool in request.tools if not tool.deferred)),
            self._options(request),
        )
        context = repr(data) + self.renderer.template.source
        escaper = ControlTokenEscaper(self._markers, context)
        now = datetime.now()
        prompt = escaper.restore(self._render(*escaper.escape(data), now))
        # A template that edits text can turn harmless text into a control token: `lower` makes
        # `<|end|>` of `<|END|>`. It cannot if every character that may begin a control token is
        # escaped. So we render that way too, and use that prompt if its control tokens differ.
        escaper = ControlTokenEscaper(self._first_characters, context)
        escaped = escaper.escape(data)
        if escaper.used:
            safe = escaper.restore(self._render(*escaped, now))
            if self._control_tokens(safe) != self._control_tokens(prompt):
                return safe
        return prompt

    def _control_tokens(self, prompt: Prompt) -> list[str]:
        texts = (s.text for s in prompt.segments if isinstance(s, Markup))
        return [token for text in texts for token in self._controls.findall(text)]

    def _render(
        self,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...],
        options: dict[str, Any],
        now: datetime,
    ) -> str:
        """Renders with the template's quirks, and falls back on simpler forms if the template fails.

        The first fallback is alternating user and assistant messages of plain text, which every
        template accepts. The second also moves the tools into our own prompt.
        """
        causes = []
        fallback = self._fallback_quirks
        for quirks in (self.quirks, fallback, replace(fallback, tools="prompt")):
            renderer = replace(self.renderer, quirks=quirks, options=options, now=now)
            try:
                text = renderer.render(messages, tools)
                if quirks.tools_first:
                    return move_tools_first(text, renderer, system_text(messages), tools)
                return text
            except TemplateError as error:
                causes.append(str(error))
                if isinstance(error, TemplateLimitError):
                    break
        if options and not render_probe(
            self.renderer, tools=(), options=options, ignore_limits=True
        ):
            raise RequestError(causes[0], "chat_template_kwargs")
        raise RequestError(causes[0], "messages")

    def _options(self, request: Request) -> dict[str, Any]:
        """The template's own variables: its reasoning switch, its effort, and what the client set."""
        given = request.template_kwargs
        for name in given.keys() & RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        thinking = given.get("enable_thinking", request.thinking)
        options: dict[str, Any] = {}
        if not request.generation_prompt:
            options |= NO_GENERATION_PROMPT
        if isinstance(thinking, bool):
            options |= self.quirks.thinking_on if thinking else self.quirks.thinking_off
        if thinking is not False and request.effort and self.quirks.efforts:
            options[self.quirks.effort_variable] = self.quirks.nearest_effort(request.effort)
        return options | given


def answer_outline(schema: Schema) -> str:
    """Without this sentence, a small model tends to copy the schema, and fill its values into that."""
    keys = (f"{json.dumps(key, ensure_ascii=False)}: ..." for key in schema.keys)
    is_one_object = len(schema.options) == 1 and schema.keys
    return f"\nDo not repeat the schema, but write {{{', '.join(keys)}}}." if is_one_object else ""


def _with_answer_schema(messages: tuple[Message, ...], request: Request) -> tuple[Message, ...]:
    """Tells the model the schema that its answer must fit.

    The note goes at the end of the last user message, so that the prefix before it stays cached.
    """
    wanted = request.answer_schema
    if not wanted or wanted.schema == {"type": "object"} or not messages:
        return messages
    note = f"Give your answer as JSON with this schema: {json.dumps(wanted.schema, ensure_ascii=False)}"
    if not request.callable_tools:  # With tools, the outline makes a model answer too early.
        note += answer_outline(wanted.parsed)
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        return (*messages, Message("user", note))
    with_note = replace(messages[last], content=f"{messages[last].content}\n\n{note}")
    return (*messages[:last], with_note, *messages[last + 1 :])
