"""The turn as a whole: reasoning, frames and text, with calls handed to the finder.

A turn is a series of messages, each of which is reasoning, text or calls. A header opens a message,
as `<think>` does. A frame only stands between messages, and is dropped.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from proxy.core.events import (
    Event,
    FinishReason,
    Reasoning,
    Repair,
    RepairKind,
    Site,
    Text,
    ToolCall,
    locate,
)
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import is_tag
from proxy.parsing.block.names import Toolbox
from proxy.parsing.block.near_misses import spellings, tolerant
from proxy.parsing.find.delivery import stray_tag
from proxy.parsing.find.finder import CallFinder, Opening
from proxy.parsing.source import SPACE, Markers, Reading, Source, markers
from proxy.parsing.text.headers import Header, headers_of
from proxy.parsing.text.prose import CODE_MARKS, Prose, Span
from proxy.parsing.text.strays import Strays
from proxy.parsing.values.scalars import has_odd_quotes

PROMPT_END = 200
"""How many of a prompt's last characters a scanner needs."""
_LONGEST_LEAD = 80
"""How much of the output is checked for text before a call that the prompt has opened."""


def _lstripped(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(text.lstrip() for text in texts)


@dataclass
class _TextStops:
    """The markers at which one stretch of the answer's text stops, by what each may mean."""

    ends: frozenset[str]
    triggers: frozenset[str]
    headers: frozenset[str]
    """Emptied by `_read_markup` once a header has come back as text."""
    strays: frozenset[str]
    newline: str
    """Empty, unless a line may begin a call that lacks its opener."""

    def all(self) -> Markers:
        return markers(
            self.ends, self.triggers, self.headers, self.strays, self.newline, CODE_MARKS
        )


class Scanner:
    """The parser of one turn, with the state that the constraint and the turn look at.

    One generator reads the source, and each `feed` resumes it. It is in one of three places: in
    reasoning (`_thinking`), between messages (`at_boundary`), or in the answer's text (neither). The
    finder may be reading a call in any of them. Positions count characters from the start of the
    model's output.
    """

    _records_runs = False

    def __init__(
        self,
        format: Format,
        tools: Iterable[Tool],
        prompt_end: str = "",
        *,
        stream_arguments: bool = False,
        answer_is_data: bool = False,
        has_unlisted_tools: bool = False,
    ) -> None:
        """With `answer_is_data`, an answer that has begun as JSON is never searched for calls.

        With `has_unlisted_tools`, a marked call counts even if there are no `tools`.
        """
        self._source = Source()
        self.at_boundary = False
        """Whether a message may begin here."""
        self.reasoning_closer = 0
        """Where the marker stands that closed the reasoning, if there was any reasoning."""
        self.answer_start = 0
        """Where the answer's text begins. Until there is some, where the present message does."""
        self.message_start = 0
        """Like `answer_start`, but before the header that opens the text, if there is one."""
        self._thinking = format.opens_reasoning(prompt_end)
        self._reasoning_end = 0
        self._reasoning_start = 0
        self._prompt_ends_line = self._thinking and prompt_end.endswith("\n")
        self._stream = stream_arguments
        self._events: list[Event] = []
        self._runs: list[Span] = []
        """Where the text and the reasoning so far stand, in order, if that is recorded."""
        runs = self._runs if self._records_runs else None
        self._answer = Prose(self._source, Text, self._events.append, runs)
        self._reasoning = Prose(self._source, Reasoning, self._events.append, runs)
        toolbox = self._toolbox = Toolbox(tools, as_namespaces=format.addresses_tools)
        self._to_user = False
        """Whether the model has addressed the present message to the user."""
        # The finder needs the format as it was loaded, since `Entries` knows it by identity.
        self._finder = CallFinder(
            self._source,
            format,
            toolbox,
            self._events.append,
            stream=stream_arguments,
            encodes_arguments=format.encodes_arguments(prompt_end),
        )
        self.attempts = self._finder.attempts
        """One for each event so far that `is_attempt`, in order."""
        self._format = format = tolerant(format, own=True)
        self._headers = headers_of(format)
        self._strays = Strays(self._source, format, toolbox)
        self._has_tools = bool(toolbox.by_name)
        may_call = self._has_tools or has_unlisted_tools
        self._triggers = self._finder.triggers.texts if may_call else frozenset()
        self._expects_data = answer_is_data
        self._frames = _lstripped(format.frames)
        prompt_end = prompt_end.rstrip()
        self._in_text_message = prompt_end.endswith(tuple(o.strip() for o in format.text.openers))
        """Whether a header has opened the present text, so that the format's text closer ends it."""
        self._prompt_opens_call = prompt_end.endswith(tuple(format.automaton.start.markers))
        if prompt_end.endswith(tuple(closer.strip() for closer in format.reasoning.closers)):
            self._answer.drop_marker()
        self._reading = self._read()
        next(self._reading)

    @property
    def size(self) -> int:
        """How many characters have been fed."""
        return self._source.size

    @property
    def decided(self) -> int:
        """How far the text has been classified. The rest is held back, as it may begin a marker."""
        return self._source.position

    @property
    def finish_reason(self) -> FinishReason | None:
        """What `finish` was given, or None while more text may come."""
        return self._source.ended

    def text(self, start: int, end: int | None = None) -> str:
        """The text that was fed, from `start` up to `end` or to its last character."""
        size = self._source.size
        return self._source.slice(start, size if end is None else min(end, size))

    @property
    def thinking(self) -> bool:
        """Whether the reasoning is open."""
        return self._thinking and not self._finder.reasoning_closed_at

    @property
    def reasoning_end(self) -> int:
        """The position behind the last reasoning that has closed, or 0."""
        return self._finder.reasoning_closed_at or self._reasoning_end

    @property
    def late_closer(self) -> bool:
        """Whether the answer has had a closer of reasoning that it does not merely quote."""
        return self._strays.has_late_closer

    def cut_reasoning(self, sentence: str) -> str:
        """The text that ends the reasoning at this place: `sentence`, if it has begun, and the closer.

        Reasoning that began on a new line is closed on one. Without that line break, a model that
        was trained with it starts its turn over.
        """
        source, start, reasoning = self._source, self._reasoning_start, self._reasoning
        fence = f"\n{reasoning.fence}" if reasoning.fence else ""
        text = f"{fence}\n\n{sentence}" if reasoning.spoken else ""
        starts_with_break = source.slice(start, start + 2).startswith(spellings("\n"))
        on_own_line = self._prompt_ends_line or starts_with_break
        ends_line = not text and source.before(source.size) == "\n"
        return text + "\n" * (on_own_line and not ends_line) + self._format.reasoning_closer

    @property
    def in_sketch(self) -> bool:
        """Whether a sketch is being read: a possible call inside reasoning."""
        return self._finder.sketch_start is not None

    @property
    def place_for_closer(self) -> int:
        """The last position at which a closer would end the reasoning.

        Inside a sketch, the closer could be read as part of a string.
        """
        start = self._finder.sketch_start
        return self._source.size if start is None else start

    @property
    def spoken(self) -> bool:
        """Whether the answer has any text but whitespace."""
        return self._answer.spoken

    @property
    def open_fence(self) -> str:
        """The run of backticks or tildes that has opened a block in the answer, until it closes."""
        return self._answer.fence

    @property
    def opening(self) -> Opening | None:
        """The block that is being read, once it is certain to be a call."""
        return self._finder.opening

    @property
    def in_block(self) -> bool:
        return self._finder.in_block

    @property
    def in_value(self) -> bool:
        return self._finder.in_value

    def feed(self, text: str) -> list[Event]:
        """The events that `text` completes."""
        if self._source.ended:
            raise ValueError("this parser has finished; make a new one for each answer")
        self._source.push(text)
        next(self._reading)
        if self._stream:
            self._finder.stream()
        return self._drain()

    def finish(self, reason: FinishReason) -> list[Event]:
        """The remaining events. After `"length"`, an open call is dropped."""
        if reason not in ("stop", "length"):
            raise ValueError(f'the finish reason must be "stop" or "length", not {reason!r}')
        self._source.ended = reason
        next(self._reading, None)
        return self._drain()

    @property
    def _answer_is_data(self) -> bool:
        """Whether the answer is JSON as expected. The model may have written prose instead."""
        start = self.answer_start
        return self._expects_data and self._source.slice(start, start + 1) in '{["'

    def _in_data_string(self, position: int) -> bool:
        """Whether `position` is inside a string of an answer that is JSON."""
        return self._answer_is_data and has_odd_quotes(self.text(self.answer_start, position))

    def _report(self, kind: RepairKind, detail: str, site: Site) -> None:
        self._events.append(locate(Repair(kind, detail), site))

    def _drain(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self) -> Reading[None]:
        if self._thinking:
            yield from self._read_reasoning()
        while (yield from self._read_boundary()) and (yield from self._read_text()):
            self._answer.drop_marker()
        self._answer.finish()

    def _read_boundary(self) -> Reading[bool]:
        """Where a message may begin: read headers, reasoning and calls that have no opener.

        Returns True where text or a marked call begins, and False at the end of the turn.
        """
        source, answer = self._source, self._answer
        wanted = markers(self._headers.exact, self._triggers)
        self.at_boundary = True
        while (yield from source.run(SPACE, answer.write)):
            self._mark_answer_start()
            opened = (
                self._prompt_opens_call
                and not source.slice(0, min(source.position, _LONGEST_LEAD)).strip()
            )
            marker = yield from source.match(wanted)
            if header := (yield from self._read_header(marker, whole=False)):
                yield from self._begin_message(header)
            elif closers := (yield from self._read_unusual_opener()):
                yield from self._read_reasoning(closers)
            elif (
                not self._has_tools
                or self._to_user
                or marker in self._format.automaton.start.markers
                or not (
                    yield from self._finder.read_unmarked(first=not answer.spoken, opened=opened)
                )
            ):
                return True
            answer.drop_marker()
            self._mark_answer_start()
        return False

    def _read_header(self, marker: str, *, whole: bool) -> Reading[Header | None]:
        """Pass the header that `marker` is or begins, if there is one."""
        source, headers, start = self._source, self._headers, self._source.position
        if marker in headers.exact:
            source.skip(marker)
            return headers.exact[marker]
        if not headers.starts or not (yield from source.match(headers.beginnings)):
            return None
        if header := (yield from headers.read(source, self._toolbox, whole=whole)):
            written = source.slice(start, source.position)
            detail = f"{written!r} was read as a header"
            self._report(RepairKind.DAMAGED_HEADER, detail, Site(start, source.position))
        return header

    def _begin_message(self, header: Header) -> Reading[None]:
        self._in_text_message |= header in (Header.TEXT, Header.TEXT_TO_USER)
        self._to_user = header is Header.TEXT_TO_USER or (self._to_user and header is Header.TEXT)
        if header is Header.REASONING:
            yield from self._read_reasoning()

    def _read_unusual_opener(self) -> Reading[tuple[str, ...]]:
        """Before any answer, pass another family's opener of reasoning, or half of the model's own.

        Returns the closers that belong to it.
        """
        source, headers, start = self._source, self._headers, self._source.position
        if self._answer.spoken or self._expects_data or self._in_text_message:
            return ()
        lone_words = spellings(f"{headers.lone_word}\n") if headers.lone_word else ()
        opener = yield from source.match(markers(headers.borrowed, lone_words))
        closers = headers.borrowed.get(opener, self._format.reasoning.closers)
        # A word alone may as well be the answer. Only a closer or a call shows that it is not.
        proofs = markers(_lstripped(closers), self._format.automaton.outer_openers)
        if not opener or (opener in lone_words and not (yield from source.find(proofs))):
            source.seek(start)
            return ()
        source.seek(start + len(opener.rstrip()))
        detail = f"{opener!r} opened the reasoning"
        self._report(RepairKind.DAMAGED_HEADER, detail, Site(start, source.position))
        return closers

    def _mark_answer_start(self) -> None:
        if not self._answer.spoken:
            self.answer_start = self._source.position
            if not self._in_text_message:
                self.message_start = self.answer_start

    def _read_text(self) -> Reading[bool]:
        """Text, up to and including a frame or a block of calls. False at the end of the turn."""
        source, answer, finder = self._source, self._answer, self._finder
        self.at_boundary = False
        stops = self._text_stops()
        wanted = stops.all()
        while marker := (yield from source.find(wanted, answer.write)):
            if marker in stops.ends:
                source.skip(marker)
                if not self._in_data_string(source.position - len(marker)):
                    self._in_text_message = self._to_user = False
                    return True
                answer.write(marker)
            elif marker in CODE_MARKS:
                yield from answer.read_code_mark(marker[0])
            elif marker == "\n":
                source.skip(marker)
                answer.write(marker)
                if not answer.fence and (yield from source.match(finder.line_openers)):
                    if (yield from finder.read_unmarked(first=False, opened=False)):
                        return True
            elif not (yield from answer.read_quoted(marker, partial(self._try, marker))):
                if (yield from self._read_markup(marker, stops)):
                    return True
        return False

    def _try(self, marker: str) -> Reading[None]:
        if marker in self._triggers and self._source.can_replay:
            yield from self._finder.pass_flawless_block(marker)

    def _text_stops(self) -> _TextStops:
        is_data, finder, headers = self._answer_is_data, self._finder, self._headers
        closers = self._format.text.closers if self._in_text_message or is_data else ()
        return _TextStops(
            ends=self._frames | _lstripped(closers),
            triggers=self._triggers & finder.new_message if self._to_user else self._triggers,
            headers=frozenset() if is_data else headers.breaks | headers.starts,
            strays=frozenset() if is_data else self._strays.texts,
            newline="\n" if finder.line_openers.texts and not (is_data or self._to_user) else "",
        )

    def _read_markup(self, marker: str, stops: _TextStops) -> Reading[bool]:
        """Take an unquoted marker as a header, a call or a stray. If it is none, write it as text."""
        source, answer, start = self._source, self._answer, self._source.position
        if marker in stops.headers and (yield from self._next_message(marker)):
            return True
        if marker in stops.triggers and not (self._answer_is_data and answer.spoken):
            if (yield from self._finder.read_marked(marker)):
                self._strays.in_wrapper = isinstance(self.attempts[-1].outcome, ToolCall)
                self._to_user = False
                return True
        # If a broken call has read past the marker, the marker comes back as text with that call.
        if marker in stops.strays and source.position <= start + len(marker):
            if (yield from self._drop_stray(marker, start)):
                return True
        if marker in self._headers.starts and (answer.line_start or is_tag(marker)):
            stops.headers = frozenset()  # a call that comes back as text keeps its whole header
        self._strays.in_wrapper &= not is_tag(marker)
        source.seek(max(source.position, start + len(marker)))
        answer.write(source.slice(start, source.position))
        return False

    def _next_message(self, marker: str) -> Reading[bool]:
        """Begin the next message if its header is at the cursor, though this one was not closed."""
        if header := (yield from self._read_header(marker, whole=True)):
            self._answer.drop_marker()
            yield from self._begin_message(header)
        return header is not None

    def _drop_stray(self, marker: str, start: int) -> Reading[bool]:
        self._source.seek(start)
        if is_stray := (yield from self._strays.is_stray(marker)):
            self._events.append(stray_tag(marker, start))
        return is_stray

    def _read_reasoning(self, also_closers: tuple[str, ...] = ()) -> Reading[None]:
        """Read until the reasoning closes, the next message begins, or a call in it counts."""
        source, reasoning, format = self._source, self._reasoning, self._format
        self._thinking, self.at_boundary = True, False
        begins = self._reasoning_start = source.position
        reasoning.drop_marker()
        yield from source.run(SPACE, reasoning.write)
        yield from self._skip_repeated_opener()
        closers = _lstripped((*format.reasoning.closers, format.reasoning_closer, *also_closers))
        header_marks = self._headers.breaks | self._headers.starts
        wanted = markers(closers, self._triggers, CODE_MARKS, header_marks, format.stops)
        while marker := (yield from source.find(wanted, reasoning.write)):
            start = source.position
            if marker in CODE_MARKS:
                yield from reasoning.read_code_mark(marker[0])
                continue
            if marker in closers:
                if (yield from self._strays.closes_reasoning(marker, reasoning, begins, closers)):
                    self.reasoning_closer = start if reasoning.spoken else 0
                    break
            elif reasoning.fence or reasoning.code_span:
                source.skip(marker)
            elif marker in header_marks and (yield from self._header_follows(marker)):
                break
            elif marker in self._triggers:
                if (yield from self._finder.read_in_reasoning(marker, closers)):
                    break
            elif marker in format.stops and (yield from self._strays.is_stray(marker)):
                continue
            source.seek(max(source.position, start + len(marker)))
            reasoning.write(source.slice(start, source.position))
        reasoning.drop_marker()
        self._answer.drop_marker()
        self._thinking, self.at_boundary = False, True
        self._reasoning_end = source.position
        self._mark_answer_start()

    def _skip_repeated_opener(self) -> Reading[None]:
        """A model may write the opener although the prompt, or the model itself, already has."""
        source, start = self._source, self._source.position
        opener = yield from source.match(markers(_lstripped(self._format.reasoning.openers)))
        source.skip(opener)
        if not opener and (yield from source.match(markers(self._headers.starts))):
            header = yield from self._headers.read(source, self._toolbox, whole=False)
            if header is not Header.REASONING:
                source.seek(start)

    def _header_follows(self, marker: str) -> Reading[bool]:
        """Whether the next message begins at the cursor, though this one was not closed."""
        source, start = self._source, self._source.position
        found = marker in self._headers.breaks or bool(
            (yield from self._headers.read(source, self._toolbox, whole=True))
        )
        source.seek(start)
        if found:
            site = Site(start, start, self._format.reasoning_closer)
            self._report(RepairKind.MISSING_CLOSE_TAG, "the reasoning lacked its closer", site)
        return found


class SpanScanner(Scanner):
    """A scanner that also records what it took each part of the model's output for.

    Only a turn's own parser needs that, so the library's and the guide's do not pay for it.
    """

    _records_runs = True

    def spans(self) -> Iterator[Span]:
        """All that has been fed, in order and without gaps. Some may be empty.

        What lies between two runs of prose is markers, such as `</think>`, up to where a call begins.
        """
        starts = [attempt.block_start for attempt in self.attempts]
        starts += [self.opening.start] if self.opening else []
        at = 0
        for start, end, kind in [*self._runs, (self.size, self.size, None)]:
            start = max(start, at)
            following = bisect_left(starts, at)
            call = min(starts[following], start) if following < len(starts) else start
            may_be_call = not kind and call == start and self.in_block
            yield at, call, "undecided" if may_be_call else "marker"
            yield call, start, "call"
            at = max(start, end)
            if kind:
                yield start, at, kind
