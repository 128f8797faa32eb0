"""Other spellings of a format's markers, which the parser accepts as well.

Wherever a format has LF between its parts, CRLF will do. The model's text is never rewritten, since
values and prose must keep their bytes. And a model confuses its own way to put a word into a tag with
another family's, so `<parameter=city>` and `<parameter name="city">` are read alike.
"""

import re
from dataclasses import replace
from functools import lru_cache

from proxy.core.events import RepairKind
from proxy.formats import Format
from proxy.formats.format import Span
from proxy.formats.rules import Choice, Kind, Marker, Node, Placeholder, Repeat, Sequence, Tolerated

_WORD_IN_TAG = re.compile(r'(<[^\s<>=]+)(=| name=")')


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
        reasoning=Span(_all(format.reasoning.openers), _all(format.reasoning.closers)),
        text=Span(_all(format.text.openers), _all(format.text.closers)),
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
