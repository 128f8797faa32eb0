"""Calls written in a format's own syntax: for histories, tool prompts and examples."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from proxy.core.errors import FormatError
from proxy.core.schema import type_of
from proxy.formats.format import Format
from proxy.formats.rules import (
    CallObject,
    Choice,
    Kind,
    Marker,
    Node,
    Repeat,
    Rule,
    Sequence,
    Slot,
    Space,
)

Call = tuple[str, dict[str, Any]]


def write_calls(format: Format, calls: Iterable[Call]) -> str:
    writer = _Writer(format, list(calls))
    text, place = "", _Place()
    while place.index < len(writer.calls):
        written = writer.write(Rule("start"), place)
        if written is None or written[1].index == place.index:
            raise FormatError(f"the {format.name} grammar cannot write a call with these arguments")
        text, place = text + written[0], written[1]
    return text


def write_argument_head(format: Format, key: str, *, is_string: bool) -> str:
    """In a format of tags: the text from the end of one argument up to the value of `key`."""
    value = "stand-in-text" if is_string else 7700770077
    argument = _Writer(format, [("", {})]).write(Rule("argument"), _Place(0, ((key, value),)))
    if argument is None:
        return ""
    text = argument[0]
    return text[len(text.rstrip()) :] + text.partition(str(value))[0]


def write_id(format: Format, name: str, index: int) -> str | None:
    """The id that a model gives its call, in formats where the rule `id` spells one."""
    if "id" not in format.rules:
        return None
    written = _Writer(format, [(name, {})], index).write(Rule("id"), _Place())
    return written[0] if written else None


def short_id(seed: str) -> str:
    """Nine letters and digits, the one shape that every template takes."""
    return hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:9]


def write_quoted(value: Any, quote: str) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{write_quoted(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_quoted(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else _json(value)


def _python(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_json(k)}: {_python(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_python, value)) + "]"
    return _json(value) if isinstance(value, str) else repr(value)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class _Place:
    """The call being written, the arguments still to write, and the one being written."""

    index: int = 0
    waiting: tuple[tuple[str, Any], ...] = ()
    key: str = ""
    value: Any = None


_Written = tuple[str, _Place] | None


class _Writer:
    def __init__(self, format: Format, calls: list[Call], first_index: int = 0) -> None:
        self._format = format
        self._first_index = first_index
        self.calls = calls

    def write(self, node: Node, place: _Place) -> _Written:
        """The usual spelling of `node`, or None if it does not suit what is left to write."""
        match node:
            case Marker(text) | Space(text):
                return text, place
            case Sequence(items):
                return self._sequence(items, place)
            case Choice(options):
                return next(filter(None, (self.write(o, place) for o in options)), None)
            case Repeat():
                return self._repeat(node, place)
            case Rule("call"):
                return self._call(place)
            case Rule("argument"):
                return self._argument(place)
            case Rule(name):
                return self.write(self._format.rules[name], place)
            case CallObject():
                return self._object(node, place), replace(place, waiting=())
            case Slot() if place.index < len(self.calls):
                spelled = self._slot(node.kind, place)
                if spelled is not None:
                    done = "ARGUMENTS" in node.kind.name
                    return node.before + spelled + node.after, (
                        replace(place, waiting=()) if done else place
                    )
        return None

    def _sequence(self, items: tuple[Node, ...], place: _Place) -> _Written:
        parts = []
        for item in items:
            written = self.write(item, place)
            if written is None:
                return None
            parts.append(written[0])
            place = written[1]
        return "".join(parts), place

    def _repeat(self, node: Repeat, place: _Place) -> _Written:
        parts = []
        while (written := self.write(node.item, place)) and written[1] is not place:
            parts.append(written[0])
            place = written[1]
            if Kind.RECIPIENT in self._format.kinds(Rule("start")) - self._format.kinds(node.item):
                if self._format.contains(node.item, "call"):
                    break  # a recipient outside the loop names one call
        if len(parts) < node.least:
            return self.write(node.item, place)
        return "".join(parts), place

    def _call(self, place: _Place) -> _Written:
        if place.index == len(self.calls):
            return None
        waiting = tuple(self.calls[place.index][1].items())
        written = self.write(self._format.rules["call"], _Place(place.index, waiting))
        return (written[0], _Place(place.index + 1)) if written else None

    def _argument(self, place: _Place) -> _Written:
        if not place.waiting:
            return None
        key, value = place.waiting[0]
        members: tuple[tuple[str, Any], ...] = ()
        if self._format.item and isinstance(value, dict):
            members = tuple(value.items())
        elif self._format.item and isinstance(value, list):
            members = tuple((self._format.item, item) for item in value)
        written = self.write(
            self._format.rules["argument"], _Place(place.index, members, key, value)
        )
        return (written[0], replace(place, waiting=place.waiting[1:])) if written else None

    def _object(self, node: CallObject, place: _Place) -> str:
        name, arguments = self.calls[place.index]
        body: dict[str, Any] = {}
        for member in node.members:
            if member.value is Kind.ARGUMENTS:
                body[member.key or name] = arguments
            elif member.key and not member.optional:
                value = member.value
                body[member.key] = self._slot(value, place) if isinstance(value, Kind) else value
        return _json(body)

    def _slot(self, kind: Kind, place: _Place) -> str | None:
        name, arguments = self.calls[place.index]
        index, value = self._first_index + place.index, place.value
        match kind:
            case Kind.NAME | Kind.RECIPIENT:
                return name
            case Kind.ID:
                return short_id(f"{name}:{index}")
            case Kind.INDEX | Kind.ORDINAL:
                return str(index + (kind is Kind.ORDINAL))
            case Kind.KEY | Kind.END_KEY:
                return place.key
            case Kind.TYPE:
                return type_of(value).replace("integer", "number")
            case Kind.STRING_VALUE:
                return value if isinstance(value, str) else None
            case Kind.JSON_VALUE:
                return _json(value)
            case Kind.RAW_VALUE if not place.waiting:
                return value if isinstance(value, str) else _json(value)
            case Kind.ARGUMENTS:
                return _json(arguments)
            case Kind.PYTHON_ARGUMENTS:
                return "(" + ", ".join(f"{k}={_python(v)}" for k, v in arguments.items()) + ")"
            case Kind.QUOTED_ARGUMENTS:
                return write_quoted(arguments, self._format.quote)
        return None
