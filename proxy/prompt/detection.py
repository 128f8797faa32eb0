"""A model's format: the one that reads back a known call from the model's own template."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace

from proxy.errors import TemplateError
from proxy.events import Repair, Text, ToolCall
from proxy.formats import Format, builtin_formats, load_format
from proxy.formats.rules import is_tag
from proxy.parsing.scanner import Scanner
from proxy.prompt.probing import CALLS, RESULTS, TOOLS, USER, probe
from proxy.prompt.quirks import Quirks
from proxy.prompt.template import Template
from proxy.prompt.variables import render
from proxy.request import Message

TOOL_PROMPT_FORMAT = "smollm2"


@dataclass(frozen=True)
class Detection:
    format: Format
    reason: str


def detect(template: Template, control_tokens: Collection[str] = ()) -> Detection:
    fallback = load_format(TOOL_PROMPT_FORMAT)
    quirks = probe(template, fallback)
    if quirks.native_calls and (found := _by_reading(template, quirks)):
        return found
    if quirks.tools == "prompt" and not quirks.native_calls:
        return Detection(
            fallback, "the template knows no tools, so the server's own prompt asks for it"
        )
    shown = render(template, (USER,), TOOLS, fallback, replace(quirks, tools="variable"))
    if found := _by_markers(template.source + shown, control_tokens):
        return found
    return Detection(fallback, "no known format fits this template; pass --format NAME or FILE")


def _by_reading(template: Template, quirks: Quirks) -> Detection | None:
    count = 2 if quirks.parallel_calls else 1
    turn = (USER, Message("assistant", calls=CALLS[:count]), *RESULTS[:count])
    expected = [(call.name, call.arguments) for call in CALLS[:count]]
    scores = []
    outputs: dict[bool, str] = {}
    for format in builtin_formats().values():
        spells_ids = "id" in format.rules
        if spells_ids not in outputs:
            outputs[spells_ids] = _model_turn(template, format, quirks, turn)
        scanner = Scanner(format, TOOLS)
        events = scanner.feed(outputs[spells_ids]) + scanner.finish("stop")
        if [(e.name, e.arguments) for e in events if isinstance(e, ToolCall)] == expected:
            kinds = [event.kind for event in events if isinstance(event, Repair)]
            if "format-drift" not in kinds:
                left = sum(len(event.text.strip()) for event in events if isinstance(event, Text))
                unseen = sum(tag not in template.source for tag in format.automaton.closers)
                scores.append((len(kinds), left, unseen, format.name))
    if not scores:
        return None
    repairs, _, _, name = min(scores)
    how = "exactly" if not repairs else "with the fewest repairs"
    return Detection(load_format(name), f"it reads back {how} the calls that the template writes")


def _model_turn(
    template: Template, format: Format, quirks: Quirks, turn: tuple[Message, ...]
) -> str:
    """What the template writes from the end of the generation prompt to the first result."""
    prompt = render(template, turn[:1], TOOLS, format, quirks)
    try:
        whole = render(template, turn, TOOLS, format, quirks)
    except TemplateError:
        return ""
    tails = [text.rpartition(USER.content)[2] for text in (prompt, whole)]
    start = len(os.path.commonprefix(tails))  # noqa: RUF071 - these are not paths
    opened = tails[1].rfind("<", 0, start)
    if opened > tails[1].rfind(">", 0, start):
        start = opened  # the two part inside a tag
    written = tails[1][start:].partition(RESULTS[0].content)[0]
    try:
        ending = render(template, turn[:2], TOOLS, format, quirks, {"add_generation_prompt": False})
    except TemplateError:
        return written
    last = ending.rpartition(USER.content)[2][start:]
    if CALLS[0].arguments["place"] in last:
        written = last
    return written.rstrip().removesuffix(template.eos) if template.eos else written


def _by_markers(text: str, control_tokens: Collection[str]) -> Detection | None:
    formats = builtin_formats().values()
    for format in formats:
        if hint := next((hint for hint in format.hints if hint in text), None):
            return Detection(format, f"the template writes no calls, and holds {hint!r}")
    for place, known in (("template", text), ("vocabulary", control_tokens)):
        scores = []
        for format in formats:
            tags = format.automaton.openers | format.automaton.closers
            seen = sorted(tag for tag in tags if tag in known)
            if any(is_tag(tag) and tag in known for tag in format.automaton.start.markers):
                scores.append((-len(seen), len(tags), format.name, seen))
        if scores:
            _, _, name, seen = min(scores)
            return Detection(load_format(name), f"the {place} holds its markers {' '.join(seen)}")
    return None
