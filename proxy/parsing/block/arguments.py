"""Arguments that come in one piece: as an object, a Python list, source code, or in a call object."""

import re
from collections.abc import Callable

from proxy.core.events import RepairKind
from proxy.formats.automaton import State
from proxy.formats.rules import CallObject, Kind
from proxy.parsing.block.calls import ARGUMENT_KEYS, OpenCall
from proxy.parsing.block.names import NAME
from proxy.parsing.source import SPACE, Markers, Part, Reading, Source, Unreadable, complete
from proxy.parsing.values.reader import Dialect, ValueReader
from proxy.parsing.values.scalars import QUOTES, escape, has_odd_quotes

_MAX_WRAPPING = 3
"""How many wrappers, such as `{"arguments": {...}}` or a string of JSON, are taken off a list."""
_STARS = re.compile(r"[*\s]*")
_PUNCTUATION = re.compile(r"[\s}\]),;]*")
_LONGEST_ENDING = 40
"""How far the quote of a last string may stand from the end of its call."""
_ANYTHING = re.compile(r"(?s).*")
_NAME_KEYS = ("name", "tool_name", "tool", "function", "function_name")
_METADATA_KEYS = ("id", "type", "index", "tool_call_id", "call_id")
_KEYS_SHOWN = 8
"""How many of the keys that were left out a repair's detail lists."""


def read_arguments(
    source: Source, dialect: Dialect, call: OpenCall, depth: int = 0
) -> Reading[None]:
    """Read an argument list into `call`: an object, a string that holds one, or null.

    `depth` counts the wrappers that have been taken off.
    """
    parts = [] if depth else call.parts
    reader = ValueReader(source, dialect, call.note, parts=parts)
    call.in_arguments = True
    first = yield from source.run(SPACE)

    def member(key: str) -> Reading[None]:
        # A first key that the tool does not declare may be a wrapper, or the tool's name again.
        if depth < _MAX_WRAPPING and not call.given and _is_undeclared(key, call):
            start = source.position
            if key in ARGUMENT_KEYS[:2] and (yield from source.run(SPACE)) == "{":
                call.note(RepairKind.ARGUMENT_ENVELOPE)
                return (yield from read_arguments(source, dialect, call, depth + 1))
            if key == "name" and (yield from source.run(SPACE)) == '"':
                if (yield from reader.string()) == call.name:
                    return call.note(RepairKind.ARGUMENT_ENVELOPE)
                source.seek(start)
        yield from read_argument(reader, call, key)

    if depth > _MAX_WRAPPING:
        raise Unreadable
    if first == "(" and (yield from holds_object(source)):
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        source.at += 1
        yield from source.run(_STARS)
        yield from read_arguments(source, dialect, call, depth + 1)
        # With no declared key, the object may as well be the value of the first parameter.
        is_value = call.given and all(_is_undeclared(key, call) for key in call.given)
        if is_value or (yield from source.run(SPACE)) != ")":
            raise Unreadable
        source.at += 1
    elif first in ("{", "("):
        parts.append(whole := Part("list", source.position + 1))
        yield from reader.members(member, call.schema.keys, call.schema.ever_required)
        whole.end = source.position
    elif first in QUOTES:
        inner = Source((yield from reader.string()).strip())
        if not dialect.encodes_arguments:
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


def _is_undeclared(key: str, call: OpenCall) -> bool:
    """Whether the tool lists its parameters, and `key` is none of them."""
    return bool(call.schema.keys) and key not in call.schema.keys


def read_argument(reader: ValueReader, call: OpenCall, key: str) -> Reading[None]:
    yield from reader.value(call.open_value(key), call.write, call.schema.keys)
    call.close_value()


def check_list_end(source: Source, after: State) -> Reading[None]:
    """Just behind an argument list: raise `Unreadable` if its bracket was not its real end."""
    quoted = source.slice(source.position - 2, source.position - 1) in QUOTES
    if quoted and after.ends_call and (yield from source.peek()) in QUOTES:
        raise Unreadable  # the bracket stood between unescaped quotes inside a string
    if after.accepting and "," not in after.markers:
        end = source.position
        if (yield from source.run(SPACE)) == ",":
            source.at += 1
            if (yield from source.run(SPACE)) == '"':
                raise Unreadable  # another key follows, so the bracket closed too early
        source.seek(end)


def check_string_end(source: Source, structure: Markers) -> Reading[None]:
    r"""Just behind a call's last bracket: raise `Unreadable` if its last string seems to go on.

    One forgotten escape ends the string and the call early in `{"text": "a = {\"b\": \"c"}\nd"}`.
    So if no marker of the `structure` follows, the text up to the next one must not look like the
    rest of a string.
    """
    end = source.position
    quote = source.before(end, _LONGEST_ENDING).rstrip("}]) \r\n\t")[-1:]
    if quote not in QUOTES or not source.can_replay:
        return
    first = yield from source.run(_PUNCTUATION)
    if first not in "{" and not (yield from _call_or_marker_follows(source, end, structure)):
        start = source.position
        is_cut = not (yield from source.find(structure)) and source.ended == "length"
        rest = source.slice(start, source.position).rstrip()
        is_open = sum(map(rest.count, "}])")) > sum(map(rest.count, "{[("))
        is_open |= quote == '"' and has_odd_quotes(rest)
        ends_call = is_open and quote in rest and rest[-1] in "}])"
        if first == "\\" or ends_call or (is_cut and "\n" not in source.slice(end, start)):
            raise Unreadable("a quote inside a string is not escaped")
    source.seek(end)


def _call_or_marker_follows(source: Source, last_end: int, structure: Markers) -> Reading[bool]:
    start = source.position
    if (yield from source.match(structure)):
        return True
    is_separated = source.slice(last_end, start).rstrip().endswith((",", ";"))
    is_call = is_separated and (yield from source.take(NAME)) and (yield from source.peek()) == "("
    source.seek(start)
    return bool(is_call)


def read_code(source: Source, call: OpenCall, first: str) -> Reading[None]:
    """Source code up to the end of the turn, which becomes the tool's first parameter.

    If its `first` character is a brace, the model wrote the tool's arguments instead.
    """
    if first == "{":
        return (yield from read_arguments(source, Dialect(), call))
    call.open_value(next(iter(call.schema.keys), "code"))
    call.write('"')
    yield from source.run(_ANYTHING, lambda text: call.write(escape(text)))
    if source.ended == "length":
        raise Unreadable
    call.write('"')
    call.close_value()


class ObjectReader:
    """Reads a call that is written as one JSON object, such as `{"name": "now", "arguments": {}}`.

    Models rename, reorder and flatten its keys, so each key is judged by itself.

    `_call` is None until the name has come, and values cannot be typed without the tool's schema.
    So earlier members are skipped, listed in `_before_name` with their positions, and read again
    at the end. Later members that belong neither to a call nor to the tool wait in `_unknown`.
    """

    def __init__(
        self,
        source: Source,
        dialect: Dialect,
        shape: CallObject,
        begin: Callable[[str], OpenCall],
        *,
        strict: bool,
    ) -> None:
        """`begin` opens the call for a name. With `strict`, any key but a call's makes it data."""
        self._source = source
        self._dialect = dialect
        self._shape = shape
        self._begin = begin
        self._strict = strict
        self._repairs: set[str] = set()
        self._reader = ValueReader(source, dialect, self._note)
        self._call: OpenCall | None = None
        self._before_name: list[tuple[str, int]] = []
        self._unknown: list[tuple[str, int]] = []

    @property
    def has_unnamed_values(self) -> bool:
        """Whether arguments have begun before the tool's name."""
        return self._call is None and bool(self._before_name)

    def read(self) -> Reading[None]:
        source = self._source
        own_keys = tuple(member.key for member in self._shape.members if member.key)
        yield from self._reader.members(self._member, own_keys + _NAME_KEYS + ARGUMENT_KEYS)
        call, end = self._call, source.position
        if call is None:
            raise Unreadable
        if self._before_name:
            yield from self._reread_members_before_name(call)
        if self._unknown and not call.has_arguments:
            yield from self._read_unknown_as_arguments(call)
        elif self._unknown:
            ignored = ", ".join(key for key, _ in self._unknown[:_KEYS_SHOWN])
            detail = f"keys beside the arguments were left out: {ignored}"
            call.note(RepairKind.ARGUMENT_ENVELOPE, detail)
        source.seek(end)
        if not call.has_arguments:
            # Without its closing brace, the object may have been meant to go on.
            if not call.may_end_early and source.before(end) != "}":
                raise Unreadable
            call.note(RepairKind.ZERO_ARGUMENTS, "the call had only a name")
        for kind in sorted(self._repairs):
            call.note(kind)
        call.has_arguments = True

    def _reread_members_before_name(self, call: OpenCall) -> Reading[None]:
        kinds = [member.value for member in self._shape.members]
        if Kind.NAME not in kinds[kinds.index(Kind.ARGUMENTS) :]:  # this format has the name first
            call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._before_name:
            self._source.seek(position)
            self._reader = ValueReader(self._source, self._dialect, self._note)
            yield from self._member(key)

    def _note(self, kind: str) -> None:
        self._repairs.add(kind)

    def _member(self, key: str) -> Reading[None]:
        source, call, shape = self._source, self._call, self._shape
        first = yield from source.run(SPACE)
        holds_arguments = key == shape.key_of(Kind.ARGUMENTS) or key in ARGUMENT_KEYS
        is_metadata = key in _METADATA_KEYS or any(key == member.key for member in shape.members)
        if call is None:
            if shape.key_of(Kind.NAME) is None and first == "{" and not holds_arguments:
                self._call = self._begin(key)  # in this format, the name is the key
                yield from read_arguments(source, self._dialect, self._call)
            elif key == "function" and first == "{":
                self._note(RepairKind.ARGUMENT_ENVELOPE)  # OpenAI's shape, one level deeper
                yield from self._reader.members(self._member)
            elif key == shape.key_of(Kind.NAME) or key in _NAME_KEYS:
                self._call = self._begin((yield from self._reader.string()))
            elif self._strict and not holds_arguments and not is_metadata:
                raise Unreadable
            else:
                if holds_arguments or not is_metadata:
                    self._before_name.append((key, source.position))
                yield from self._reader.skip()
        elif holds_arguments and not call.given and self._is_list(key, first, call):
            if key != shape.key_of(Kind.ARGUMENTS):
                call.note(RepairKind.ARGUMENT_ENVELOPE)
            yield from read_arguments(source, self._dialect, call)
        elif key in call.missing and not self._strict and not (is_metadata and call.has_arguments):
            # A parameter stands beside the name. One called `id` or `type` may still be metadata,
            # so it does not show that the arguments have come.
            call.note(RepairKind.ARGUMENT_ENVELOPE)
            had_list = call.has_arguments
            yield from read_argument(self._reader, call, key)
            call.has_arguments = had_list or not is_metadata
        elif key in _NAME_KEYS or shape.key_of(Kind.NAME) is None:
            raise Unreadable  # a second call in the same object
        elif is_metadata and not holds_arguments:
            yield from self._reader.skip()
        elif self._strict:
            raise Unreadable
        else:
            self._unknown.append((key, source.position))
            yield from self._reader.skip()

    def _is_list(self, key: str, first: str, call: OpenCall) -> bool:
        """Whether `key` holds the argument list, and is not a parameter of the same name."""
        return key == self._shape.key_of(Kind.ARGUMENTS) or first == "{" or key not in call.missing

    def _read_unknown_as_arguments(self, call: OpenCall) -> Reading[None]:
        """With no argument list, the other keys are the arguments, or one of them holds those."""
        call.note(RepairKind.ARGUMENT_ENVELOPE)
        for key, position in self._unknown:
            self._source.seek(position)
            if len(self._unknown) == 1 and (yield from self._source.peek()) == "{":
                yield from read_arguments(self._source, self._dialect, call)
            else:
                reader = ValueReader(self._source, self._dialect, call.note)
                yield from read_argument(reader, call, key)
