"""An answer that must be JSON for a schema, checked value by value while it arrives."""

import json
import sys
from dataclasses import replace

from proxy.core.events import Event, Text
from proxy.core.schema import ANY, Schema, Violation
from proxy.parsing.scanner import Scanner
from proxy.parsing.source import SPACE, Reading, Source, Unreadable
from proxy.parsing.values import Dialect, ValueReader

Path = tuple[str | int, ...]

_STRUCTURE = {
    "object": {"type", "properties", "required", "additionalProperties"},
    "array": {"type", "items"},
    "string": {"type"},
}
"""For each type, the keywords that give only structure. Any other is a rule on the value."""


class AnswerReader:
    """Owns the part of a JSON answer that may still have to be taken back.

    It reads the scanner's text. An object, array or string that has no rule beyond its structure
    goes to the client as it grows. Any other value waits until it is whole and valid. Positions are
    the scanner's, except that `_settled` and `_between_members` count from `_start`.

    `_settled` only grows within one answer, and is `sys.maxsize` once nothing can be taken back.
    `filter` sends text up to it, and keeps the rest in `_waiting`. It runs on the thread that feeds
    its scanner: the event loop for the turn's reader, and the engine thread for the guide's.
    """

    def __init__(self, scanner: Scanner, schema: Schema, *, streams: bool = True) -> None:
        """Unless it `streams`, the whole answer waits."""
        self._scanner = scanner
        self._schema = schema
        self._streams = streams
        self.broken: Violation | None = None
        """The first rule that the answer breaks. Reading ends there."""
        self._settled = 0
        """How much of the answer will not be taken back."""
        self._waiting = ""
        self._sent: int | None = None
        """How much of the answer has been passed on, without the whitespace before it."""
        self._begin()

    @property
    def safe_position(self) -> int:
        """The text from here on has not been passed on."""
        return self._start + self._settled

    @property
    def place(self) -> tuple[Path, Schema]:
        """The value that would be written again from `safe_position`."""
        return self._held_object or self._present_value

    @property
    def can_go_back(self) -> bool:
        """False once the answer is whole and valid, or has been given up on."""
        return self._settled < sys.maxsize

    @property
    def has_begun(self) -> bool:
        """Whether the present message is JSON, as opposed to nothing yet, or a marker."""
        first = self._source.slice(0, 1)
        return bool(first) and (self._scanner.spoken or first in '{["')

    @property
    def in_value(self) -> bool:
        """Whether refusing a token here could change a value, and not only a key."""
        source = self._source
        if self._between_members is not None:
            return self._has_members and "," not in source.slice(self._between_members, source.size)
        return self.has_begun and not self._done

    def advance(self) -> None:
        """Read what the scanner has gained."""
        scanner, source = self._scanner, self._source
        if self._scanner.answer_start != self._start:
            self._begin()
            source = self._source
        if not self._scanner.thinking:
            new = scanner.text(self._start + source.size)
            if source.size or new[:1].strip():
                source.push(new)
                source.ended = scanner.finish_reason
                next(self._reading, None)

    def filter(self, events: list[Event]) -> list[Event]:
        """The events, with only as much of the answer's text as is settled."""
        self._waiting += "".join(event.text for event in events if isinstance(event, Text))
        passed: list[Event] = [event for event in events if not isinstance(event, Text)]
        if self._sent is None and self._waiting.strip():
            self._sent = len(self._waiting.lstrip()) - len(self._waiting)
        count = self._settled - (self._sent or 0)
        if self._scanner.finish_reason:
            count = sys.maxsize
        text, self._waiting = self._waiting[:count], self._waiting[count:]
        if self._sent is not None:
            self._sent += len(text)
        return [*passed, Text(text)] if text else passed

    def settle_all(self) -> None:
        """Make all that has been read so far final, so that it is not taken back again."""
        if self.has_begun:
            self._settled = max(self._settled, self._source.size)

    def give_up(self) -> None:
        """Let the answer go to the client as it is."""
        self.broken, self._settled = None, sys.maxsize
        self._reading.close()

    def _begin(self) -> None:
        """Start over at the scanner's `answer_start`, which moves on behind reasoning or a header."""
        self.broken = None
        self._present_value: tuple[Path, Schema] = ((), self._schema)
        self._held_object: tuple[Path, Schema] | None = None
        """An object with a key that may be misspelt. Nothing more is settled until it ends."""
        self._start = self._scanner.answer_start
        self._source = Source()
        self._reader = ValueReader(self._source, Dialect(), lambda _: None, whole=True)
        self._settled = 0
        self._between_members: int | None = None
        """Between two members of an object: where the first of them ended."""
        self._has_members = False
        """Whether that object has a member yet, as opposed to only its opening brace."""
        self._done = False
        self._reading = self._read()

    def _read(self) -> Reading[None]:
        source = self._source
        try:
            yield from self._value(self._schema, (), streams=self._streams)
            self._check(self._schema, (), 0)
        except Unreadable:
            if not self.broken and source.ended != "length":
                self.broken = Violation(self.place[0], "", "it is not well-formed JSON")
        else:
            self._done, self._settled = True, sys.maxsize

    def _value(self, schema: Schema, path: Path, *, streams: bool = True) -> Reading[None]:
        source, reader = self._source, self._reader
        self._between_members = None
        self._present_value = (path, schema)
        first = yield from source.run(SPACE)
        start = source.position
        self._settle(start)
        kind = {"{": "object", "[": "array", '"': "string"}.get(first, "")
        options = schema.of_type(kind) if kind else []
        if not streams or len(options) != 1 or not options[0].keys() <= _STRUCTURE[kind]:
            yield from reader.skip()
            self._check(schema, path, start)
        elif kind == "object":
            yield from self._object(schema, path)
        elif kind == "array":
            yield from reader.items(lambda index: self._value(schema.item(index), (*path, index)))
        else:
            # The last character waits, since it may be a quote that was meant to be inside.
            yield from reader.value(ANY, lambda _: self._settle(source.position - 1))

    def _object(self, schema: Schema, path: Path) -> Reading[None]:
        """An undeclared key before a required one may be its misspelling, so the rest waits."""
        source, outer = self._source, self._held_object
        missing = set(schema.ever_required)

        def member(key: str) -> Reading[None]:
            missing.discard(key)
            if missing and schema.keys and key not in schema.keys and not self._held_object:
                assert self._between_members is not None
                self._settle(self._between_members + (not self._has_members))
                self._held_object = (path, schema)
            yield from self._value(schema.member(key), (*path, key))
            self._between_members, self._has_members = source.position, True

        self._between_members, self._has_members = source.position, False
        yield from self._reader.members(member)
        self._between_members, self._held_object = None, outer

    def _settle(self, position: int) -> None:
        if not self._held_object:
            self._settled = max(self._settled, position)

    def _check(self, schema: Schema, path: Path, start: int) -> None:
        """Validate the value from `start` to the cursor. A broken rule ends the reading."""
        try:
            value = json.loads(self._source.slice(start, self._source.position), strict=False)
        except ValueError:
            raise Unreadable from None
        if (found := schema.violations(value)) and self._source.ended != "length":
            self.broken = replace(found[0], path=(*path, *found[0].path))
            raise Unreadable
