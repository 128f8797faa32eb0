"""Raw text between tags, such as the value in `<parameter=text>a tern</parameter>`.

Nothing in it is escaped, and a file about tool calls may well hold `</parameter>`. So the text that
follows a closer decides whether it is one. If the next parameter or the end of the turn follows,
the value has ended. If prose follows, the tag was part of the value.
"""

import re
from dataclasses import dataclass
from enum import IntEnum

from proxy.core.events import RepairKind, ToolCall
from proxy.formats.automaton import END_OF_CALL, Automaton, Edge, State
from proxy.formats.rules import Kind, Placeholder, is_tag
from proxy.parsing.block.calls import OpenCall
from proxy.parsing.block.names import NAME, Toolbox, read_word, watched
from proxy.parsing.block.near_misses import (
    as_element,
    closing_tag,
    damaged_closer,
    longest_damaged,
    spellings,
    without_ending,
)
from proxy.parsing.source import SPACE, Part, Reading, Source, Unreadable, markers
from proxy.parsing.values.reader import Coercer
from proxy.parsing.values.scalars import escape

_REST_OF_TAG = re.compile(r"""["'>]*""")
_LEADING_TAG = re.compile(r"\s*<[^<>\n]*(?:>[\w-]+<)?")
_WORD = re.compile(r"[\w-]+")
_MAX_MARKERS_AHEAD = 12
_UNCLEAR_END = "it is unclear where a value ends"


class _Sequel(IntEnum):
    """What follows a tag, from the weakest sign that it ends the value to the strongest."""

    TEXT = 0
    CLOSERS_AND_TEXT = 1
    """More tags that fit the grammar, but text before the call has ended."""
    END_AND_TEXT = 2
    """The end of the call, and then text."""
    OTHER_KEY = 3
    """A parameter that is undeclared, or has its value already."""
    END = 4
    """The end of the turn, another call, or the key of a closing tag."""
    MISSING_KEY = 5
    """A declared parameter that has no value yet."""


@dataclass(frozen=True)
class _Fallback:
    """Where the value ends if no better place comes. The first of the highest rank is kept."""

    rank: tuple[bool, _Sequel]
    position: int

    @property
    def ends_call(self) -> bool:
        """Whether the value's own closer stands there, and the call ends behind it."""
        return self.rank[0]


class RawReader:
    """Finds the end of one raw value, and writes the value to its call.

    It remembers what markup the value has quoted so far, since a quoted opener explains a later
    closer, and `_fallback`, the best doubtful end. When streaming, the value's text so far is the
    `_sent` characters and then `_held`. Streaming stops at the first fallback, because the text
    behind it may not be the value's.
    """

    def __init__(
        self,
        source: Source,
        automaton: Automaton,
        edge: Edge,
        call: OpenCall,
        reasoning_closers: frozenset[str],
        opener: str,
    ) -> None:
        """A value never runs past one of `reasoning_closers`. `opener` is the marker before it."""
        assert isinstance(edge.leaf, Placeholder)
        self._source = source
        self._automaton = automaton
        self._slot = edge.leaf
        self._after = edge.target
        self._call = call
        self._reasoning_closers = reasoning_closers
        self._opening_quote = "" if any(map(is_tag, self._after.markers)) else opener
        """For a value that is quoted as CDATA is, the marker that opened it. Cleared once checked."""
        self._is_quoted = bool(self._opening_quote)
        self._open_quoted_arguments = 0
        self._has_quoted_argument = False
        self._has_quoted_call = False
        self._fallback: _Fallback | None = None
        self._endings = spellings(self._slot.after or "\n")
        """The ways to spell the framing after the value."""
        self._closers = [*self._after.markers, f"</{call.closable_keys[0]}>"]
        """The value's own closers, and the one that a model may make of its key."""
        self._hold_back = longest_damaged(self._closers)
        """How many of the last characters may still turn out to be framing or a damaged closer."""
        self._held = ""
        self._sent = 0

    def read(self, *, stream: bool, nested: bool) -> Reading[None]:
        """Write the value to the call. With `nested`, this format's values may also be elements."""
        source, slot = self._source, self._slot
        if slot.before:
            framing = yield from source.match(markers(spellings(slot.before)))
            source.skip(framing)
            if framing == slot.before and "\n" in framing:
                # This text frames with LF, so a CR before the last LF is the value's own.
                self._endings = self._endings[:1]
        start = source.position
        end = yield from self._find_end(stream=stream and self._stays_as_written)
        source.seek(end)
        closed = (yield from source.match(watched(self._after))) in self._after.markers
        text = source.slice(start, end)
        # Where the closer is lost, a line break before the next tag only separates the two.
        if slot.after or not closed:
            text = without_ending(text, self._endings)
        text = self._without_damaged_closer(text, closed=closed)
        self._call.parts.append(Part("raw", start, start + len(text), self._call.value_schema))
        self._write(text, nested=nested)

    def _without_damaged_closer(self, text: str, *, closed: bool) -> str:
        """Raises `Unreadable` if a tag in the text may as well be framing as part of the value."""
        if "<" not in text and ">" not in text:
            return text
        if not (self._has_quoted_call or self._has_quoted_argument or self._is_quoted):
            self._check_inner_closers(text, closed=closed)
        tag, is_like_closer = damaged_closer(text.rstrip(), self._closers)
        if closed:
            if tag == self._closers[-1]:
                self._call.note(RepairKind.DOUBTFUL_VALUE)
            return text
        if not tag:
            return text
        if not is_like_closer:
            raise Unreadable(_UNCLEAR_END)
        self._call.note(RepairKind.MISSING_INNER_TAG, f"{tag!r} stood for {self._closers[0]!r}")
        text = text.rstrip().removesuffix(tag)
        return without_ending(text, self._endings) if self._slot.after else text

    def _check_inner_closers(self, text: str, *, closed: bool) -> None:
        """A closer inside the value may be its real end, if a missing key or no other closer follows."""
        for closer in filter(is_tag, self._after.markers):
            for following in text.split(closer)[1:]:
                tag = _LEADING_TAG.match(following)
                if not closed or (tag and self._call.missing & set(_WORD.findall(tag[0]))):
                    raise Unreadable(_UNCLEAR_END)

    @property
    def _stays_as_written(self) -> bool:
        """Whether a long value is sure to be a string with this very text, and so can be streamed."""
        kind, schema = self._slot.kind, self._call.value_schema
        if kind is Kind.STRING_VALUE:
            is_string = schema.allows("string")
        else:
            is_string = kind is Kind.RAW_VALUE and schema.types - {"null"} == {"string"}
        return is_string and not schema.enum_strings

    def _write(self, text: str, *, nested: bool) -> None:
        call, kind, schema = self._call, self._slot.kind, self._call.value_schema
        if self._sent:
            call.write(escape(text[self._sent :]) + '"')
        elif kind is Kind.STRING_VALUE:
            call.write(Coercer(call.note).from_string(text, schema))
        elif kind is Kind.JSON_VALUE:
            call.write(Coercer(call.note).from_json(text, schema))
        elif nested and not text.strip() and not schema.allows("string"):
            # An element without children is an empty list or object.
            call.write(
                "[]" if schema.allows("array") else "{}" if schema.allows("object") else '""'
            )
        else:
            call.write_untyped(text)

    def _find_end(self, *, stream: bool) -> Reading[int]:
        """The position at which the value ends, found by judging each marker in it."""
        source = self._source
        wanted = watched(self._after, self._reasoning_closers | self._automaton.openers)
        sink = self._stream if stream else None
        while (
            marker := (yield from source.find(wanted, sink))
        ) and marker not in self._reasoning_closers:
            position = source.position
            marker = as_element(marker, self._after, self._call)
            if self._opening_quote and marker not in self._after.markers:
                if (yield from self._quote_closes()):
                    wanted = markers(self._after.markers, self._reasoning_closers)
                self._opening_quote = ""
                continue
            if (yield from self._ends_here(marker)):
                return position
            fallback = self._fallback
            settled = self._open_quoted_arguments and fallback and fallback.ends_call
            if fallback and (settled or not source.can_replay):
                return fallback.position
            source.seek(position + len(marker))
            if sink:
                sink(marker)
        fallback = self._fallback
        cut = not marker and source.ended == "length"
        if fallback is None or (cut and not fallback.ends_call):
            raise Unreadable
        return fallback.position

    def _quote_closes(self) -> Reading[bool]:
        """Whether the value's own closer is still to come, so that tags before it are text."""
        source, start = self._source, self._source.position
        found = yield from source.find(
            markers(self._after.markers, [self._opening_quote], self._reasoning_closers)
        )
        if not found and source.ended == "length":
            raise Unreadable
        source.seek(start)
        return found in self._after.markers

    def _ends_here(self, marker: str) -> Reading[bool]:
        """Whether the value certainly ends before `marker`. If it only may, that is a fallback."""
        if marker in self._after.markers:
            return (yield from self._ends_at_closer(marker))
        if marker in self._automaton.openers:
            self._has_quoted_call = True
            return False
        return (yield from self._ends_without_closer(marker))

    def _ends_at_closer(self, marker: str) -> Reading[bool]:
        """At the value's own kind of closer, which may instead close an argument that it quotes."""
        position = self._source.position
        sequel = yield from self._look_ahead(skip_strays=self._is_framed and is_tag(marker))
        own = not self._open_quoted_arguments
        self._open_quoted_arguments = max(0, self._open_quoted_arguments - 1)
        if sequel > _Sequel.END_AND_TEXT and own:
            return True
        if sequel is _Sequel.END_AND_TEXT and not self._call.value_schema.takes_any_text:
            return True  # a number, say, cannot go on through tags and text
        if sequel is _Sequel.MISSING_KEY and not self._has_quoted_call:
            return True
        self._offer_fallback(position, sequel, own=own)
        return False

    def _ends_without_closer(self, marker: str) -> Reading[bool]:
        """At a tag that fits only if the closer was lost: the next argument's, or the call's closer."""
        source, position, framed = self._source, self._source.position, self._is_framed
        sequel = yield from self._look_ahead(skip_strays=False)
        if Kind.KEY in self._after.repairs[marker][-1].target.slots:
            if sequel is _Sequel.MISSING_KEY and not self._has_quoted_call and not self._fallback:
                # It must be laid out as a real argument is, with framing on one side at least.
                yield from source.take(_REST_OF_TAG)
                if framed or (yield from source.match(markers(spellings(self._slot.before)))):
                    return True
            self._open_quoted_arguments += 1
            self._has_quoted_argument = True
            return False
        if sequel is _Sequel.END and not (self._has_quoted_argument or self._has_quoted_call):
            cut = source.position == source.size and source.ended == "length"
            if not self._fallback and not cut:
                return True
        self._offer_fallback(position, min(sequel, _Sequel.CLOSERS_AND_TEXT), own=False)
        return False

    @property
    def _is_framed(self) -> bool:
        """Whether the framing that follows a value stands before the cursor, if the format has any."""
        before = self._source.before(self._source.position, len(self._endings[-1]))
        return not self._slot.after or before.endswith(self._endings)

    def _offer_fallback(self, position: int, sequel: _Sequel, *, own: bool) -> None:
        rank = (own and sequel >= _Sequel.END_AND_TEXT, sequel)
        if sequel > _Sequel.TEXT and (self._fallback is None or rank > self._fallback.rank):
            self._fallback = _Fallback(rank, position)

    def _look_ahead(self, *, skip_strays: bool) -> Reading[_Sequel]:
        """Read on as if the value ended at the cursor, and say how well that goes."""
        source, automaton = self._source, self._automaton
        state: State = self._after
        tags, ended, declared = 0, False, self._call.schema.keys
        wanted = automaton.openers | automaton.closers
        for _ in range(_MAX_MARKERS_AHEAD):
            character = yield from source.run(SPACE)
            marker = as_element(
                (yield from source.match(watched(state, wanted))), state, self._call
            )
            path = (
                (state.markers[marker],) if marker in state.markers else state.repairs.get(marker)
            )
            if tags and marker in automaton.openers:
                return _Sequel.END
            if path:
                state = path[-1].target
                tags += is_tag(marker) or not tags
                ended |= state.ends_call or any(END_OF_CALL in edge.notes for edge in path)
            elif marker and skip_strays:
                pass  # the block will drop it
            elif tags > 1 and not marker and (marker := (yield from closing_tag(source, wanted))):
                # It will drop this one too, but a file of XML would have the same.
                skip_strays = False
            elif not character:
                if source.ended == "stop" or ended:
                    return _Sequel.END
                break
            elif edge := state.slots.get(Kind.KEY) or state.slots.get(Kind.END_KEY):
                assert isinstance(edge.leaf, Placeholder)
                try:
                    key = yield from read_word(source, edge.leaf.kind, edge.target, declared)
                except Unreadable:
                    break
                if edge.leaf.kind is Kind.END_KEY:
                    return _Sequel.END
                if not (yield from source.match(watched(edge.target))) and not key.isidentifier():
                    break
                return _Sequel.MISSING_KEY if key in self._call.missing else _Sequel.OTHER_KEY
            else:
                break
            source.skip(marker)
        if ended:
            return _Sequel.END_AND_TEXT
        return _Sequel.CLOSERS_AND_TEXT if tags > 1 else _Sequel.TEXT

    def _stream(self, text: str) -> None:
        """Write as much of the growing value as is certain to be part of it."""
        if self._fallback:
            return
        self._held += text
        ready = len(self._held) - self._hold_back
        if ready > 0:
            self._call.write(("" if self._sent else '"') + escape(self._held[:ready]))
            self._held = self._held[ready:]
            self._sent += ready


def read_named_tags(source: Source, toolbox: Toolbox) -> Reading[list[tuple[OpenCall, ToolCall]]]:
    """The rest of the turn as calls in plain XML, `<tool><key>value</key></tool>`, or else none.

    Models of any family drift into that. Nothing but the names says that it is a call, so all of
    them must be declared, and nothing is repaired. Each call comes with the event that it closed as.
    """
    calls = []
    try:
        while (yield from source.run(SPACE)):
            start = source.position
            call = yield from _read_named_call(source, toolbox)
            calls.append((call, call.close(start, source.position)))
    except Unreadable:
        return []
    return calls if source.ended == "stop" else []


def _read_named_call(source: Source, toolbox: Toolbox) -> Reading[OpenCall]:
    if (yield from source.peek()) != "<":
        raise Unreadable
    source.at += 1
    name = yield from source.take(NAME)
    if name not in toolbox.by_name or (yield from source.peek()) != ">":
        raise Unreadable
    source.at += 1
    call, closer = OpenCall(name, toolbox, source), f"</{name}>"
    tags = markers([closer], (f"<{key}>" for key in call.schema.keys))
    while True:
        yield from source.run(SPACE)
        tag = yield from source.match(tags)
        source.skip(tag)
        if tag == closer and call.may_end_early:
            return call
        if tag in ("", closer):
            raise Unreadable
        start, end_tag = source.position, f"</{tag[1:]}"
        if not (yield from source.find(markers([end_tag]))):
            raise Unreadable
        text = source.slice(start, source.position)
        source.skip(end_tag)
        call.open_value(tag[1:-1])
        call.write_untyped(_unframed(text))
        call.close_value()


def _unframed(text: str) -> str:
    """A value on lines of its own, without the newline before it and the one after it."""
    if text.startswith("\r\n") and text.endswith("\n"):
        return without_ending(text[2:], spellings("\n"))
    return text[1:-1] if text[:1] == text[-1:] == "\n" else text
