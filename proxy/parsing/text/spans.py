"""A scanner that also records what it took each part of the model's output for."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Literal

from proxy.core.events import Event, Text
from proxy.parsing.source import Source
from proxy.parsing.text.prose import Prose
from proxy.parsing.text.scanner import Scanner

SpanKind = Literal["text", "reasoning", "call", "marker", "undecided"]
Span = tuple[int, int, SpanKind]
"""A start, an end, and what lies between them."""


class _LocatedProse(Prose):
    """Adds the position of what it is given to `runs`, in which neighbours of one kind are merged."""

    def __init__(
        self,
        event: Callable[[str], Event],
        emit: Callable[[Event], None],
        source: Source,
        runs: list[Span],
    ) -> None:
        super().__init__(event, emit)
        self._source = source
        self._runs = runs
        self._kind: SpanKind = "text" if event is Text else "reasoning"

    def write(self, text: str) -> None:
        runs, end = self._runs, self._source.position
        start = end - len(text)
        if runs and runs[-1][1] == start and runs[-1][2] == self._kind:
            start = runs.pop()[0]
        runs.append((start, end, self._kind))
        super().write(text)


class SpanScanner(Scanner):
    """Owns `_runs`, the positions of the text and the reasoning so far, in order.

    Only a turn's own parser needs them, so the library's and the guide's do not pay for recording
    them. Like any scanner, it belongs to the thread that feeds it.
    """

    @cached_property
    def _runs(self) -> list[Span]:
        return []

    def _new_prose(self, event: Callable[[str], Event]) -> Prose:
        return _LocatedProse(event, self._events.append, self._source, self._runs)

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
