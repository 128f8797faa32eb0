"""What has gone to the client so far. A turn that is taken back part of the way repeats nothing."""

import logging
import os
from collections import Counter

from proxy.core.events import (
    ArgumentsDelta,
    CallStart,
    Event,
    Reasoning,
    Repair,
    RepairKind,
    Text,
    ToolCall,
)
from proxy.core.request import Request
from proxy.parsing import is_attempt
from proxy.turn.events import Scored, TurnEvent
from proxy.turn.stops import StopFilter

_log = logging.getLogger("proxy.turn")
_MAX_REPAIRS_OF_A_KIND = 32


class EventEmitter:
    """Owns the events that wait for the client, and the count of those that went before.

    After a rewind the parser gives its events again from the start. `_seen` counts what the present
    parser has given, and `_sent` the most that any has, so only what goes beyond that is new.
    """

    def __init__(self, request: Request, prefilled: list[Event]) -> None:
        """`prefilled` is what the parser makes of the request's prefill, which the client has."""
        self.stops = StopFilter(request.stop)
        self.calls = 0
        self.waiting_scores: list[Scored] = []
        self._one_call = request.one_call
        self._ready: list[TurnEvent] = []
        self._held: list[TurnEvent] | None = None
        self._sent: Counter[type] = Counter()
        self._seen: Counter[type] = Counter()
        self._repairs: Counter[str] = Counter()
        self._prefilled: dict[type, str] = {
            kind: "".join(
                e.text for e in prefilled if isinstance(e, Text | Reasoning) and type(e) is kind
            )
            for kind in (Text, Reasoning)
        }

    @property
    def has_text(self) -> bool:
        return bool(self._sent[Text])

    @property
    def has_answer(self) -> bool:
        return bool(self.calls) or self.has_text

    @property
    def streaming_call(self) -> bool:
        """Whether the client has the start of a call, and not its end."""
        return bool(self._sent[CallStart])

    @property
    def was_cut(self) -> bool:
        return RepairKind.TRUNCATED_CALL in self._repairs

    def begin_again(self) -> None:
        """The parser starts over, so its events are counted from the start too."""
        self._seen.clear()

    def skip_first_space(self) -> None:
        """After a lead-in, the answer's first word comes with a space that belongs to the lead-in."""
        self._prefilled[Text] += " "

    def put(self, event: Event) -> None:
        """Take one of the parser's events."""
        if self.stops.found:
            return
        if isinstance(event, Repair):
            if self._new(Repair, 1):
                self.report(event)
                if is_attempt(event):
                    self._forget_open_call()
        elif isinstance(event, Text | Reasoning):
            text = self._unprefilled(type(event), self._new_text(type(event), event.text))
            self._send(Text(self.stops.feed(text)) if isinstance(event, Text) else Reasoning(text))
        elif isinstance(event, ToolCall):
            if self._new(ToolCall, 1):
                self._put_call(event)
        elif self._seen[ToolCall] == self._sent[ToolCall] and not (self._one_call and self.calls):
            self._put_part(event)

    def report(self, repair: Repair) -> None:
        """Take a repair that does not come from the parser."""
        self._repairs[repair.kind] += 1
        if self._repairs[repair.kind] <= _MAX_REPAIRS_OF_A_KIND:
            _log.info("%s: %s", repair.kind, repair.detail.encode("unicode_escape").decode()[:300])
            self._ready.append(repair)

    def hold(self) -> None:
        """Keep what follows from the client, since it may turn out to be a loop."""
        self._held = self._held or []

    def release(self, *, drop: bool = False) -> None:
        self._ready += [] if drop else self._held or []
        self._held = None

    def take(self, *, last: bool = False) -> list[TurnEvent]:
        if last:
            self.release()
            self._ready += self.waiting_scores
            self.waiting_scores = []
            self._send(Text(self.stops.flush()))
        ready, self._ready = self._ready, []
        return ready

    def _put_call(self, call: ToolCall) -> None:
        self._forget_open_call()
        if self._one_call and self.calls:
            why = f"only one call is allowed, so {call.name!r} was dropped"
            return self.report(Repair(RepairKind.EXTRA_CALL, why))
        self._send(Text(self.stops.flush()))
        self._send(call)
        self.calls += 1

    def _put_part(self, part: CallStart | ArgumentsDelta) -> None:
        """The counts of parts are for the open call alone."""
        if isinstance(part, ArgumentsDelta):
            return self._send(ArgumentsDelta(self._new_text(ArgumentsDelta, part.text)))
        if self._seen[CallStart]:  # the same text is now read as another call
            self._forget_open_call()
        if self._new(CallStart, 1):
            self._send(Text(self.stops.flush()))
            self._send(part)

    def _forget_open_call(self) -> None:
        for counts in (self._seen, self._sent):
            counts[CallStart] = counts[ArgumentsDelta] = 0

    def _new(self, kind: type, size: int) -> int:
        self._seen[kind] += size
        new = min(size, max(0, self._seen[kind] - self._sent[kind]))
        self._sent[kind] += new
        return new

    def _new_text(self, kind: type, text: str) -> str:
        return text[len(text) - self._new(kind, len(text)) :]

    def _unprefilled(self, kind: type, text: str) -> str:
        """Text is compared and not counted, since a prefill may end in half a marker."""
        known = self._prefilled[kind]
        if not known or not text:
            return text
        same = len(os.path.commonprefix([known, text]))  # noqa: RUF071 - these are not paths
        self._prefilled[kind] = known[same:] if same == len(text) else ""
        return text[same:]

    def _send(self, event: Event) -> None:
        if not isinstance(event, Text | Reasoning | ArgumentsDelta) or event.text:
            target = self._ready if self._held is None else self._held
            target += [*self.waiting_scores, event]
            self.waiting_scores = []
