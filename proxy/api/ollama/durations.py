"""The durations in Ollama's responses, which are in nanoseconds."""

import time

from proxy.api.http.replies import Json


def nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


class RequestTimer:
    """Owns the moment at which a handler began. By then the model is loaded."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def fields(self) -> Json:
        elapsed = time.perf_counter() - self._began
        return {"total_duration": nanoseconds(elapsed), "load_duration": 0}
