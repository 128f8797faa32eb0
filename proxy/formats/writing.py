"""Calls written in a format's own syntax: for histories, tool prompts and examples."""

import hashlib
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from proxy.core.errors import FormatError
from proxy.core.events import ToolCall
from proxy.core.schema import type_of
from proxy.formats.format import Format
from proxy.formats.rules import (
    CallObject,
    Choice,
    Kind,
    Marker,
    Node,
    Placeholder,
    Repeat,
    Rule,
    Sequence,
    Space,
)

Call = tuple[str, dict[str, Any]]
STAND_IN_TEXT, STAND_IN_NUMBER = "stand_in_text", 7700770077
"""Values that are written into a call only so that their places can be found in its text."""


def write_calls(format: Format, calls: Iterable[Call]) -> str:
    """The calls as the model should write them, in several blocks if one cannot hold them all."""
    writer = _Writer(format, list(calls))
    text, cursor = "", _Cursor()
    while cursor.index < len(writer.calls):
        written = writer.write(Rule("start"), cursor)
        if written is None or written[1].index == cursor.index:
            raise FormatError(f"the {format.name} grammar cannot write a call with these arguments")
        text, cursor = text + written[0], written[1]
    return text


def write_call_start(format: Format, name: str | None) -> str:
    """A call's text up to its arguments or, with no `name`, up to the place of the name."""
    if name is None:
        return write_calls(format, [(STAND_IN_TEXT, {})]).partition(STAND_IN_TEXT)[0]
    calls = [write_calls(format, [(name, arguments)]) for arguments in ({}, {"key": 1})]
    # What is taken off the end often shares a token with what the model writes next.
    return os.path.commonprefix(calls).rstrip("{(< ")  # noqa: RUF071 - these are not paths


def write_call_up_to(format: Format, call: ToolCall, key: str, *, is_string: bool) -> str:
    """The call with one more `key`, up to where that key's value is to be written.

    A number keeps its digits, as in `1.50`, which it would not as a float.
    """
    digits: dict[str, int] = {}
    arguments = json.loads(
        call.arguments_json,
        parse_float=lambda text: digits.setdefault(text, STAND_IN_NUMBER + 1 + len(digits)),
    )
    value = STAND_IN_TEXT if is_string else STAND_IN_NUMBER
    text = write_calls(format, [(call.name, arguments | {key: value})]).rpartition(str(value))[0]
    for written, stand_in in digits.items():
        text = text.replace(str(stand_in), written)
    return text.rstrip(" ")


def write_id(format: Format, name: str, index: int) -> str | None:
    """The id that a model gives its call, in a format whose rule `id` says how. Otherwise None."""
    if "id" not in format.rules:
        return None
    written = _Writer(format, [(name, {})], index).write(Rule("id"), _Cursor())
    return written[0] if written else None


def short_id(seed: str) -> str:
    """A call id of nine letters and digits, which even the strictest templates accept."""
    return hashlib.sha256(seed.encode(errors="replace")).hexdigest()[:9]


def _quoted(value: Any, quote: str) -> str:
    """`value` as in `QUOTED_ARGUMENTS`: keys are bare, and strings stand unescaped between `quote`."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{k}:{_quoted(v, quote)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_quoted(item, quote) for item in value) + "]"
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
class _Cursor:
    """How far the writer has come. It is immutable, so a failed alternative leaves nothing to undo."""

    index: int = 0
    """The number of the call that is being written."""
    pending: tuple[tuple[str, Any], ...] = ()
    """The arguments that remain to be written. Inside a nested argument, they are its members."""
    key: str = ""
    """The key of the argument that is being written, whose value is `value`."""
    value: Any = None


_Written = tuple[str, _Cursor] | None
"""A node's text and the cursor after it, or None if the node cannot write what is due."""


class _Writer:
    """Walks a format's rules to write one list of calls, and backtracks where an alternative fails."""

    def __init__(self, format: Format, calls: list[Call], first_index: int = 0) -> None:
        self._format = format
        self._first_index = first_index
        self.calls = calls

    def write(self, node: Node, cursor: _Cursor) -> _Written:
        """The first spelling of `node` that fits what is left to write, or None if there is none."""
        match node:
            case Marker(text) | Space(text):
                return text, cursor
            case Sequence(items):
                return self._sequence(items, cursor)
            case Choice(options):
                return next(filter(None, (self.write(o, cursor) for o in options)), None)
            case Repeat():
                return self._repeat(node, cursor)
            case Rule("call"):
                return self._call(cursor)
            case Rule("argument"):
                return self._argument(cursor)
            case Rule(name):
                return self.write(self._format.rules[name], cursor)
            case CallObject():
                return self._object(node, cursor), replace(cursor, pending=())
            case Placeholder() if cursor.index < len(self.calls):
                spelled = self._slot(node.kind, cursor)
                if spelled is not None:
                    done = "ARGUMENTS" in node.kind.name
                    return node.before + spelled + node.after, (
                        replace(cursor, pending=()) if done else cursor
                    )
        return None

    def _sequence(self, items: tuple[Node, ...], cursor: _Cursor) -> _Written:
        parts = []
        for item in items:
            written = self.write(item, cursor)
            if written is None:
                return None
            parts.append(written[0])
            cursor = written[1]
        return "".join(parts), cursor

    def _repeat(self, node: Repeat, cursor: _Cursor) -> _Written:
        """Repeats the item for as long as that writes another call or argument."""
        parts = []
        while (written := self.write(node.item, cursor)) and written[1] is not cursor:
            parts.append(written[0])
            cursor = written[1]
            if Kind.RECIPIENT in self._format.kinds(Rule("start")) - self._format.kinds(node.item):
                if self._format.contains(node.item, "call"):
                    break  # the recipient before this loop names one tool, so only one call fits
        if len(parts) < node.least:
            return self.write(node.item, cursor)
        return "".join(parts), cursor

    def _call(self, cursor: _Cursor) -> _Written:
        if cursor.index == len(self.calls):
            return None
        pending = tuple(self.calls[cursor.index][1].items())
        written = self.write(self._format.rules["call"], _Cursor(cursor.index, pending))
        return (written[0], _Cursor(cursor.index + 1)) if written else None

    def _argument(self, cursor: _Cursor) -> _Written:
        if not cursor.pending:
            return None
        key, value = cursor.pending[0]
        members: tuple[tuple[str, Any], ...] = ()
        if self._format.item and isinstance(value, dict):
            members = tuple(value.items())
        elif self._format.item and isinstance(value, list):
            members = tuple((self._format.item, item) for item in value)
        written = self.write(
            self._format.rules["argument"], _Cursor(cursor.index, members, key, value)
        )
        return (written[0], replace(cursor, pending=cursor.pending[1:])) if written else None

    def _object(self, node: CallObject, cursor: _Cursor) -> str:
        name, arguments = self.calls[cursor.index]
        body: dict[str, Any] = {}
        for member in node.members:
            if member.value is Kind.ARGUMENTS:
                body[member.key or name] = arguments
            elif member.key and not member.optional:
                value = member.value
                body[member.key] = self._slot(value, cursor) if isinstance(value, Kind) else value
        return _json(body)

    def _slot(self, kind: Kind, cursor: _Cursor) -> str | None:
        """The text for a slot, or None if this kind of slot cannot hold the current value."""
        name, arguments = self.calls[cursor.index]
        index, value = self._first_index + cursor.index, cursor.value
        match kind:
            case Kind.NAME | Kind.RECIPIENT:
                return name
            case Kind.ID:
                return short_id(f"{name}:{index}")
            case Kind.INDEX | Kind.ORDINAL:
                return str(index + (kind is Kind.ORDINAL))
            case Kind.KEY | Kind.END_KEY:
                return cursor.key
            case Kind.TYPE:
                return type_of(value).replace("integer", "number")
            case Kind.STRING_VALUE:
                return value if isinstance(value, str) else None
            case Kind.JSON_VALUE:
                return _json(value)
            case Kind.RAW_VALUE if not cursor.pending:
                return value if isinstance(value, str) else _json(value)
            case Kind.ARGUMENTS:
                return _json(arguments)
            case Kind.PYTHON_ARGUMENTS:
                return "(" + ", ".join(f"{k}={_python(v)}" for k, v in arguments.items()) + ")"
            case Kind.QUOTED_ARGUMENTS:
                return _quoted(arguments, self._format.quote)
        return None
