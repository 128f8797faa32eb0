"""The turn as a whole: reasoning, frames and text, with calls handed to the finder."""

import re
from collections.abc import Callable, Iterable

from proxy.events import Event, FinishReason, Reasoning, Repair, Text
from proxy.formats import Format
from proxy.parsing.attempts import Attempt, Stage
from proxy.parsing.finder import CallFinder, Opening
from proxy.parsing.names import Toolbox
from proxy.parsing.prose import CODE_MARKS, Prose
from proxy.parsing.source import SPACE, Reading, Source, markers
from proxy.tools import Tool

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
        self.source = Source()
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
        self._format = format
        self._stream = stream_arguments
        self._events: list[Event] = []
        self._answer = self._prose(Text)
        self._thoughts = self._prose(Reasoning)
        toolbox = Toolbox(tools)
        self._finder = CallFinder(
            self.source, format, toolbox, self._events.append, stream=stream_arguments
        )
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
    def thinking(self) -> bool:
        return self._thinking and not self._finder.closed_at

    @property
    def reasoning_end(self) -> int:
        return self._finder.closed_at or self._reasoning_end

    @property
    def closer_at_budget(self) -> str:
        """What ends the open reasoning in mid-sentence. If it began on a new line, it ends on one.

        Without that line break, a model that was trained with it starts its turn over.
        """
        source, start = self.source, self._reasoning_start
        on_own_line = self._prompt_ends_line or source.slice(start, start + 1) == "\n"
        lacks_break = on_own_line and source.slice(max(source.size - 1, 0), source.size) != "\n"
        return "\n" * lacks_break + self._format.reasoning.closers[0]

    @property
    def in_draft(self) -> bool:
        return self._finder.drafting

    @property
    def place_for_closer(self) -> int:
        """The last position at which a closer would end the reasoning.

        Inside a call that the reasoning drafts, it could be read as part of a string.
        """
        start = self._finder.draft_start
        return self.source.size if start is None else start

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
        if self.source.ended:
            raise ValueError("this parser has finished; make a new one for each answer")
        self.source.push(text)
        next(self._reading)
        if self._stream:
            self._finder.stream()
        return self._drain()

    def finish(self, reason: FinishReason) -> list[Event]:
        if reason not in ("stop", "length"):
            raise ValueError(f'the finish reason must be "stop" or "length", not {reason!r}')
        self.source.ended = reason
        next(self._reading, None)
        return self._drain()

    @property
    def _in_data_string(self) -> bool:
        """Whether the cursor is inside a string of an answer that is JSON."""
        if not self._answer_is_data:
            return False
        text = self.source.slice(self.answer_start, self.source.position)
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
        """Where a message may begin: take out frames, reasoning and calls without an opener."""
        source, format, answer = self.source, self._format, self._answer
        thinks, speaks = _bare(format.reasoning.openers), _bare(format.text.openers)
        idle = self._frames | _bare(format.reasoning.closers)
        wanted = markers(thinks, speaks, idle, self._triggers)
        self.at_boundary = True
        while (yield from source.run(SPACE, answer.write)):
            self._mark_answer_start()
            opened = self._opened and not source.slice(0, min(source.position, 80)).strip()
            marker = yield from source.match(wanted)
            if marker in thinks or marker in speaks or marker in idle:
                source.skip(marker)
                self._in_text |= marker in speaks
                if marker in thinks:
                    yield from self._read_reasoning()
            elif (
                not self._has_tools
                or marker in format.automaton.start.markers
                or not (yield from self._finder.unmarked(first=not answer.spoken, opened=opened))
            ):
                return True
            answer.marker()
            self._mark_answer_start()
        return False

    def _mark_answer_start(self) -> None:
        if not self._answer.spoken:
            self.answer_start = self.source.position

    def _read_text(self) -> Reading[bool]:
        """Text, up to and including a frame or a block of calls. False at the end of the turn."""
        source, answer = self.source, self._answer
        self.at_boundary = False
        closes = self._in_text or self._answer_is_data
        ends = self._frames | _bare(self._format.text.closers if closes else ())
        lines = "\n" if self._finder.line_openers.texts and not self._answer_is_data else ""
        wanted = markers(ends, self._triggers, CODE_MARKS if self._has_tools else (), lines)
        while marker := (yield from source.find(wanted, answer.write)):
            start = source.position
            if marker in ends and self._in_data_string:
                source.skip(marker)
                answer.write(marker)
            elif marker in ends:
                source.skip(marker)
                self._in_text = False
                return True
            elif marker in CODE_MARKS:
                yield from answer.read_code_mark(source, marker[0])
            elif marker == "\n":
                source.skip(marker)
                answer.write(marker)
                if not answer.fence and (yield from source.match(self._finder.line_openers)):
                    if (yield from self._finder.unmarked(first=False, opened=False)):
                        return True
            elif not (yield from answer.read_quoted(source, marker)):
                is_data = self._answer_is_data and answer.spoken
                if not is_data and (yield from self._finder.marked(marker)):
                    return True
                source.seek(max(source.position, start + len(marker)))
                answer.write(source.slice(start, source.position))
        return False

    def _read_reasoning(self) -> Reading[None]:
        source, thoughts = self.source, self._thoughts
        self._thinking, self.at_boundary = True, False
        self._reasoning_start = source.position
        thoughts.marker()
        yield from source.run(SPACE, thoughts.write)
        openers = markers(_bare(self._format.reasoning.openers))
        source.skip((yield from source.match(openers)))
        closers = _bare(self._format.reasoning.closers)
        wanted = markers(closers, self._triggers, CODE_MARKS)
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
            elif (yield from self._finder.in_reasoning(marker)):
                break
            source.seek(max(source.position, start + len(marker)))
            thoughts.write(source.slice(start, source.position))
        thoughts.marker()
        self._answer.marker()
        self._thinking, self.at_boundary = False, True
        self._reasoning_end = source.position
        self._mark_answer_start()
