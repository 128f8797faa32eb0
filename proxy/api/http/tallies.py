"""Counting and timing an answer as its events pass, for the metrics."""

import time
from collections import Counter
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Protocol

from proxy.api.http.replies import Choice
from proxy.core.events import Repair, ToolCall
from proxy.turn.events import Finished, Usage


@dataclass
class Tally:
    """What one answer came to. It has a `usage` and its `seconds` only if it finished."""

    finish: str = "unfinished"
    calls: int = 0
    repairs: Counter[str] = field(default_factory=Counter)
    first_output_seconds: float | None = None
    seconds: float = 0
    usage: Usage | None = None


class Observer(Protocol):
    """The metrics, or the way to them from a model's process. The event loop calls it."""

    def answer_began(self) -> None: ...

    def answer_ended(self, tally: Tally) -> None: ...


async def observed(choice: Choice, observer: Observer) -> Choice:
    """The same events."""
    began, tally = time.perf_counter(), Tally()
    observer.answer_began()
    try:
        async with aclosing(choice):
            async for events in choice:
                for event in events:
                    if isinstance(event, Repair):
                        tally.repairs[event.kind] += 1
                        continue
                    if tally.first_output_seconds is None:
                        tally.first_output_seconds = time.perf_counter() - began
                    if isinstance(event, ToolCall):
                        tally.calls += 1
                    elif isinstance(event, Finished):
                        tally.finish, tally.usage = event.reason, event.usage
                        tally.seconds = time.perf_counter() - began
                yield events
    finally:
        observer.answer_ended(tally)
