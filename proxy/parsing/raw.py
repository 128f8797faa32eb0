"""Raw text between tags. Nothing in it is escaped, so what follows a closer decides if it is one."""

import re
from dataclasses import dataclass
from enum import IntEnum

from proxy.formats.automaton import END_OF_CALL, Automaton, Edge, State
from proxy.formats.rules import Kind, Slot, is_tag
from proxy.parsing.calls import OpenCall
from proxy.parsing.near_misses import as_element
from proxy.parsing.newlines import spellings, without_ending
from proxy.parsing.source import SPACE, Reading, Source, Unreadable, markers
from proxy.parsing.strings import escape
from proxy.parsing.values import coercer
from proxy.parsing.words import read_word, watched

_REST_OF_TAG = re.compile(r'[">]*')
_LOOKAHEAD = 12
_LONGER_THAN_NULL = 8


class _Then(IntEnum):
    """What follows a tag, from the weakest sign of structure to the strongest."""

    TEXT = 0
    CLOSERS_AND_TEXT = 1
    END_AND_TEXT = 2
    OTHER_KEY = 3
    END = 4
    MISSING_KEY = 5


@dataclass(frozen=True)
class _Fallback:
    """Where the value ends if no better place comes. The first of the highest rank is kept."""

    rank: tuple[bool, _Then]
    position: int


class RawReader:
    def __init__(
        self,
        source: Source,
        automaton: Automaton,
        edge: Edge,
        call: OpenCall,
        walls: frozenset[str],
        opener: str,
    ) -> None:
        """A value never runs past one of `walls`. `opener` is the marker before it."""
        assert isinstance(edge.leaf, Slot)
        self._source = source
        self._automaton = automaton
        self._slot = edge.leaf
        self._after = edge.target
        self._call = call
        self._walls = walls
        self._quote = "" if any(map(is_tag, self._after.markers)) else opener
        """The marker that opened it, if it is quoted as CDATA is, and does not end with a tag."""
        self._quoted_arguments = 0
        self._quotes_arguments = False
        self._quotes_call = False
        self._fallback: _Fallback | None = None
        self._endings = spellings(self._slot.after or "\n")
        """The ways to spell the framing after the value."""
        self._hold_back = 1
        """How many of the last characters may still turn out to be that framing."""
        self._held = ""
        self._sent = 0

    def read(self, *, stream: bool, nested: bool) -> Reading[None]:
        source, slot, call = self._source, self._slot, self._call
        schema = call.value_schema
        if slot.before:
            framing = yield from source.match(markers(spellings(slot.before)))
            source.skip(framing)
            if framing == slot.before and "\n" in framing:
                # This text frames with LF, so a CR before the last LF is the value's own.
                self._endings = self._endings[:1]
        if self._endings[0] != "\n":
            self._hold_back = len(self._endings[-1])
        start = source.position
        if slot.kind is Kind.STRING_VALUE:
            stream &= schema.allows("string")
        else:
            stream &= slot.kind is Kind.RAW_VALUE and schema.types - {"null"} == {"string"}
        end = yield from self._find_end(stream=stream and not schema.enum_strings)
        source.seek(end)
        # Where the closer is lost, a line break before the next tag only separates the two.
        closed = (yield from source.match(watched(self._after))) in self._after.markers
        text = source.slice(start, end)
        if slot.after or not closed:
            text = without_ending(text, self._endings)
        if self._sent:
            call.write(escape(text[self._sent :]) + '"')
        elif slot.kind is Kind.STRING_VALUE:
            call.write(coercer(call.note).from_string(text, schema))
        elif slot.kind is Kind.JSON_VALUE:
            call.write(coercer(call.note).from_json(text, schema))
        elif nested and not text.strip() and not schema.allows("string"):
            call.write(
                "[]" if schema.allows("array") else "{}" if schema.allows("object") else '""'
            )
        else:
            call.write_untyped(text)

    def _find_end(self, *, stream: bool) -> Reading[int]:
        source = self._source
        wanted = watched(self._after, self._walls | self._automaton.openers)
        sink = self._grow if stream else None
        while (marker := (yield from source.find(wanted, sink))) and marker not in self._walls:
            position = source.position
            marker = as_element(marker, self._after, self._call)
            if self._quote and marker not in self._after.markers:
                if (yield from self._quote_closes()):
                    wanted = markers(self._after.markers, self._walls)
                self._quote = ""
                continue
            if (yield from self._ends_here(marker)):
                return position
            fallback = self._fallback
            settled = (
                self._quoted_arguments and fallback and fallback.rank >= (True, _Then.END_AND_TEXT)
            )
            if fallback and (settled or not source.can_replay):
                return fallback.position
            source.seek(position + len(marker))
            if sink:
                sink(marker)
        fallback = self._fallback
        cut = not marker and source.ended == "length"
        if fallback is None or (cut and fallback.rank < (True, _Then.END_AND_TEXT)):
            raise Unreadable
        return fallback.position

    def _quote_closes(self) -> Reading[bool]:
        """Whether the value's own closer is still to come. Then no tag before that is structure."""
        source, start = self._source, self._source.position
        found = yield from source.find(markers(self._after.markers, [self._quote], self._walls))
        if not found and source.ended == "length":
            raise Unreadable
        source.seek(start)
        return found in self._after.markers

    def _ends_here(self, marker: str) -> Reading[bool]:
        source, after = self._source, self._after
        position = source.position
        before = source.slice(max(0, position - len(self._endings[-1])), position)
        framed = not self._slot.after or before.endswith(self._endings)
        if marker in after.markers:
            then = yield from self._follow(strays=framed and is_tag(marker))
            own = not self._quoted_arguments
            self._quoted_arguments = max(0, self._quoted_arguments - 1)
            if then > _Then.END_AND_TEXT and own:
                return True
            if then is _Then.END_AND_TEXT and not self._call.value_schema.takes_any_text:
                return True
            if then is _Then.MISSING_KEY and not self._quotes_call:
                return True
        elif marker in self._automaton.openers:
            self._quotes_call = True
            return False
        else:
            then, own = (yield from self._follow(strays=False)), False
            if Kind.KEY in after.repairs[marker][-1].target.slots:
                if then is _Then.MISSING_KEY and not self._quotes_call and not self._fallback:
                    yield from source.take(_REST_OF_TAG)
                    if framed or (yield from source.match(markers(spellings(self._slot.before)))):
                        return True
                self._quoted_arguments += 1
                self._quotes_arguments = True
                return False
            if then is _Then.END and not (self._quotes_arguments or self._quotes_call):
                cut = source.position == source.size and source.ended == "length"
                if not self._fallback and not cut:
                    return True
            then = min(then, _Then.CLOSERS_AND_TEXT)
        rank = (own and then >= _Then.END_AND_TEXT, then)
        if then > _Then.TEXT and (self._fallback is None or rank > self._fallback.rank):
            self._fallback = _Fallback(rank, position)
        return False

    def _follow(self, *, strays: bool) -> Reading[_Then]:
        """Read on as if the value ended at the cursor, and say how well that goes."""
        source, automaton = self._source, self._automaton
        state: State = self._after
        tags, ended, declared = 0, False, self._call.schema.keys
        wanted = automaton.openers | automaton.closers
        for _ in range(_LOOKAHEAD):
            character = yield from source.run(SPACE)
            marker = as_element(
                (yield from source.match(watched(state, wanted))), state, self._call
            )
            path = (
                (state.markers[marker],) if marker in state.markers else state.repairs.get(marker)
            )
            if tags and marker in automaton.openers:
                return _Then.END
            if path:
                state = path[-1].target
                tags += is_tag(marker) or not tags
                ended |= state.ends_call or any(END_OF_CALL in edge.notes for edge in path)
            elif marker and strays:
                pass
            elif not character:
                if source.ended == "stop" or ended:
                    return _Then.END
                break
            elif edge := state.slots.get(Kind.KEY) or state.slots.get(Kind.END_KEY):
                assert isinstance(edge.leaf, Slot)
                try:
                    key = yield from read_word(source, edge.leaf.kind, edge.target, declared)
                except Unreadable:
                    break
                if edge.leaf.kind is Kind.END_KEY:
                    return _Then.END
                if not (yield from source.match(watched(edge.target))) and not key.isidentifier():
                    break
                return _Then.MISSING_KEY if key in self._call.missing else _Then.OTHER_KEY
            else:
                break
            source.skip(marker)
        if ended:
            return _Then.END_AND_TEXT
        return _Then.CLOSERS_AND_TEXT if tags > 1 else _Then.TEXT

    def _grow(self, text: str) -> None:
        """Send what is certainly part of a string."""
        if self._fallback:
            return
        self._held += text
        ready = len(self._held) - self._hold_back
        if ready > (0 if self._sent else _LONGER_THAN_NULL):
            if self._held[ready - 1] == "\r":
                ready -= 1  # it may begin a framing CRLF
            self._call.write(("" if self._sent else '"') + escape(self._held[:ready]))
            self._held = self._held[ready:]
            self._sent += ready
