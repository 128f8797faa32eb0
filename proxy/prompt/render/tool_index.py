"""Tools on demand: an index in the prompt, and a tool's definition once the model begins that call.

A definition is inserted as late as possible without becoming part of the answer, so that everything
before it stays in the KV cache. That is at the end of the turn's reasoning or, in a turn without
reasoning, at the end of the message before the turn.

Later requests must have the definition in the same place. The second place can be worked out from
the calls in the history, which this module does. Reasoning is restored by `TurnTokenCache`,
together with the definitions in it.

A definition never goes at the start of the model's own turn, since a model could then copy it from
its history into an answer.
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
from proxy.prompt.limits import token_lower_bound
from proxy.prompt.render.builder import PromptBuilder
from proxy.prompt.render.history import add_paragraph, escape_reasoning_closers

_STUB_WORDS = (20, 14, 10, 7)
"""The lengths of summary to try for a stub: a tool in the template's list, without parameters."""
_LINE_WORDS = (*_STUB_WORDS, 5, 3, 0)
"""The lengths to try for an index that has one line of text for each tool."""
_LARGEST_SHARE = 0.12
"""The share of the full definitions' tokens that an index should stay within."""
_CHEAP_STUB_TOKENS = 1000
"""Stubs may exceed that share up to this many tokens, since a model chooses best among stubs."""
_LONGEST_PREAMBLE = 4096
"""An allowance, in tokens, for all that a template writes besides the tools."""
_CHARACTERS_PER_TOKEN = 8
"""A generous estimate. It only decides whether a text is worth counting in chunks."""
_INSTRUCTION = "Call one by its name, and its parameters are then shown to you."
_STUBS_HEAD = f"The tools are listed without their parameters. {_INSTRUCTION}"
_LINES_HEAD = f"You also have these tools. {_INSTRUCTION}"
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\.\w\.)\s|\n")
_LABEL = "Tool definition: "
_DEFINITION = re.compile(f"^{_LABEL}.*", re.MULTILINE)
_NAMED_DEFINITION = re.compile(f'^{_LABEL}{{"name": "([^"\\n]*)".*', re.MULTILINE)


class ToolBudget:
    """Decides how much of a request's tool definitions the prompt holds, for one model.

    It keeps nothing about a conversation. Its only state is two caches of token counts, keyed by
    text, because a client sends the same tools with every request.
    """

    def __init__(
        self, tokens: int, builder: PromptBuilder, format: Format, vocabulary: Vocabulary
    ) -> None:
        self._budget = tokens
        self._builder = builder
        self._vocabulary = vocabulary
        self._count = lru_cache(maxsize=32)(self._capped_count)
        self._prompt_size = lru_cache(maxsize=32)(
            lambda listed: self._capped_count(self._prompt(listed))
        )
        self._format = format

    def apply(self, request: Request, being_called: Iterable[str]) -> tuple[Request, list[Tool]]:
        """The request to render, and the tools whose definitions are in no message's content.

        A request within the budget is returned unchanged. `being_called` names the tools that the
        current turn, if it has no reasoning, has begun to call.
        """
        listed = [tool for tool in request.tools if not tool.deferred]
        full_size = self._tokens_of(listed) if len(listed) > 1 else 0
        if full_size <= self._budget:
            return request, []
        shown, index = self._index(listed, full_size)
        defined = {tool.name for tool in shown if tool.parameters}
        undefined = {tool.name: tool for tool in listed if tool.name not in defined}
        messages = self._with_past_definitions(request.messages, undefined)
        self._add_definitions(messages, undefined, being_called)
        messages.insert(leading_system(messages), Message("system", index))
        indexed = replace(request, tools=tuple(shown), messages=tuple(messages))
        return indexed, list(undefined.values())

    def definition(self, tool: Tool) -> str:
        """A tool's definition as one line, escaped so that it cannot end a reasoning block."""
        return escape_reasoning_closers(
            _LABEL + json.dumps(tool.definition, ensure_ascii=False), self._format
        )

    def missing(self, tools: list[Tool], prompt: str) -> frozenset[str]:
        """The names of the `tools` that `prompt` defines nowhere, not even in its reasoning."""
        lines = _DEFINITION.findall(prompt) if tools else []
        return frozenset(
            tool.name
            for tool in tools
            if not any(
                line.startswith(self.definition(tool)) for line in lines if tool.name in line
            )
        )

    def _index(self, tools: list[Tool], full_size: int) -> tuple[list[Tool], str]:
        """The tools for the template to list, and the index's text. Together they name every tool.

        A model chooses best from stubs, since those stand in the list that it was trained on. Lines
        of text take far fewer tokens, so they are the fallback.
        """
        target = min(self._budget, full_size * _LARGEST_SHARE)
        for words in _STUB_WORDS:
            stubs = [Tool(tool.name, _summary(tool, words), {}) for tool in tools]
            if self._tokens_of(stubs) <= max(target, min(self._budget, _CHEAP_STUB_TOKENS)):
                return stubs, _STUBS_HEAD
        # A template explains how to call only if it has a tool to list.
        shown = min(tools, key=lambda tool: len(_definitions([tool])))
        for words in _LINE_WORDS:
            lines = (_line(tool, words) for tool in tools if tool is not shown)
            index = "\n".join([_LINES_HEAD, *lines])
            if self._count(index) <= target:
                break
        return [shown], index

    def _tokens_of(self, tools: list[Tool]) -> int:
        """The tokens that `tools` take in this template, without its instructions on how to call."""
        return self._prompt_size(_definitions(tools)) - self._prompt_size(_definitions([Tool("a")]))

    def _capped_count(self, text: str) -> int:
        """The text's tokens. Counting stops early when it is so far over budget that nothing changes."""
        enough = int(self._budget / _LARGEST_SHARE) + _LONGEST_PREAMBLE
        if len(text) > enough * _CHARACTERS_PER_TOKEN:
            count = token_lower_bound(self._vocabulary, Prompt((Markup(text),)), enough)
            if count > enough:
                return count
        return len(self._vocabulary.tokenize(text, True))

    def _prompt(self, definitions: str) -> str:
        tools = tuple(Tool(**definition) for definition in json.loads(definitions))
        return self._builder.build(Request((Message("user", "Hello."),), tools)).text

    def _with_past_definitions(
        self, history: Iterable[Message], undefined: dict[str, Tool]
    ) -> list[Message]:
        """The history with a definition before each tool's first call, where that turn had it.

        A call after reasoning needs none, since the definition is inside that reasoning.
        """
        messages: list[Message] = []
        in_reasoning: set[str] = set()
        for message in history:
            names = [call.name for call in message.calls]
            if message.role == "user" and not self._builder.quirks.keeps_reasoning:
                in_reasoning.clear()  # most templates drop earlier reasoning at a user message
            elif message.reasoning:
                in_reasoning.update(names)
            needed = (name for name in names if name not in in_reasoning)
            self._add_definitions(messages, undefined, needed)
            messages.append(message)
        return messages

    def _add_definitions(
        self, messages: list[Message], undefined: dict[str, Tool], names: Iterable[str]
    ) -> None:
        """Takes the named tools out of `undefined`, and defines them in the last message."""
        for name in names:
            if tool := undefined.pop(name, None):
                add_paragraph(messages, self.definition(tool))


def is_index(message: Message) -> bool:
    return message.role == "system" and message.content.startswith((_STUBS_HEAD, _LINES_HEAD))


def split_definitions(text: str) -> tuple[str, list[tuple[str, str]]]:
    """`text` without the definitions that were put into it, and each of those with its tool's name."""
    found = [(each[1], each[0]) for each in _NAMED_DEFINITION.finditer(text)]
    return _NAMED_DEFINITION.sub("", text), found


def _summary(tool: Tool, words: int) -> str:
    """The start of the description's first sentence, with a cap for text that has few spaces."""
    sentence = _SENTENCE_END.split(tool.description.strip(), maxsplit=1)[0]
    return " ".join(sentence.split()[:words])[: words * 12]


def _line(tool: Tool, words: int) -> str:
    """The name is quoted as it is in a call. Without the quotes, a small model invents names."""
    summary = _summary(tool, words)
    return f'"{tool.name}": {summary}' if summary else f'"{tool.name}"'


def _definitions(tools: list[Tool]) -> str:
    return json.dumps([tool.definition for tool in tools], ensure_ascii=False)
