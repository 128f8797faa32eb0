"""The key of an argument that is written as tags, and the markers that lead on to its value."""

import html
import re

from proxy.formats.automaton import Path, State
from proxy.formats.rules import Kind
from proxy.parsing.block.words import read_word, watched
from proxy.parsing.source import Reading, Source, Unreadable, markers

_REST_OF_LINE = re.compile(r"[^\n<]*")


def padded_key_follows(source: Source, declared: tuple[str, ...]) -> Reading[bool]:
    """Whether the whitespace at the cursor is part of a declared key."""
    padded = [key for key in declared if key[:1].isspace()]
    return bool(padded and (yield from source.match(markers(padded))))


def read_key(source: Source, after: State, declared: tuple[str, ...]) -> Reading[str]:
    """A key, with XML escapes such as `&amp;` undone only where that gives a declared one."""
    word = yield from read_word(source, Kind.KEY, after, declared)
    return html.unescape(word) if word not in declared and html.unescape(word) in declared else word


def read_equals_sign(source: Source, after_key: State) -> Reading[Path]:
    """Pass an `=` that stands between a key and its value. Returns the markers that it stands for."""
    if (
        "=" in after_key.markers
        or (yield from source.match(watched(after_key, frozenset("=")))) != "="
    ):
        return ()
    source.skip("=")
    start = source.position
    line = (yield from source.take(_REST_OF_LINE)).strip()
    source.seek(start)
    path = next(
        (path for path, state in after_key.reachable() if Kind.RAW_VALUE in state.slots), ()
    )
    if not path or line.endswith(">") or line.startswith(('"', "'")):
        # In `city="Leith">`, the model meant an attribute. A raw value would take in its quotes.
        raise Unreadable
    return path
