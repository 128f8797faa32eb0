"""Tools on demand: an index in the prompt, and a definition once the model begins that call.

A definition goes in as late as it can without becoming part of the answer: at the end of the
turn's reasoning or, if there is none, at the end of the message before the turn. All before that
stays cached. The second place follows from a history's calls, so it is rendered here; reasoning
comes back with its definitions through `TurnTokenCache`.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from proxy.core.request import Message, Request, leading_system
from proxy.core.tools import Tool
from proxy.core.vocabulary import Markup, Prompt, Vocabulary
from proxy.formats import Format
from proxy.prompt.builder import PromptBuilder
from proxy.prompt.history import add_paragraph, as_aside
from proxy.prompt.overflow import at_least

_STUB_WORDS = (20, 14, 10, 7)
_LINE_WORDS = (*_STUB_WORDS, 5, 3, 0)
_LARGEST_SHARE = 0.12
_CHEAP = 1000
"""Stubs of up to this many tokens are worth more than the share that they save."""
_LONGEST_PREAMBLE = 4096
_CHARACTERS_A_TOKEN = 8
_HOW = "Call one by its name, and its parameters are then shown to you."
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\.\w\.)\s|\n")
_LABEL = "Tool definition: "
_DEFINITION = re.compile(f"^{_LABEL}.*", re.MULTILINE)


class ToolBudget:
    def __init__(
        self, tokens: int, builder: PromptBuilder, format: Format, vocabulary: Vocabulary
    ) -> None:
        self._tokens = tokens
        self._builder = builder
        self._vocabulary = vocabulary
        self._count = lru_cache(maxsize=32)(self._capped_count)
        self._prompt_size = lru_cache(maxsize=32)(
            lambda listed: self._capped_count(self._prompt(listed))
        )
        self._format = format

    def applied(self, request: Request, reached: Iterable[str]) -> tuple[Request, list[Tool]]:
        """The request as it is rendered, and the tools that no message's content defines.

        `reached` are the tools that a turn without reasoning has begun to call.
        """
        listed = [tool for tool in request.tools if not tool.deferred]
        whole = self._size(listed) if len(listed) > 1 else 0
        if whole <= self._tokens:
            return request, []
        shown, index = self._index(listed, whole)
        defined = {tool.name for tool in shown if tool.parameters}
        unseen = {tool.name: tool for tool in listed if tool.name not in defined}
        messages: list[Message] = []
        in_reasoning: set[str] = set()
        for message in request.messages:
            names = [call.name for call in message.calls]
            if message.role == "user":
                in_reasoning.clear()  # where most templates drop it
            elif message.reasoning:
                in_reasoning.update(names)
            self._bring_in(messages, unseen, (name for name in names if name not in in_reasoning))
            messages.append(message)
        self._bring_in(messages, unseen, reached)
        messages.insert(leading_system(messages), Message("system", index))
        return replace(request, tools=tuple(shown), messages=tuple(messages)), list(unseen.values())

    def definition(self, tool: Tool) -> str:
        """One line, in which nothing can end a reasoning block."""
        return as_aside(_LABEL + json.dumps(tool.definition, ensure_ascii=False), self._format)

    def missing(self, tools: list[Tool], prompt: str) -> frozenset[str]:
        """The names of those that the prompt does not define, in reasoning either."""
        lines = _DEFINITION.findall(prompt) if tools else []
        return frozenset(
            tool.name
            for tool in tools
            if not any(
                line.startswith(self.definition(tool)) for line in lines if tool.name in line
            )
        )

    def _index(self, tools: list[Tool], whole: int) -> tuple[list[Tool], str]:
        """The tools for the template to list, and a text about the rest. Every name is there.

        A model picks best from stubs in the list that it was trained on. Lines take far less room.
        """
        room = min(self._tokens, whole * _LARGEST_SHARE)
        for words in _STUB_WORDS:
            stubs = [Tool(tool.name, _summary(tool, words), {}) for tool in tools]
            if self._size(stubs) <= max(room, min(self._tokens, _CHEAP)):
                return stubs, f"The tools are listed without their parameters. {_HOW}"
        # A template explains how to call only if it has a tool to list.
        shown = min(tools, key=lambda tool: len(_definitions([tool])))
        for words in _LINE_WORDS:
            lines = (_line(tool, words) for tool in tools if tool is not shown)
            index = "\n".join([f"You also have these tools. {_HOW}", *lines])
            if self._count(index) <= room:
                break
        return [shown], index

    def _size(self, tools: list[Tool]) -> int:
        """Their tokens as this template spells them, without its words on how to call."""
        return self._prompt_size(_definitions(tools)) - self._prompt_size(_definitions([Tool("a")]))

    def _capped_count(self, text: str) -> int:
        """Exact, unless it is so far above the budget that no choice depends on it."""
        enough = int(self._tokens / _LARGEST_SHARE) + _LONGEST_PREAMBLE
        if len(text) > enough * _CHARACTERS_A_TOKEN:
            if (count := at_least(self._vocabulary, Prompt((Markup(text),)), enough)) > enough:
                return count
        return len(self._vocabulary.tokenize(text, True))

    def _prompt(self, definitions: str) -> str:
        tools = tuple(Tool(**definition) for definition in json.loads(definitions))
        return self._builder.build(Request((Message("user", "Hello."),), tools)).text

    def _bring_in(
        self, messages: list[Message], unseen: dict[str, Tool], names: Iterable[str]
    ) -> None:
        for name in names:
            if tool := unseen.pop(name, None):
                add_paragraph(messages, self.definition(tool))


def _summary(tool: Tool, words: int) -> str:
    sentence = _SENTENCE_END.split(tool.description.strip(), maxsplit=1)[0]
    return " ".join(sentence.split()[:words])[: words * 12]


def _line(tool: Tool, words: int) -> str:
    """The name is quoted as in a call, or a small model makes up its own."""
    summary = _summary(tool, words)
    return f'"{tool.name}": {summary}' if summary else f'"{tool.name}"'


def _definitions(tools: list[Tool]) -> str:
    return json.dumps([tool.definition for tool in tools], ensure_ascii=False)
