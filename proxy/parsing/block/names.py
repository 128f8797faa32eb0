"""The short things between markers: a tool's name, a key, an id or a type.

A name that the model wrote is matched to one that was declared. Only letter case, separators and
known decorations are undone, so `functions.Find-Bird:0` becomes `find_bird`. A misspelt letter is
never corrected, since that could run the wrong tool.
"""

import html
import re
from collections.abc import Iterable
from functools import lru_cache

from proxy.core.events import RepairKind
from proxy.core.tools import Tool
from proxy.formats.automaton import Path, State
from proxy.formats.rules import Kind
from proxy.parsing.source import LINE, Markers, Reading, Source, Unreadable, markers
from proxy.parsing.values.scalars import QUOTES

NAME = re.compile(r"[\w!#&*+./:?\\-]*")

_PREFIX = re.compile(r"(?i)^(?:functions?|tools?)[_-]?")
_NAMESPACE = re.compile(r"[.:/]|__")
_METHODS = ("", "*", "call", "run", "invoke", "execute", "exec")
"""After a tool's name and a dot, these say nothing. Another word may name another action."""
_COUNTER = re.compile(r"[:_.#-]\d+$")
_MAX_DOTS = 3
"""How many words such as `.call` are taken off the end of a name."""
_LONGEST_NAME = 400
"""A longer name is not repaired, which bounds the work on it."""
_DIGITS = re.compile(r"[0-9]*")
_RAN_PAST_TAG = re.compile(r'</|/$|"\s*/?>')
"""Signs that a key lost the marker that ends it, and has run into the next tag."""
_MAX_WORD = 200
"""A name or key of this length is taken for prose, and is unreadable."""
_REST_OF_LINE = re.compile(r"[^\n<]*")


def _folded(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).casefold()


class Toolbox:
    """One turn's declared tools, by exact name and by name without case and separators.

    `odd_names` are those with a character that `NAME` does not match, such as a space.
    """

    def __init__(self, tools: Iterable[Tool], *, as_namespaces: bool = False) -> None:
        """With `as_namespaces`, the model knows a tool as `name.*`, and may fill in any word."""
        self._as_namespaces = as_namespaces
        self.by_name = {tool.name: tool for tool in tools}
        self.odd_names = markers(name for name in self.by_name if not NAME.fullmatch(name))
        self._by_fold: dict[str, list[Tool]] = {}
        for name, tool in self.by_name.items():
            self._by_fold.setdefault(_folded(name), []).append(tool)

    def resolve(self, written: str) -> tuple[Tool | None, str]:
        """The one tool that `written` can mean, and the repair that this takes."""
        if written in self.by_name:
            return self.by_name[written], ""
        if len(written) > _LONGEST_NAME:
            return None, ""
        if found := self._by_fold.get(_folded(written)):
            return (found[0], RepairKind.WRONG_CASE_NAME) if len(found) == 1 else (None, "")
        bare = {written, *(written[cut.end() :] for cut in _NAMESPACE.finditer(written))}
        if unprefixed := {_PREFIX.sub("", written)} - {written}:
            bare |= unprefixed | {name.rstrip("0123456789") for name in unprefixed}
        uncounted = {_COUNTER.sub("", name) for name in bare}
        # The longest candidate that is a declared tool wins, so as little as possible is cut off.
        for name in sorted(bare | uncounted, key=lambda name: (-len(name), name)):
            found = (
                [self.by_name[name]] if name in self.by_name else self._by_fold.get(_folded(name))
            )
            if found:
                return (found[0], RepairKind.DECORATED_NAME) if len(found) == 1 else (None, "")
        return self._before_dot(written)

    def _before_dot(self, written: str) -> tuple[Tool | None, str]:
        """The tool in a name such as `search.run`, unless other tools are named `search.…`."""
        head, dot, member = written.rpartition(".")
        tool = self.resolve(head)[0] if dot and head.count(".") < _MAX_DOTS else None
        if tool is None or any(name.startswith(f"{tool.name}.") for name in self.by_name):
            return None, ""
        if self._as_namespaces or member in _METHODS or member in tool.schema.keys:
            return tool, RepairKind.DECORATED_NAME
        return None, ""

    def before_key(self, written: str) -> str:
        """The tool's name, if `written` is that and one of its keys with nothing between them."""
        names = [
            written[:cut]
            for cut in range(1, len(written))
            if (tool := self.by_name.get(written[:cut])) and written[cut:] in tool.schema.keys
        ]
        return names[0] if len(names) == 1 else ""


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
            character = yield from source.take(LINE, 1)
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
