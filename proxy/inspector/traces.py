"""Recent and running turns, in bounded memory."""

import json
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from itertools import accumulate, count

from proxy.core.errors import ProxyError
from proxy.core.events import Reasoning, Repair, Text, ToolCall
from proxy.turn.chat import Chat
from proxy.turn.events import Finished, TurnEvent

MAX_CHARACTERS = 8_000_000


class Trace:
    """It follows its turn while that runs, and then keeps only text."""

    def __init__(self, id: int, chat: Chat) -> None:
        request = chat.request
        self.id = id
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

    @property
    def size(self) -> int:
        # The calls and the repairs hold about as much as the output.
        outputs = (self.output, self.output, self.output_as_read, *self.taken_back)
        return sum(map(len, (self.prompt, self.system, self.tools, *outputs)))

    def refresh(self) -> None:
        if chat := self._chat:
            pieces, self.output = chat.transcript.pieces, chat.transcript.text
            self.prompt, self.taken_back = chat.prompt.text, chat.taken_back
            self.output_as_read = chat.transcript.text_as_read
            self.seconds = time.perf_counter() - self._began
            starts = accumulate((len(piece.text) for piece in pieces), initial=0)
            self.overruled = [
                (start, start + len(piece.text), piece.overruled.detail)
                for start, piece in zip(starts, pieces, strict=False)
                if piece.overruled
            ][:200]

    def take(self, event: TurnEvent) -> None:
        if isinstance(event, ToolCall):
            self.calls.append(event)
        elif isinstance(event, Repair):
            self.repairs.append(event)
        elif isinstance(event, Finished):
            self.status = event.reason

    def see_progress(self) -> None:
        if self.first_seconds is None and self.usage.completion_tokens:
            self.first_seconds = time.perf_counter() - self._began

    def close(self) -> None:
        self.refresh()
        self._chat = None
        self.status = "abandoned" if self.status == "running" else self.status


class Traces:
    """Only the event loop changes it."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.kept: dict[int, Trace] = {}
        self._ids = count(1)

    def following(self, chat: Chat) -> AsyncGenerator[list[TurnEvent]]:
        return self._follow(chat) if self.limit else chat.run()

    async def _follow(self, chat: Chat) -> AsyncGenerator[list[TurnEvent]]:
        trace = Trace(next(self._ids), chat)
        self.kept[trace.id] = trace
        self._trim()
        try:
            async with aclosing(chat.run()) as turn:
                async for events in turn:
                    trace.see_progress()
                    for event in events:
                        if not isinstance(event, Text | Reasoning):
                            trace.take(event)
                    yield events
        except Exception as error:
            trace.status = f"failed: {error}" if isinstance(error, ProxyError) else "failed"
            raise
        finally:
            trace.close()
            self._trim()

    def _trim(self) -> None:
        size = sum(trace.size for trace in self.kept.values())
        while len(self.kept) > self.limit or size > MAX_CHARACTERS:
            size -= self.kept.pop(next(iter(self.kept))).size
