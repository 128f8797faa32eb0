"""Writing the text of a grammar file. Markers come from a template, so each is escaped on its way in.

A term is one item of a rule's body: a quoted string, a terminal, a rule's name or a group.
"""

import json
import os
import re
from collections.abc import Iterable

from proxy.formats.rules import VALUES, Kind, is_control
from proxy.prompt.template.learning.layout import TurnLayout
from proxy.prompt.template.learning.markup import OBJECT, SLOT, RatedText, is_markup
from proxy.prompt.template.learning.turns import UnlearnableError

Rules = dict[str, str]
"""The body of each rule or definition, by its name, in the file's order."""

_TERMS = {slot: kind.name for kind, slot in SLOT.items()} | {OBJECT: "object"}
_SHARED = {
    "reasoning": '"<think>" REASONING "</think>"',
    "object": '"name" NAME "arguments" ARGUMENTS',
}
"""The rules of grammars/shared/rules.lark. A learned rule that equals one is imported instead."""
_STRING = re.compile(r'"(?:\\.|[^"\\])*"')
_MAX_MARKER = 200
_MAX_MARKERS = 80
"""The two limits keep an odd template from producing a huge grammar."""


def string(text: str) -> str:
    """`text` as a quoted string on one line. Unprintable characters are escaped, for terminals' sake."""
    if len(text) > _MAX_MARKER:
        raise UnlearnableError(f"one of its markers has more than {_MAX_MARKER} characters")
    spelled = json.dumps(text, ensure_ascii=False)
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in spelled)


def terms(markup: RatedText) -> list[str]:
    """The terms that spell `markup`. Whitespace joins the marker before it, or else the one after it."""
    parts: list[str] = []
    for piece in markup.pieces:
        literal = bool(parts) and parts[-1] not in _TERMS and piece not in _TERMS
        if literal and (piece.isspace() or parts[-1].isspace()):
            parts[-1] += piece
        else:
            parts.append(piece)
    return [_TERMS.get(part) or string(part) for part in parts]


def joined(*parts: str | Iterable[str]) -> str:
    """A sequence, from terms and lists of them."""
    flat = (term for part in parts for term in ([part] if isinstance(part, str) else part))
    return " ".join(filter(None, flat))


def either(options: Iterable[str]) -> str:
    """A group of the distinct options, or the option itself if there is only one."""
    unique = list(dict.fromkeys(options))
    return f"({' | '.join(unique)})" if len(unique) > 1 else "".join(unique)


def alternatives(options: list[list[str]]) -> str:
    """The options as one sequence, in which their common start and end are written once.

    For example, `"<a>" X "</a>"` and `"<a>" Y "</a>"` give `"<a>" (X | Y) "</a>"`.
    """
    if len(options) == 1:
        return joined(options[0])
    start = list(os.path.commonprefix(options))  # noqa: RUF071 - these are not paths
    rests = [option[len(start) :][::-1] for option in options]
    end = list(os.path.commonprefix(rests))[::-1]  # noqa: RUF071
    # A marker whose whitespace touches a value must stay in the same sequence as that value, or the
    # loader would not take the whitespace as the value's framing.
    if (
        start
        and _text(start[-1])[-1:].isspace()
        and any(_is_value(o[len(start) :]) for o in options)
    ):
        start.pop()
    if end and _text(end[0])[:1].isspace() and any(_is_value(o[: -len(end)][-1:]) for o in options):
        end.pop(0)
    middles = (joined(option[len(start) : len(option) - len(end)]) for option in options)
    return joined(start, either(middles), end)


def split_terms(body: str) -> list[str]:
    """The terms of a sequence. A group in brackets is one term."""
    found: list[str] = []
    depth = 0
    for word in re.findall(rf"(?:{_STRING.pattern}|\S)+", body):
        if depth:
            found[-1] += f" {word}"
        else:
            found.append(word)
        brackets = _STRING.sub("", word)
        depth += brackets.count("(") - brackets.count(")")
    return found


def grammar_file(calls: Rules, layout: TurnLayout) -> str:
    """The whole file, with its imports and declarations."""
    rules = _with_layout(calls, layout)
    shared = [name for name, body in _SHARED.items() if rules.get(name) == body]
    lines = [f"{name}: {body}" for name, body in rules.items() if body and name not in shared]
    if len(_STRING.findall("\n".join(lines))) > _MAX_MARKERS:
        raise UnlearnableError(f"it has more than {_MAX_MARKERS} markers")
    words = _STRING.sub(" ", " ".join(lines)).replace("(", " ").replace(")", " ").split()
    declared = [kind.name for kind in Kind if kind.name in words]
    lines += [f"%import shared.rules ({', '.join(shared)})"] if shared else []
    lines += [f"%declare {' '.join(declared)}"] if declared else []
    return "\n".join(["// Learned from a chat template.", *lines, ""])


def _with_layout(calls: Rules, layout: TurnLayout) -> Rules:
    """All rules, and then all definitions. Those that the template has no use for are empty.

    A template that shows no reasoning gets `<think>` tags, since many such models reason anyway.
    """
    definitions = {name: body for name, body in calls.items() if name.isupper()}
    rules = {name: body for name, body in calls.items() if name.islower()}
    span = layout.reasoning
    rules["reasoning"] = (
        joined(_opener(span.opener), "REASONING", string(span.closer))
        if span
        else _SHARED["reasoning"]
    )
    if layout.text_openers:
        openers, closers = map(_opener, layout.text_openers), map(string, layout.text_closers)
        rules["text"] = joined(either(openers), "TEXT", either(closers))
    rules["frame"] = " | ".join(map(string, layout.frames))
    # A text opener that is a control token opens a channel to the user. Call markup in that channel
    # is being quoted, and is not a call.
    if layout.text_openers and is_control(layout.text_openers[0]):
        definitions["TO_USER"] = string(layout.text_openers[0].strip())
    return rules | definitions | {"STOP": " | ".join(map(string, layout.stops))}


def _is_value(terms: list[str]) -> bool:
    """Whether the first of these terms is a raw value."""
    return any(terms[:1] == [kind.name] for kind in VALUES)


def _text(term: str) -> str:
    """The text of a term that is a string, and nothing for any other."""
    return str(json.loads(term)) if _STRING.fullmatch(term) else ""


def _opener(text: str) -> str:
    """An opener as a quoted string, mostly without the whitespace around it.

    A plain word keeps the whitespace after it. Otherwise an opener `all` would also match the start
    of an answer that begins with "allow".
    """
    core = text.strip()
    if not is_markup(core) and core[-1].isalnum():
        return string(text.lstrip())
    return string(" " * (text[0] == " " and core[0].isalnum()) + core)
