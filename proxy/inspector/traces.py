"""Recent and running turns, in bounded memory."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate, count

from proxy.core.errors import ProxyError
from proxy.core.events import Reasoning, Repair, Text, ToolCall
from proxy.inspector.conversations import Lineage, Sent
from proxy.turn.chat import Chat
from proxy.turn.events import Finished, TurnEvent

MAX_CHARACTERS = 16_000_000
"""The most text that all traces may hold together."""


class Trace:
    """The record of one chat turn: its prompt, output, calls, repairs and timing.

    While the turn runs, `_chat` refers to it, and the prompt and output here are a snapshot that
    `refresh` renews. `close` takes the last snapshot and drops `_chat`, which frees the turn's tokens
    and parser. `status` is "running" until then, or until the turn finishes or fails.

    `output` is the text that the parser saw, and `output_in_context` also has the notes that were
    injected for the model alone. `unlisted` names the tools whose definitions are not in the
    prompt's list. `overruled` has the start, end and description of each place in `output` where
    the constraint replaced the model's token, up to the first 200. `sent` is the request as it came,
    which only the first of its choices keeps.

    Only the event loop changes a trace. `views.detail` reads it on a worker thread, without a lock.
    """

    def __init__(self, id: int, chat: Chat, sent: Sent | None, lineage: Lineage) -> None:
        request = chat.request
        self.id = id
        self.sent = sent
        self.lineage = lineage
        self.time = time.time()
        self.status = "running"
        self.usage = chat.usage
        self.title = next((m.content[-200:] for m in request.messages[::-1] if m.content), "")
        self.system = "\n\n".join(m.content for m in request.messages if m.role == "system")
        self.tools = json.dumps([tool.definition for tool in request.tools], ensure_ascii=False)
        self.unlisted = {t.name for t in request.tools if t.deferred} | chat.prompt.unseen
        self.calls: list[ToolCall] = []
        self.repairs: list[Repair] = []
        self.first_seconds: float | None = None
        self._began = time.perf_counter()
        self._chat: Chat | None = chat
        self.refresh()

    def refresh(self) -> None:
        if chat := self._chat:
            pieces, self.output = chat.transcript.pieces, chat.transcript.text
            self.prompt, self.taken_back = chat.prompt.text, chat.taken_back
            self.output_in_context = chat.transcript.text_with_asides
            self.seconds = time.perf_counter() - self._began
            starts = accumulate((len(piece.text) for piece in pieces), initial=0)
            self.overruled = [
                (start, start + len(piece.text), piece.overruled.detail)
                for start, piece in zip(starts, pieces, strict=False)
                if piece.overruled
            ][:200]
            self.size = self._measure()
            """It is kept, since each request adds up the sizes of all traces."""

    def _measure(self) -> int:
        """In characters. The output counts a second time, as an estimate of calls and repairs."""
        outputs = (self.output, self.output, self.output_in_context, *self.taken_back)
        sent = len(self.sent.body) + len(self.sent.resolved) if self.sent else 0
        return sent + sum(map(len, (self.prompt, self.system, self.tools, *outputs)))

    def record(self, event: TurnEvent) -> None:
        if isinstance(event, ToolCall):
            self.calls.append(event)
        elif isinstance(event, Repair):
            self.repairs.append(event)
        elif isinstance(event, Finished):
            self.status = event.reason

    def time_first_token(self) -> None:
        if self.first_seconds is None and self.usage.completion_tokens:
            self.first_seconds = time.perf_counter() - self._began

    def close(self) -> None:
        self.refresh()
        self._chat = None
        self.status = "abandoned" if self.status == "running" else self.status


class Traces:
    """Owns the traces of the latest chat turns. `kept` holds them by id, oldest first.

    Whenever a turn begins or ends, the oldest are evicted until at most `limit` are left and they fit
    in `MAX_CHARACTERS`. A `limit` of 0 turns tracing off. Worker threads call `traced`, which changes
    nothing; only the event loop changes `kept`.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.kept: dict[int, Trace] = {}
        self._ids = count(1)

    def traced(self, chat: Chat, sent: Sent | None = None) -> AsyncGenerator[list[TurnEvent]]:
        """The turn's events. Its trace begins when they are first iterated, and not before."""
        return self._recorded(chat, sent) if self.limit else chat.run()

    def conversation(self, trace: Trace) -> list[Sent]:
        """The requests of the trace's conversation that are still kept, oldest first."""
        own = trace.lineage.conversation
        return [t.sent for t in self.kept.values() if t.sent and t.lineage.conversation == own]

    async def _recorded(self, chat: Chat, sent: Sent | None) -> AsyncGenerator[list[TurnEvent]]:
        id, earlier = next(self._ids), (t.lineage for t in self.kept.values() if t.sent)
        trace = Trace(id, chat, sent, Lineage(id, chat.request, earlier))
        self.kept[trace.id] = trace
        self._evict()
        try:
            async with aclosing(chat.run()) as turn:
                async for events in turn:
                    trace.time_first_token()
                    for event in events:
                        if not isinstance(event, Text | Reasoning):
                            trace.record(event)
                    yield events
        except Exception as error:
            trace.status = f"failed: {error}" if isinstance(error, ProxyError) else "failed"
            raise
        finally:
            trace.close()
            self._evict()

    def _evict(self) -> None:
        size = sum(trace.size for trace in self.kept.values())
        while len(self.kept) > self.limit or size > MAX_CHARACTERS:
            size -= self.kept.pop(next(iter(self.kept))).size
