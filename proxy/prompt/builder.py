"""A request's prompt, for one template and format."""

import copy
import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from proxy.core.errors import RequestError, TemplateError
from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.core.vocabulary import Markup, Prompt, any_of
from proxy.formats import Format
from proxy.prompt.escaping import ControlTokenEscaper
from proxy.prompt.history import split_reasoning
from proxy.prompt.probing import USER, probe
from proxy.prompt.schema_probing import SchemaSupport
from proxy.prompt.schema_rewriting import forms
from proxy.prompt.template import Template, TemplateLimitError
from proxy.prompt.variables import RESERVED, render

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class PromptBuilder:
    def __init__(self, template: Template, format: Format, controls: Collection[str] = ()) -> None:
        self.quirks = probe(template, format)
        self._template = template
        self._format = format
        self._schemas = SchemaSupport(template.source, self._with_tool)
        self._guard(controls)
        self._last_tools: tuple[str, tuple[Tool, ...]] = ("", ())
        self._plainest = replace(
            self.quirks,
            native_calls=False,
            native_results=False,
            late_system=False,
            repeated_roles=False,
            opens_without_user=False,
        )

    def guarding(self, controls: Collection[str]) -> "PromptBuilder":
        """This builder for other control tokens."""
        other = copy.copy(self)
        other._guard(controls)
        return other

    def _guard(self, controls: Collection[str]) -> None:
        self._controls = any_of(controls)
        self._markers = any_of(text for text in (*controls, *self._format.tags) if len(text) > 1)
        self._initials = any_of(text[0] for text in controls if not text[0].isalnum())

    def build(self, request: Request) -> Prompt:
        messages = tuple(split_reasoning(message, self._format) for message in request.messages)
        data = (
            _with_schema(messages, request),
            self._renderable(tuple(tool for tool in request.tools if not tool.deferred)),
            self._options(request),
        )
        context = repr(data) + self._template.source
        guard = ControlTokenEscaper(self._markers, context)
        prompt = guard.reveal(self._render(*guard.hide(data)))
        # A template that edits text could assemble a control token from harmless parts. With every
        # possible first character hidden it cannot, so that rendering decides if the two differ.
        guard = ControlTokenEscaper(self._initials, context)
        hidden = guard.hide(data)
        if guard.used:
            safe = guard.reveal(self._render(*hidden))
            if self._control_tokens(safe) != self._control_tokens(prompt):
                return safe
        return prompt

    def _control_tokens(self, prompt: Prompt) -> list[str]:
        texts = (s.text for s in prompt.segments if isinstance(s, Markup))
        return [token for text in texts for token in self._controls.findall(text)]

    def _render(
        self, messages: tuple[Message, ...], tools: tuple[Tool, ...], options: dict[str, Any]
    ) -> str:
        """As the template takes it, or else as alternating turns of text, which they all take."""
        causes = []
        for quirks in (self.quirks, self._plainest, replace(self._plainest, tools="prompt")):
            try:
                return render(self._template, messages, tools, self._format, quirks, options)
            except TemplateError as error:
                causes.append(str(error))
                if isinstance(error, TemplateLimitError):
                    break
        blame_options = options and self._try((), options) is None
        raise RequestError(causes[0], "chat_template_kwargs" if blame_options else "messages")

    def _try(self, tools: tuple[Tool, ...], options: dict[str, Any]) -> str | None:
        try:
            return render(self._template, (USER,), tools, self._format, self.quirks, options)
        except TemplateError:
            return None

    def _with_tool(self, tool: Tool) -> str | None:
        """For probes, which end at once if the template leaves its sandbox's bounds."""
        try:
            return render(self._template, (USER,), (tool,), self._format, self.quirks)
        except TemplateLimitError:
            raise
        except TemplateError:
            return None

    def _renderable(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        """Each tool as declared, or rewritten if the template fails on it or hides a part of it."""
        key, (known, shown) = repr(tools), self._last_tools
        if key != known:
            try:
                shown = self._all_shown(tools) if tools else ()
            except TemplateLimitError as error:
                raise RequestError(str(error), "tools") from None
            self._last_tools = (key, shown) if tools else self._last_tools
        return shown

    def _all_shown(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        best = tuple(next(forms(tool, self._schemas)) for tool in tools)
        return best if self._shows(best) else tuple(map(self._shown, tools))

    def _shown(self, tool: Tool) -> Tool:
        """The first form that the template takes, or else the last."""
        for form in forms(tool, self._schemas):
            if self._shows((form,)):
                break
        return form

    def _shows(self, tools: tuple[Tool, ...]) -> bool:
        words = set(re.findall(r"\w+", self._try(tools, {}) or ""))
        keys = (
            str(key)
            for tool in tools
            for key in tool.schema.keys
            if key.isidentifier() and key.isascii()
        )
        return bool(words) and words.issuperset(keys)

    def _options(self, request: Request) -> dict[str, Any]:
        given = request.template_kwargs
        for name in given.keys() & RESERVED:
            raise RequestError(f"chat_template_kwargs cannot set {name!r}", "chat_template_kwargs")
        thinking = given.get("enable_thinking", request.thinking)
        options: dict[str, Any] = {}
        if isinstance(thinking, bool):
            options |= self.quirks.thinking_on if thinking else self.quirks.thinking_off
        if (
            thinking is not False
            and request.effort
            and "reasoning_effort" in self._template.variables
        ):
            rank = _EFFORTS.index(request.effort)
            nearest = sorted(
                _EFFORTS, key=lambda e: (abs(_EFFORTS.index(e) - rank), -_EFFORTS.index(e))
            )
            taken = (e for e in nearest if self._try((), options | {"reasoning_effort": e}))
            if effort := next(taken, None):
                options["reasoning_effort"] = effort
        return options | given


def _with_schema(messages: tuple[Message, ...], request: Request) -> tuple[Message, ...]:
    """Tell the model what it will be held to, at the end, where the cached prefix is not hurt."""
    wanted = request.answer_schema
    if not wanted or wanted.schema == {"type": "object"} or not messages:
        return messages
    note = f"Give your answer as JSON with this schema: {json.dumps(wanted.schema, ensure_ascii=False)}"
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=None)
    if last is None:
        return (*messages, Message("user", note))
    told = replace(messages[last], content=f"{messages[last].content}\n\n{note}")
    return (*messages[:last], told, *messages[last + 1 :])
