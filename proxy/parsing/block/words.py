"""The short things between markers: names, keys, ids and types."""

import re
from functools import lru_cache

from proxy.formats.automaton import State
from proxy.formats.rules import Kind
from proxy.parsing.block.names import NAME, Toolbox
from proxy.parsing.source import Markers, Reading, Source, Unreadable, markers
from proxy.parsing.values.strings import QUOTES

_LINE = re.compile(r"[^\n]*")
_DIGITS = re.compile(r"[0-9]*")
_RAN_PAST_TAG = re.compile(r'</|/$|"\s*/?>')
"""Signs that a key lost the marker that ends it, and has run into the next tag."""
_MAX_WORD = 200
"""A name or key of this length is taken for prose, and is unreadable."""


@lru_cache(maxsize=4096)
def watched(state: State, also: frozenset[str] = frozenset()) -> Markers:
    """The markers that fit in `state`, as they are or once something is supplied, and `also`."""
    return markers(state.markers, state.repairs, also)


def read_name(source: Source, after: State, toolbox: Toolbox) -> Reading[str]:
    """A tool's name as it was written. An undeclared one is cut where the next part seems to begin."""
    if toolbox.odd_names.texts and (odd := (yield from source.match(toolbox.odd_names))):
        source.skip(odd)
        return odd
    if (quote := (yield from source.peek())) in QUOTES and ">" in after.markers:
        source.skip(quote)  # as in `<function="find">`
        name = yield from source.take(NAME, _MAX_WORD)
        if (yield from source.peek()) != quote:
            raise Unreadable
        source.skip(quote)
        return name
    start = source.position
    name = yield from source.take(NAME, _MAX_WORD)
    if not (yield from source.peek()) and source.ended == "length":
        raise Unreadable
    if name not in toolbox.by_name:
        if name.endswith("/") and (yield from source.peek()) == ">":
            name = name[:-1]  # the tag closes itself
        elif (tool := toolbox.before_key(name)) and (yield from _key_ends(source, after)):
            name = tool  # the marker between the name and its first key was lost
        source.seek(start + len(name))
        # A marker such as ":" or ".call" is made of the same characters as a name.
        for marker in after.markers:
            cut = name.rfind(marker)
            if cut > 0 and (not marker[0].isalnum() or name[:cut] in toolbox.by_name):
                name = name[:cut]
                source.seek(start + cut)
    if not name or len(name) == _MAX_WORD:
        raise Unreadable
    return name


def _key_ends(source: Source, after_name: State) -> Reading[bool]:
    """Whether the marker at the cursor is one that follows a key, and not one that follows a name."""
    keys = (state.slots.get(Kind.KEY) for _, state in after_name.reachable())
    endings = {text for key in keys if key for text in key.target.markers}
    return bool((yield from source.match(markers(endings - after_name.markers.keys()))))


def read_word(source: Source, kind: Kind, after: State, keys: tuple[str, ...] = ()) -> Reading[str]:
    """Up to the next marker, on one line. One of the declared `keys` also ends at an equals sign."""
    if kind in (Kind.INDEX, Kind.ORDINAL, Kind.ID):
        word = yield from source.take(NAME if kind is Kind.ID else _DIGITS, _MAX_WORD)
    else:
        word, wanted = "", watched(after)
        while len(word) < _MAX_WORD and not (yield from source.match(wanted)):
            if word.rstrip('"') in keys and (yield from source.peek()) == "=":
                if not any(key.startswith(f"{word}=") for key in keys):
                    return word.rstrip('"')
            character = yield from source.take(_LINE, 1)
            if not character or (character == "\r" and (yield from source.back_out_of_crlf())):
                break
            word += character
    if not word.strip() or len(word) == _MAX_WORD:
        raise Unreadable
    if kind is Kind.KEY and word not in keys and _RAN_PAST_TAG.search(word):
        raise Unreadable
    if word in keys:
        return word
    word = word.strip()
    is_quoted = len(word) > 2 and word[0] == word[-1] and word[0] in QUOTES
    return word[1:-1] if is_quoted else word
