"""Calls and argument lists written as one object, with their keys wherever the model put them."""

import re
from collections.abc import Callable
from functools import partial

from proxy.core.events import RepairKind
from proxy.formats.rules import CallObject, Kind
from proxy.parsing.calls import ARGUMENT_KEYS, Boundary, OpenCall
from proxy.parsing.source import SPACE, Reading, Source, Unreadable, complete
from proxy.parsing.values import Dialect, ValueReader

_NAME_KEYS = ("name", "tool_name", "tool", "function", "function_name")
_IDLE_KEYS = ("id", "type", "index", "tool_call_id", "call_id")
_MAX_WRAPPING = 3
_STARS = re.compile(r"[*\s]*")


def read_arguments(
    source: Source, dialect: Dialect, call: OpenCall, depth: int = 0
) -> Reading[None]:
    """An argument list: an object, a string that holds one, or null."""
    reader = ValueReader(source, dialect, call.note)
    call.in_arguments = True
    first = yield from source.run(SPACE)

    def mark_boundary(position: int) -> None:
        if not depth:
            call.boundary = Boundary(position, partial(dialect.member_head, first=not call.given))

    def member(key: str) -> Reading[None]:
        if depth < _MAX_WRAPPING and not call.given and _is_foreign(key, call):
            start = source.position
            if key in ARGUMENT_KEYS[:2] and (yield from source.run(SPACE)) == "{":
                call.note(RepairKind.ARGUMENT_ENVELOPE)
                call.boundary = None
                return (yield from read_arguments(source, dialect, call, depth + 1))
            if key == "name" and (yield from source.run(SPACE)) == '"':
                if (yield from reader.string()) == call.name:
                    return call.note(RepairKind.ARGUMENT_ENVELOPE)
                source.seek(start)
        yield from _read_member(reader, call, key)
        mark_boundary(source.position)

    if depth > _MAX_WRAPPING:
        raise Unreadable
    if first == "(" and (yield from holds_object(source)):
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        source.at += 1
        yield from source.run(_STARS)
        yield from read_arguments(source, dialect, call, depth + 1)
        # With no declared key, the object may as well be the value of the first parameter.
        is_value = call.given and all(_is_foreign(key, call) for key in call.given)
        if is_value or (yield from source.run(SPACE)) != ")":
            raise Unreadable
        source.at += 1
    elif first in ("{", "("):
        mark_boundary(source.position + 1)
        yield from reader.members(member, call.schema.keys)
    elif first in ('"', "'"):
        inner = Source((yield from reader.string()).strip())
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        if inner.size:
            complete(read_arguments(inner, Dialect(), call, depth + 1))
        if inner.position < inner.size:
            raise Unreadable
    else:
        start = source.position
        yield from reader.skip()
        if source.slice(start, source.position) not in ("null", "None", "[]"):
            raise Unreadable
        call.note(RepairKind.ZERO_ARGUMENTS, "the arguments were empty")
    call.has_arguments = True


def holds_object(source: Source) -> Reading[bool]:
    """Whether the parenthesis at the cursor holds an object, as in `({...})` or `(**{...})`."""
    start = source.position
    source.at += 1
    first = yield from source.run(_STARS)
    source.seek(start)
    return first == "{"


def _is_foreign(key: str, call: OpenCall) -> bool:
    return bool(call.schema.keys) and key not in call.schema.keys


def _read_member(reader: ValueReader, call: OpenCall, key: str) -> Reading[None]:
    yield from reader.value(call.open_value(key), call.write, call.schema.keys)
    call.close_value()


class ObjectReader:
    """Reads one call object. `begin` gets the name; `strict` admits only the keys of a call."""

    def __init__(
        self,
        source: Source,
        dialect: Dialect,
        shape: CallObject,
        begin: Callable[[str], OpenCall],
        *,
        strict: bool,
    ) -> None:
        self._source = source
        self._dialect = dialect
        self._shape = shape
        self._begin = begin
        self._strict = strict
        self._notes: set[str] = set()
        self._reader = ValueReader(source, dialect, self._note)
        self._call: OpenCall | None = None
        self._early: list[tuple[str, int]] = []
        self._strays: list[tuple[str, int]] = []

    @property
    def has_unnamed_values(self) -> bool:
        """Whether arguments have begun before the tool's name."""
        return self._call is None and bool(self._early)

    def read(self) -> Reading[None]:
        own_keys = tuple(member.key for member in self._shape.members if member.key)
        yield from self._reader.members(self._member, own_keys + _NAME_KEYS + ARGUMENT_KEYS)
        call = self._call
        if call is None:
            raise Unreadable
        end = self._source.position
        kinds = [member.value for member in self._shape.members]
        named_last = Kind.NAME in kinds[kinds.index(Kind.ARGUMENTS) :]
        if self._early and not named_last:
            call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._early:
            self._source.seek(position)
            self._reader = ValueReader(self._source, self._dialect, self._note)
            yield from self._member(key)
        if self._strays and not call.has_arguments:
            yield from self._adopt_strays(call)
        elif self._strays:
            ignored = ", ".join(key for key, _ in self._strays[:8])
            call.note(
                RepairKind.ARGUMENT_ENVELOPE, f"keys beside the arguments were left out: {ignored}"
            )
        self._source.seek(end)
        if not call.has_arguments:
            if not call.may_end_early and not self._source.slice(end - 1, end) == "}":
                raise Unreadable
            call.note(RepairKind.ZERO_ARGUMENTS, "the call had only a name")
        for kind in sorted(self._notes):
            call.note(kind)
        call.has_arguments = True

    def _note(self, kind: str) -> None:
        self._notes.add(kind)

    def _member(self, key: str) -> Reading[None]:
        source, call, shape = self._source, self._call, self._shape
        first = yield from source.run(SPACE)
        holds_arguments = key == shape.key_of(Kind.ARGUMENTS) or key in ARGUMENT_KEYS
        idle = key in _IDLE_KEYS or any(key == member.key for member in shape.members)
        if call is None:
            if shape.key_of(Kind.NAME) is None and first == "{" and not holds_arguments:
                self._call = self._begin(key)
                yield from read_arguments(source, self._dialect, self._call)
            elif key == "function" and first == "{":
                self._note(RepairKind.ARGUMENT_ENVELOPE)
                yield from self._reader.members(self._member)
            elif key == shape.key_of(Kind.NAME) or key in _NAME_KEYS:
                self._call = self._begin((yield from self._reader.string()))
            elif self._strict and not holds_arguments and not idle:
                raise Unreadable
            else:
                if holds_arguments or not idle:
                    self._early.append((key, source.position))
                yield from self._reader.skip()
        elif holds_arguments and not call.given and self._is_list(key, first, call):
            if key != shape.key_of(Kind.ARGUMENTS):
                call.note(RepairKind.ARGUMENT_ENVELOPE)
            yield from read_arguments(source, self._dialect, call)
        elif key in call.missing and not self._strict and not (idle and call.has_arguments):
            call.note(RepairKind.ARGUMENT_ENVELOPE)
            had_list = call.has_arguments
            yield from _read_member(self._reader, call, key)
            call.has_arguments = had_list or not idle
        elif key in _NAME_KEYS or shape.key_of(Kind.NAME) is None:
            raise Unreadable  # a second call in the same object
        elif idle and not holds_arguments:
            yield from self._reader.skip()
        elif self._strict:
            raise Unreadable
        else:
            self._strays.append((key, source.position))
            yield from self._reader.skip()

    def _is_list(self, key: str, first: str, call: OpenCall) -> bool:
        """Whether `key` holds the argument list, and is not a parameter of the same name."""
        return key == self._shape.key_of(Kind.ARGUMENTS) or first == "{" or key not in call.missing

    def _adopt_strays(self, call: OpenCall) -> Reading[None]:
        """With no argument list, the other keys are the arguments, or one of them holds those."""
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._strays:
            self._source.seek(position)
            if len(self._strays) == 1 and (yield from self._source.peek()) == "{":
                yield from read_arguments(self._source, self._dialect, call)
            else:
                reader = ValueReader(self._source, self._dialect, call.note)
                yield from _read_member(reader, call, key)
