"""What the server remembers of conversations: its own turns, and clients' reasoning.

These decide how a prompt is rendered, so a cached state is of use only with them. They are therefore
stored beside the prompt cache on disk, as one JSON record each, and read back at the start.
"""

import contextlib
import json
import threading
from dataclasses import dataclass, field
from typing import Any

from cachetools import FIFOCache, LRUCache

from proxy.drivers import Caching
from proxy.formats.writing import Call

_MAX_TOKENS = 500_000
"""How many generated tokens all the kept turns may have together."""
_MAX_TURNS = 4096
"""Bounds the number of turns as well, since each request looks through all of them."""
_MAX_CHARACTERS = 2_000_000
"""Of the reasoning that clients have sent."""
_VERSION = 2
"""Of the records. One with another version is ignored."""


@dataclass(frozen=True)
class Turn:
    """One generated turn, with what is needed to recognise it in a later request."""

    id_digest: str
    """The hash of its request's id and salt."""
    history_digest: str
    """The hash of the meaning of all that came before the turn."""
    start: int
    """Where the turn begins in the rendered prompt. It begins with `prompt_tail`."""
    prompt_digest: str
    """The hash of the salt, and of the rendered prompt up to `start`."""
    prompt_tail: str
    """An open or empty reasoning block that ended the prompt. Templates omit it from past turns."""
    text: str
    """All that was generated, with the server's asides. `tokens` are its tokens."""
    tokens: list[int]
    content: str
    calls: list[Call]
    meaning: str
    """The content and the calls in a canonical form."""
    reasoning: str
    """The reasoning as the model saw it, with any notes and definitions that were injected."""
    sent_reasoning: str
    """The reasoning as the client got it, without them."""
    notes: list[str]
    """The notes that the server added to the message before the turn."""
    allowed_tools: list[str]
    """If the model was told anything, the tools that it could call in the end."""
    demand: str
    """What the reply had to be: "call", "answer" for a JSON one, or "" for whatever the model liked."""
    renderings: dict[bytes, bool] = field(default_factory=dict)
    """By its hash, whether a text of the template has been found to mean this turn. It is not stored."""

    @property
    def key(self) -> tuple[str, str, str]:
        return self.prompt_digest, self.meaning, self.reasoning


class Memory:
    """Owns the most recently used of those, for one model. It has a lock, for use on any thread.

    A turn that is used is removed and inserted again, so the turns are in the order of their last use.
    """

    def __init__(self, disk: Caching | None = None) -> None:
        self._turns: FIFOCache[tuple[str, str, str], Turn] = FIFOCache(
            _MAX_TOKENS, getsizeof=lambda turn: len(turn.tokens)
        )
        self._reasoning: LRUCache[str, str] = LRUCache(_MAX_CHARACTERS, getsizeof=len)
        self._lock = threading.Lock()
        self._disk = disk
        for record in disk.stored_records() if disk else ():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                self._restore(json.loads(record))

    def add_turn(self, turn: Turn) -> None:
        if self._insert(turn):
            self._store(turn={key: v for key, v in vars(turn).items() if key != "renderings"})

    def mark_used(self, turn: Turn) -> None:
        with self._lock:
            if stored := self._turns.pop(turn.key, None):
                self._turns[turn.key] = stored

    def newest_turns_first(self) -> list[Turn]:
        with self._lock:
            return list(self._turns.values())[::-1]

    def clear(self) -> None:
        with self._lock:
            self._turns.clear()
            self._reasoning.clear()

    def add_reasoning(self, history_digest: str, reasoning: str) -> None:
        """Keep the reasoning with which a client sent the last message of this history."""
        if len(reasoning) <= _MAX_CHARACTERS and reasoning != self.reasoning_of(history_digest):
            with self._lock:
                self._reasoning[history_digest] = reasoning
            self._store(history=history_digest, reasoning=reasoning)

    def reasoning_of(self, history_digest: str) -> str:
        with self._lock:
            return self._reasoning.get(history_digest, "")

    def _insert(self, turn: Turn) -> bool:
        if len(turn.tokens) > self._turns.maxsize:
            return False
        with self._lock:
            self._turns.pop(turn.key, None)
            self._turns[turn.key] = turn
            if len(self._turns) > _MAX_TURNS:
                self._turns.popitem()
        return True

    def _store(self, **fields: object) -> None:
        if self._disk:
            record = json.dumps({"version": _VERSION} | fields, separators=(",", ":"))
            self._disk.store_record(record.encode())

    def _restore(self, record: dict[str, Any]) -> None:
        if record["version"] != _VERSION:
            return
        if "turn" in record:
            self._insert(Turn(**record["turn"]))
        else:
            self._reasoning[record["history"]] = record["reasoning"]
