"""CRLF as a framing newline: wherever a format has LF between its parts, CRLF is accepted too.

The model's text is never rewritten, since values and prose must keep their bytes. Most framing is
skipped as whitespace, which covers CRLF already. This module is for the places that name a newline.
"""

from dataclasses import replace
from functools import lru_cache

from proxy.formats import Format
from proxy.formats.format import Span
from proxy.formats.rules import Choice, Marker, Node, Repeat, Sequence, Tolerated


@lru_cache(maxsize=256)
def spellings(text: str) -> tuple[str, ...]:
    """`text` itself and then, if it has newlines, the same text with CRLF for each of them."""
    crlf = text.replace("\r\n", "\n").replace("\n", "\r\n")
    return (text,) if crlf == text else (text, crlf)


def without_ending(text: str, endings: tuple[str, ...]) -> str:
    """`text` without the longest of `endings` that it ends with."""
    return min((text.removesuffix(ending) for ending in endings), key=len)


@lru_cache(maxsize=256)
def accepting_crlf(format: Format) -> Format:
    """The format with a CRLF spelling for each marker that holds a newline.

    Few formats have such a marker, and the others are returned as they are.
    """
    if not any("\n" in text for text in format.marker_texts):
        return format
    return replace(
        format,
        rules={name: _node(node) for name, node in format.rules.items()},
        reasoning=Span(_all(format.reasoning.openers), _all(format.reasoning.closers)),
        text=Span(_all(format.text.openers), _all(format.text.closers)),
        frames=_all(format.frames),
        stops=_all(format.stops),
    )


def _all(texts: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(spelling for text in texts for spelling in spellings(text))


def _node(node: Node) -> Node:
    match node:
        case Marker(text) if "\n" in text:
            return Choice(tuple(map(Marker, spellings(text))))
        case Sequence(items):
            return Sequence(tuple(map(_node, items)))
        case Choice(options):
            return Choice(tuple(map(_node, options)))
        case Repeat(item) | Tolerated(item):
            return replace(node, item=_node(item))
    return node
