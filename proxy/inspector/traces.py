"""Recent and running turns, and recent refusals, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from itertools import count

from proxy.inspector.conversations import Lineage, Sent
from proxy.inspector.refusals import Refusals
from proxy.inspector.trace import Trace
from proxy.runtime.catalog import ModelCard
from proxy.runtime.interface import Accepted, GenerationTask, Update
from proxy.turn.snapshot import TurnSnapshot

MAX_CHARACTERS = 16_000_000
"""The most text that all traces may hold together."""


class Traces:
    """The traces of the latest chat turns. `kept` holds them by id, oldest first.

    Whenever a turn begins or grows, the oldest are evicted until at most `limit` are left and they fit
    in `MAX_CHARACTERS`. `refusals` share their ids, but have limits of their own, so that they evict
    no trace. A `limit` of 0 turns both off.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.kept: dict[int, Trace] = {}
        self._ids: Iterator[int] = count(1)
        self.refusals = Refusals(limit, self._ids)

    def begin(self, task: GenerationTask, card: ModelCard, sent: Sent) -> list[Trace]:
        """A trace for each choice. The later ones join the conversation of the first."""
        earlier = [trace.lineage for trace in self.kept.values() if trace.sent]
        traces: list[Trace] = []
        for choice in range(task.choices):
            lineage = Lineage(next(self._ids), task.request, earlier)
            if traces:
                lineage.conversation = traces[0].lineage.conversation
            parent = self.kept.get(lineage.parent or 0)
            previous = parent.as_previous() if parent and parent.card.name == card.name else None
            traces.append(Trace(task, card, sent, choice, lineage, previous))
        self.kept |= {trace.id: trace for trace in traces}
        return traces

    def update(self, turn: TurnSnapshot) -> None:
        for trace in reversed(self.kept.values()):
            if (trace.turn.request_id, trace.turn.choice) == (turn.request_id, turn.choice):
                trace.update(turn)
                return self.evict()

    def forget(self, stored_as: str) -> None:
        """Drop the trace of a response that its client has deleted."""
        for id in [t.id for t in self.kept.values() if t.sent and t.sent.stored_as == stored_as]:
            del self.kept[id]

    def conversation(self, trace: Trace) -> list[Sent]:
        """The requests of the trace's conversation that are still kept, oldest first."""
        own = trace.lineage.conversation
        return [t.sent for t in self.kept.values() if t.sent and t.lineage.conversation == own]

    def evict(self) -> None:
        """A request that waits for a load may yet be refused, so it takes no other's place."""
        counted = deque(trace for trace in self.kept.values() if not trace.is_waiting)
        size = sum(trace.size for trace in counted)
        while len(counted) > self.limit or size > MAX_CHARACTERS:
            size -= self.kept.pop(counted.popleft().id).size


class Tracing:
    """Follows one request. Its traces begin with its first update, which may be the wait for a load."""

    def __init__(
        self, traces: Traces, task: GenerationTask, card: ModelCard, sent: Sent, *, streams: bool
    ) -> None:
        self._traces = traces
        self._task = task
        self._card = card
        self._sent = sent
        self._streams = streams
        self._own: list[Trace] = []

    def take(self, update: Update) -> None:
        self._own = self._own or self._traces.begin(self._task, self._card, self._sent)
        if isinstance(update, tuple):
            self._own[update[0]].record(update[1])
        elif isinstance(update, Accepted):
            self._sent.image_sizes.update(update.image_sizes)
            for trace in self._own:
                trace.accept(update)
            self._traces.evict()

    def end(self, error: str | None) -> None:
        for trace in self._own:
            trace.close(error, streams=self._streams)
        self._traces.evict()

    def discard(self) -> None:
        for trace in self._own:
            self._traces.kept.pop(trace.id, None)
