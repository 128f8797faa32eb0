"""Recognising our own turns when a client sends them back, so that their tokens are reused.

Clients re-serialise arguments, reorder keys and trim or drop reasoning. A turn that still means what
we generated goes back into the prompt as the very tokens that the cache holds.
"""

import hashlib
import json
import threading
from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any

from proxy.core.events import Reasoning, Text, ToolCall
from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.core.vocabulary import Generated, Markup, Prompt, Segment, Vocabulary, any_of
from proxy.formats import Format
from proxy.parsing import PROMPT_END, Scanner
from proxy.prompt.history import add_paragraph, split_reasoning

_MAX_TOKENS = 500_000
_MAX_TURNS = 4096


@dataclass(frozen=True)
class _Turn:
    stem: int
    """The length of the prompt before the turn, without an empty reasoning block at its end."""
    digest: bytes
    lead: str
    """That block, which templates leave out of past turns."""
    generated: Generated
    meaning: str
    reasoning: str
    sent_reasoning: str
    """Without the definitions that were brought into it."""
    place: bytes
    """Stands for the turn and the messages before it."""
    notes: tuple[str, ...]
    """What the server added to the message before it."""


def _meaning(content: str, calls: list[tuple[str, dict[str, Any]]]) -> str:
    # Some clients write 7.0 as 7.
    numbers = json.loads(
        json.dumps(calls), parse_float=lambda t: int(f) if (f := float(t)).is_integer() else f
    )
    return json.dumps([content.strip(), numbers], sort_keys=True)


def _meaning_of(message: Message) -> str:
    return _meaning(message.content, [(call.name, call.arguments) for call in message.calls])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


class TurnTokenCache:
    def __init__(self, format: Format, vocabulary: Vocabulary) -> None:
        self._format = format
        self._ends = any_of(
            text for text, token in vocabulary.controls.items() if token in vocabulary.stops
        )
        self._turns: OrderedDict[tuple[bytes, str], _Turn] = OrderedDict()
        self._tokens = 0
        self._lock = threading.Lock()

    def remember(
        self,
        request: Request,
        rendered: str,
        generated: Generated,
        parsed: str,
        notes: tuple[str, ...],
    ) -> None:
        """`rendered` is the prompt as the template wrote it, and `parsed` what the parser read."""
        meaning, sent = self._read(rendered, parsed, request.tools)
        whole = sent
        if generated.text != parsed:
            whole = self._read(rendered, generated.text, request.tools)[1]
        stem, place = self._stem(rendered), hashlib.sha256()
        for text in (*map(_meaning_of, self._tokenize(request.messages)), meaning):
            place.update(text.encode())
        digest = hashlib.sha256(_encoded(rendered[:stem])).digest()
        turn = _Turn(
            stem, digest, rendered[stem:], generated, meaning, whole, sent, place.digest(), notes
        )
        with self._lock:
            replaced = self._turns.pop((digest, meaning), None)
            self._turns[digest, meaning] = turn
            self._tokens += len(generated.tokens) - (
                len(replaced.generated.tokens) if replaced else 0
            )
            while self._tokens > _MAX_TOKENS or len(self._turns) > _MAX_TURNS:
                self._tokens -= len(self._turns.popitem(last=False)[1].generated.tokens)

    def restored(self, messages: tuple[Message, ...]) -> list[Message]:
        """Give back the notes that the client never saw, and the reasoning that it dropped or has
        only as it was sent. The template decides whether reasoning is shown.
        """
        with self._lock:
            known = {
                turn.place: turn for turn in self._turns.values() if turn.reasoning or turn.notes
            }
        if not known:
            return self._tokenize(messages)
        place = hashlib.sha256()
        result: list[Message] = []
        for message in self._tokenize(messages):
            place.update(_meaning_of(message).encode())
            if turn := known.get(place.digest()) if message.role == "assistant" else None:
                for note in turn.notes:
                    add_paragraph(result, note)
                if message.reasoning.strip() in {"", turn.sent_reasoning} - {turn.reasoning}:
                    message = replace(message, reasoning=turn.reasoning or message.reasoning)
            result.append(message)
        return result

    def with_own_tokens(self, prompt: Prompt, tools: tuple[Tool, ...]) -> Prompt:
        with self._lock:
            turns = list(reversed(self._turns.values()))
        turns.sort(key=lambda turn: turn.stem)  # at one place, the newest first
        text, digest = prompt.text, hashlib.sha256()
        segments: list[Segment] = []
        hashed = copied = 0
        for turn in turns:
            if not copied <= turn.stem < len(text):
                continue
            digest.update(_encoded(text[hashed : turn.stem]))
            hashed = turn.stem
            if digest.digest() == turn.digest and (end := self._end_of(turn, prompt, tools)):
                segments += [*prompt.slice(copied, turn.stem), Markup(turn.lead), turn.generated]
                copied = end
                with self._lock:
                    if (turn.digest, turn.meaning) in self._turns:
                        self._turns.move_to_end((turn.digest, turn.meaning))
        return Prompt((*segments, *prompt.slice(copied, len(text)))) if copied else prompt

    def _tokenize(self, messages: tuple[Message, ...]) -> list[Message]:
        return [split_reasoning(message, self._format) for message in messages]

    def _end_of(self, turn: _Turn, prompt: Prompt, tools: tuple[Tool, ...]) -> int | None:
        """Where the template's rendering of `turn` ends, if that is what stands at its place."""
        text = prompt.text
        ends = (found.start() for found in self._ends.finditer(text, turn.stem))
        end = next((at for at in ends if isinstance(prompt.slice(at, at + 1)[0], Markup)), None)
        own = turn.lead + turn.generated.text
        if end is None or text[turn.stem : end] == own:
            return turn.stem + len(own) if text.startswith(own, turn.stem) else None
        same = self._read(text[: turn.stem], text[turn.stem : end], tools) == (
            turn.meaning,
            turn.reasoning,
        )
        return end if same else None

    def _read(self, before: str, text: str, tools: tuple[Tool, ...]) -> tuple[str, str]:
        scanner = Scanner(self._format, tools, before[-PROMPT_END:])
        events = scanner.feed(text) + scanner.finish("stop")
        content = "".join(event.text for event in events if isinstance(event, Text))
        calls = [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        return _meaning(content, calls), reasoning.strip()

    def _stem(self, rendered: str) -> int:
        stem = rendered
        for markers in (self._format.reasoning.closers, self._format.reasoning.openers):
            bare = stem.rstrip()
            stem = next(
                (bare.removesuffix(marker) for marker in markers if bare.endswith(marker)), stem
            )
        return len(stem)
