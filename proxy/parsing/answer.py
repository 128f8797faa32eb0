"""An answer that must be JSON for a schema, checked value by value while it arrives."""

import json
import sys
from dataclasses import replace

from proxy.core.events import Event, RepairKind, Text
from proxy.core.schema import TYPES, Schema, Violation
from proxy.parsing.source import SPACE, Part, Reading, Source, Unreadable
from proxy.parsing.text.scanner import Scanner
from proxy.parsing.values.reader import Dialect, ValueReader
from proxy.parsing.values.scalars import escape

_Path = tuple[str | int, ...]

_STRUCTURE = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items"},
    "string": {"type"},
}
"""For each type, the keywords that give only structure. Any other is a rule on the value."""
_FIRST_CHARACTERS = {"object": "{", "array": "[", "string": '"', "boolean": "tf", "null": "n"}
_LONGEST_INDENT = 40
_MAY_FOLLOW = ("", "<", "[", "`")
"""What may stand after the answer and show that it has ended: nothing, a marker or a fence."""


class AnswerReader:
    """Holds back the part of a JSON answer that may still have to be written again.

    It reads the scanner's text. An object, array or string that has no rule beyond its structure
    goes to the client as it grows. Any other value waits until it is whole and valid. Public
    positions are the scanner's, and the others count from `_start`.

    `_settled` only grows within one answer. `filter` sends text up to it, and keeps the rest in
    `_waiting`.
    """

    def __init__(self, scanner: Scanner, schema: Schema) -> None:
        self._scanner = scanner
        self._schema = schema
        self._beginnings = "".join(
            _FIRST_CHARACTERS.get(kind, "-0123456789") for kind in schema.types or TYPES
        )
        self.told: list[Violation] = []
        """The rules that earlier tries broke. To meet one with another number is to break it again."""
        self.is_held = False
        """While this is set, nothing more is settled."""
        self._waiting = ""
        self._sent: int | None = None
        """How much of the answer has been passed on, without the whitespace before it."""
        self._begin()

    def _begin(self) -> None:
        """Start over at the scanner's `answer_start`, which moves on behind reasoning or a header."""
        self.broken: Violation | None = None
        """The first rule that the answer breaks. Reading ends there."""
        self.place_for_key: int | None = None
        """If all that is broken is that an object lacks keys: the end of its last member."""
        self._start = self._scanner.answer_start
        self._source = Source()
        self._parts: list[Part] = []
        self._reader = ValueReader(
            self._source, Dialect(), self._on_repair, whole=True, parts=self._parts
        )
        self._settled = 0
        self._end: int | None = None
        self._path: _Path = ()
        self._open_objects_held = 0
        """How many of the open objects have a key that may be wrong. Nothing is settled meanwhile."""
        self._unescaped: set[int] = set()
        """Where a string has a raw line break or tab. That has one reading, and is sent escaped."""
        self._reading = self._read()

    @property
    def safe_position(self) -> int:
        """The text from here on has not been passed on."""
        return self._start + self._limit

    @property
    def is_whole(self) -> bool:
        return self._end is not None

    @property
    def is_prose(self) -> bool:
        """Whether the answer has begun with a character that no value of its type begins with."""
        return self._scanner.spoken and self._source.slice(0, 1) not in self._beginnings

    @property
    def in_value(self) -> bool:
        """Whether the text so far ends inside the JSON."""
        return self._scanner.spoken and not self.is_prose and not self.is_whole

    @property
    def overrun(self) -> bool:
        """Whether text has followed the whole answer. It is never passed on."""
        return self.is_whole and not self.is_held and bool(self._waiting.strip())

    @property
    def parts(self) -> list[Part]:
        start = self._start
        return [replace(p, start=start + p.start, end=start + p.end) for p in self._parts]

    def advance(self) -> None:
        """Read what the scanner has gained."""
        scanner = self._scanner
        if scanner.answer_start != self._start:
            self._begin()
        if not scanner.thinking:
            source = self._source
            new = scanner.text(self._start + source.size)
            if source.size or new[:1].strip():
                source.push(new)
                source.ended = scanner.finish_reason
                next(self._reading, None)

    def filter(self, events: list[Event]) -> list[Event]:
        """The events, with only as much of the JSON as is settled. Prose passes as it is."""
        if self.is_prose:
            return events
        self._waiting += "".join(event.text for event in events if isinstance(event, Text))
        passed: list[Event] = [event for event in events if not isinstance(event, Text)]
        if self._sent is None:
            if not self._waiting.strip():
                return passed
            self._sent = len(self._waiting.lstrip()) - len(self._waiting)
        is_cut = self._scanner.finish_reason and not self.is_whole
        count = sys.maxsize if is_cut else max(self._limit - self._sent, 0)
        text, self._waiting = self._waiting[:count], self._waiting[count:]
        start, self._sent = self._sent, self._sent + len(text)
        if self._unescaped:
            text = "".join(
                escape(each) if at in self._unescaped else each
                for at, each in enumerate(text, start)
            )
        return [*passed, Text(text)] if text else passed

    def settle(self, position: int) -> None:
        """Make the text before the scanner's `position` final, since the client may have it."""
        self._settled = max(self._settled, position - self._start)

    def give_up(self) -> None:
        """Let the answer go to the client as it is."""
        self.broken, self._settled = None, sys.maxsize
        self._reading.close()

    @property
    def _limit(self) -> int:
        return self._settled if self._end is None or self.is_held else self._end

    def _on_repair(self, kind: str) -> None:
        """The client gets the answer's own text, so what the reader would mend is a fault here."""
        source, at = self._source, self._source.position - 1
        in_string = self._parts and self._parts[-1].end == sys.maxsize
        if kind == RepairKind.MALFORMED_JSON:
            if not (in_string and at > self._parts[-1].start and source.slice(at, at + 1) < " "):
                raise Unreadable
            self._unescaped.add(at)

    def _read(self) -> Reading[None]:
        source = self._source
        try:
            yield from self._value(self._schema, ())
            end = source.position
            self._check(self._schema, (), 0)
            # `25 * 100` does not end after its number, nor `{"a": "b"}c"}` at its first brace.
            is_spaced = (yield from source.peek()).isspace() and source.slice(0, 1) in "{["
            if not is_spaced and (yield from source.run(SPACE)) not in _MAY_FOLLOW:
                raise Unreadable
            self._end = end
        except Unreadable:
            if not self.broken and source.ended != "length":
                self.broken = Violation(self._path, "", "it is not well-formed JSON")

    def _value(self, schema: Schema, path: _Path) -> Reading[None]:
        source, reader = self._source, self._reader
        self._path = path
        first = yield from source.run(SPACE)
        start = source.position
        # A space belongs to the next token, so a model that is to go on must not find it written.
        before = source.before(start, _LONGEST_INDENT)
        self._settle(start - len(before) + len(before.rstrip(" ")))
        kind = {"{": "object", "[": "array", '"': "string"}.get(first, "")
        options = schema.of_type(kind) if kind else []
        if len(options) != 1 or not options[0].keys() <= _STRUCTURE[kind]:
            yield from reader.value(schema, lambda _: None)
            self._check(schema, path, start)
        elif kind == "object":
            yield from self._object(schema, path, options[0].get("additionalProperties") is False)
        elif kind == "array":
            yield from reader.items(lambda index: self._value(schema.item(index), (*path, index)))
        else:
            # The last character waits, since it may be a quote that was meant to be inside.
            yield from reader.value(schema, lambda _: self._settle(source.position - 1))

    def _object(self, schema: Schema, path: _Path, is_closed: bool) -> Reading[None]:
        """An undeclared key before a required one may be its misspelling, so the rest waits."""
        start, held = self._source.position, self._open_objects_held
        missing = set(schema.ever_required)

        def member(key: str) -> Reading[None]:
            missing.discard(key)
            if key not in schema.keys and is_closed:
                self.broken = Violation(path, "additionalProperties", f"{key!r} is not allowed")
                raise Unreadable
            if key not in schema.keys and missing and schema.keys:
                self._open_objects_held = held + 1
            return self._value(schema.member(key), (*path, key))

        yield from self._reader.members(member, required=schema.ever_required)
        if missing or self._open_objects_held > held:
            self._check(schema, path, start)
        self._open_objects_held = held

    def _settle(self, position: int) -> None:
        if not self._open_objects_held and not self.is_held:
            self._settled = max(self._settled, position)

    def _check(self, schema: Schema, path: _Path, start: int) -> None:
        """Validate the value from `start` to the cursor. A broken rule ends the reading."""
        try:
            value = json.loads(self._source.slice(start, self._source.position), strict=False)
        except ValueError:
            raise Unreadable from None
        if self._source.ended == "length":
            return
        inside = (rule for rule in self.told if rule.path[: len(path)] == path)
        evaded = [r for r in inside if replace(r, path=r.path[len(path) :]).is_evaded_by(value)]
        # Of several rules, a missing key tells the model most.
        rules = sorted(schema.violations(value), key=lambda rule: rule.keyword != "required")
        found = (replace(rule, path=(*path, *rule.path)) for rule in rules)
        if broken := next(iter(evaded or found), None):
            self.broken = broken
            if not evaded and all(rule.keyword == "required" and not rule.path for rule in rules):
                members = self._source.slice(start, self._source.position - 1).rstrip()
                self.place_for_key = self._start + start + len(members)
            raise Unreadable
