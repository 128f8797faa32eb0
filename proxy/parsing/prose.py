"""Text outside calls: which of its whitespace counts, and which of it is quoted code."""

import re
from collections.abc import Callable

from proxy.core.events import Event
from proxy.parsing.source import SPACE, Reading, Source, markers

CODE_MARKS = ("`", "~~~")
RUNS = {"`": re.compile("`*"), "~": re.compile("~*")}

_BLANK = re.compile(r"[ \t]*")
_SPAN_STOPS = markers(["`", "\n"])
_LABEL = re.compile(r"[\w+#.-]*\s*")
_MAX_LABEL = 40


class Prose:
    """The answer or the reasoning. Whitespace waits until text follows it."""

    def __init__(self, event: Callable[[str], Event], emit: Callable[[Event], None]) -> None:
        self._event = event
        self._emit = emit
        self._space: list[str] = []
        self._kept = 0
        self._after_marker = False
        self.spoken = False
        self.fence = ""
        self.span = ""
        self.line_start = True
        self._span_starts_line = False
        self._label = ""
        self._unclosed_until = 0

    def write(self, text: str) -> None:
        body = text.rstrip()
        if body:
            self._emit(self._event(self._release(body) if self._space or not self.spoken else body))
            self._after_marker = False
        if len(body) < len(text):
            self._space.append(text[len(body) :])
        if self.span and len(self._label) < _MAX_LABEL:
            self._label += text.partition("\n")[0][:_MAX_LABEL]
        if "\n" in text:
            self._end_line()
            text = text.rpartition("\n")[2]
        if self.line_start and text.strip(" \t>"):
            self.line_start = False

    def marker(self) -> None:
        """A marker was taken out here. Whitespace that only separates two of them goes too."""
        if self._after_marker or not self.spoken:
            del self._space[self._kept if self.spoken else 0 :]
        self._kept = len(self._space)
        self._after_marker = self.line_start = True
        self.fence = self.span = ""

    def finish(self) -> None:
        if self._space and not self._after_marker:
            self._emit(self._event("".join(self._space)))
        self._space.clear()

    def _release(self, body: str) -> str:
        text = "".join(self._space) + body
        self._space.clear()
        if self._after_marker and not self.spoken:
            # The first line keeps its indentation.
            lead = text[: len(text) - len(text.lstrip())]
            text = text[lead.rfind("\n") + 1 or len(lead) :]
        self.spoken = True
        return text

    def _end_line(self) -> None:
        labelled = len(self._label) < _MAX_LABEL and _LABEL.fullmatch(self._label)
        if len(self.span) >= 3 and (self._span_starts_line or labelled):
            self.fence = self.span
        self.span, self.line_start = "", True

    def read_code_mark(self, source: Source, character: str) -> Reading[None]:
        """A run of backticks or tildes, which may open or close a span or a fence."""
        starts_line, start = self.line_start, source.position
        yield from source.run(RUNS[character], self.write)
        run = character * (source.position - start)
        if self.fence:
            if starts_line and run.startswith(self.fence):
                following = yield from source.run(_BLANK, self.write)
                if not following.isalnum():
                    self.fence = ""
        elif run == self.span and character == "`":
            self.span = ""
        elif not self.span and (character == "`" or starts_line):
            self.span, self._span_starts_line, self._label = run, starts_line, ""

    def read_quoted(self, source: Source, marker: str) -> Reading[bool]:
        """If the marker at the cursor is inside code, write it as text."""
        start = source.position
        if self.fence:
            source.skip(marker)
        elif self.span.startswith("`") and start >= self._unclosed_until:
            if not (yield from self._span_closes(source)):
                self._unclosed_until = source.position
                source.seek(start)
                return False
            self.span = ""
        else:
            return False
        self.write(source.slice(start, source.position))
        return True

    def _span_closes(self, source: Source) -> Reading[bool]:
        """Pass the end of the open span. As in Markdown, one that never closes is no span."""
        while stop := (yield from source.find(_SPAN_STOPS)):
            start = source.position
            yield from source.run(RUNS["`"] if stop == "`" else SPACE)
            passed = source.slice(start, source.position)
            if passed == self.span:
                return True
            if passed.count("\n") > 1:
                return False
        return source.ended == "length"
