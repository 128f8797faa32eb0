"""How a call usually goes on: the format's own spacing, and the next required key."""

import os
import re
from functools import cached_property

from proxy.core.errors import FormatError
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.writing import write_calls
from proxy.parsing import OpenCall

_TEXT, _NUMBER = "stand-in-text", 7700770077
_STAND_IN = re.compile(f"{_TEXT}|{_NUMBER}")
_MAX_KEYS = 12


class CallPredictor:
    def __init__(self, format: Format, tools: tuple[Tool, ...]) -> None:
        self._format = format
        self._tools = tools
        self._written: dict[tuple[str, tuple[str, ...]], list[str]] = {}

    def opening(self, begun: str) -> str:
        """What follows the beginning of a block, as far as all tools that fit agree."""
        rests = [head[len(begun) :] for head in self._heads if head.startswith(begun)]
        return os.path.commonprefix(rests)  # noqa: RUF071 - these are not paths

    def within(self, call: OpenCall, text: str) -> tuple[str, str]:
        """The kind of guess, and the text from the end of `text` to the next value."""
        if call.tool is None:
            return "grammar", ""
        tool, given = call.tool, tuple(call.given)[-2:]
        required = [key for key in _required(tool) if key not in call.given]
        optional = [
            key for key in tool.schema.keys if key not in call.given and key not in required
        ]
        nexts: list[tuple[str, ...]] = [(key,) for key in required] or [()]
        nexts += [(key,) for key in optional[:_MAX_KEYS]]
        links = [self._links(tool, given[-1:] + key)[len(given[-1:])] for key in nexts]
        if given:
            links.append(self._links(tool, given)[-2])
        overlaps = [_overlap(text, link) for link in links]
        best = overlaps.index(max(overlaps))
        rivals = {
            link for link, size in zip(links, overlaps, strict=True) if size == overlaps[best]
        }
        kind = (
            "value end"
            if not overlaps[best]
            else "grammar"
            if required or len(rivals) == 1
            else "optional key"
        )
        return kind, links[best][overlaps[best] :]

    @cached_property
    def _heads(self) -> list[str]:
        return [self._links(tool, tuple(_required(tool)[:1]))[0] for tool in self._tools]

    def _links(self, tool: Tool, keys: tuple[str, ...]) -> list[str]:
        """The text before, between and after the values of a call with these keys."""
        if (tool.name, keys) not in self._written:
            values = {
                key: _TEXT if "string" in tool.schema.member(key).types else _NUMBER for key in keys
            }
            try:
                links = _STAND_IN.split(write_calls(self._format, [(tool.name, values)]).lstrip())
            except FormatError:
                links = []
            self._written[tool.name, keys] = (
                links if len(links) == len(keys) + 1 else [""] * (len(keys) + 1)
            )
        return self._written[tool.name, keys]


def _required(tool: Tool) -> list[str]:
    options = tool.schema.options
    return list(options[0].get("required", ())) if options else []


def _overlap(text: str, link: str) -> int:
    """The length of the longest start of `link` that `text` ends with."""
    end = len(link)
    while text and (end := link.rfind(text[-1], 0, end)) >= 0:
        if text.endswith(link[: end + 1]):
            return end + 1
    return 0
