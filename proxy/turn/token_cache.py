"""Recognises our own turns when a client sends them back, so that their tokens are reused.

Clients re-serialise arguments, reorder keys and trim or drop reasoning, and the template then renders
the turn in its own way. The prompt would differ from what the KV cache holds, and all from that turn
on would be prefilled again. So a turn that still means what we generated goes back into the prompt as
the very tokens that were generated. That takes two steps:

1. Before rendering, `restore_history` puts back what the client never saw or has dropped.
2. After rendering, `reuse_tokens` replaces the template's text for each such turn with its tokens.
"""

import hashlib
import json
import threading
from dataclasses import dataclass, replace
from typing import Any

from cachetools import FIFOCache

from proxy.core.events import Reasoning, Text, ToolCall
from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.core.vocabulary import Generated, Markup, Prompt, Segment, Vocabulary, any_of
from proxy.formats import Format
from proxy.parsing import PROMPT_END, Scanner
from proxy.prompt.history import add_paragraph, split_reasoning

_MAX_TOKENS = 500_000
"""How many generated tokens all the kept turns may have together."""
_MAX_TURNS = 4096
"""Bounds the number of turns as well, since each request looks through all of them."""


@dataclass(frozen=True)
class _Turn:
    """One generated turn, with what is needed to recognise it in a later request."""

    start: int
    """Where the turn begins in the rendered prompt. It begins with `prompt_tail`."""
    prompt_digest: bytes
    """The hash of the rendered prompt up to `start`."""
    prompt_tail: str
    """An open or empty reasoning block that ended the prompt. Templates omit it from past turns."""
    generated: Generated
    meaning: str
    """The turn's text and calls in the canonical form of `_meaning`."""
    reasoning: str
    """The reasoning as the model saw it, with any notes and definitions that were injected."""
    sent_reasoning: str
    """The reasoning as the client got it, without them."""
    history_digest: bytes
    """The hash of the meanings of all the messages up to and including this turn."""
    notes: tuple[str, ...]
    """The notes that the server added to the message before the turn."""

    @property
    def key(self) -> tuple[bytes, str]:
        return self.prompt_digest, self.meaning


class _TurnStore:
    """The most recently used turns, within `_MAX_TOKENS` and `_MAX_TURNS`. Any thread may call it.

    A turn that is used is removed and inserted again, so the turns are in the order of their last use.
    """

    def __init__(self) -> None:
        self._turns: FIFOCache[tuple[bytes, str], _Turn] = FIFOCache(
            _MAX_TOKENS, getsizeof=lambda turn: len(turn.generated.tokens)
        )
        self._lock = threading.Lock()

    def add(self, turn: _Turn) -> None:
        with self._lock:
            if len(turn.generated.tokens) > self._turns.maxsize:
                self._turns.clear()  # It evicts every other turn, and still does not fit.
                return
            self._turns.pop(turn.key, None)
            self._turns[turn.key] = turn
            if len(self._turns) > _MAX_TURNS:
                self._turns.popitem()

    def mark_used(self, turn: _Turn) -> None:
        with self._lock:
            if stored := self._turns.pop(turn.key, None):
                self._turns[turn.key] = stored

    def oldest_first(self) -> list[_Turn]:
        with self._lock:
            return list(self._turns.values())


class TurnTokenCache:
    """Owns the recent turns of one model, for all its clients. It is in memory only.

    The event loop calls `remember` at the end of a turn, while worker threads call the other methods
    as they render prompts. Only the store changes, and it has a lock.
    """

    def __init__(self, format: Format, vocabulary: Vocabulary) -> None:
        self._format = format
        self._stop_pattern = any_of(
            text for text, token in vocabulary.controls.items() if token in vocabulary.stops
        )
        self._store = _TurnStore()

    def remember(
        self,
        request: Request,
        rendered: str,
        generated: Generated,
        parsed: str,
        notes: tuple[str, ...],
    ) -> None:
        """Keep a finished turn.

        `rendered` is its prompt as the template wrote it. `generated` is the turn with the server's
        asides, and `parsed` is its text without them.
        """
        meaning, sent_reasoning = self._parse(rendered, parsed, request.tools)
        reasoning = sent_reasoning
        if generated.text != parsed:
            reasoning = self._parse(rendered, generated.text, request.tools)[1]
        history = hashlib.sha256()
        for text in (*map(_meaning_of, self._split_reasoning(request.messages)), meaning):
            history.update(text.encode())
        start = self._turn_start(rendered)
        self._store.add(
            _Turn(
                start=start,
                prompt_digest=hashlib.sha256(_encoded(rendered[:start])).digest(),
                prompt_tail=rendered[start:],
                generated=generated,
                meaning=meaning,
                reasoning=reasoning,
                sent_reasoning=sent_reasoning,
                history_digest=history.digest(),
                notes=notes,
            )
        )

    def restore_history(self, messages: tuple[Message, ...]) -> list[Message]:
        """The messages, with the notes and the full reasoning of each turn that is recognised.

        Reasoning that the client has edited is left as it is. The template still decides whether any
        reasoning is shown.
        """
        turns = self._store.oldest_first()
        known = {turn.history_digest: turn for turn in turns if turn.reasoning or turn.notes}
        if not known:
            return self._split_reasoning(messages)
        history = hashlib.sha256()
        result: list[Message] = []
        for message in self._split_reasoning(messages):
            history.update(_meaning_of(message).encode())
            if turn := known.get(history.digest()) if message.role == "assistant" else None:
                for note in turn.notes:
                    add_paragraph(result, note)
                if message.reasoning.strip() in {"", turn.sent_reasoning} - {turn.reasoning}:
                    message = replace(message, reasoning=turn.reasoning or message.reasoning)
            result.append(message)
        return result

    def reuse_tokens(self, prompt: Prompt, tools: tuple[Tool, ...]) -> Prompt:
        """The prompt, with the generated tokens in place of each turn that is recognised.

        Turns are tried in the order of their positions, so that the prompt is hashed only once. Of
        several at one position, the most recently used comes first.
        """
        turns = self._store.oldest_first()[::-1]
        turns.sort(key=lambda turn: turn.start)
        text, digest = prompt.text, hashlib.sha256()
        segments: list[Segment] = []
        hashed = copied = 0
        for turn in turns:
            if not copied <= turn.start < len(text):
                continue
            digest.update(_encoded(text[hashed : turn.start]))
            hashed = turn.start
            if digest.digest() == turn.prompt_digest and (end := self._end_of(turn, prompt, tools)):
                segments += prompt.slice(copied, turn.start)
                segments += [Markup(turn.prompt_tail), turn.generated]
                copied = end
                self._store.mark_used(turn)
        return Prompt((*segments, *prompt.slice(copied, len(text)))) if copied else prompt

    def _split_reasoning(self, messages: tuple[Message, ...]) -> list[Message]:
        return [split_reasoning(message, self._format) for message in messages]

    def _end_of(self, turn: _Turn, prompt: Prompt, tools: tuple[Tool, ...]) -> int | None:
        """Where the template's rendering of `turn` ends, or None if something else is in its place.

        The rendering runs up to the next stop token that the template wrote. It matches if it has
        the same text as the turn, or parses to the same meaning and reasoning.
        """
        text = prompt.text
        stops = (found.start() for found in self._stop_pattern.finditer(text, turn.start))
        end = next((at for at in stops if isinstance(prompt.slice(at, at + 1)[0], Markup)), None)
        own = turn.prompt_tail + turn.generated.text
        if end is None or text[turn.start : end] == own:
            return turn.start + len(own) if text.startswith(own, turn.start) else None
        found = self._parse(text[: turn.start], text[turn.start : end], tools)
        return end if found == (turn.meaning, turn.reasoning) else None

    def _parse(self, before: str, text: str, tools: tuple[Tool, ...]) -> tuple[str, str]:
        """The meaning and the reasoning of a turn's `text`, which follows the prompt `before`."""
        scanner = Scanner(self._format, tools, before[-PROMPT_END:])
        events = scanner.feed(text) + scanner.finish("stop")
        content = "".join(event.text for event in events if isinstance(event, Text))
        calls = [(event.name, event.arguments) for event in events if isinstance(event, ToolCall)]
        reasoning = "".join(event.text for event in events if isinstance(event, Reasoning))
        return _meaning(content, calls), reasoning.strip()

    def _turn_start(self, rendered: str) -> int:
        """The length of a prompt without the `<think>` or `<think></think>` that may end it."""
        head = rendered
        for markers in (self._format.reasoning.closers, self._format.reasoning.openers):
            bare = head.rstrip()
            head = next(
                (bare.removesuffix(marker) for marker in markers if bare.endswith(marker)), head
            )
        return len(head)


def _meaning(content: str, calls: list[tuple[str, dict[str, Any]]]) -> str:
    """A form of a turn that survives a client: text is stripped, keys are sorted, and 7.0 is 7."""
    numbers = json.loads(
        json.dumps(calls), parse_float=lambda t: int(f) if (f := float(t)).is_integer() else f
    )
    return json.dumps([content.strip(), numbers], sort_keys=True)


def _meaning_of(message: Message) -> str:
    return _meaning(message.content, [(call.name, call.arguments) for call in message.calls])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
