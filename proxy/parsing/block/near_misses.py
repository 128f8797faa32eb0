"""Tags that are nearly what the grammar says: misspelt, self-closing, or in another tag's place."""

import difflib
import re
from collections.abc import Iterable

from proxy.formats import Format
from proxy.formats.automaton import Edge, State
from proxy.formats.rules import Kind
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import NAME
from proxy.parsing.source import Reading, Source, markers

LIKENESS = 0.8
"""How like a tag its misspelling must be, as difflib's ratio."""

_STEM = 5
"""How many of a tag's first characters a misspelling must have right."""
_SLACK = 12
"""How many characters longer than the tag a misspelling may be."""
_LINE = re.compile(r"[^\n]*")
_CLOSING_TAG_START = markers(["</"])
_TAG_NAME = re.compile(r"[\w:.-]*")
_LONGEST_TAG_NAME = 60
_LIKENESS_OF_CLOSING_TAG = 0.7
"""A whole closing tag needs less, so that `</arg_key>` can stand for `</arg_value>`."""


def stem(tag: str) -> str:
    """The start of a tag, with which a misspelling of it is expected to begin too."""
    return tag[: _STEM + tag.startswith("</")]


def read_misspelt(source: Source, tags: Iterable[str]) -> Reading[tuple[str, float]]:
    """Pass the tag at the cursor. Returns the one of `tags` that is most like it, and how alike."""
    start, best = source.position, (0.0, "", 0)
    for tag in sorted(tags):
        if (yield from source.match(markers([stem(tag)]))):
            written = yield from _read_like(source, tag)
            best = max(best, (_likeness(tag, written), tag, len(written)))
            source.seek(start)
    source.seek(start + best[2])
    return best[1], best[0]


def _read_like(source: Source, tag: str) -> Reading[str]:
    """A short text on one line, up to the bracket that would end it if it were `tag`."""
    text = ""
    while text.count(tag[-1]) < tag.count(tag[-1]):
        character = yield from source.take(_LINE, 1)
        if not character or (character == "\r" and (yield from source.back_out_of_crlf())):
            break  # it lost its bracket
        if len(text) > len(tag) + _SLACK:
            return ""
        text += character
    return text


def closing_tag(source: Source, known: frozenset[str]) -> Reading[str]:
    """The closing tag at the cursor, unless it is one of those that are `known`. The cursor stays."""
    start = source.position
    if not (yield from source.match(_CLOSING_TAG_START)):
        return ""
    source.skip("</")
    name = yield from source.take(_TAG_NAME, _LONGEST_TAG_NAME)
    tag = f"</{name}>" if name and (yield from source.peek()) == ">" else ""
    source.seek(start)
    return "" if tag in known else tag


def longest_damaged(closers: Iterable[str]) -> int:
    """How long a misspelling of one of these closers may be."""
    return max(map(len, closers)) + _SLACK


def damaged_closer(value: str, closers: list[str]) -> tuple[str, bool]:
    """The end of a raw value that may be a closing tag, and whether it is like one of the `closers`.

    It is empty if the value itself has opened that tag, as `<p>a</p>` has.
    """
    tail = value[-longest_damaged(closers) :]
    ends = (tail[at:] for at in range(len(tail)) if tail[at] in "</|" or tail[at - 1] == "\n")
    likeness, end = max(
        (
            (_likeness(closer, end), end)
            for end in ends
            for closer in closers
            if "\n" not in end and ("<" in end or ">" in end)
        ),
        default=(0.0, ""),
    )
    last_tag = rf"(?:{re.escape(closers[0][:-1])}[^<>\n]*|</([^<>\n]*))>?$"
    tag = re.search(last_tag, value[-_LONGEST_TAG_NAME - len(tail) :])
    if tag and tag[1] and re.search(rf"<{re.escape(tag[1])}[\s>]", value):
        return "", False
    if likeness >= LIKENESS:
        return end, True
    if not tag:
        return "", False
    is_like = tag[0].startswith(closers[0][:-1])
    is_like |= _likeness(closers[0], tag[0]) >= _LIKENESS_OF_CLOSING_TAG
    return tag[0], is_like and len(tag[0]) <= len(tail)


def _likeness(tag: str, written: str) -> float:
    return difflib.SequenceMatcher(None, tag.lower(), written.lower()).ratio()


def read_self_closing(source: Source, state: State) -> Reading[Edge | None]:
    """Pass a marker of `state` that has a slash before its bracket, as in `<invoke name="now"/>`."""
    spellings = {
        text[:-1] + ending: edge
        for text, edge in state.markers.items()
        for ending in ("/>", " />")
        if text in (">", '">')
    }
    found = yield from source.match(markers(spellings))
    source.skip(found)
    return spellings.get(found)


def read_false_key_opener(
    source: Source, format: Format, state: State, keys: set[str]
) -> Reading[Edge | None]:
    """Pass another tag that stands where one of `keys` is opened. Returns the edge that was meant."""
    start = source.position
    if tag := (yield from source.match(markers(format.tags - format.automaton.closers))):
        source.skip(tag)
        key = yield from source.take(NAME)
        for edge in state.markers.values() if key in keys else ():
            slot = edge.target.slots.get(Kind.KEY)
            if slot and (yield from source.match(markers(slot.target.markers))):
                source.seek(start + len(tag))
                return edge
    source.seek(start)
    return None


def as_element(marker: str, state: State, call: OpenCall | None) -> str:
    """The marker of `state` that is meant, where an element has the name of a tag of the format.

    In nested tags, the closing tag of a parameter named `invoke` is spelled like the call's closer.
    If that parameter is open, only `</` is the marker, and the rest is the parameter's key.
    """
    if call is None or marker in state.markers:
        return marker
    for text, edge in state.markers.items():
        name = marker[len(text) : -1] if marker.startswith(text) else ""
        closes = Kind.END_KEY in edge.target.slots and name in call.closable_keys
        opens = Kind.KEY in edge.target.slots and (call.in_value or name in call.missing)
        if name and (closes or (opens and name.isidentifier())):
            return text
    return marker
