"""What the server keeps of conversations: its own turns, and the reasoning that clients have sent.

These decide how a prompt is rendered, so a cached state is of use only with them. They are therefore
written to the prompt cache's journal, and read back at the start. The driver takes a record as bytes,
and only this module knows that it is one of these JSON objects:

    {"version": 3, "turn": {the fields of an OwnTurn}}
    {"version": 3, "history": DIGEST, "reasoning": TEXT}
"""

import contextlib
import json
import threading
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from cachetools import FIFOCache, LRUCache

from proxy.drivers import Caching
from proxy.formats.writing import Call
from proxy.prompt.reuse.canonical import canonical_form

_MAX_TOKENS = 500_000
"""How many generated tokens all the kept turns may have together."""
_MAX_TURNS = 4096
"""The number of turns is bounded as well, since each request looks through all of them."""
_MAX_CHARACTERS = 2_000_000
"""How much of the reasoning that clients have sent is kept."""
_VERSION = 3
"""A record of another version is ignored."""


@dataclass(frozen=True)
class OwnTurn:
    """One generated turn, with what is needed to recognise it in a later request."""

    id_digest: str
    """The hash of its request's id and salt."""
    history_digest: str
    """The hash of the canonical form of all that came before the turn."""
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

    @cached_property
    def canonical(self) -> str:
        return canonical_form(self.content, self.calls)

    @cached_property
    def renderings(self) -> dict[bytes, bool]:
        """Whether a text of the template has been found to be this turn, by that text's hash."""
        return {}

    @property
    def key(self) -> tuple[str, str, str]:
        return self.prompt_digest, self.canonical, self.reasoning


class TurnStore:
    """One model's most recently used turns and reasoning, behind a lock.

    A turn that is used is removed and inserted again, so the turns are in the order of their last use.
    """

    def __init__(self, disk: Caching | None = None) -> None:
        self._turns: FIFOCache[tuple[str, str, str], OwnTurn] = FIFOCache(
            _MAX_TOKENS, getsizeof=lambda turn: len(turn.tokens)
        )
        self._reasoning: LRUCache[str, str] = LRUCache(_MAX_CHARACTERS, getsizeof=len)
        self._lock = threading.Lock()
        self._disk = disk
        for record in disk.stored_records() if disk else ():
            with contextlib.suppress(ValueError, TypeError, KeyError):
                self._restore(json.loads(record))

    def add_turn(self, turn: OwnTurn) -> None:
        if self._insert(turn):
            self._write(turn={field.name: getattr(turn, field.name) for field in fields(turn)})

    def mark_used(self, turn: OwnTurn) -> None:
        with self._lock:
            if stored := self._turns.pop(turn.key, None):
                self._turns[turn.key] = stored

    def newest_turns_first(self) -> list[OwnTurn]:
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
            self._write(history=history_digest, reasoning=reasoning)

    def reasoning_of(self, history_digest: str) -> str:
        with self._lock:
            return self._reasoning.get(history_digest, "")

    def _insert(self, turn: OwnTurn) -> bool:
        if len(turn.tokens) > self._turns.maxsize:
            return False
        with self._lock:
            self._turns.pop(turn.key, None)
            self._turns[turn.key] = turn
            if len(self._turns) > _MAX_TURNS:
                self._turns.popitem()
        return True

    def _write(self, **members: object) -> None:
        if self._disk:
            record = json.dumps({"version": _VERSION} | members, separators=(",", ":"))
            self._disk.store_record(record.encode())

    def _restore(self, record: dict[str, Any]) -> None:
        if record["version"] != _VERSION:
            return
        if "turn" in record:
            self._insert(OwnTurn(**record["turn"]))
        else:
            self._reasoning[record["history"]] = record["reasoning"]
