"""Building a request's prompt, for one template and format."""

import copy
import json
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import datetime
from typing import Any

from proxy.core.errors import RequestError, TemplateError
from proxy.core.request import Message, Request
from proxy.core.schema import Schema
from proxy.core.tools import Tool
from proxy.core.vocabulary import Markup, Prompt, any_of
from proxy.formats import Format
from proxy.prompt.render.escaping import ControlTokenEscaper
from proxy.prompt.render.history import split_reasoning
from proxy.prompt.render.images import ImageTags
from proxy.prompt.render.renderer import RESERVED, render
from proxy.prompt.render.schemas import forms
from proxy.prompt.render.stable_prefix import tools_first
from proxy.prompt.render.volatile import paths_last
from proxy.prompt.template.cache_probing import (
    with_own_switch_set,
    with_reasoning_kept,
    with_tools_first,
)
from proxy.prompt.template.efforts import nearest_level
from proxy.prompt.template.probing import USER, probe
from proxy.prompt.template.quirks import Quirks
from proxy.prompt.template.sandbox import Template, TemplateLimitError
from proxy.prompt.template.schema_probing import SchemaSupport

_CANNOT_REORDER = (
    "--stable-prefix has no effect: this chat template has no place for the system text "
    "behind the tools"
)
_CANNOT_KEEP = (
    "--keep-reasoning has no effect: this chat template cannot show the reasoning of earlier tasks"
)


class PromptBuilder:
    """Owns what probing has found out about one template, and builds prompts with that knowledge.

    Worker threads call `build` at the same time, without a lock. Only two things change after
    construction: the cache of probes in `_schemas`, and `_last_tools`, which saves rewriting the
    same tools for every request. `_last_tools` pairs the `repr` of the last tools with their
    rewritten forms, and is replaced as a whole, so the two always belong together.
    """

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
        self.quirks = probe(template, format)
        if keep_reasoning is None:
            self.quirks = with_own_switch_set(template, format, self.quirks)
        self.warnings: list[str] = []
        """A sentence for each flag that this template cannot follow."""
        for wanted, adapt, warning in (
            (stable_prefix, with_tools_first, _CANNOT_REORDER),
            (keep_reasoning, with_reasoning_kept, _CANNOT_KEEP),
        ):
            adapted = adapt(template, format, self.quirks) if wanted else self.quirks
            self.quirks = adapted or self.quirks
            self.warnings += [] if adapted else [warning]
        self._template = template
        self._format = format
        self._schemas = SchemaSupport(template.source, self._render_probe_tool)
        self._set_controls(controls)
        self._last_tools: tuple[str, tuple[Tool, ...]] = ("", ())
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
        tags = ImageTags()
        messages = tuple(split_reasoning(tags.tagged(m), self._format) for m in request.messages)
        if not self.quirks.images_in_results:
            messages = tags.out_of_results(messages)
        return tags.restore(self._build_text(messages, request))

    def _build_text(self, messages: tuple[Message, ...], request: Request) -> Prompt:
        if self.quirks.tools_first and request.tools:
            messages = paths_last(messages)
        data = (
            _with_answer_schema(messages, request),
            self._tools_to_render(tuple(tool for tool in request.tools if not tool.deferred)),
            self._options(request),
        )
        context = repr(data) + self._template.source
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
            try:
                return self._render_with(quirks, messages, tools, options, now)
            except TemplateError as error:
                causes.append(str(error))
                if isinstance(error, TemplateLimitError):
                    break
        blame_options = options and self._try_render((), options) is None
        raise RequestError(causes[0], "chat_template_kwargs" if blame_options else "messages")

    def _render_with(
        self,
        quirks: Quirks,
        messages: tuple[Message, ...],
        tools: tuple[Tool, ...],
        options: dict[str, Any],
        now: datetime,
    ) -> str:
        def render_probe(turns: tuple[Message, ...], shown: tuple[Tool, ...], at: datetime) -> str:
            try:
                return render(self._template, turns, shown, self._format, quirks, options, at)
            except TemplateLimitError:
                raise
            except TemplateError:
                return ""

        text = render(self._template, messages, tools, self._format, quirks, options, now)
        return tools_first(text, messages, tools, render_probe, now) if quirks.tools_first else text

    def _try_render(self, tools: tuple[Tool, ...], options: dict[str, Any]) -> str | None:
        """The prompt for one probe question, or None if the template fails."""
        try:
            return render(self._template, (USER,), tools, self._format, self.quirks, options)
        except TemplateError:
            return None

    def _render_probe_tool(self, tool: Tool) -> str | None:
        """Like `_try_render`, but a template that exceeds the sandbox's limits ends the probing."""
        try:
            return render(self._template, (USER,), (tool,), self._format, self.quirks)
        except TemplateLimitError:
            raise
        except TemplateError:
            return None

    def _tools_to_render(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        """Each tool as declared, or rewritten if the template fails on it or omits a part of it."""
        key, (known, shown) = repr(tools), self._last_tools
        if key != known:
            try:
                shown = self._rewrite_all(tools) if tools else ()
            except TemplateLimitError as error:
                raise RequestError(str(error), "tools") from None
            self._last_tools = (key, shown) if tools else self._last_tools
        return shown

    def _rewrite_all(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        """Checks the best forms of all tools in one rendering. If that fails, each is tried alone."""
        best = tuple(next(forms(tool, self._schemas)) for tool in tools)
        return best if self._prints_parameter_names(best) else tuple(map(self._rewrite, tools))

    def _rewrite(self, tool: Tool) -> Tool:
        """The first form whose parameter names the template prints, or else the last form."""
        for form in forms(tool, self._schemas):
            if self._prints_parameter_names((form,)):
                break
        return form

    def _prints_parameter_names(self, tools: tuple[Tool, ...]) -> bool:
        words = set(re.findall(r"\w+", self._try_render(tools, {}) or ""))
        keys = (
            str(key)
            for tool in tools
            for key in tool.schema.keys
            if key.isidentifier() and key.isascii()
        )
        return bool(words) and words.issuperset(keys)

    def _options(self, request: Request) -> dict[str, Any]:
        """The template's own variables: its reasoning switch, its effort, and what the client set."""
        given = request.template_kwargs
        for name in given.keys() & RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        thinking = given.get("enable_thinking", request.thinking)
        options: dict[str, Any] = {}
        if not request.generation_prompt:
            options["add_generation_prompt"] = False
        if isinstance(thinking, bool):
            options |= self.quirks.thinking_on if thinking else self.quirks.thinking_off
        if thinking is not False and request.effort and (known := self.quirks.efforts):
            options[self.quirks.effort_variable] = nearest_level(request.effort, known)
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
