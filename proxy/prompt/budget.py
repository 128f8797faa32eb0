"""Tools on demand: an index in the prompt, and a definition once the model begins that call.

A definition goes at the end of the message before the turn that first calls the tool. So all that
was cached stays valid, and the next request, which shows that call, is rendered the same way.
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache

from proxy.request import Message, Request
from proxy.tools import Tool

_SUMMARY_WORDS = (20, 14, 10, 7, 5, 3, 0)
_LARGEST_SHARE = 0.12
_HEAD = "You also have these tools. Call one by its name, and its parameters are then shown to you."


class ToolBudget:
    def __init__(self, tokens: int, count: Callable[[str], int]) -> None:
        self._tokens = tokens
        self._count = lru_cache(maxsize=32)(count)

    def applied(self, request: Request, reached: tuple[str, ...]) -> tuple[Request, frozenset[str]]:
        """The request as it is rendered, and the tools whose definitions that leaves out."""
        listed = [tool for tool in request.tools if not tool.deferred]
        whole = self._count(_definitions(listed))
        if whole <= self._tokens or len(listed) < 2:
            return request, frozenset()
        # A template explains how to call only if it has a tool to list.
        shown = min(listed, key=lambda tool: len(_definitions([tool])))
        unseen = {tool.name: tool for tool in listed if tool is not shown}
        tools = tuple(replace(t, deferred=True) if t.name in unseen else t for t in request.tools)
        index = self._index(list(unseen.values()), min(self._tokens, whole * _LARGEST_SHARE))
        messages: list[Message] = []
        for message in request.messages:
            _bring_in(messages, unseen, (call.name for call in message.calls))
            messages.append(message)
        _bring_in(messages, unseen, reached)
        lead = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
        messages.insert(lead, Message("system", index))
        return replace(request, tools=tools, messages=tuple(messages)), frozenset(unseen)

    def _index(self, tools: list[Tool], room: float) -> str:
        """With the longest summaries that fit. Every name is there, whatever that takes."""
        for words in _SUMMARY_WORDS:
            index = "\n".join([_HEAD, *(_entry(tool, words) for tool in tools)])
            if self._count(index) <= room:
                break
        return index


def _entry(tool: Tool, words: int) -> str:
    sentence = re.split(r"(?<=[.!?])\s|\n", tool.description.strip(), maxsplit=1)[0]
    summary = " ".join(sentence.split()[:words])[: words * 12]
    return f"{tool.name}: {summary}" if summary else tool.name


def _definitions(tools: list[Tool]) -> str:
    return json.dumps([tool.definition for tool in tools], ensure_ascii=False)


def _bring_in(messages: list[Message], unseen: dict[str, Tool], names: Iterable[str]) -> None:
    for name in names:
        if tool := unseen.pop(name, None):
            note = f"Tool definition: {json.dumps(tool.definition, ensure_ascii=False)}"
            if messages and messages[-1].role != "assistant":
                messages[-1] = replace(messages[-1], content=f"{messages[-1].content}\n\n{note}")
            else:
                messages.append(Message("user", note))
