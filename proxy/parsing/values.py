"""JSON, Python literals and custom-quoted literals, rewritten as valid JSON while they arrive.

Writing JSON text rather than Python values keeps each number's spelling, and lets the same code
serve whole calls and streamed ones.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import RepairKind
from proxy.core.schema import ANY, Schema, type_of
from proxy.parsing.members import MemberWriter
from proxy.parsing.scalars import CONSTANTS, NUMBER, as_json_scalar, loose_number
from proxy.parsing.source import (
    SPACE,
    Markers,
    Reading,
    Sink,
    Source,
    Unreadable,
    complete,
    markers,
)
from proxy.parsing.strings import escape, read_delimited, read_escaped, read_raw

MAX_DEPTH = 64
Note = Callable[[str], None]


_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^\n:=,{}()\[\]"'<`]*""")
_KEY_WITH_COLONS = re.compile(r"""[^\n=,{}()\[\]"'<`]*""")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CLOSING = re.compile(r"[}\])]*")
_QUOTES = ('"', "'")
_NO_MARKERS = markers()
_NO_ITEMS = markers(["()"])
_END_OF_KEY = markers(['":', "':"])


@dataclass(frozen=True)
class Dialect:
    """How values are spelled. `closers` are the markers before which a lost bracket is supplied."""

    python: bool = False
    quote: str = ""
    closers: Markers = _NO_MARKERS

    def member_head(self, key: str, *, first: bool) -> str:
        """The text up to the value of a parameter, as this dialect usually spells it."""
        if self.quote:
            return f"{',' * (not first)}{key}:"
        return ", " * (not first) + (f"{key}=" if self.python else f'"{escape(key)}":')


def _ignore(_text: str) -> None:
    """The sink for text that is only passed over."""


class ValueReader:
    def __init__(
        self, source: Source, dialect: Dialect, note: Note, *, whole: bool = False
    ) -> None:
        """With `whole`, the source is one value, and no lost bracket is supplied at its end."""
        self._source = source
        self._dialect = dialect
        self._note = note
        self._whole = whole
        self._quote = markers([dialect.quote])
        self._depth = 0
        self._last_was_string = False

    def value(self, schema: Schema, sink: Sink, siblings: tuple[str, ...] = ()) -> Reading[None]:
        first = yield from self._source.run(SPACE)
        delimited = bool(self._dialect.quote and (yield from self._source.match(self._quote)))
        if self._dialect.quote and first in _QUOTES and (yield from self._ends_in_delimiter(first)):
            self._source.at += 1
            sink(self._retyped((yield from self._unopened_string()), schema))
        elif delimited or first in _QUOTES:
            if schema.allows("string") and not schema.enum_strings:
                sink('"')
                yield from self._string(sink, siblings, delimited=delimited)
                sink('"')
            else:
                parts: list[str] = []
                yield from self._string(parts.append, siblings, delimited=delimited)
                sink(self._retyped(json.loads(f'"{"".join(parts)}"'), schema))
        elif first == "{" and not (yield from self._is_set(schema)):
            yield from self._object(schema, sink)
        elif first in _BRACKETS:
            yield from self._array(schema, sink)
        else:
            sink((yield from self._scalar(schema)))
        self._last_was_string = delimited or first in _QUOTES

    def skip(self) -> Reading[None]:
        yield from self.value(ANY, _ignore)

    def string(self) -> Reading[str]:
        parts: list[str] = []
        yield from self.value(ANY, parts.append)
        if parts[0] != '"':
            raise Unreadable
        text: str = json.loads("".join(parts))
        return text

    def members(
        self, each: Callable[[str], Reading[None]], declared: tuple[str, ...] = ()
    ) -> Reading[None]:
        """The brackets at the cursor. `each` gets every key and reads its value."""
        closer = self._open()
        first = True
        while (yield from self._more(closer, first=first)):
            yield from each((yield from self._key(declared)))
            first = False

    def items(self, each: Callable[[int], Reading[None]]) -> Reading[None]:
        """The brackets at the cursor. `each` gets every index and reads that item."""
        closer = self._open()
        count = 0
        while (yield from self._more(closer, first=not count)):
            yield from each(count)
            count += 1

    def _is_set(self, schema: Schema) -> Reading[bool]:
        """Whether the braces at the cursor hold items without keys, as a Python set does."""
        source, start = self._source, self._source.position
        if not schema.allows("array") or (schema.allows("object") and not self._dialect.python):
            return False
        source.at += 1
        first = yield from source.run(SPACE)
        is_set = first == "("
        if first not in _BRACKETS:
            try:
                yield from ValueReader(source, self._dialect, _ignore).skip()
                is_set = (yield from source.run(SPACE)) in (",", "}")
            except Unreadable:
                pass
        source.seek(start)
        if is_set:
            self._foreign()
        return is_set

    def _object(self, schema: Schema, sink: Sink) -> Reading[None]:
        writer = MemberWriter(schema, sink, self._note)

        def member(key: str) -> Reading[None]:
            writer.open(key)
            yield from self.value(schema.member(key), writer.write, schema.keys)
            writer.close()

        sink("{")
        yield from self.members(member, schema.keys)
        sink("}")

    def _array(self, schema: Schema, sink: Sink) -> Reading[None]:
        def item(index: int) -> Reading[None]:
            if index:
                sink(", ")
            return self.value(schema.item(index), sink)

        sink("[")
        yield from self.items(item)
        sink("]")

    def _open(self) -> str:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Unreadable
        self._source.at += 1
        return _BRACKETS[self._source.text[self._source.at - 1]]

    def _more(self, closer: str, *, first: bool) -> Reading[bool]:
        """Whether another member follows. If not, the bracket is passed or supplied."""
        source = self._source
        start = source.position
        character = yield from source.run(SPACE)
        comma = character == "," and not first
        if comma:
            source.at += 1
            character = yield from source.run(SPACE)
        if character == closer:
            source.at += 1
            if comma:
                self._foreign()
        elif comma and character == "{" and closer == "}" and not self._whole:
            source.seek(start)  # the next object of a list: this one lost its brace
            self._mended()
        elif first or comma:
            return True
        elif character and character in "}])":
            # An outer bracket closes this one too, and is left for its owner.
            if self._whole or (self._depth == 1 and character != "]"):
                raise Unreadable
            if self._last_was_string and (yield from self._text_follows_brackets()):
                raise Unreadable  # the quote and the bracket stood inside the string
            self._mended()
        elif (not character and source.ended == "stop" and not self._whole) or (
            yield from source.match(self._dialect.closers)
        ):
            self._mended()
        elif character == '"' and closer == "}" and self._visibly_apart(start):
            self._mended()
            return True
        else:
            raise Unreadable
        self._depth -= 1
        self._last_was_string = False
        return False

    def _text_follows_brackets(self) -> Reading[bool]:
        source, start = self._source, self._source.position
        following = yield from source.run(_CLOSING)
        source.seek(start)
        return following.strip() not in ("", ",", "<", "[", "`", ";")

    def _visibly_apart(self, start: int) -> bool:
        """Whether a lost comma is the only reading. After a string it may be an inner quote."""
        return not self._last_was_string or "\n" in self._source.slice(start, self._source.position)

    def _key(self, declared: tuple[str, ...]) -> Reading[str]:
        source = self._source
        if (yield from source.peek()) in _QUOTES or (yield from source.match(self._quote)):
            key = yield from self._quoted_key(declared)
        else:
            key = (yield from self._bare_key(declared)).rstrip()
            if not key:
                raise Unreadable
            if key in declared and (yield from source.match(_END_OF_KEY)):
                source.at += 1  # it lost its first quote
            if not self._dialect.quote:
                self._foreign()
        separator = yield from source.run(SPACE)
        if separator not in (":", "="):
            raise Unreadable
        if separator == "=":
            self._foreign()
        source.at += 1
        return key

    def _quoted_key(self, declared: tuple[str, ...]) -> Reading[str]:
        """A declared key that lost its second quote ends at its colon, if nothing else can be read."""
        source, start = self._source, self._source.position
        try:
            key = yield from self.string()
            if (yield from source.run(SPACE)) in (":", "="):
                return key
        except Unreadable:
            if source.ended == "length":
                raise
        end = source.position
        key, colon, _ = source.slice(start + 1, end).partition(":")
        if not colon or key not in declared:
            raise Unreadable
        source.seek(start + 1 + len(key))
        self._mended()
        return key

    def _bare_key(self, declared: tuple[str, ...]) -> Reading[str]:
        """Where keys have no quotes by design, one such as `og:title` may hold colons."""
        source, dialect, start = self._source, self._dialect, self._source.position
        key = yield from source.take(_BARE_KEY)
        ends_here = key.strip() in declared and not any(k.startswith(f"{key}:") for k in declared)
        if ends_here or not (dialect.python or dialect.quote) or (yield from source.peek()) != ":":
            return key
        run = key + (yield from source.take(_KEY_WITH_COLONS))
        head, _, rest = run.rpartition(":")
        if (yield from source.peek()) == "=":
            key = run if dialect.python else key
        elif dialect.quote:
            # In `at:12:30`, the second colon is more likely part of a value that lost its quotes.
            is_literal = rest.strip() in CONSTANTS or NUMBER.fullmatch(rest.strip())
            if not rest.strip() or (is_literal and not head.rpartition(":")[2].isdecimal()):
                key = head
        source.seek(start + len(key))
        return key

    def _string(self, sink: Sink, siblings: tuple[str, ...], *, delimited: bool) -> Reading[None]:
        source, dialect = self._source, self._dialect
        if delimited:
            closers = dialect.closers.texts
            return read_delimited(source, sink, self._mended, dialect.quote, siblings, closers)
        if dialect.quote or source.text[source.at] == "'":
            self._foreign()
        return read_escaped(source, sink, self._foreign, python=dialect.python)

    def _scalar(self, schema: Schema) -> Reading[str]:
        source = self._source
        start = source.position
        word = yield from source.take(_WORD)
        if not (yield from source.peek()) and not self._whole and word not in CONSTANTS:
            raise Unreadable  # a number that ends with the text may have been cut
        if self._dialect.python and word in ("r", "R") and (yield from source.peek()) in _QUOTES:
            return self._retyped((yield from read_raw(source)), schema)
        if self._dialect.python and word == "set" and (yield from source.match(_NO_ITEMS)):
            source.skip("()")
            return "[]"
        text = CONSTANTS.get(word) or loose_number(word)
        if not text and (text := as_json_scalar(word, schema)):
            self._note(RepairKind.WRONG_TYPE)
        if self._dialect.quote and (not text or (yield from source.run(SPACE)) not in ",}]"):
            if not text or not (yield from source.match(self._dialect.closers)):
                source.seek(start)
                return self._unquoted((yield from self._unopened_string()), schema)
        only_text = "string" in schema.types and not {"number", "integer"} & schema.types
        if only_text and (word.isdecimal() or (text and text != "null")):
            if not (word in CONSTANTS and "boolean" in schema.types):
                self._note(RepairKind.WRONG_TYPE)
                return f'"{word}"'
        if not text:
            raise Unreadable
        if text != word and not self._dialect.quote:
            self._foreign()
        return text

    def _ends_in_delimiter(self, opener: str) -> Reading[bool]:
        """Whether a string that a plain quote opens is closed by the format's own."""
        source, start = self._source, self._source.position
        source.at += 1
        closer = yield from source.find(markers([opener, self._dialect.quote]))
        source.seek(start)
        return closer == self._dialect.quote

    def _unopened_string(self) -> Reading[str]:
        """A custom-quoted string that lost its first quote, or both."""
        source, quote = self._source, self._dialect.quote
        start = source.position
        if source.can_replay and (
            yield from source.find(markers([quote], self._dialect.closers.texts))
        ):
            text = source.slice(start, source.position)
            if (yield from source.match(self._quote)) and not text.endswith((":", "[", ",")):
                source.skip(quote)
                self._mended()
                return text
        source.seek(start)
        text = yield from source.take(_BARE_KEY)
        if text.endswith("\r") and (yield from source.back_out_of_crlf()):
            text = text[:-1]
        if not text.strip() or not (yield from source.peek()):
            raise Unreadable
        self._mended()
        return text

    def _retyped(self, text: str, schema: Schema) -> str:
        return as_declared(text, schema, self._note, self._depth)

    def _unquoted(self, text: str, schema: Schema) -> str:
        value = self._retyped(text, schema)
        if value.startswith('"') and not schema.allows("string") and text not in CONSTANTS:
            self._note(RepairKind.NOT_A_LITERAL)
        return value

    def _foreign(self) -> None:
        """A spelling that is Python's own, and a slip anywhere else."""
        if not self._dialect.python:
            self._mended()

    def _mended(self) -> None:
        self._note(RepairKind.CUSTOM_QUOTING if self._dialect.quote else RepairKind.MALFORMED_JSON)


def _literal(text: str, schema: Schema, note: Note, depth: int) -> str | None:
    """`text` as JSON, if all of it is one literal of a type that the schema allows."""
    stripped = text.strip()
    if not stripped or stripped[0] in _QUOTES:
        return None
    notes: list[str] = []
    parts: list[str] = []
    if respelled := as_json_scalar(stripped, schema):
        stripped = respelled
        notes.append(RepairKind.WRONG_TYPE)
    if stripped[0] in _BRACKETS:
        source = Source(stripped)
        python = '"' not in stripped.partition("'")[0]
        reader = ValueReader(source, Dialect(python), notes.append, whole=True)
        reader._depth = depth
        try:
            complete(reader.value(schema, parts.append))
        except Unreadable:
            return None
        if source.position < source.size or (stripped[0] == "(" and "," not in stripped):
            return None
        kind = "object" if parts[0] == "{" else "array"
    elif stripped in CONSTANTS or (len(stripped) < 400 and NUMBER.fullmatch(stripped)):
        parts.append(CONSTANTS.get(stripped, stripped))
        value = json.loads(parts[0])
        kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
    else:
        return None
    if not schema.allows(kind) and not (kind == "integer" and schema.allows("number")):
        return None
    for repair in notes:
        note(repair)
    return "".join(parts)


def as_declared(text: str, schema: Schema, note: Note, depth: int = 0) -> str:
    """JSON for a string. It stays a string unless the schema forbids that and allows one reading."""
    if not schema.allows("string") and (typed := _literal(text, schema, note, depth)):
        note(RepairKind.WRONG_TYPE)
        return typed
    return _as_string(text, schema, note)


def _as_string(text: str, schema: Schema, note: Note) -> str:
    """An enum's member that differs only in letter case gets its declared spelling."""
    if (listed := schema.enum_strings) and text not in listed:
        alike = [member for member in listed if member.casefold() == text.casefold()]
        if len(alike) == 1:
            note(RepairKind.WRONG_CASE_VALUE)
            text = alike[0]
    return f'"{escape(text)}"'


def as_untyped(text: str, schema: Schema, note: Note) -> str:
    """JSON for raw text between tags, which takes its type from the schema."""
    if not schema.allows("string"):
        return as_json(text, schema, note)
    if schema.types != {"string"} and text == text.strip():
        slips: list[str] = []
        typed = _literal(text, schema, slips.append, 0)
        # A key that the schema forbids has no type to go by.
        if typed and not slips and not (schema.options and schema.violations(json.loads(typed))):
            return typed
    return _as_string(text, schema, note)


def as_json(text: str, schema: Schema, note: Note) -> str:
    """JSON for raw text that should be a literal. What is not one stays a string."""
    typed = _literal(text, schema, note, 0)
    if typed is None and text.lstrip().startswith('"'):
        try:
            return as_declared(json.loads(text, strict=False), schema, note)
        except ValueError:
            pass
    if typed is None and "string" not in schema.types:
        typed = _literal(text, ANY, note, 0)
    if typed is None and text.strip() and not schema.allows("string"):
        note(RepairKind.NOT_A_LITERAL)
    return typed or _as_string(text, schema, note)
