"""`--stable-prefix`: what changes most often in a prompt's head moves to the end of that head.

The system text moves behind the tools, which are longer and change less often. A template decides the
order itself, so its output is edited. It is first rendered as usual, and thus sees the system text as
it always does: it reads its switches there, and prints no default in its place. Renderings of the
conversation's head, which is all that precedes the first question, then show where the system text
lies and where the tools end.

Sentences that name the user's folders move to the end of the system text. An agent's system text is
the same in every project, except where it names a path. If that comes early, all the text after it
would be prefilled again in each new folder.
"""

import re
from dataclasses import dataclass, replace
from datetime import timedelta

from proxy.core.request import Message, leading_system
from proxy.core.tools import Tool
from proxy.prompt.render.history import system_text
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.template.probes import ANSWER, SYSTEM, TALK, TOOLS, USER, render_probe

_START, _END = "probe-start", "probe-end"
_MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
"""What looks like a control token. A template's own text is the only place where we look for one."""
_MAX_HEADING = 200
_DATE_LINE = re.compile(r"[\w ,.:'/()-]{1,80}\n")
"""A line that can be moved by itself: a date with its label, and no markup."""

_USER_PATH = re.compile(r"(?<![\w/.])(?:/home/|/Users/|/root/|[A-Za-z]:\\Users\\)\S")
_SENTENCE_END = re.compile(r"(?<=[.!?] )(?=[^\W\d])")
_HEADING = re.compile(r"#{1,6} ")
_STEP = re.compile(r"\s*(\d+[.)] |\|)")
"""A numbered step or a row of a table, whose place is a part of its meaning."""
_WORTHWHILE = 500
"""A sentence stays in its place unless this many characters follow it."""


@dataclass(frozen=True)
class HeadLayout:
    """A template's own text around the system text and the tools."""

    moves: bool
    """Whether the system text precedes the tools. If not, only the date is left to move."""
    heading: str = ""
    """What the template writes before a system text, and only if there is one. It moves along."""
    trailer: str = ""
    """What it writes after such a text, such as the end of a message that holds nothing else."""
    ending: str = ""
    """What stands between the tools and the first question. The system text goes before it."""
    spacing: str = ""
    """The whitespace that follows the system text when there are no tools."""
    date: str = ""
    """The line before the tools that gives today's date, if there is one."""


def find_layout(renderer: Renderer) -> HeadLayout | None:
    """The template's layout, or None if the tools cannot come first."""

    def head(system: tuple[Message, ...], tools: tuple[Tool, ...], days: int = 0) -> str:
        # The conversation goes on, since some templates put the tools before the last question.
        dated = replace(renderer, now=renderer.now + timedelta(days))
        return render_probe(dated, (*system, *TALK), tools).rpartition(USER.content)[0]

    full = head((SYSTEM,), TOOLS)
    before, _, after = full.partition(SYSTEM.content)
    if full.count(SYSTEM.content) != 1 or TOOLS[0].description not in full:
        return None
    later = head((SYSTEM,), TOOLS, days=400)
    lines = full.partition(TOOLS[0].description)[0].splitlines(keepends=True)
    dates = [line for line in lines if line not in later]
    date = dates[0] if len(dates) == 1 and _DATE_LINE.fullmatch(dates[0]) else ""
    if TOOLS[0].description not in after:
        return HeadLayout(moves=False, date=date)
    without_tools = head((SYSTEM,), ()).partition(SYSTEM.content)[2]
    closing = without_tools.lstrip()
    # A template may close its system message only when it has tools. The text must stay inside.
    answered = render_probe(renderer, TALK, ()).partition(ANSWER.content)[2]
    closer = _MARKER.match(answered.lstrip())
    if closer and closer.group() not in closing:
        if unwritten := re.search(rf"{re.escape(closer.group())}\s*{re.escape(closing)}\Z", after):
            without_tools = closing = unwritten.group()
    for heading, trailer in (*_optional(before, after, head((), TOOLS)), *_own(before, after)):
        ending = closing.removeprefix(trailer)
        if closing.startswith(trailer) and after.endswith(ending):
            spacing = without_tools.removesuffix(closing)
            return HeadLayout(True, heading, trailer, ending, spacing, date)
    # Otherwise the bare text can move to the end of its message, if the tools are in that message.
    marker = _MARKER.search(closing) or re.match(r"\S+", closing)
    ending = closing[marker.start() :] if marker else ""
    if marker and after.endswith(ending) and marker.group() not in after.removesuffix(ending):
        return HeadLayout(True, ending=ending, date=date)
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


def move_tools_first(prompt: str, renderer: Renderer, system: str, tools: tuple[Tool, ...]) -> str:
    """`prompt`, which `renderer` made with this system text and these tools, with the tools first.

    Text is only ever moved. A prompt that is not laid out as the probes were is returned as it is.
    """
    layout = find_layout(renderer) if tools and system else None
    if not layout or not (layout.moves or layout.date):
        return prompt
    marked = Message("system", _START + system.strip() + _END)
    head = render_probe(renderer, (marked, USER), tools).rpartition(USER.content)[0]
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


def move_paths_last(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """The messages, with one system message at the start if any sentence had to move."""
    kept, moved = _split(system_text(messages))
    if not moved:
        return messages
    content = "\n".join(kept).strip() + "\n\n" + "\n".join(moved)
    return (replace(messages[0], content=content), *messages[leading_system(messages) :])


def _split(text: str) -> tuple[list[str], list[str]]:
    """The lines that stay, and those that move. The heading over a moved sentence is repeated."""
    kept: list[str] = []
    moved: list[str] = []
    heading, in_code, left = "", False, len(text)
    for line in text.split("\n"):
        left -= len(line) + 1
        in_code ^= line.lstrip().startswith("```")
        if in_code or left < _WORTHWHILE or _STEP.match(line):
            kept.append(line)
        elif _HEADING.match(line):
            heading = line
            kept.append(line)
        elif _USER_PATH.search(line):
            sentences = _SENTENCE_END.split(line)
            moved += filter(None, [heading, "".join(filter(_USER_PATH.search, sentences)).rstrip()])
            if rest := "".join(s for s in sentences if not _USER_PATH.search(s)):
                kept.append(rest)
            heading = ""
        else:
            kept.append(line)
    return kept, moved
