"""Tools on demand: an index in the prompt, and a definition once the model begins that call.

A definition goes in as late as it can without becoming part of the answer: at the end of the
turn's reasoning or, if there is none, at the end of the message before the turn. All before that
stays cached. The second place follows from a history's calls, so it is rendered here; reasoning
comes back with its definitions through `Recall`.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from proxy.formats import Format
from proxy.request import Message, Request, leading_system
from proxy.tools import Tool
from proxy.vocabulary import any_of

_SUMMARY_WORDS = (20, 14, 10, 7, 5, 3, 0)
_LARGEST_SHARE = 0.12
_HEAD = "You also have these tools. Call one by its name, and its parameters are then shown to you."
_LABEL = "Tool definition: "
_DEFINITION = re.compile(f"^{_LABEL}.*", re.MULTILINE)


class ToolBudget:
    def __init__(self, tokens: int, format: Format, count: Callable[[str], int]) -> None:
        self._tokens = tokens
        self._count = lru_cache(maxsize=32)(count)
        self._closers = any_of(closer.strip() for closer in format.reasoning.closers)

    def applied(self, request: Request, reached: Iterable[str]) -> tuple[Request, list[Tool]]:
        """The request as it is rendered, and the tools that no message's content defines.

        `reached` are the tools that a turn without reasoning has begun to call.
        """
        listed = [tool for tool in request.tools if not tool.deferred]
        whole = self._count(_definitions(listed))
        if whole <= self._tokens or len(listed) < 2:
            return request, []
        # A template explains how to call only if it has a tool to list.
        shown = min(listed, key=lambda tool: len(_definitions([tool])))
        unseen = {tool.name: tool for tool in listed if tool is not shown}
        tools = tuple(replace(t, deferred=True) if t.name in unseen else t for t in request.tools)
        index = self._index(list(unseen.values()), min(self._tokens, whole * _LARGEST_SHARE))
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
        return replace(request, tools=tools, messages=tuple(messages)), list(unseen.values())

    def definition(self, tool: Tool) -> str:
        """One line, in which nothing can end a reasoning block."""
        line = _LABEL + json.dumps(tool.definition, ensure_ascii=False)
        return self._closers.sub(lambda found: f"\\u{ord(found[0][0]):04x}{found[0][1:]}", line)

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

    def _index(self, tools: list[Tool], room: float) -> str:
        """With the longest summaries that fit. Every name is there, whatever that takes."""
        for words in _SUMMARY_WORDS:
            index = "\n".join([_HEAD, *(_entry(tool, words) for tool in tools)])
            if self._count(index) <= room:
                break
        return index

    def _bring_in(
        self, messages: list[Message], unseen: dict[str, Tool], names: Iterable[str]
    ) -> None:
        for name in names:
            if tool := unseen.pop(name, None):
                line = self.definition(tool)
                if messages and messages[-1].role != "assistant":
                    last = messages.pop()
                    messages.append(replace(last, content=f"{last.content}\n\n{line}"))
                else:
                    messages.append(Message("user", line))


def _entry(tool: Tool, words: int) -> str:
    sentence = re.split(r"(?<=[.!?])\s|\n", tool.description.strip(), maxsplit=1)[0]
    summary = " ".join(sentence.split()[:words])[: words * 12]
    return f"{tool.name}: {summary}" if summary else tool.name


def _definitions(tools: list[Tool]) -> str:
    return json.dumps([tool.definition for tool in tools], ensure_ascii=False)
