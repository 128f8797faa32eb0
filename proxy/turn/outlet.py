"""What has gone to the client so far. A turn that is taken back part of the way repeats nothing."""

import logging
from collections import Counter

from proxy.events import ArgumentsDelta, CallStart, Event, Reasoning, Repair, Text, ToolCall
from proxy.request import Request
from proxy.turn.events import Scored, TurnEvent
from proxy.turn.stops import StopFilter

_log = logging.getLogger("proxy.turn")
_MAX_REPAIRS_OF_A_KIND = 32


class Outlet:
    def __init__(self, request: Request) -> None:
        self.stops = StopFilter(request.stop)
        self.calls = 0
        self.streaming_call = False
        self.waiting_scores: list[Scored] = []
        self._one_call = request.one_call
        self._ready: list[TurnEvent] = []
        self._sent: Counter[type] = Counter({Text: len(request.prefill)})
        self._seen: Counter[type] = Counter()
        self._repairs: Counter[str] = Counter()

    @property
    def has_answer(self) -> bool:
        return bool(self.calls or self._sent[Text])

    @property
    def was_cut(self) -> bool:
        return "truncated-call" in self._repairs

    def begin_again(self) -> None:
        """The parser starts over, so its events are counted from the start too."""
        self._seen.clear()

    def put(self, event: Event) -> None:
        if self.stops.found:
            return
        if isinstance(event, Repair):
            self._repairs[event.kind] += 1
            if self._repairs[event.kind] <= _MAX_REPAIRS_OF_A_KIND:
                _log.info(
                    "%s: %s", event.kind, event.detail.encode("unicode_escape").decode()[:300]
                )
                self._ready.append(event)
        elif isinstance(event, Text | Reasoning):
            text = event.text[len(event.text) - self._new(type(event), len(event.text)) :]
            self._send(Text(self.stops.feed(text)) if isinstance(event, Text) else Reasoning(text))
        elif self._is_repeat(event):
            return
        elif self._one_call and self.calls:
            if isinstance(event, ToolCall):
                self.put(
                    Repair("extra-call", f"only one call is allowed, so {event.name!r} was dropped")
                )
        else:
            self._send(Text(self.stops.flush()))
            self._send(event)
            self.calls += isinstance(event, ToolCall)
            self.streaming_call = isinstance(event, CallStart | ArgumentsDelta)

    def take(self, *, last: bool = False) -> list[TurnEvent]:
        if last:
            self._ready += self.waiting_scores
            self.waiting_scores = []
            self._send(Text(self.stops.flush()))
        ready, self._ready = self._ready, []
        return ready

    def _is_repeat(self, event: Event) -> bool:
        if isinstance(event, ToolCall):
            return not self._new(ToolCall, 1)
        return self._seen[ToolCall] < self._sent[ToolCall]

    def _new(self, kind: type, size: int) -> int:
        self._seen[kind] += size
        new = min(size, max(0, self._seen[kind] - self._sent[kind]))
        self._sent[kind] += new
        return new

    def _send(self, event: Event) -> None:
        if not isinstance(event, Text | Reasoning) or event.text:
            self._ready += [*self.waiting_scores, event]
            self.waiting_scores = []
