"""Markers that are nearly what the grammar says: respelled, misspelt, or in another tag's place.

Wherever a format has LF between its parts, CRLF will do. The model's text is never rewritten, since
values and prose must keep their bytes. And a model confuses its own way to put a word into a tag with
another family's, so `<parameter=city>` and `<parameter name="city">` are read alike. `tolerant` adds
those spellings to a format. Any other damage to a tag is judged where the tag is met.
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache

from proxy.core.events import RepairKind
from proxy.formats import Format
from proxy.formats.automaton import Edge, State
from proxy.formats.format import Enclosure
from proxy.formats.rules import Choice, Kind, Marker, Node, Placeholder, Repeat, Sequence, Tolerated
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import NAME
from proxy.parsing.source import LINE, Reading, Source, markers

_WORD_IN_TAG = re.compile(r'(<[^\s<>=]+)(=| name=")')
LIKENESS = 0.8
"""How like a tag its misspelling must be, as difflib's ratio."""

_STEM = 5
"""How many of a tag's first characters a misspelling must have right."""
_SLACK = 12
"""How many characters longer than the tag a misspelling may be."""
_CLOSING_TAG_START = markers(["</"])
_TAG_NAME = re.compile(r"[\w:.-]*")
_LONGEST_TAG_NAME = 60
_LIKENESS_OF_CLOSING_TAG = 0.7
"""A whole closing tag needs less, so that `</arg_key>` can stand for `</arg_value>`."""


@lru_cache(maxsize=256)
def spellings(text: str) -> tuple[str, ...]:
    """`text` itself and then, if it has newlines, the same text with CRLF for each of them."""
    crlf = text.replace("\r\n", "\n").replace("\n", "\r\n")
    return (text,) if crlf == text else (text, crlf)


def without_ending(text: str, endings: tuple[str, ...]) -> str:
    """`text` without the longest of `endings` that it ends with."""
    return min((text.removesuffix(ending) for ending in endings), key=len)


@lru_cache(maxsize=256)
def tolerant(format: Format, *, own: bool) -> Format:
    """The format with the other spellings. Only the model's `own` gets those of words in tags.

    A format that has no such marker is returned as it is.
    """
    texts = format.marker_texts
    if not any("\n" in text or (own and _WORD_IN_TAG.fullmatch(text)) for text in texts):
        return format
    return replace(
        format,
        rules={name: _node(node, own) for name, node in format.rules.items()},
        reasoning=Enclosure(_all(format.reasoning.openers), _all(format.reasoning.closers)),
        text=Enclosure(_all(format.text.openers), _all(format.text.closers)),
        frames=_all(format.frames),
        stops=_all(format.stops),
    )


def _all(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(spelling for text in texts for spelling in spellings(text))


def _node(node: Node, own: bool) -> Node:
    match node:
        case Marker(text) if "\n" in text:
            return Choice(tuple(map(Marker, spellings(text))))
        case Sequence(items):
            items = tuple(_node(item, own) for item in items)
            return Sequence(_with_other_tags(items) if own else items)
        case Choice(options):
            return Choice(tuple(_node(option, own) for option in options))
        case Repeat(item) | Tolerated(item):
            return replace(node, item=_node(item, own))
    return node


def _with_other_tags(items: tuple[Node, ...]) -> tuple[Node, ...]:
    """The items, with alternatives for a tag that holds a key or a name.

    The readers of those take off any quotes. `<function=` is not added, since it begins the calls of
    another family.
    """
    match items:
        case (
            Marker(opener),
            Placeholder(Kind.KEY | Kind.NAME) as word,
            Marker(">" | '">'),
            *rest,
        ) if (found := _WORD_IN_TAG.fullmatch(opener)) and (
            word.kind is Kind.KEY or found[2] == "="
        ):
            openers = {f"{found[1]}=", f"{found[1]} name="} - {opener}
            tags = (Sequence((Marker(text), word, Marker(">"))) for text in sorted(openers))
            others = (Tolerated(tag, RepairKind.FORMAT_DRIFT) for tag in tags)
            return (Choice((Sequence(items[:3]), *others)), *_with_other_tags(tuple(rest)))
    return items and (items[0], *_with_other_tags(items[1:]))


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
        character = yield from source.take(LINE, 1)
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
