"""The record of one chat turn, while it runs and after it has ended."""

import json
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from proxy.core.errors import ProxyError
from proxy.core.events import shown_call
from proxy.inspector import titles
from proxy.inspector.conversations import Lineage, Sent
from proxy.inspector.output import Delivered, Json, describe
from proxy.inspector.problems import (
    Previous,
    Problem,
    against,
    call_as_text,
    ending,
    serious_repairs,
)
from proxy.prompt.contents import Contents, Share
from proxy.turn.chat import Chat
from proxy.turn.events import Finished, TurnEvent

_PREVIEW_PIECES = 200
"""How many of an answer's first events are enough for its row in the list."""


@dataclass
class Texts:
    """What the model read and wrote, as of one moment. `shares` is filled in when first asked for."""

    prompt: str
    contents: Contents
    prompt_tokens: int
    prefill_tokens: int
    asides: list[str]
    output: str
    """The text that the parser saw."""
    output_with_asides: str
    shares: list[Share] | None = None


class Trace:
    """Owns all that the inspector knows of one turn.

    While the turn runs, `_chat` refers to it, and `summary`, `output` and `texts` read it afresh.
    `close` keeps their last results and drops `_chat`, which frees the turn's tokens and parser.
    `status` is "running" until then, or until the turn finishes or fails. `sent` is the request as
    it came, which only the first of its choices keeps.

    Only the event loop uses a trace. A worker thread may be given its `texts`.
    """

    def __init__(
        self, chat: Chat, sent: Sent, choice: int, lineage: Lineage, previous: Previous | None
    ) -> None:
        request = chat.request
        self.id = lineage.id
        self.lineage = lineage
        self.model = chat.info.name
        self.request_id = chat.prepared.id
        self.sent = None if choice else sent
        self.time = time.time()
        self.status = "running"
        self.usage = chat.usage
        self.tools = json.dumps([tool.definition for tool in request.tools], ensure_ascii=False)
        self._chat: Chat | None = chat
        self._previous = previous
        self._delivered = Delivered()
        self._finished: Finished | None = None
        self._error = ""
        self._began = time.perf_counter()
        self._queued_seconds: float | None = None
        self._first_seconds: float | None = None
        speaker, said = titles.news(request.messages)
        self._summary: Json = {
            "id": self.id,
            "request_id": self.request_id,
            "model": self.model,
            "context_size": chat.info.context_size,
            "conversation": lineage.conversation,
            "choice": choice,
            "time": self.time,
            "path": sent.path,
            "topic": titles.topic(request.messages),
            "speaker": speaker,
            "said": said,
        }
        self._output = ""
        """The JSON of `output`, once the turn has ended. As text, its size is known."""
        self._texts = self._read_texts(chat)
        self._calls_digest = 0
        self.size = self._measure()
        """In characters. It is kept, since each request adds up the sizes of all traces."""

    def record(self, events: list[TurnEvent]) -> None:
        if self._first_seconds is None and self._chat:
            seconds = time.perf_counter() - self._began
            if self._queued_seconds is None and self._chat.record.has_started:
                self._queued_seconds = seconds
            if self.usage.completion_tokens:
                self._first_seconds = seconds
        self._delivered.add(events)
        if events and isinstance(finished := events[-1], Finished):
            self._finished, self.status = finished, finished.reason

    def fail(self, error: Exception) -> None:
        """As for the client, an unforeseen error's text is left to the log."""
        self.status = "failed"
        self._error = str(error) if isinstance(error, ProxyError) else "the log has the cause"

    def close(self) -> None:
        self.status = "cancelled" if self.status == "running" else self.status
        self._summary, self._output = self.summary(), json.dumps(self.output(), ensure_ascii=False)
        self._texts, self._calls_digest = self.texts(), self._digest()
        self._chat, self._delivered = None, Delivered()
        self.size = self._measure()

    def as_previous(self) -> Previous | None:
        """What the next request of the conversation is compared with, if this one has an answer."""
        if self._chat or not self._finished:
            return None
        return Previous(self.id, self.usage.prompt_tokens, self._calls_digest)

    def summary(self) -> Json:
        """A row of the list."""
        if not (chat := self._chat):
            return self._summary
        record, delivered = chat.record, self._delivered
        return (
            self._summary
            | asdict(self.usage)
            | {
                "status": self.status,
                "stage": record.stage,
                "evaluated": record.evaluated,
                "to_evaluate": record.to_evaluate,
                "stop_string": self._finished and self._finished.stop_string,
                "queued_seconds": self._queued_seconds,
                "first_seconds": self._first_seconds,
                "seconds": time.perf_counter() - self._began,
                "call_count": len(delivered.calls),
                "first_call": titles.one_line("".join(map(shown_call, delivered.calls[:1]))),
                "first_text": titles.one_line("".join(delivered.text[:_PREVIEW_PIECES])),
                "repair_count": record.counts.total() - record.unreported,
                "problems": [asdict(problem) for problem in self._problems(chat)],
            }
        )

    def output(self) -> Json:
        if not (chat := self._chat):
            return dict(json.loads(self._output))
        transcript = chat.transcript
        asides = {position: aside.text for position, aside in transcript.asides.items()}
        prefilled = sum(len(piece.text) for piece in chat.prepared.prefill)
        return describe(
            transcript.text, chat.scanner, chat.record, self._delivered, asides, prefilled
        )

    def texts(self) -> Texts:
        if self._chat:
            earlier, self._texts = self._texts, self._read_texts(self._chat)
            if earlier.prompt_tokens == self._texts.prompt_tokens:
                self._texts.shares = earlier.shares
        return self._texts

    def _problems(self, chat: Chat) -> Iterator[Problem]:
        yield from ending(chat, self.status, self._finished, self._error)
        if self.status == "stop" and not self._delivered.calls:
            yield from call_as_text(chat, "".join(self._delivered.text))
        yield from serious_repairs(chat)
        if self._previous:
            yield from against(self._previous, chat, self._digest())

    def _read_texts(self, chat: Chat) -> Texts:
        transcript = chat.transcript
        return Texts(
            chat.prompt.text,
            Contents.of(chat.prompt.rendered, chat.prompt.notes),
            self.usage.prompt_tokens,
            len(chat.prepared.prefill),
            [aside.text for aside in transcript.asides.values()],
            transcript.text,
            transcript.text_with_asides,
        )

    def _digest(self) -> int:
        """It is 0 for an answer without calls."""
        calls = tuple(map(shown_call, self._delivered.calls))
        return hash(calls) if calls else 0

    def _measure(self) -> int:
        """The prompt counts a second time, for the messages that it was made from."""
        texts = self._texts
        reasoning = sum(len(message.reasoning) for message in texts.contents.messages)
        sent = len(self.sent.body) + len(self.sent.resolved) if self.sent else 0
        kept = (self.tools, self._output, texts.output, texts.output_with_asides)
        thumbnails = sum(len(image.thumbnail) for image in texts.contents.images)
        return sent + reasoning + thumbnails + 2 * len(texts.prompt) + sum(map(len, kept))
