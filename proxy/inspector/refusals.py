"""Requests that were refused before a turn began."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from proxy.inspector.output import Json

_MAX_ROWS = 20
_MAX_ROWS_OF_STRANGERS = 5
_STRANGERS = (401, 403)
"""Anyone who can reach the port can cause these, so they take no row from those who were let in."""
_MAX_BODY_BYTES = 100_000
_MAX_CHARACTERS = 1000
_BASE64 = re.compile(rb"(?:[A-Za-z0-9+/_-]++|\\[nr/])++")
_MAX_BASE64_BYTES, _BASE64_START_BYTES = 1000, 40


@dataclass(frozen=True)
class Refused:
    """The error that a request got. Equal ones share a row, which has the last one's time and body."""

    path: str
    status: int
    message: str
    param: str | None
    code: str | None
    model: str
    id: int = field(default=0, compare=False)
    time: float = field(default=0, compare=False)
    count: int = field(default=1, compare=False)
    body: str | None = field(default=None, compare=False)

    def summary(self) -> Json:
        """A row of the list, with the fields that it has in common with a turn's."""
        problem = {"label": f"refused {self.status}", "text": self.message, "fatal": True}
        own = {"http_status": self.status, "param": self.param, "code": self.code}
        common = {"id": self.id, "time": self.time, "path": self.path, "status": "refused"}
        common |= {"model": self.model}
        return common | own | {"count": self.count, "problems": [problem]}


class Refusals:
    """The latest refusals. `kept` holds them by id, oldest first."""

    def __init__(self, limit: int, ids: Iterator[int]) -> None:
        self.kept: dict[int, Refused] = {}
        self._limit = limit
        self._ids = ids

    def add(self, refused: Refused, body: bytes | None) -> None:
        """A client that retries keeps its row's id, so that a page which shows the row stays on it."""
        refused = replace(
            refused,
            path=refused.path[:_MAX_CHARACTERS],
            message=refused.message[:_MAX_CHARACTERS],
            model=refused.model[:_MAX_CHARACTERS],
            param=refused.param and refused.param[:_MAX_CHARACTERS],
        )
        same = next((each for each in self.kept.values() if each == refused), None)
        id, count = (self.kept.pop(same.id).id, same.count + 1) if same else (next(self._ids), 1)
        self.kept[id] = replace(refused, id=id, time=time.time(), count=count, body=_shown(body))
        is_stranger = refused.status in _STRANGERS
        alike = [each for each in self.kept.values() if (each.status in _STRANGERS) == is_stranger]
        if len(alike) > min(self._limit, _MAX_ROWS_OF_STRANGERS if is_stranger else _MAX_ROWS):
            del self.kept[alike[0].id]


def _shown(body: bytes | None) -> str | None:
    """A long body loses its middle. Its newest messages and most of its fields are at the ends."""
    if body is None:
        return None
    half, left_out = _MAX_BODY_BYTES // 2, len(body) - _MAX_BODY_BYTES
    if left_out > 0:
        body = body[:half] + f"\n[{left_out:,} bytes are left out]\n".encode() + body[-half:]
    return _BASE64.sub(_shortened, body).decode(errors="replace")


def _shortened(run: re.Match[bytes]) -> bytes:
    """The start of a file's base64 says what kind of file it is, and the rest says nothing."""
    if len(run[0]) <= _MAX_BASE64_BYTES:
        return run[0]
    left_out = len(run[0]) - _BASE64_START_BYTES
    return run[0][:_BASE64_START_BYTES] + f"[{left_out:,} bytes of base64 are left out]".encode()
