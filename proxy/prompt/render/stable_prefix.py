"""`--stable-prefix`: the system text moves behind the tools, which are longer and change less often.

A template decides the order itself, so its output is edited. It is first rendered as usual, and
thus sees the system text as it always does: it reads its switches there, and prints no default in
its place. Renderings of the conversation's head, which is all that precedes the first question, then
show where the system text lies and where the tools end.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from proxy.core.request import Message, leading_system
from proxy.core.tools import Tool
from proxy.prompt.template.probing import ANSWER, FOLLOW_UP, SYSTEM, TOOLS, USER

Render = Callable[[tuple[Message, ...], tuple[Tool, ...], datetime], str]
"""Renders messages and tools at a given time. It returns "" if the template fails."""

_START, _END = "probe-start", "probe-end"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""What looks like a control token. A template's own text is the only place where we look for one."""
_MAX_HEADING = 200
_DATE_LINE = re.compile(r"[\w ,.:'/()-]{1,80}\n")
"""A line that can be moved by itself: a date with its label, and no markup."""


@dataclass(frozen=True)
class Layout:
    """A template's own text around the system text and the tools."""

    moves: bool
    """Whether the system text precedes the tools. If not, only the date is left to move."""
    heading: str = ""
    """What the template writes before a system text, and only if there is one. It moves along."""
    trailer: str = ""
    """The same after it, such as the end of a message that holds nothing else."""
    ending: str = ""
    """What stands between the tools and the first question. The system text goes before it."""
    spacing: str = ""
    """The whitespace that follows the system text when there are no tools."""
    date: str = ""
    """The line before the tools that gives today's date, if there is one."""


def find_layout(render: Render, now: datetime) -> Layout | None:
    """The template's layout, or None if the tools cannot come first."""

    def head(messages: tuple[Message, ...], tools: tuple[Tool, ...], at: datetime = now) -> str:
        # The conversation goes on, since some templates put the tools before the last question.
        text = render((*messages, USER, ANSWER, FOLLOW_UP), tools, at)
        return text.rpartition(USER.content)[0]

    full = head((SYSTEM,), TOOLS)
    before, _, after = full.partition(SYSTEM.content)
    if full.count(SYSTEM.content) != 1 or TOOLS[0].description not in full:
        return None
    later = head((SYSTEM,), TOOLS, now + timedelta(days=400))
    lines = full.partition(TOOLS[0].description)[0].splitlines(keepends=True)
    dates = [line for line in lines if line not in later]
    date = dates[0] if len(dates) == 1 and _DATE_LINE.fullmatch(dates[0]) else ""
    if TOOLS[0].description not in after:
        return Layout(moves=False, date=date)
    without_tools = head((SYSTEM,), ()).partition(SYSTEM.content)[2]
    closing = without_tools.lstrip()
    # A template may close its system message only when it has tools. The text must stay inside.
    answered = render((USER, ANSWER, FOLLOW_UP), (), now).partition(ANSWER.content)[2]
    closer = _MARKER.match(answered.lstrip())
    if closer and closer.group() not in closing:
        if unwritten := re.search(rf"{re.escape(closer.group())}\s*{re.escape(closing)}\Z", after):
            without_tools = closing = unwritten.group()
    for heading, trailer in (*_optional(before, after, head((), TOOLS)), *_own(before, after)):
        ending = closing.removeprefix(trailer)
        if closing.startswith(trailer) and after.endswith(ending):
            spacing = without_tools.removesuffix(closing)
            return Layout(True, heading, trailer, ending, spacing, date)
    # Otherwise the bare text can move to the end of its message, if the tools are in that message.
    marker = _MARKER.search(closing) or re.match(r"\S+", closing)
    ending = closing[marker.start() :] if marker else ""
    if marker and after.endswith(ending) and marker.group() not in after.removesuffix(ending):
        return Layout(True, ending=ending, date=date)
    return None


def _optional(before: str, after: str, without_system: str) -> list[tuple[str, str]]:
    """Each heading and trailer that, cut out with the system text, leave the head without one."""
    extra = len(before) + len(after) - len(without_system)
    cuts = ((len(before) - size, extra - size) for size in range(min(extra, _MAX_HEADING), -1, -1))
    return [
        (before[start:].lstrip(), after[:end].lstrip())
        for start, end in cuts
        if start >= 0 and before[:start] + after[end:] == without_system
    ]


def _own(before: str, after: str) -> list[tuple[str, str]]:
    """The heading and trailer of a system message that is closed just before the tools' is opened.

    This serves a template that has a default system text, and so never omits that message.
    """
    found = re.match(rf"\s*(({_MARKER.pattern})\s*)({_MARKER.pattern})", after)
    if not found:
        return []
    trailer, closer, opener = found.groups()
    # Either all messages open alike, or the closer is the system message's opener with a slash.
    openers = [opener, closer.replace("/", "")] if "/" in closer else [opener]
    start = max(map(before.rfind, openers))
    return [(before[start:], trailer)] if start >= 0 else []


def tools_first(
    prompt: str,
    messages: tuple[Message, ...],
    tools: tuple[Tool, ...],
    render: Render,
    now: datetime,
) -> str:
    """`prompt`, which `render` made of the messages and tools, with the system text behind the tools.

    Text is only ever moved. A prompt that is not laid out as the probes were is returned as it is.
    """
    texts = [m.content for m in messages[: leading_system(messages)] if m.content]
    layout = find_layout(render, now) if tools and texts else None
    if not layout or not (layout.moves or layout.date):
        return prompt
    marked = Message("system", _START + "\n\n".join(texts).strip() + _END)
    head = render((marked, USER), tools, now).rpartition(USER.content)[0]
    before, _, rest = head.partition(_START)
    system, _, after = rest.rpartition(_END)
    system = system.strip()
    listing = after.lstrip().removeprefix(layout.trailer).removesuffix(layout.ending)
    listing = listing if layout.moves else ""
    end = _end_of((before, system, layout.trailer, listing), prompt)
    if not system or end is None or not before.endswith(layout.heading):
        return prompt
    spacing = ""
    if listing and not layout.trailer:
        listing, spacing = listing.rstrip() + "\n\n", layout.spacing
    stable = before.removesuffix(layout.heading) + listing
    if layout.date and layout.date in stable:
        stable = stable.replace(layout.date, "", 1)
        system += "\n\n" + layout.date.rstrip()
    return stable + layout.heading + system + spacing + layout.trailer + prompt[end:]


def _end_of(pieces: tuple[str, ...], prompt: str) -> int | None:
    """Where the pieces end, if the prompt starts with them and has only whitespace between them."""
    end = 0
    for piece in filter(None, pieces):
        start = prompt.find(piece, end)
        if start < 0 or prompt[end:start].strip():
            return None
        end = start + len(piece)
    return end
