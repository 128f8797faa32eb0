"""A call's arguments where they come in one piece: as an object, a Python list, or source code."""

import re

from proxy.core.events import RepairKind
from proxy.formats.automaton import State
from proxy.parsing.block.calls import ARGUMENT_KEYS, OpenCall
from proxy.parsing.block.names import NAME
from proxy.parsing.parts import Part
from proxy.parsing.source import SPACE, Markers, Reading, Source, Unreadable, complete
from proxy.parsing.values.reader import Dialect, ValueReader
from proxy.parsing.values.strings import QUOTES, escape, has_odd_quotes

_MAX_WRAPPING = 3
"""How many wrappers, such as `{"arguments": {...}}` or a string of JSON, are taken off a list."""
_STARS = re.compile(r"[*\s]*")
_PUNCTUATION = re.compile(r"[\s}\]),;]*")
_LONGEST_ENDING = 40
"""How far the quote of a last string may stand from the end of its call."""
_ANYTHING = re.compile(r"(?s).*")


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
    quote = source.slice(max(end - _LONGEST_ENDING, 0), end).rstrip("}]) \r\n\t")[-1:]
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
