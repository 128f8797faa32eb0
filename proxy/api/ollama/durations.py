"""The durations in Ollama's responses, which are in nanoseconds."""

import time

from proxy.api.http.middleware import received
from proxy.api.http.replies import Json


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class RequestTimer:
    """Owns the moment at which a handler began, and how long its request had waited for a load."""

    def __init__(self) -> None:
        self._began = time.perf_counter()
        request = received.get(None)
        self._waited = request.handover.load_seconds if request and request.handover else 0

    def fields(self) -> Json:
        elapsed = time.perf_counter() - self._began + self._waited
        return {"total_duration": nanoseconds(elapsed), "load_duration": nanoseconds(self._waited)}
