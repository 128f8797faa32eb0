"""What follows when the reasoning budget has cut a model short.

The model may go on thinking after the server's closer, draft a call, reject it, and only then write a
closer of its own. Nothing shows that in advance, so all that follows a cut waits for the turn's end.
"""

from proxy.constraint.decoding.plan import BUDGET_SENTENCE
from proxy.core.events import Event, Reasoning, Repair, RepairKind, Site, locate
from proxy.formats import Format
from proxy.parsing import Scanner
from proxy.turn.emitter import EventEmitter


class ReasoningCut:
    """Owns the events that wait since the last cut. It belongs to one turn, on the event loop."""

    def __init__(self, format: Format, emitter: EventEmitter) -> None:
        self._emitter = emitter
        # Where reasoning is a message, the model has to say what kind the next one is.
        self._may_think_on = format.reasoning_closer not in format.frames
        self._last_closer = 0
        self._waiting: list[Event] | None = None

    @property
    def is_open(self) -> bool:
        """Whether it is still unknown if the text since a cut is reasoning or the answer."""
        return self._waiting is not None

    def filter(self, events: list[Event], scanner: Scanner) -> list[Event]:
        """Those of the scanner's latest events that need not wait."""
        if scanner.reasoning_closer > self._last_closer:
            self._last_closer = closer = scanner.reasoning_closer
            before = scanner.text(max(closer - 2 * len(BUDGET_SENTENCE), 0), closer)
            if before.rstrip().endswith(BUDGET_SENTENCE):
                cut = Repair(RepairKind.REASONING_CUT, "the reasoning was ended at its budget")
                self._emitter.report(locate(cut, Site(closer, scanner.reasoning_end)))
                self._waiting = [] if self._may_think_on else None
        if self._waiting is None:
            return events
        self._waiting += [event for event in events if not isinstance(event, Reasoning)]
        return [event for event in events if isinstance(event, Reasoning)]

    def close(self) -> list[Event]:
        """The events that have waited."""
        waiting, self._waiting = self._waiting or [], None
        return waiting
