"""Telling a model that loops from one that repeats itself for a reason.

Only exact repetition counts. The rows of a table, the cases of a test file and calls with other
arguments all differ somewhere, and a few deliberate repeats stay below the limit.
"""

import json
from collections.abc import Sequence

from proxy.core.events import Repair, RepairKind, ToolCall
from proxy.drivers import Piece

_CHECK_EVERY = 32


class LoopDetector:
    """Owns the calls that one turn has made. `limit` is in tokens, and 0 finds no loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: set[tuple[str, str]] = set()
        self._last_new_call = 0

    def is_repeat(self, call: ToolCall, tokens: int) -> bool:
        """Whether the turn, which is `tokens` long, has made this call before."""
        key = (call.name, json.dumps(call.arguments, sort_keys=True))
        if self._limit and key in self._calls:
            return True
        self._calls.add(key)
        self._last_new_call = tokens
        return False

    def in_calls(self, tokens: int) -> Repair | None:
        """After a repeated call. Some formats number their calls, so the text itself may differ."""
        if tokens - self._last_new_call < self._limit:
            return None
        return Repair(
            RepairKind.LOOP, f"the model made no new call for {self._limit} tokens, only repeats"
        )

    def in_text(self, pieces: Sequence[Piece]) -> Repair | None:
        """A loop is one stretch of text, twice or more in a row, over all of the last tokens."""
        beyond = len(pieces) - self._limit
        if not self._limit or beyond < 0 or beyond % _CHECK_EVERY:
            return None
        text = "".join(piece.text for piece in pieces[beyond:])
        period = text.find(text[: len(text) // 2], 1)
        if not 0 < period <= len(text) // 2 or not text.startswith(text[period:]):
            return None
        return Repair(
            RepairKind.LOOP, f"the model repeated {text[:period][:80]!r} for {self._limit} tokens"
        )
