"""Text outside calls: which of its whitespace counts, and which of it is quoted code."""

import re
from collections.abc import Callable
from typing import Literal

from proxy.core.events import Event, Reasoning, Text
from proxy.parsing.source import BLANK, FENCE_RUNS, SPACE, Reading, Source, markers

_SpanKind = Literal["text", "reasoning", "call", "marker", "undecided"]
Span = tuple[int, int, _SpanKind]
"""A start, an end, and what lies between them."""

CODE_MARKS = ("`", "~~~")
_SPAN_STOPS = markers(["`", "\n"])
_LABEL = re.compile(r"[\w+#.-]*\s*")
_INDENT = "    "
_MAX_LABEL = 40
"""Longer text behind backticks is no fence's label, so no more of it is kept."""


class Prose:
    """Emits the answer or the reasoning, and follows its Markdown code, in which markup is quoted.

    Whitespace waits in `_held_space` until text follows, because it is dropped if it only frames a
    marker. At most one of `fence` and `code_span` is set. A run of three or more backticks starts as
    a span, and becomes a fence at the end of its line if it began that line or only a label such as
    `json` follows it.
    """

    def __init__(
        self,
        source: Source,
        event: type[Text | Reasoning],
        emit: Callable[[Event], None],
        runs: list[Span] | None,
    ) -> None:
        """The position of what is written is added to `runs`, where neighbours of one kind merge."""
        self._source = source
        self._event = event
        self._emit = emit
        self._runs = runs
        self._kind: _SpanKind = "text" if event is Text else "reasoning"
        self._held_space: list[str] = []
        self._space_before_marker = 0
        """How many of the held pieces came before the last marker. They are part of the text."""
        self._after_marker = False
        """Whether only whitespace has come since the last marker."""
        self.spoken = False
        """Whether any text but whitespace has been emitted."""
        self.fence = ""
        """The run of backticks or tildes that opened the present fenced block."""
        self.code_span = ""
        """The run that opened the present inline code."""
        self.line_start = True
        self._code_span_starts_line = False
        self._is_indented = False
        """Whether the open run stands four or more columns into its line."""
        self._label = ""
        self._no_span_until = 0
        """A search for a span's end has failed up to here, so it is not repeated for each marker."""

    def write(self, text: str) -> None:
        """Take the text that ends at the cursor."""
        if (runs := self._runs) is not None:
            end = self._source.position
            start = end - len(text)
            if runs and runs[-1][1] == start and runs[-1][2] == self._kind:
                start = runs.pop()[0]
            runs.append((start, end, self._kind))
        body = text.rstrip()
        if body:
            is_held = self._held_space or not self.spoken
            self._emit(self._event(self._with_held_space(body) if is_held else body))
            self._after_marker = False
        if len(body) < len(text):
            self._held_space.append(text[len(body) :])
        if self.code_span and len(self._label) < _MAX_LABEL:
            self._label += text.partition("\n")[0][:_MAX_LABEL]
        if "\n" in text:
            self._end_line()
            text = text.rpartition("\n")[2]
        if self.line_start and text.strip(" \t>"):
            self.line_start = False

    def drop_marker(self) -> None:
        """A marker was taken out here. Whitespace before any text, or between markers, goes too."""
        if self._after_marker or not self.spoken:
            del self._held_space[self._space_before_marker if self.spoken else 0 :]
        self._space_before_marker = len(self._held_space)
        self._after_marker = self.line_start = True
        self.fence = self.code_span = ""

    def finish(self) -> None:
        """Emit the last whitespace, unless it follows a marker."""
        if self._held_space and not self._after_marker:
            self._emit(self._event("".join(self._held_space)))
        self._held_space.clear()

    def _with_held_space(self, body: str) -> str:
        text = "".join(self._held_space) + body
        self._held_space.clear()
        if self._after_marker and not self.spoken:
            # Blank lines behind a marker are framing, but the first line keeps its indentation.
            lead = text[: len(text) - len(text.lstrip())]
            text = text[lead.rfind("\n") + 1 or len(lead) :]
        self.spoken = True
        return text

    def _end_line(self) -> None:
        labelled = len(self._label) < _MAX_LABEL and _LABEL.fullmatch(self._label)
        if len(self.code_span) >= 3 and (self._code_span_starts_line or labelled):
            self.fence = self.code_span
        self.code_span, self.line_start = "", True

    def read_code_mark(self, character: str) -> Reading[None]:
        """A run of backticks or tildes, which may open or close a code span or a fence."""
        source, starts_line, start = self._source, self.line_start, self._source.position
        yield from source.run(FENCE_RUNS[character], self.write)
        run = character * (source.position - start)
        if self.fence:
            if starts_line and run.startswith(self.fence):
                following = yield from source.run(BLANK, self.write)
                if not following.isalnum():
                    self.fence = ""
        elif run == self.code_span and character == "`":
            self.code_span = ""
        elif not self.code_span and (character == "`" or starts_line):
            self.code_span, self._code_span_starts_line, self._label = run, starts_line, ""
            before = source.before(start, len(_INDENT))
            self._is_indented = before == _INDENT or before.endswith("\t")

    def read_quoted(self, marker: str, pass_call: Callable[[], Reading[None]]) -> Reading[bool]:
        """If the marker at the cursor is inside code, write it as text.

        A fence at the margin quotes all that follows. Any other run of backticks may be a stray, and
        quotes a call only if it is closed behind that call, which `pass_call` passes.
        """
        source, start = self._source, self._source.position
        is_at_margin = self._code_span_starts_line and not self._is_indented
        if self.fence and (is_at_margin or not source.can_replay):
            source.skip(marker)
        elif self.fence:
            yield from pass_call()
            if not (yield from source.find(markers([self.fence]))) and source.ended == "stop":
                self.fence = ""
                source.seek(start)
                return False
            source.seek(start + len(marker))
        elif self.code_span.startswith("`") and start >= self._no_span_until:
            if self._label.strip():  # A span that begins with the marker is clearly about it.
                yield from pass_call()
            if not (yield from self._span_closes()):
                self._no_span_until = source.position
                source.seek(start)
                return False
            self.code_span = ""
        else:
            return False
        self.write(source.slice(start, source.position))
        return True

    def _span_closes(self) -> Reading[bool]:
        """Pass the end of the open span. As in Markdown, one that never closes is no span."""
        source = self._source
        while stop := (yield from source.find(_SPAN_STOPS)):
            start = source.position
            yield from source.run(FENCE_RUNS["`"] if stop == "`" else SPACE)
            passed = source.slice(start, source.position)
            if passed == self.code_span:  # After a space and before a word, it opens another span.
                is_spaced = source.before(start).isspace()
                return not (is_spaced and (yield from source.peek()).isalnum())
            if passed.count("\n") > 1:
                return False  # a blank line ends the paragraph
        return source.ended == "length"  # after a cut, it might still have closed
