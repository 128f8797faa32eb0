"""How long a turn's prefill and its decode take."""

import time

from proxy.drivers import Capabilities, Output, Piece, Started
from proxy.turn.events import Durations


class Stopwatch:
    """Owns the moments at which one turn's prefill began and its first token came.

    Only the driver's outputs show those, for a call is no event until all of it is generated. A
    driver that does not say when a job leaves its queue has that wait counted as prefill.
    """

    def __init__(self, capabilities: Capabilities) -> None:
        self._knows_queue = capabilities.reports_progress
        self._began = time.perf_counter()
        self._first_token: float | None = None

    def observe(self, outputs: list[Output]) -> None:
        if self._first_token is not None:
            return
        if any(isinstance(output, Piece) for output in outputs):
            self._first_token = time.perf_counter()
        elif self._knows_queue and any(isinstance(output, Started) for output in outputs):
            self._began = time.perf_counter()

    def read(self) -> Durations:
        now = time.perf_counter()
        first_token = now if self._first_token is None else self._first_token
        return Durations(first_token - self._began, now - first_token)
