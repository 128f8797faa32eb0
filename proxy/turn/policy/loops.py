"""Telling a model that loops from one that repeats itself for a reason.

Only exact repetition counts. The rows of a table, the cases of a test file and calls with other
arguments all differ somewhere. A grid of zeros and sixty throws of a die do not, so values and calls
may repeat for longer than prose may.
"""

import json
import re
from collections.abc import Sequence

from proxy.core.events import Repair, RepairKind, Site, ToolCall, locate
from proxy.drivers import Piece

_CHECK_EVERY = 32
"""The text is searched for a loop only once in this many tokens, which keeps the cost low."""
_PATIENCE = 8
"""How many times the limit for prose applies to calls, and to a value that the model insists on."""
_SHORT_LIMIT, _SHORT_REPEATS = 256, 8
"""A loop with a short period fills this many tokens with at least this many repeats."""
_LAYOUT = re.compile(r"\\[nrt]|[\s\\]")
"""What may differ between a text and its copy in a quoted string."""


class LoopDetector:
    """Finds a loop in one turn's calls or in its text.

    `_last_new_call` and `_last_repeat` are lengths of the turn, in tokens. `limit` is how many tokens
    of repetition make a loop in prose, and 0 turns detection off.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._calls: set[tuple[str, str]] = set()
        self._last_new_call = self._last_repeat = 0

    def is_repeat(self, call: ToolCall, tokens: int) -> bool:
        """Record a call, and say whether the turn made it before. The turn is `tokens` long."""
        key = (call.name, json.dumps(call.arguments, sort_keys=True))
        if self._limit and key in self._calls:
            self._last_repeat = tokens
            return True
        self._calls.add(key)
        self._last_new_call = tokens
        return False

    def in_calls(self, tokens: int) -> Repair | None:
        """Ask this after a repeated call: has the model brought no new one for too long?"""
        limit = self._limit * _PATIENCE
        if tokens - self._last_new_call < limit:
            return None
        return Repair(
            RepairKind.LOOP, f"the model made no new call for {limit} tokens, only repeats"
        )

    def in_text(self, pieces: Sequence[Piece], size: int, *, patient: bool) -> Repair | None:
        """Find a loop if the last `limit` tokens are one stretch of text, twice or more in a row.

        The `pieces` have `size` characters in all. Repeated calls are left to `in_calls`.
        """
        return self._periodic(pieces, size, self._limit * (_PATIENCE if patient else 1), 2)

    def with_short_period(self, pieces: Sequence[Piece], size: int, prompt: str) -> Repair | None:
        """Find such a loop early. A copy from the prompt is none, such as a table of zeros."""
        loop = self._periodic(pieces, size, _SHORT_LIMIT, _SHORT_REPEATS) if self._limit else None
        if not loop:
            return None
        half = _LAYOUT.sub("", "".join(piece.text for piece in pieces[-_SHORT_LIMIT // 2 :]))
        # Either end may lie within an escape.
        return None if half[1:-1] and half[1:-1] in _LAYOUT.sub("", prompt) else loop

    def _periodic(
        self, pieces: Sequence[Piece], size: int, limit: int, repeats: int
    ) -> Repair | None:
        beyond = len(pieces) - limit
        if not limit or beyond < self._last_repeat or beyond % _CHECK_EVERY:
            return None
        text = "".join(piece.text for piece in pieces[beyond:])
        # If the text is periodic, its first half occurs again one period later.
        period = text.find(text[: len(text) // 2], 1)
        if not 0 < period <= len(text) // repeats or not text.startswith(text[period:]):
            return None
        detail = f"the model repeated {text[:period][:80]!r} for {limit} tokens"
        return locate(Repair(RepairKind.LOOP, detail), Site(max(size - len(text), 0), size))
