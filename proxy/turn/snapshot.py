"""A turn's state as plain data, for the inspector, which may be in another process."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from proxy.parsing import Span
from proxy.prompt.contents import Contents, Share
from proxy.prompt.encoder import EncodedPrompt
from proxy.turn.chat import Chat
from proxy.turn.events import TurnEvent, Usage
from proxy.turn.trace import Injected, Repaired, Stage


@dataclass(frozen=True)
class PromptSnapshot:
    text: str = ""
    contents: Contents = field(default=Contents((), "[]", (), ()))


@dataclass(frozen=True)
class PromptAnalysis:
    """What only the model's tokenizer can tell of a prompt. None stands for what it could not tell."""

    shares: list[Share] | None = None
    matched_characters: int | None = None
    """How much of the prompt's text agreed with the closest cached prompt."""


@dataclass(frozen=True)
class TurnSnapshot:
    """The defaults describe a turn that has not begun. `TurnRecord` explains the fields that it has."""

    request_id: str
    choice: int
    usage: Usage
    prompt: PromptSnapshot | None = None
    """A prompt is large, so it is left out if the turn's previous snapshot had the same."""
    max_tokens: int = 0
    stage: Stage = "queued"
    has_started: bool = False
    evaluated: int = 0
    to_evaluate: int = 0
    queued_seconds: float | None = None
    first_seconds: float | None = None
    """From the turn's start to its first token."""
    text: str = ""
    """The text that the parser saw."""
    text_with_asides: str = ""
    spans: list[Span] = field(default_factory=list)
    has_spoken: bool = False
    asides: dict[int, str] = field(default_factory=dict)
    """The server's words inside the turn, by their positions in `text`."""
    prefill_tokens: int = 0
    prefill_characters: int = 0
    entries: list[Repaired | Injected] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    unreported: int = 0


class ObservedChat:
    """Runs a chat, and gives `listener` its snapshot after its first events and at its end."""

    def __init__(self, chat: Chat, choice: int, listener: Callable[[TurnSnapshot], None]) -> None:
        self._chat = chat
        self._choice = choice
        self._listener = listener
        self._published_prompt: EncodedPrompt | None = None
        self._queued_seconds: float | None = None
        self._first_seconds: float | None = None

    async def run(self) -> AsyncGenerator[list[TurnEvent]]:
        chat, began = self._chat, time.perf_counter()
        try:
            async with aclosing(chat.run()) as turn:
                async for events in turn:
                    if self._first_seconds is None:
                        seconds = time.perf_counter() - began
                        if self._queued_seconds is None and chat.record.has_started:
                            self._queued_seconds = seconds
                        if chat.usage.completion_tokens:
                            self._first_seconds = seconds
                    yield events
                    if not self._published_prompt:  # which a crash would otherwise take with it
                        self.publish()
        finally:
            self.publish()

    def publish(self) -> None:
        chat, prompt = self._chat, None
        record, transcript, prefill = chat.record, chat.transcript, chat.prepared.prefill
        if (encoded := chat.prompt) is not self._published_prompt:
            prompt = PromptSnapshot(encoded.text, Contents.of(encoded.rendered, encoded.notes))
            self._published_prompt = encoded
        record.catch_up()
        self._listener(
            TurnSnapshot(
                chat.prepared.id,
                self._choice,
                replace(chat.usage),
                prompt,
                max_tokens=chat.prepared.max_tokens,
                stage=record.stage,
                has_started=record.has_started,
                evaluated=record.evaluated,
                to_evaluate=record.to_evaluate,
                queued_seconds=self._queued_seconds,
                first_seconds=self._first_seconds,
                text=transcript.text,
                text_with_asides=transcript.text_with_asides,
                spans=[span for span in chat.scanner.spans() if span[1] > span[0]],
                has_spoken=bool(chat.scanner.spoken),
                asides={position: aside.text for position, aside in transcript.asides.items()},
                prefill_tokens=len(prefill),
                prefill_characters=sum(len(piece.text) for piece in prefill),
                entries=record.entries.copy(),
                counts=record.counts.copy(),
                unreported=record.unreported,
            )
        )
