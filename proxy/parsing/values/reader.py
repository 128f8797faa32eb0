"""JSON, Python literals and custom-quoted literals, rewritten as valid JSON while they arrive.

Writing JSON text rather than Python values keeps each number's spelling, and lets the same code
serve whole calls and streamed ones.

`ValueReader` and `Coercer` call each other: a string may have to become an array of the declared
type, and that array may hold strings which need converting in turn.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from proxy.core.events import RepairKind
from proxy.core.schema import ANY, Schema, type_of
from proxy.parsing.source import (
    SPACE,
    Markers,
    Part,
    Reading,
    Sink,
    Source,
    Unreadable,
    complete,
    markers,
)
from proxy.parsing.values.members import MemberWriter
from proxy.parsing.values.scalars import (
    CONSTANTS,
    LONGEST_NUMBER,
    NUMBER,
    QUOTES,
    as_json_scalar,
    escape,
    has_piece_of,
    loose_number,
    read_delimited,
    read_escaped,
    read_raw,
)

MAX_DEPTH = 64
"""How deeply values may nest. Each level adds generators, which count against Python's stack."""

_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^\n:=,{}()\[\]"'<`]*""")
_KEY_WITH_COLONS = re.compile(r"""[^\n=,{}()\[\]"'<`]*""")
_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_CLOSING = re.compile(r"[}\])]*")
_NO_MARKERS = markers()
_NO_ITEMS = markers(["()"])
_END_OF_KEY = markers(['":', "':"])
Note = Callable[[str], None]
"""Reports a repair by its kind."""


@dataclass(frozen=True)
class Dialect:
    """How a format spells values. The default is JSON."""

    python: bool = False
    quote: str = ""
    """The format's own string delimiter, as in `{city:<escape>Leith<escape>}`, if it has one."""
    closers: Markers = _NO_MARKERS
    """The markers before which a lost bracket is supplied."""
    encodes_arguments: bool = False
    """Whether it is usual for a call's arguments to be a string that holds their JSON."""


def _ignore(_text: str) -> None:
    """The sink for text that is only passed over."""


class ValueReader:
    """Reads literals at the cursor, and reports the repairs that they need to `note`.

    It keeps only what it needs to judge a missing bracket or comma: `_depth` counts the open
    brackets, and `_last_was_string` describes the value that was just read. After `Unreadable`
    both are stale.
    """

    def __init__(
        self,
        source: Source,
        dialect: Dialect,
        note: Note,
        *,
        whole: bool = False,
        depth: int = 0,
        parts: list[Part] | None = None,
    ) -> None:
        """With `whole`, the source is one value, and no lost bracket is supplied at its end.

        Each key and value that is read is added to `parts`.
        """
        self._parts = [] if parts is None else parts
        self._source = source
        self._dialect = dialect
        self._note = note
        self._whole = whole
        self._quote = markers([dialect.quote])
        self._depth = depth
        self._last_was_string = False

    def value(self, schema: Schema, sink: Sink, siblings: tuple[str, ...] = ()) -> Reading[None]:
        """Write the value at the cursor to `sink` as JSON.

        `siblings` are the declared keys of the object around it. A custom-quoted string that has
        lost its closing quote ends before one of them.
        """
        first = yield from self._source.run(SPACE)
        delimited = bool(self._dialect.quote and (yield from self._source.match(self._quote)))
        part = Part("literal", self._source.position, schema=schema)
        if first not in _BRACKETS:
            part.quote = len(self._dialect.quote) if delimited else first in QUOTES
            self._parts.append(part)
        if self._dialect.quote and first in QUOTES and (yield from self._ends_in_delimiter(first)):
            self._source.at += 1
            sink(self._coerced((yield from self._unopened_string()), schema))
        elif delimited or first in QUOTES:
            if schema.allows("string") and not schema.enum_strings:
                sink('"')
                yield from self._string(sink, siblings, delimited=delimited)
                sink('"')
            else:
                # Its type or its letter case may change, so it is not streamed.
                parts: list[str] = []
                yield from self._string(parts.append, siblings, delimited=delimited)
                sink(self._coerced(json.loads(f'"{"".join(parts)}"'), schema))
        elif first == "{" and not (yield from self._is_set(schema)):
            yield from self._object(schema, sink)
        elif first in _BRACKETS:
            yield from self._array(schema, sink)
        else:
            sink((yield from self._scalar(schema)))
        part.end = self._source.position
        self._last_was_string = delimited or first in QUOTES

    def skip(self) -> Reading[None]:
        yield from self.value(ANY, _ignore)

    def string(self) -> Reading[str]:
        """The decoded text of the value at the cursor, which must be a string."""
        parts: list[str] = []
        count = len(self._parts)
        yield from self.value(ANY, parts.append)
        del self._parts[count:]  # It is a key, a name or a wrapper, and no value.
        if parts[0] != '"':
            raise Unreadable
        text: str = json.loads("".join(parts))
        return text

    def members(
        self,
        each: Callable[[str], Reading[None]],
        declared: tuple[str, ...] = (),
        required: frozenset[str] = frozenset(),
    ) -> Reading[None]:
        """Read the object at the cursor. `each` gets every key and reads its value."""
        closer = self._open_bracket()
        first = True
        while (yield from self._has_more(closer, first=first)):
            start = self._source.position
            key = yield from self._key(declared)
            self._parts.append(Part("key", start, self._source.position, required=key in required))
            yield from each(key)
            first = False

    def items(self, each: Callable[[int], Reading[None]]) -> Reading[None]:
        """Read the array at the cursor. `each` gets every index and reads that item."""
        closer = self._open_bracket()
        count = 0
        while (yield from self._has_more(closer, first=not count)):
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
            self._note_python_spelling()
        return is_set

    def _object(self, schema: Schema, sink: Sink) -> Reading[None]:
        writer = MemberWriter(schema, sink, self._note)

        def member(key: str) -> Reading[None]:
            writer.open(key)
            yield from self.value(schema.member(key), writer.write, schema.keys)
            writer.close()

        sink("{")
        yield from self.members(member, schema.keys, schema.ever_required)
        sink("}")

    def _array(self, schema: Schema, sink: Sink) -> Reading[None]:
        def item(index: int) -> Reading[None]:
            if index:
                sink(", ")
            return self.value(schema.item(index), sink)

        sink("[")
        yield from self.items(item)
        sink("]")

    def _open_bracket(self) -> str:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Unreadable
        self._parts.append(Part("bracket", self._source.position, self._source.position + 1))
        self._source.at += 1
        return _BRACKETS[self._source.text[self._source.at - 1]]

    def _has_more(self, closer: str, *, first: bool) -> Reading[bool]:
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
                self._note_python_spelling()
        elif comma and character == "{" and closer == "}" and not self._whole:
            source.seek(start)  # the next object of a list: this one lost its brace
            self._note_malformed()
        elif first or comma:
            return True
        elif character and character in "}])":
            # An outer bracket closes this one too, and is left for its owner.
            if self._whole or (self._depth == 1 and character != "]"):
                raise Unreadable
            if self._last_was_string and (yield from self._text_follows_brackets()):
                raise Unreadable  # the quote and the bracket stood inside the string
            self._note_malformed()
        elif (not character and source.ended == "stop" and not self._whole) or (
            yield from source.match(self._dialect.closers)
        ):
            self._note_malformed()
        elif character == '"' and closer == "}" and self._comma_was_lost(start):
            self._note_malformed()
            return True
        else:
            raise Unreadable
        self._depth -= 1
        self._last_was_string = False
        return False

    def _text_follows_brackets(self) -> Reading[bool]:
        """Whether the closing brackets at the cursor are followed by what cannot follow a value."""
        source, start = self._source, self._source.position
        following = yield from source.run(_CLOSING)
        source.seek(start)
        return following.strip() not in ("", ",", "<", "[", "`", ";")

    def _comma_was_lost(self, start: int) -> bool:
        """Whether the quote at the cursor can only begin the next key.

        In `"say "hi""` it is an unescaped quote inside the string, so after a string only a line
        break shows that a comma was lost.
        """
        return not self._last_was_string or "\n" in self._source.slice(start, self._source.position)

    def _key(self, declared: tuple[str, ...]) -> Reading[str]:
        source = self._source
        if (yield from source.peek()) in QUOTES or (yield from source.match(self._quote)):
            key = yield from self._quoted_key(declared)
        else:
            key = (yield from self._bare_key(declared)).rstrip()
            if not key:
                raise Unreadable
            if key in declared and (yield from source.match(_END_OF_KEY)):
                source.at += 1  # the key lost only its opening quote
            if not self._dialect.quote:
                self._note_python_spelling()
        separator = yield from source.run(SPACE)
        if separator not in (":", "="):
            raise Unreadable
        if separator == "=":
            self._note_python_spelling()
        source.at += 1
        return key

    def _quoted_key(self, declared: tuple[str, ...]) -> Reading[str]:
        """A key in quotes. If that fails, as in `{"city: "Leith"}`, a declared key ends at its colon."""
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
        self._note_malformed()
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
            yield from read_delimited(
                source, sink, self._note_malformed, dialect.quote, siblings, closers
            )
            return
        if dialect.quote or source.text[source.at] == "'":
            self._note_python_spelling()
        note_repair = self._note_python_spelling
        if (yield from read_escaped(source, sink, note_repair, python=dialect.python)):
            self._note(RepairKind.DOUBTFUL_VALUE)

    def _scalar(self, schema: Schema) -> Reading[str]:
        """JSON for a value that begins with neither a quote nor a bracket."""
        source = self._source
        start = source.position
        word = yield from source.take(_WORD)
        if not (yield from source.peek()) and not self._whole and word not in CONSTANTS:
            raise Unreadable  # a number that ends with the text may have been cut
        if self._dialect.python and word in ("r", "R") and (yield from source.peek()) in QUOTES:
            return self._coerced((yield from read_raw(source)), schema)
        if self._dialect.python and word == "set" and (yield from source.match(_NO_ITEMS)):
            source.skip("()")
            return "[]"
        text = CONSTANTS.get(word) or loose_number(word)
        if not text and (text := as_json_scalar(word, schema)):
            self._note(RepairKind.WRONG_TYPE)
        # With custom quotes, `12 High Street` is a string that lost its quotes, and not 12.
        if self._dialect.quote and (not text or (yield from source.run(SPACE)) not in ",}]"):
            if not text or not (yield from source.match(self._dialect.closers)):
                source.seek(start)
                return self._unquoted((yield from self._unopened_string()), schema)
        return self._typed_scalar(word, text, schema)

    def _typed_scalar(self, word: str, literal: str, schema: Schema) -> str:
        """JSON for an unquoted `word`. `literal` is its JSON as a number or constant, if it is one.

        Where the schema wants a string, a postcode such as `01234` becomes one as it was written.
        """
        wants_string = "string" in schema.types and not {"number", "integer"} & schema.types
        if wants_string and (word.isdecimal() or (literal and literal != "null")):
            if not (word in CONSTANTS and "boolean" in schema.types):
                self._note(RepairKind.WRONG_TYPE)
                return f'"{word}"'
        if not literal:
            raise Unreadable
        if literal != word and not self._dialect.quote:
            self._note_python_spelling()
        return literal

    def _ends_in_delimiter(self, opener: str) -> Reading[bool]:
        """Whether a string that a plain quote opens is closed by the format's own."""
        source, start = self._source, self._source.position
        source.at += 1
        closer = yield from source.find(markers([opener, self._dialect.quote]))
        source.seek(start)
        return closer == self._dialect.quote

    def _unopened_string(self) -> Reading[str]:
        """A custom-quoted string that lost its opening quote, or both quotes."""
        source, quote = self._source, self._dialect.quote
        start = source.position
        if source.can_replay and (
            yield from source.find(markers([quote], self._dialect.closers.texts))
        ):
            text = source.slice(start, source.position)
            if (yield from source.match(self._quote)) and not text.endswith((":", "[", ",")):
                if has_piece_of(quote, text[: len(quote)]):
                    raise Unreadable("it is unclear where a string begins")
                source.skip(quote)
                self._note_malformed()
                return text
        source.seek(start)
        text = yield from source.take(_BARE_KEY)
        if text.endswith("\r") and (yield from source.back_out_of_crlf()):
            text = text[:-1]
        if not text.strip() or not (yield from source.peek()):
            raise Unreadable
        self._note_malformed()
        return text

    def _coerced(self, text: str, schema: Schema) -> str:
        return Coercer(self._note, self._depth).from_string(text, schema)

    def _unquoted(self, text: str, schema: Schema) -> str:
        value = self._coerced(text, schema)
        if value.startswith('"') and not schema.allows("string") and text not in CONSTANTS:
            self._note(RepairKind.NOT_A_LITERAL)
        return value

    def _note_python_spelling(self) -> None:
        """Report a spelling such as `True` or a trailing comma, unless the dialect is Python."""
        if not self._dialect.python:
            self._note_malformed()

    def _note_malformed(self) -> None:
        self._note(RepairKind.CUSTOM_QUOTING if self._dialect.quote else RepairKind.MALFORMED_JSON)


@dataclass(frozen=True)
class Coercer:
    """Gives a whole text the type that its schema declares, such as 3 for "3" and an integer.

    A value changes its type only where the schema leaves one reading. Results are JSON text, and
    each conversion is reported to `note`.
    """

    note: Note
    depth: int = 0
    """How many brackets deep the text stands in a call's arguments."""

    def from_string(self, text: str, schema: Schema) -> str:
        """For text that was written as a string. It stays one unless the schema forbids that."""
        if not schema.allows("string") and (typed := self._literal(text, schema, self.note)):
            self.note(RepairKind.WRONG_TYPE)
            return typed
        return self._string(text, schema)

    def from_untyped(self, text: str, schema: Schema) -> str:
        """For raw text between tags, which takes its type from the schema.

        Where a string and another type are both allowed, only an exact literal gets the other
        type: `3` is then a number, while ` 3` and `03` stay strings.
        """
        if not schema.allows("string"):
            return self.from_json(text, schema)
        if schema.types != {"string"} and text == text.strip():
            repairs: list[str] = []
            typed = self._literal(text, schema, repairs.append)
            # A key that the schema forbids has no options, and so no type to check against.
            if typed and not repairs:
                if not (schema.options and schema.violations(json.loads(typed))):
                    return typed
        return self._string(text, schema)

    def from_json(self, text: str, schema: Schema) -> str:
        """For raw text that should be a literal. Text that is not one stays a string."""
        typed = self._literal(text, schema, self.note)
        if typed is None and text.lstrip().startswith('"'):
            try:
                return self.from_string(json.loads(text, strict=False), schema)
            except ValueError:
                pass
        if typed is None and "string" not in schema.types:
            typed = self._literal(text, ANY, self.note)
        if typed is None and text.strip() and not schema.allows("string"):
            self.note(RepairKind.NOT_A_LITERAL)
        return typed or self._string(text, schema)

    def _literal(self, text: str, schema: Schema, note: Note) -> str | None:
        """`text` as JSON, if all of it is one literal of an allowed type other than a string.

        The repairs that this takes are reported only if it succeeds.
        """
        stripped = text.strip()
        if not stripped or stripped[0] in "\"'":
            return None
        repairs: list[str] = []
        if respelled := as_json_scalar(stripped, schema):
            stripped = respelled
            repairs.append(RepairKind.WRONG_TYPE)
        if stripped[0] in "{[(":
            literal = self._container(stripped, schema, repairs.append)
            if literal is None:
                return None
            kind = "object" if literal[0] == "{" else "array"
        elif stripped in CONSTANTS or (
            len(stripped) < LONGEST_NUMBER and NUMBER.fullmatch(stripped)
        ):
            literal = CONSTANTS.get(stripped, stripped)
            value = json.loads(literal)
            kind = "integer" if isinstance(value, float) and value.is_integer() else type_of(value)
        else:
            return None
        if not schema.allows(kind) and not (kind == "integer" and schema.allows("number")):
            return None
        for repair in repairs:
            note(repair)
        return literal

    def _container(self, text: str, schema: Schema, note: Note) -> str | None:
        """JSON for `text`, which begins with a bracket, if all of it is one object or array."""
        source = Source(text)
        parts: list[str] = []
        python = '"' not in text.partition("'")[0]  # no double quote comes before a single one
        reader = ValueReader(source, Dialect(python), note, whole=True, depth=self.depth)
        try:
            complete(reader.value(schema, parts.append))
        except Unreadable:
            return None
        # As in Python, `(1)` without a comma is no tuple.
        if source.position < source.size or (text[0] == "(" and "," not in text):
            return None
        return "".join(parts)

    def _string(self, text: str, schema: Schema) -> str:
        """An enum's member that differs only in letter case gets its declared spelling."""
        if (listed := schema.enum_strings) and text not in listed:
            alike = [member for member in listed if member.casefold() == text.casefold()]
            if len(alike) == 1:
                self.note(RepairKind.WRONG_CASE_VALUE)
                text = alike[0]
        return f'"{escape(text)}"'
