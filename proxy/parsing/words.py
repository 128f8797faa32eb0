"""The short things between markers: names, keys, ids and types."""

import re
from functools import lru_cache

from proxy.formats.automaton import State
from proxy.formats.rules import Kind
from proxy.parsing.names import NAME, Toolbox
from proxy.parsing.source import Markers, Reading, Source, Unreadable, markers

_LINE = re.compile(r"[^\n]*")
_DIGITS = re.compile(r"[0-9]*")
_MAX_WORD = 200


@lru_cache(maxsize=4096)
def watched(state: State, also: frozenset[str] = frozenset()) -> Markers:
    """The markers that mean something in `state`."""
    return markers(state.markers, state.repairs, also)


def read_name(source: Source, after: State, toolbox: Toolbox) -> Reading[str]:
    if toolbox.odd_names.texts and (odd := (yield from source.match(toolbox.odd_names))):
        source.skip(odd)
        return odd
    start = source.position
    name = yield from source.take(NAME, _MAX_WORD)
    if not (yield from source.peek()) and source.ended == "length":
        raise Unreadable
    if name not in toolbox.by_name:
        # A marker such as ":" or ".call" is made of the same characters as a name.
        for marker in after.markers:
            cut = name.rfind(marker)
            if cut > 0 and (not marker[0].isalnum() or name[:cut] in toolbox.by_name):
                name = name[:cut]
                source.seek(start + cut)
    if not name or len(name) == _MAX_WORD:
        raise Unreadable
    return name


def read_word(source: Source, kind: Kind, after: State) -> Reading[str]:
    """Up to the next marker, on one line."""
    if kind in (Kind.INDEX, Kind.ORDINAL, Kind.ID):
        word = yield from source.take(NAME if kind is Kind.ID else _DIGITS, _MAX_WORD)
    else:
        word, wanted = "", watched(after)
        while len(word) < _MAX_WORD and not (yield from source.match(wanted)):
            character = yield from source.take(_LINE, 1)
            if not character:
                break
            word += character
    if not word.strip() or len(word) == _MAX_WORD:
        raise Unreadable
    return word.strip()
