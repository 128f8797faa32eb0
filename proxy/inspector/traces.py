"""Recent and running turns, and recent refusals, in bounded memory."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from itertools import count

from proxy.inspector.conversations import Lineage, Sent
from proxy.inspector.refusals import Refusals
from proxy.inspector.trace import Trace
from proxy.turn.chat import Chat
from proxy.turn.events import TurnEvent

MAX_CHARACTERS = 16_000_000
"""The most text that all traces may hold together."""


class Traces:
    """Owns the traces of the latest chat turns. `kept` holds them by id, oldest first.

    Whenever a turn begins or ends, the oldest are evicted until at most `limit` are left and they fit
    in `MAX_CHARACTERS`. `refusals` share their ids, but have limits of their own, so that they evict
    no trace. A `limit` of 0 turns both off. Worker threads call `traced`, which changes nothing; only
    the event loop changes `kept`.
    """

    def __init__(self, limit: int, on_close: Callable[[Trace], None] = lambda _: None) -> None:
        """`on_close` gets each trace when its turn has ended. From then on a trace is plain data."""
        self.limit = limit
        self._on_close = on_close
        self.kept: dict[int, Trace] = {}
        self.ids: Iterator[int] = count(1)
        self.refusals = Refusals(limit, self.ids)

    def traced(
        self, chat: Chat, sent: Sent, choice: int, id: int | None = None
    ) -> AsyncGenerator[list[TurnEvent]]:
        """The turn's events. Its trace begins when they are first iterated, and not before."""
        return self._recorded(chat, sent, choice, id) if self.limit else chat.run()

    def keep(self, trace: Trace) -> None:
        self.kept[trace.id] = trace
        self._evict()

    def conversation(self, trace: Trace) -> list[Sent]:
        """The requests of the trace's conversation that are still kept, oldest first."""
        own = trace.lineage.conversation
        return [t.sent for t in self.kept.values() if t.sent and t.lineage.conversation == own]

    async def _recorded(
        self, chat: Chat, sent: Sent, choice: int, id: int | None
    ) -> AsyncGenerator[list[TurnEvent]]:
        trace = self._begin(chat, sent, choice, id or next(self.ids))
        try:
            async with aclosing(chat.run()) as turn:
                async for events in turn:
                    trace.record(events)
                    yield events
        except Exception as error:
            for each in self.kept.values():  # the error ends the request's other choices too
                if each.request_id == trace.request_id and each.status == "running":
                    each.fail(error)
            raise
        finally:
            trace.close()
            self._on_close(trace)
            self._evict()

    def _begin(self, chat: Chat, sent: Sent, choice: int, id: int) -> Trace:
        """The later choices of a request join the conversation of its first."""
        firsts = [trace for trace in self.kept.values() if trace.sent]
        lineage = Lineage(id, chat.request, (trace.lineage for trace in firsts))
        for first in firsts if choice else ():
            if first.request_id == chat.prepared.id:
                lineage.conversation = first.lineage.conversation
        parent = self.kept.get(lineage.parent or 0)
        trace = Trace(chat, sent, choice, lineage, parent.as_previous() if parent else None)
        self.keep(trace)
        return trace

    def _evict(self) -> None:
        size = sum(trace.size for trace in self.kept.values())
        while len(self.kept) > self.limit or size > MAX_CHARACTERS:
            size -= self.kept.pop(next(iter(self.kept))).size
