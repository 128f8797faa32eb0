"""A request's prompt as tokens: the template's text, our own past turns, and tools on demand."""

import re
from dataclasses import dataclass, replace

from proxy.constraint.decoding.plan import TurnPrefix
from proxy.core.request import Request
from proxy.core.settings import ModelSettings
from proxy.core.tools import Tool
from proxy.core.vocabulary import Markup, Plain, Prompt, Vocabulary
from proxy.formats import Format
from proxy.parsing import PROMPT_END
from proxy.prompt.budget import ToolBudget
from proxy.prompt.builder import PromptBuilder
from proxy.prompt.history import add_paragraph, as_aside
from proxy.prompt.overflow import Overflow
from proxy.prompt.template import Template
from proxy.turn.ends import message_ends
from proxy.turn.roles import role_tokens
from proxy.turn.token_cache import TurnTokenCache


@dataclass(frozen=True)
class EncodedPrompt:
    template_text: str
    """As the template wrote it, before our own past turns were put back."""
    text: str
    tokens: list[int]
    unseen: frozenset[str] = frozenset()
    """The tools of which the prompt has only an index entry."""

    @property
    def ending(self) -> str:
        return self.text[-PROMPT_END:]


class PromptEncoder:
    def __init__(
        self, template: Template, format: Format, vocabulary: Vocabulary, settings: ModelSettings
    ) -> None:
        self.token_cache = TurnTokenCache(format, vocabulary)
        self._builder = PromptBuilder(template, format, vocabulary.controls)
        self.role_tokens = role_tokens(self._builder, format, vocabulary)
        self.message_ends = message_ends(self._builder, vocabulary)
        self._format = format
        self._vocabulary = vocabulary
        self._thinking = settings.thinking
        self._budget = (
            ToolBudget(settings.tool_budget, self._builder, format, vocabulary)
            if settings.tool_budget
            else None
        )

    def count(self, text: str) -> int:
        return len(self._vocabulary.tokenize(text, True))

    def render(
        self,
        request: Request,
        reached: tuple[str, ...] = (),
        notes: tuple[str, ...] = (),
        overflow: Overflow | None = None,
    ) -> EncodedPrompt:
        """The `notes`, and the definitions of the tools `reached`, end the last message.

        With `overflow`, a prompt that is far too long is refused before all of it has been read.
        """
        thinking = self._thinking if request.thinking is None else request.thinking
        request = replace(request, thinking=False if request.prefill else thinking)
        if overflow:
            surely_shown = replace(request, tools=()) if self._budget else request
            overflow.check_request(surely_shown, lambda part: self._build(part)[0])
        messages = self.token_cache.restored(request.messages)
        for note in notes:
            add_paragraph(messages, note)
        request = replace(request, messages=tuple(messages))
        tools = request.tools
        indexed: list[Tool] = []
        if self._budget:
            request, indexed = self._budget.applied(request, reached)
        written, vocabulary = self._build(request)
        prompt = self.token_cache.with_own_tokens(written, tools)
        if overflow:
            overflow.check(prompt)
        unseen = self._budget.missing(indexed, prompt.text) if self._budget else frozenset()
        return EncodedPrompt(written.text, prompt.text, vocabulary.encode(prompt), unseen)

    def _build(self, request: Request) -> tuple[Prompt, Vocabulary]:
        """The template's text, and a vocabulary that knows each control token spelled in it."""
        vocabulary, builder = self._vocabulary, self._builder
        if vocabulary.discover:
            vocabulary = vocabulary.knowing(repr(request))
            builder = (
                builder if vocabulary is self._vocabulary else builder.guarding(vocabulary.controls)
            )
        return builder.build(request), vocabulary

    def definition(self, tool: Tool) -> str:
        assert self._budget
        return self._budget.definition(tool)

    def aside(self, text: str) -> TurnPrefix:
        """A note or a definition, as plain text within the model's turn."""
        text = as_aside(text, self._format)
        vocabulary = self._vocabulary.knowing(text)
        return TurnPrefix(vocabulary.encode(Prompt((Plain(text),)), continues=True), text)

    def continuation(self, text: str) -> list[int]:
        """Tokens for text within the model's turn. Only the format's own markers are control tokens."""
        vocabulary = self._vocabulary.knowing(text)
        markup = [tag for tag in self._format.tags if tag not in self._format.stops]
        parts = re.split(f"({vocabulary.control_pattern.pattern})", text)
        segments = (
            Plain(part) if index % 2 and not any(part in tag for tag in markup) else Markup(part)
            for index, part in enumerate(parts)
        )
        return vocabulary.encode(Prompt(tuple(segments)), continues=True)
