"""Finding what an answer's text holds that would have been a call in another place."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from proxy.core.events import Repair, RepairKind, Site, ToolCall, locate
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.parsing.text.scanner import Scanner

_MAX_OBJECTS = 32
"""How many JSON objects are tried, which bounds the work for a long answer."""


def call_in_text(scanner: Scanner, format: Format, tools: tuple[Tool, ...]) -> Repair | None:
    """The report for the first call to one of the tools that a finished turn's parser passed over.

    That is a JSON object, or all behind an unclosed fence, that would be a call as a whole answer.
    """
    names, text = {tool.name for tool in tools}, scanner.text(0)
    fence = scanner.open_fence
    fenced = text.find("\n", text.rfind(fence)) if fence else -1
    sites = [Site(fenced, len(text))] if fenced > 0 else []
    for site in (*sites, *_objects(text, scanner.answer_start, names)):
        alone = Scanner(format, tools)
        for event in alone.feed(text[site.start : site.end]) + alone.finish("stop"):
            if isinstance(event, ToolCall) and event.name in names:
                detail = f"what looks like a call to {event.name} was taken for an example"
                return locate(Repair(RepairKind.CALL_AS_TEXT, detail), site)
    return None


def _objects(text: str, start: int, names: set[str]) -> Iterator[Site]:
    """The JSON objects that have one of the names near their start."""
    named = "|".join(re.escape(name) for name in names if name in text)
    if not named:
        return
    opener = re.compile(rf'\{{(?=[^{{}}]{{0,200}}"(?:{named})")')
    for found in islice(opener.finditer(text, start), _MAX_OBJECTS):
        try:
            yield Site(found.start(), json.JSONDecoder().raw_decode(text, found.start())[1])
        except (ValueError, RecursionError):
            continue
