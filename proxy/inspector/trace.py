"""The record of one chat turn: what the server saw of it, with its model's latest snapshot."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, replace

from proxy.core.events import shown_call
from proxy.inspector.conversations import Lineage, Sent, news, one_line, topic
from proxy.inspector.output import Delivered, Json, describe
from proxy.inspector.problems import (
    Previous,
    Problem,
    against,
    ending,
    serious_repairs,
)
from proxy.runtime.catalog import ModelCard
from proxy.runtime.interface import Accepted, GenerationTask
from proxy.turn.events import Finished, TurnEvent, Usage
from proxy.turn.snapshot import PromptAnalysis, PromptSnapshot, TurnSnapshot
from proxy.turn.trace import Repaired

_PREVIEW_PIECES = 200
"""How many of an answer's first events are enough for its row in the list."""
_SPAN_CHARACTERS = 100
"""What a span of the output counts as, in a trace's size."""


class Trace:
    """`status` is "running" until the turn finishes, fails or is cancelled.

    `sent` is the request as it came, which only the first of its choices keeps. `turn` and `prompt` are
    replaced and never changed, so a worker thread may be given them.
    """

    def __init__(
        self,
        task: GenerationTask,
        card: ModelCard,
        sent: Sent,
        choice: int,
        lineage: Lineage,
        previous: Previous | None,
    ) -> None:
        request = task.request
        self.id = lineage.id
        self.lineage = lineage
        self.card = card
        self.sent = None if choice else sent
        self.time = time.time()
        self.status = "running"
        self.tools = json.dumps([tool.definition for tool in request.tools], ensure_ascii=False)
        self.turn = TurnSnapshot(task.id, choice, Usage(0))
        self.prompt = PromptSnapshot()
        self.analysis = PromptAnalysis()
        """It is filled in when it is asked for, and stays after the model is unloaded."""
        self.size = 0
        """In characters. It is kept, since each request adds up the sizes of all traces."""
        self._previous = previous
        self._delivered = Delivered()
        self._finished: Finished | None = None
        self._error = ""
        self._began = time.perf_counter()
        self._seconds: float | None = None
        self._load_seconds: float | None = None
        """It is None until the model has accepted the request."""
        self._row: Json | None = None
        """The summary of a turn that has ended, which each poll of the page would otherwise redo."""
        speaker, said = news(request.messages)
        self._heading: Json = {
            "id": self.id,
            "request_id": task.id,
            "model": card.name,
            "context_size": card.context_size,
            "conversation": lineage.conversation,
            "choice": choice,
            "time": self.time,
            "path": sent.path,
            "topic": topic(request.messages),
            "speaker": speaker,
            "said": said,
        }
        self._measure()

    @property
    def is_waiting(self) -> bool:
        return self.status == "running" and self._load_seconds is None

    def accept(self, accepted: Accepted) -> None:
        self._load_seconds = accepted.load_seconds
        self.turn = replace(self.turn, usage=Usage(accepted.prompt_tokens))

    def record(self, events: list[TurnEvent]) -> None:
        self._delivered.add(events)
        if events and isinstance(finished := events[-1], Finished):
            self._finished = finished
            self._end(finished.reason)

    def update(self, turn: TurnSnapshot) -> None:
        self.analysis = PromptAnalysis()
        self.turn, self.prompt = replace(turn, prompt=None), turn.prompt or self.prompt
        self._measure()

    def close(self, error: str | None, *, streams: bool) -> None:
        """Unless it streams, a request that has failed or was cancelled has sent none of its answers."""
        if self.status == "running" or (error and not streams):
            self._error, self._finished = error or "", None
            self._delivered = self._delivered if streams else Delivered()
            self._end("failed" if error else "cancelled")

    def as_previous(self) -> Previous | None:
        """What the next request of the conversation is compared with, if this one has an answer."""
        if not self._finished:
            return None
        return Previous(self.id, self._finished.usage.prompt_tokens, self._digest())

    def summary(self) -> Json:
        """A row of the list. The times count from the request's arrival, through any wait for a load."""
        if self._row:
            return self._row
        turn, delivered = self.turn, self._delivered
        seconds = self._seconds or time.perf_counter() - self._began
        load_seconds = seconds if self._load_seconds is None else self._load_seconds
        row = {
            **self._heading,
            **asdict(self._finished.usage if self._finished else turn.usage),
            "status": self.status,
            "stage": "loading" if self._load_seconds is None else turn.stage,
            "evaluated": turn.evaluated,
            "to_evaluate": turn.to_evaluate,
            "stop_string": self._finished and self._finished.stop_string,
            "load_seconds": load_seconds,
            "queued_seconds": turn.queued_seconds,
            "first_seconds": turn.first_seconds and load_seconds + turn.first_seconds,
            "seconds": seconds,
            "call_count": len(delivered.calls),
            "first_call": one_line("".join(map(shown_call, delivered.calls[:1]))),
            "first_text": one_line("".join(delivered.text[:_PREVIEW_PIECES])),
            "repair_count": turn.counts.total() - turn.unreported,
            "problems": [asdict(problem) for problem in self._problems()],
        }
        self._row = None if self.status == "running" else row
        return row

    def output(self) -> Json:
        """All that changes while a turn runs. It costs no tokenizing, so the page may poll it."""
        return self.summary() | describe(self.turn, self._delivered)

    def _end(self, status: str) -> None:
        self.status, self._seconds = status, time.perf_counter() - self._began
        self._delivered.compact()
        self._measure()

    def _problems(self) -> Iterator[Problem]:
        yield from ending(self.turn, self.status, self._finished, self._error)
        yield from serious_repairs(self.turn)
        if self._previous:
            yield from against(self._previous, self.turn, self._digest())

    def _digest(self) -> int:
        """It is 0 for an answer without calls."""
        calls = tuple(map(shown_call, self._delivered.calls))
        return hash(calls) if calls else 0

    def _measure(self) -> None:
        """The prompt counts again for the messages that it was made from, and so does the output."""
        turn, contents, sent = self.turn, self.prompt.contents, self.sent
        sizes = [len(self.tools), 2 * len(self.prompt.text), _SPAN_CHARACTERS * len(turn.spans)]
        sizes += [2 * len(turn.text), len(turn.text_with_asides)]
        sizes += map(len, [*sent.body, *sent.resolved] if sent else ())
        sizes += (len(message.reasoning) for message in contents.messages)
        sizes += (len(image.thumbnail) for image in contents.images)
        for entry in turn.entries:
            changes = entry.changes if isinstance(entry, Repaired) else ()
            sizes += (len(change.before) + len(change.after or "") for change in changes)
        self.size, self._row = sum(sizes), None
