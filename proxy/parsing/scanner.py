"""The turn as a whole: reasoning, frames and text, with calls handed to the finder."""

import re
from collections.abc import Callable, Iterable

from proxy.core.events import Event, FinishReason, Reasoning, Repair, RepairKind, Text, ToolCall
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.rules import is_tag
from proxy.parsing.attempts import Attempt, Opening, Stage
from proxy.parsing.finder import CallFinder
from proxy.parsing.headers import Header, headers_of
from proxy.parsing.names import Toolbox
from proxy.parsing.newlines import accepting_crlf, spellings
from proxy.parsing.prose import CODE_MARKS, Prose
from proxy.parsing.source import SPACE, Reading, Source, markers
from proxy.parsing.strays import Strays

PROMPT_END = 200
"""How many of a prompt's last characters a scanner needs."""
_QUOTE_OR_ESCAPE = re.compile(r'\\.|"')


def _bare(texts: Iterable[str]) -> frozenset[str]:
    return frozenset(text.lstrip() for text in texts)


class Scanner:
    """The parser, with the state that the constraint and the turn look at."""

    def __init__(
        self,
        format: Format,
        tools: Iterable[Tool],
        prompt_end: str = "",
        *,
        stream_arguments: bool = False,
        answer_is_data: bool = False,
    ) -> None:
        """With `answer_is_data`, an answer that has begun is never searched for calls."""
        self._source = Source()
        self.at_boundary = False
        """Whether a message may begin here."""
        self.reasoning_closer = 0
        """Where the marker stands that closed the reasoning, if there was any reasoning."""
        self.answer_start = 0
        """Where the answer's text begins. Until there is some, where the present message does."""
        self._thinking = format.opens_reasoning(prompt_end)
        self._reasoning_end = 0
        self._reasoning_start = 0
        self._prompt_ends_line = self._thinking and prompt_end.endswith("\n")
        self._stream = stream_arguments
        self._events: list[Event] = []
        self._answer = self._prose(Text)
        self._thoughts = self._prose(Reasoning)
        toolbox = self._toolbox = Toolbox(tools, as_namespaces=format.addresses_tools)
        self._to_user = False
        """Whether the model has addressed the present message to the user."""
        self._finder = CallFinder(
            self._source, format, toolbox, self._events.append, stream=stream_arguments
        )
        self._format = format = accepting_crlf(format)
        self._headers = headers_of(format)
        self._strays = Strays(self._source, format, toolbox)
        self._has_tools = bool(toolbox.by_name)
        self._triggers = self._finder.triggers.texts if self._has_tools else frozenset()
        self._answer_is_data = answer_is_data
        self._frames = _bare(format.frames)
        prompt_end = prompt_end.rstrip()
        self._in_text = prompt_end.endswith(tuple(o.strip() for o in format.text.openers))
        self._opened = prompt_end.endswith(tuple(format.automaton.start.markers))
        if prompt_end.endswith(tuple(closer.strip() for closer in format.reasoning.closers)):
            self._answer.marker()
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
        return self._thinking and not self._finder.reasoning_closed_at

    @property
    def reasoning_end(self) -> int:
        return self._finder.reasoning_closed_at or self._reasoning_end

    @property
    def closer_at_budget(self) -> str:
        """What ends the open reasoning in mid-sentence. If it began on a new line, it ends on one.

        Without that line break, a model that was trained with it starts its turn over.
        """
        source, start = self._source, self._reasoning_start
        starts_with_break = source.slice(start, start + 2).startswith(spellings("\n"))
        on_own_line = self._prompt_ends_line or starts_with_break
        lacks_break = on_own_line and source.slice(max(source.size - 1, 0), source.size) != "\n"
        return "\n" * lacks_break + self._format.reasoning_closer

    @property
    def in_draft(self) -> bool:
        return self._finder.in_draft

    @property
    def place_for_closer(self) -> int:
        """The last position at which a closer would end the reasoning.

        Inside a call that the reasoning drafts, it could be read as part of a string.
        """
        start = self._finder.draft_start
        return self._source.size if start is None else start

    @property
    def spoken(self) -> bool:
        return self._answer.spoken

    @property
    def opening(self) -> Opening | None:
        return self._finder.opening

    @property
    def stage(self) -> Stage:
        return self._finder.stage

    @property
    def in_value(self) -> bool:
        return self._finder.in_value

    @property
    def attempts(self) -> list[Attempt]:
        return self._finder.attempts

    def open_attempt(self, outcome: Repair) -> Attempt | None:
        return self._finder.open_attempt(outcome)

    def feed(self, text: str) -> list[Event]:
        if self._source.ended:
            raise ValueError("this parser has finished; make a new one for each answer")
        self._source.push(text)
        next(self._reading)
        if self._stream:
            self._finder.stream()
        return self._drain()

    def finish(self, reason: FinishReason) -> list[Event]:
        if reason not in ("stop", "length"):
            raise ValueError(f'the finish reason must be "stop" or "length", not {reason!r}')
        self._source.ended = reason
        next(self._reading, None)
        return self._drain()

    @property
    def _in_data_string(self) -> bool:
        """Whether the cursor is inside a string of an answer that is JSON."""
        if not self._answer_is_data:
            return False
        text = self._source.slice(self.answer_start, self._source.position)
        return _QUOTE_OR_ESCAPE.findall(text).count('"') % 2 == 1

    def _prose(self, event: Callable[[str], Event]) -> Prose:
        return Prose(event, self._events.append)

    def _drain(self) -> list[Event]:
        events = self._events.copy()
        self._events.clear()
        return events

    def _read(self) -> Reading[None]:
        if self._thinking:
            yield from self._read_reasoning()
        while (yield from self._read_boundary()) and (yield from self._read_text()):
            self._answer.marker()
        self._answer.finish()

    def _read_boundary(self) -> Reading[bool]:
        """Where a message may begin: take out headers, reasoning and calls without an opener."""
        source, answer = self._source, self._answer
        wanted = markers(self._headers.exact, self._triggers)
        self.at_boundary = True
        while (yield from source.run(SPACE, answer.write)):
            self._mark_answer_start()
            opened = self._opened and not source.slice(0, min(source.position, 80)).strip()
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
            answer.marker()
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
            self._events.append(
                Repair(RepairKind.DAMAGED_HEADER, f"{written!r} was read as a header")
            )
        return header

    def _begin_message(self, header: Header) -> Reading[None]:
        self._in_text |= header in (Header.TEXT, Header.TEXT_TO_USER)
        self._to_user = header is Header.TEXT_TO_USER or (self._to_user and header is Header.TEXT)
        if header is Header.REASONING:
            yield from self._read_reasoning()

    def _read_unusual_opener(self) -> Reading[tuple[str, ...]]:
        """Before any answer, pass another family's opener of reasoning, or half of the model's own.

        Returns the closers that belong to it.
        """
        source, headers, start = self._source, self._headers, self._source.position
        if self._answer.spoken or self._answer_is_data or self._in_text:
            return ()
        lone_words = spellings(f"{headers.lone_word}\n") if headers.lone_word else ()
        opener = yield from source.match(markers(headers.borrowed, lone_words))
        closers = headers.borrowed.get(opener, self._format.reasoning.closers)
        # A word alone may as well be the answer. Only a closer or a call shows that it is not.
        proofs = markers(_bare(closers), self._format.automaton.outer_openers)
        if not opener or (opener in lone_words and not (yield from source.find(proofs))):
            source.seek(start)
            return ()
        source.seek(start + len(opener.rstrip()))
        self._events.append(Repair(RepairKind.DAMAGED_HEADER, f"{opener!r} opened the reasoning"))
        return closers

    def _mark_answer_start(self) -> None:
        if not self._answer.spoken:
            self.answer_start = self._source.position

    def _read_text(self) -> Reading[bool]:
        """Text, up to and including a frame or a block of calls. False at the end of the turn."""
        source, answer, headers = self._source, self._answer, self._headers
        self.at_boundary = False
        is_data, finder = self._answer_is_data, self._finder
        ends = self._frames | _bare(self._format.text.closers if self._in_text or is_data else ())
        triggers = self._triggers & finder.new_message if self._to_user else self._triggers
        lines = "\n" if finder.line_openers.texts and not (is_data or self._to_user) else ""
        heads = frozenset() if is_data else headers.breaks | headers.starts
        strays = frozenset() if is_data else self._strays.texts
        wanted = markers(ends, triggers, CODE_MARKS, lines, heads, strays)
        while marker := (yield from source.find(wanted, answer.write)):
            start = source.position
            if marker in ends and self._in_data_string:
                source.skip(marker)
                answer.write(marker)
            elif marker in ends:
                source.skip(marker)
                self._in_text = self._to_user = False
                return True
            elif marker in CODE_MARKS:
                yield from answer.read_code_mark(source, marker[0])
            elif marker == "\n":
                source.skip(marker)
                answer.write(marker)
                if not answer.fence and (yield from source.match(finder.line_openers)):
                    if (yield from finder.read_unmarked(first=False, opened=False)):
                        return True
            elif not (yield from answer.read_quoted(source, marker)):
                if marker in heads and (yield from self._next_message(marker)):
                    return True
                if marker in triggers and not (is_data and answer.spoken):
                    if (yield from self._calls(marker)):
                        return True
                # A marker that a broken call has read stays with it.
                if marker in strays and source.position <= start + len(marker):
                    if (yield from self._drop_stray(marker, start)):
                        return True
                if marker in headers.starts and (answer.line_start or is_tag(marker)):
                    heads = frozenset()  # a call that comes back as text keeps its whole header
                self._strays.in_wrapper &= not is_tag(marker)
                source.seek(max(source.position, start + len(marker)))
                answer.write(source.slice(start, source.position))
        return False

    def _next_message(self, marker: str) -> Reading[bool]:
        """Begin the next message if its header is at the cursor, though this one was not closed."""
        if header := (yield from self._read_header(marker, whole=True)):
            self._answer.marker()
            yield from self._begin_message(header)
        return header is not None

    def _calls(self, trigger: str) -> Reading[bool]:
        if found := (yield from self._finder.read_marked(trigger)):
            self._strays.in_wrapper = isinstance(self.attempts[-1].outcome, ToolCall)
            self._to_user = False
        return found

    def _drop_stray(self, marker: str, start: int) -> Reading[bool]:
        self._source.seek(start)
        if is_stray := (yield from self._strays.is_stray(marker)):
            self._events.append(Repair(RepairKind.STRAY_TAG, f"dropped {marker!r}"))
        return is_stray

    def _read_reasoning(self, also_closers: tuple[str, ...] = ()) -> Reading[None]:
        source, thoughts, format = self._source, self._thoughts, self._format
        self._thinking, self.at_boundary = True, False
        self._reasoning_start = source.position
        thoughts.marker()
        yield from source.run(SPACE, thoughts.write)
        yield from self._pass_second_opener()
        closers = _bare((*format.reasoning.closers, format.reasoning_closer, *also_closers))
        heads = self._headers.breaks | self._headers.starts
        wanted = markers(closers, self._triggers, CODE_MARKS, heads, format.stops)
        while marker := (yield from source.find(wanted, thoughts.write)):
            start = source.position
            if marker in CODE_MARKS:
                yield from thoughts.read_code_mark(source, marker[0])
                continue
            if marker in closers:
                source.skip(marker)
                quoted = thoughts.span and source.slice(start - 1, start) == "`"
                if not quoted or (yield from source.peek()) != "`":
                    self.reasoning_closer = start if thoughts.spoken else 0
                    break
            elif thoughts.fence or thoughts.span:
                source.skip(marker)
            elif marker in heads and (yield from self._header_follows(marker)):
                break
            elif marker in self._triggers:
                if (yield from self._finder.read_in_reasoning(marker, closers)):
                    break
            elif marker in format.stops and (yield from self._strays.is_stray(marker)):
                continue
            source.seek(max(source.position, start + len(marker)))
            thoughts.write(source.slice(start, source.position))
        thoughts.marker()
        self._answer.marker()
        self._thinking, self.at_boundary = False, True
        self._reasoning_end = source.position
        self._mark_answer_start()

    def _pass_second_opener(self) -> Reading[None]:
        source, start = self._source, self._source.position
        opener = yield from source.match(markers(_bare(self._format.reasoning.openers)))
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
            self._events.append(
                Repair(RepairKind.MISSING_CLOSE_TAG, "the reasoning lacked its closer")
            )
        return found
