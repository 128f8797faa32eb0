"""What a prefill pass costs, and so how large a chunk of prefill should be.

A pass is modelled as a fixed time plus a time for each token. With weights in RAM beside a GPU,
every pass copies them to the device, and the fixed time is most of the cost. On a CPU it is next to
nothing. Only passes of different sizes tell the two apart, so when the recent ones are all alike,
the next chunk beside a GPU is a probe: one of another size.
"""

from collections import deque
from typing import NamedTuple

MIN_CHUNK = 16
"""The smallest chunk that is worth scheduling, unless it ends a prompt or reaches a checkpoint."""

_TILE = 64
"""On a CPU, llama.cpp's attention over a long context is half as fast in a smaller batch."""
_MIN_OFFLOADED_BATCH = 32
"""From this size on, llama.cpp copies weights that are in RAM to the GPU for a pass."""
_DEFAULT_BATCH = 512
_ABORTABLE_SECONDS = 6.0
"""Nobody waits for such a pass, but its work is lost if it is aborted."""
_HISTORY = 32
"""The passes from which the fixed time is estimated."""
_MIN_SIZE_RATIO = 1.5
"""The least ratio between two sizes that says anything about the fixed time."""
_MAX_PROBES = 4
"""Probing stops after this many probes in a row that leave the sizes too alike."""


class _Pass(NamedTuple):
    size: int
    seconds: float


class PrefillCost:
    """Owns the timings of the last prefill passes, and the two estimates that are fitted to them.

    `fixed` is above 0 only when there are timings. While a probe is pending, its size overrides the
    one that the estimates give. It belongs to a `Costs`, and is used on the same thread.
    """

    def __init__(self) -> None:
        self.per_token = 0.01
        self.fixed = 0.0
        """Seconds for each pass. It counts as 0 unless it is more than a tile of tokens takes."""
        self._passes: deque[_Pass] = deque(maxlen=_HISTORY)
        # These delay nobody unusually, since the last chunk of a prompt may be as long anyway.
        self._small_probe, self._large_probe = _MIN_OFFLOADED_BATCH, _TILE
        self._probe = 0
        """The size of the pending probe, or 0."""
        self._probes_run = 0
        self._on_cpu = False

    def set_machine(self, batch_size: int, *, on_cpu: bool) -> None:
        """A GPU's large batch may mean a large fixed time, so probe for one.

        A CPU gets no probes. Deep in a context, 32 tokens take it longer than a whole tile does.
        """
        self._on_cpu = on_cpu
        if batch_size > _DEFAULT_BATCH and not on_cpu:
            self._small_probe = _TILE
            self._probe = self._large_probe = _DEFAULT_BATCH

    def chunk_size(self, remaining: int, *, alone: bool, abortable: bool) -> int:
        """See `Costs.chunk_size`."""
        target_seconds, multiple = (1.0, _TILE) if alone else (0.25, MIN_CHUNK)
        target_seconds = _ABORTABLE_SECONDS if abortable else target_seconds
        tokens = (target_seconds - self.fixed) / self.per_token
        if self.fixed:
            # The fixed time is kept to a fifth of a pass, or to a third while streams wait for it.
            amortized = (4 if alone else 2) * self.fixed / self.per_token
            # The estimates are trusted only up to twice the largest size that was timed.
            trusted = max(self._large_probe, 2 * max(each.size for each in self._passes))
            tokens = min(max(tokens, amortized), trusted)
        size = self._probe or max(int(tokens) // multiple, 1) * multiple
        # A short remainder joins this chunk, because a pass of its own would cost far more.
        slack = max(_TILE, size // 4 if self.fixed else 0)
        return remaining if remaining < size + slack else size

    def background_chunk_size(self, seconds: float, last: tuple[int, float] | None) -> int:
        """See `Costs.background_chunk_size`. The pass is to take about `seconds`."""
        # The first guess is cautious, and no later one is more than twice the last.
        size = min(seconds / last[1], 2) * last[0] if last else seconds / self.per_token / 2
        if self.fixed > seconds / 2:
            size = min(size, _MIN_OFFLOADED_BATCH - 1)
        return max(round(size), 1)

    def record(self, size: int, seconds: float) -> None:
        if size < (_MIN_OFFLOADED_BATCH if self.fixed else MIN_CHUNK):
            return  # too small to say what a chunk costs
        had_fixed = self.fixed > 0
        if size >= (_TILE if self._on_cpu else _MIN_OFFLOADED_BATCH):
            self._passes.append(_Pass(size, seconds))
            self._fit_fixed()
        if self.fixed:
            # The floor of 2% keeps the estimate positive when a pass beats the fixed time.
            recent = list(self._passes)[-4:]
            varying = sum(max(each.seconds - self.fixed, each.seconds / 50) for each in recent)
            self.per_token = varying / sum(each.size for each in recent)
        else:
            # A moving average, which starts afresh if the old value assumed a fixed time.
            self.per_token += (seconds / size - self.per_token) / (1 if had_fixed else 2)
        if not self._on_cpu:
            self._choose_probe(size)

    def _fit_fixed(self) -> None:
        """Draw a line through a small and a large pass, and take its time at size 0.

        A long context and a busy machine only ever add time, so the small pass is the fastest one,
        and the large pass is the largest whose time for a token is within 15% of the best.
        """
        largest = max(each.size for each in self._passes)
        smaller = [each for each in self._passes if each.size * _MIN_SIZE_RATIO <= largest]
        if not smaller:
            return
        small = min(smaller, key=lambda each: each.seconds)
        larger = [each for each in self._passes if each.size >= small.size * _MIN_SIZE_RATIO]
        best = min(each.seconds / each.size for each in larger)
        large = max(each for each in larger if each.seconds / each.size <= best * 1.15)
        slope = max(large.seconds - small.seconds, 0) / (large.size - small.size)
        fixed = min(small.seconds, large.seconds) - slope * small.size
        self.fixed = fixed if fixed > slope * _TILE else 0.0

    def _choose_probe(self, last_size: int) -> None:
        """Ask for whichever the history lacks: a large pass, or passes of different sizes."""
        sizes = [each.size for each in self._passes] or [0]
        if 0 < self._probe <= last_size:
            self._probes_run += 1
        if max(sizes) < self._large_probe:
            self._probe = self._large_probe
        elif min(sizes) * _MIN_SIZE_RATIO > max(sizes):
            # Decoding requests count towards a pass's size. If they made the pass of a small probe
            # large anyway, only a larger chunk can give a pass of another size.
            stayed_large = self._probe == self._small_probe and last_size >= 2 * self._small_probe
            self._probe = last_size if stayed_large else self._small_probe
        else:
            self._probe = self._probes_run = 0
        if self._probes_run >= _MAX_PROBES:
            self._probe = 0
