"""What a pass costs on this machine, as measured while it runs."""

import bisect
from time import perf_counter

from proxy.drivers.llama.backend import Backend, Feed
from proxy.drivers.llama.prefill_cost import PrefillCost

_CALIBRATED_SIZES = (1, 2, 3, 4, 8, 16)
_CALIBRATION_SECONDS = 1.0
_FRESH_PASSES = 32


class Costs:
    def __init__(self) -> None:
        self._prefill = PrefillCost()
        self._ratios = {1: 1.0, 2: 2.0}
        self._sizes = [1, 2]
        self._single = 0.0
        self._since_single = _FRESH_PASSES

    @property
    def per_token(self) -> float:
        """Seconds for each token of a prompt, without the fixed cost of a pass."""
        return self._prefill.per_token

    @per_token.setter
    def per_token(self, seconds: float) -> None:
        self._prefill.per_token = seconds

    def calibrate(self, backend: Backend, token: int) -> None:
        """Time small passes, which also brings the weights into memory."""
        backend.decode([Feed(0, 0, [token], 1)])
        best: dict[int, float] = {}
        began = perf_counter()
        for _ in range(5):
            for size in _CALIBRATED_SIZES:
                backend.trim(0, 0)
                start = perf_counter()
                backend.decode([Feed(0, 0, [token] * size, min(size, backend.max_outputs))])
                best[size] = min(best.get(size, float("inf")), perf_counter() - start)
            if perf_counter() - began > _CALIBRATION_SECONDS:
                break
        backend.trim(0, 0)
        self.per_token = best[size] / size
        self._prefill.expect(backend.batch_size)
        self.set_ratios({size: max(1.0, seconds / best[1]) for size, seconds in best.items()})

    def set_ratios(self, ratios: dict[int, float]) -> None:
        self._ratios = ratios
        self._sizes = sorted(ratios)

    def ratio(self, size: int) -> float:
        """The time of a generating pass over `size` tokens, in passes over one."""
        if size in self._ratios:
            return self._ratios[size]
        above = min(bisect.bisect(self._sizes, size), len(self._sizes) - 1)
        low, high = self._sizes[above - 1], self._sizes[above]
        if size > high:
            return self._ratios[high] * size / high
        share = (size - low) / (high - low)
        return self._ratios[low] * (1 - share) + self._ratios[high] * share

    def piece(self, unread: int, *, alone: bool) -> int:
        """How many tokens to prefill in one pass: few enough that nobody waits long for the next,
        but enough to be worth the pass's fixed cost."""
        return self._prefill.piece(unread, alone=alone)

    def record(self, size: int, seconds: float, *, generating: bool) -> None:
        self._since_single += 1
        if not generating:
            self._prefill.record(size, seconds)
        elif size == 1:
            fresh = self._since_single <= _FRESH_PASSES
            self._single = _blend(self._single, seconds, 0.25) if fresh else seconds
            self._since_single = 0
        elif self._since_single <= _FRESH_PASSES:
            ratio = _blend(self.ratio(size), max(1.0, seconds / self._single), 0.15)
            self.set_ratios(self._ratios | {size: ratio})


def _blend(old: float, new: float, weight: float) -> float:
    """A moving average that one disturbed pass cannot throw far."""
    return old + (min(new, old * 1.5) - old) * weight
