"""What a prefill pass costs: a fixed time, plus a time for each token.

With weights in RAM beside a GPU, every pass copies them to the device, and the fixed time is most
of the cost. On a CPU it is next to nothing. Only passes of different sizes tell the two apart, so a
piece of another size is asked for when the recent ones are all alike.
"""

from collections import deque
from typing import NamedTuple

SMALLEST_PIECE = 16

_TILE = 64
"""On a CPU, llama.cpp attends half as fast to a long context in a batch smaller than this."""
_OFFLOADED = 32
"""From this size on, llama.cpp copies weights that are in RAM to the GPU for a pass."""
_USUAL_BATCH = 512
_REMEMBERED = 32
_SPREAD = 1.5
"""The least ratio between two sizes that says anything about the fixed time."""
_MAX_PROBES = 4


class _Pass(NamedTuple):
    size: int
    seconds: float


class PrefillCost:
    def __init__(self) -> None:
        self.per_token = 0.01
        self.fixed = 0.0
        """Seconds for each pass. It counts as 0 unless it is more than a tile of tokens takes."""
        self._passes: deque[_Pass] = deque(maxlen=_REMEMBERED)
        # No probe is longer than the last piece of a prompt may be anyway.
        self._small_probe, self._large_probe = _OFFLOADED, _TILE
        self._probe = self._probes = 0

    def expect(self, batch_size: int) -> None:
        """A large batch is there for a large fixed cost, so look for that with large pieces."""
        if batch_size > _USUAL_BATCH:
            self._small_probe = _TILE
            self._probe = self._large_probe = _USUAL_BATCH

    def piece(self, unread: int, *, alone: bool) -> int:
        seconds, step = (1.0, _TILE) if alone else (0.25, SMALLEST_PIECE)
        tokens = (seconds - self.fixed) / self.per_token
        if self.fixed:
            # The fixed time is kept to a fifth of a pass, or to a third while streams wait for it.
            worthwhile = (4 if alone else 2) * self.fixed / self.per_token
            known = max(self._large_probe, 2 * max(each.size for each in self._passes))
            tokens = min(max(tokens, worthwhile), known)
        size = self._probe or max(int(tokens) // step, 1) * step
        # A short rest goes along, and so do short prompts: in several passes they cost far more.
        return unread if unread < size + max(_TILE, size // 4 if self.fixed else 0) else size

    def record(self, size: int, seconds: float) -> None:
        if size < (_OFFLOADED if self.fixed else SMALLEST_PIECE):
            return
        had_fixed = self.fixed > 0
        if size >= _OFFLOADED:
            self._passes.append(_Pass(size, seconds))
            self._fit_fixed()
        if self.fixed:
            recent = list(self._passes)[-4:]
            varying = sum(max(each.seconds - self.fixed, each.seconds / 50) for each in recent)
            self.per_token = varying / sum(each.size for each in recent)
        else:
            self.per_token += (seconds / size - self.per_token) / (1 if had_fixed else 2)
        self._choose_probe(size)

    def _fit_fixed(self) -> None:
        """Draw a line through a small and a large pass.

        A long context and a busy machine only ever add time, so the fastest of each are used.
        """
        largest = max(each.size for each in self._passes)
        smaller = [each for each in self._passes if each.size * _SPREAD <= largest]
        if not smaller:
            return
        small = min(smaller, key=lambda each: each.seconds)
        larger = [each for each in self._passes if each.size >= small.size * _SPREAD]
        best = min(each.seconds / each.size for each in larger)
        large = max(each for each in larger if each.seconds / each.size <= best * 1.15)
        slope = max(large.seconds - small.seconds, 0) / (large.size - small.size)
        fixed = min(small.seconds, large.seconds) - slope * small.size
        self.fixed = fixed if fixed > slope * _TILE else 0.0

    def _choose_probe(self, last_size: int) -> None:
        sizes = [each.size for each in self._passes] or [0]
        self._probes += 0 < self._probe <= last_size
        if max(sizes) < self._large_probe:
            self._probe = self._large_probe
        elif min(sizes) * _SPREAD > max(sizes):
            # Where decoding requests fill most of a pass, only a larger piece makes a difference.
            in_vain = self._probe == self._small_probe and last_size >= 2 * self._small_probe
            self._probe = last_size if in_vain else self._small_probe
        else:
            self._probe = self._probes = 0
        if self._probes >= _MAX_PROBES:
            self._probe = 0
