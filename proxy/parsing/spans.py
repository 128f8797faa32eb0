"""A scanner that also records where in the model's output each piece of prose stood."""

from collections.abc import Callable, Iterable

from proxy.core.events import Event, Text
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.parsing.prose import Prose
from proxy.parsing.scanner import Scanner

Span = tuple[int, int, str]
"""A start, an end, and what lies between them, such as "text" or "reasoning"."""


class SpanScanner(Scanner):
    """Owns `spans`: the runs of text and of reasoning so far, in order, with neighbours merged.

    Only the inspector needs them, so the plain `Scanner` does not pay for recording them. Like any
    scanner, it belongs to the thread that feeds it.
    """

    def __init__(self, format: Format, tools: Iterable[Tool], prompt_end: str) -> None:
        self.spans: list[Span] = []
        super().__init__(format, tools, prompt_end)

    def _new_prose(self, event: Callable[[str], Event]) -> Prose:
        spans, source, kind = self.spans, self._source, "text" if event is Text else "reasoning"

        class LocatedProse(Prose):
            def write(self, text: str) -> None:
                start = source.position - len(text)
                if spans and spans[-1][1:] == (start, kind):
                    start = spans.pop()[0]
                spans.append((start, source.position, kind))
                super().write(text)

        return LocatedProse(event, self._events.append)
