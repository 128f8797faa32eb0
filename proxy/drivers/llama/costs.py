"""What a pass costs on this machine, as measured while it runs."""

import bisect
import math
from collections import deque
from dataclasses import dataclass
from time import perf_counter
from typing import NamedTuple

from proxy.drivers.llama.backend import Backend, Feed

_CALIBRATED_SIZES = (1, 2, 3, 4, 8, 16)
_GPU_SIZES = (32, 64, 128, 256)
_SETTLING_PASSES = 3
"""CUDA replays a recorded graph, which is fastest, only after this many passes of one shape."""
_CALIBRATION_SECONDS = 1.0
"""No further round of calibration starts after this long."""
_BASELINE_LIFETIME = 32
"""For this many passes, a one-token pass is a fair baseline. Passes slow down as a context grows."""
_BACKGROUND_SECONDS, _BACKGROUND_PASSES = 0.05, 3
"""A pass that a request may have to wait for takes this long, or as long as so many of one token."""
_FREE_CHECKPOINT_SECONDS = 0.002
"""Nobody notices a checkpoint that takes less than this."""
_CHECKPOINTS_PER_USE = 4
"""About one checkpoint in this many is ever loaded."""

MIN_CHUNK = 16
"""The smallest chunk that is worth scheduling, unless it ends a prompt or reaches a checkpoint."""
_TILE = 64
"""On a CPU, llama.cpp's attention over a long context is half as fast in a smaller batch."""
_MIN_OFFLOADED_BATCH = 32
"""From this size on, llama.cpp copies weights that are in RAM to the GPU for a pass."""
_DEFAULT_BATCH = 512
_ABORTABLE_SECONDS = 6.0
"""Nobody waits for such a pass, but its work is lost if it is aborted."""
_PREFILL_HISTORY = 32
"""The passes from which the fixed time is estimated."""
_MIN_SIZE_RATIO = 1.5
"""The least ratio between two sizes that says anything about the fixed time."""
_MAX_PROBES = 4
"""Probing stops after this many probes in a row that leave the sizes too alike."""


class _Pass(NamedTuple):
    size: int
    seconds: float


class PrefillCost:
    """What a prefill pass costs, fitted to the last timings, and so how large a chunk should be.

    A pass is modelled as a fixed time plus a time for each token. With weights in RAM beside a GPU,
    every pass copies them to the device, and the fixed time is most of the cost. On a CPU it is next
    to nothing. Only passes of different sizes tell the two apart, so when the recent ones are all
    alike, the next chunk beside a GPU is a probe: one of another size.

    `fixed` is above 0 only when there are timings. While a probe is pending, its size overrides the
    one that the estimates give.
    """

    def __init__(self) -> None:
        self.per_token = 0.01
        """Seconds for each token of a prompt, without the fixed cost of a pass."""
        self.fixed = 0.0
        """Seconds for each pass. It counts as 0 unless it is more than a tile of tokens takes."""
        self._passes: deque[_Pass] = deque(maxlen=_PREFILL_HISTORY)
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

    def chunk_size(self, remaining: int, *, alone: bool, abortable: bool = False) -> int:
        """How many of the `remaining` prompt tokens to prefill in one pass.

        They are few enough that nobody waits long for the next pass, but enough to be worth its
        fixed cost. A chunk is larger if it is `alone`, with no decoding request in the same pass,
        and larger again if a request that arrives can abort it.
        """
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


@dataclass(frozen=True)
class Timings:
    """In seconds: a pass by its tokens, and saving and loading a checkpoint of a recurrent state."""

    passes: dict[int, float]
    save: float = 0.0
    load: float = 0.0
    settling: float = 0.0
    """What the passes of one token lose in all, when they follow a pass of another size."""


def time_passes(backend: Backend, token: int, *, on_gpu: bool = False) -> Timings:
    """The context must be empty."""
    backend.decode([Feed(0, 0, [token], 1)])  # which brings the weights into memory
    extra = _SETTLING_PASSES * on_gpu
    larger = (size for size in _GPU_SIZES if on_gpu and size <= backend.max_outputs)
    sizes = [1] * extra + [*_CALIBRATED_SIZES, *larger]
    best = [math.inf] * len(sizes)
    began = perf_counter()
    for _ in range(5):
        # The largest comes first, so that even in the first round the smallest follow other sizes.
        for index, size in reversed(list(enumerate(sizes))):
            backend.truncate(0, 0)
            start = perf_counter()
            backend.decode([Feed(0, 0, [token] * size, min(size, backend.max_outputs))])
            best[index] = min(best[index], perf_counter() - start)
        if perf_counter() - began > _CALIBRATION_SECONDS:
            break
    of_one = best[: extra + 1]
    passes = dict(zip(sizes, best, strict=True)) | {1: min(of_one)}
    checkpoint = (0.0, 0.0) if backend.can_roll_back else _time_checkpoint(backend)
    timings = Timings(passes, *checkpoint, sum(of_one) - len(of_one) * passes[1])
    backend.truncate(0, 0)
    return timings


class Costs:
    """Two running estimates: of prefill, to size its chunks, and of decode, to size drafts.

    Decode costs are ratios to a pass of one token, by batch size. `_sizes` is the sorted keys of
    `_ratios`.
    """

    def __init__(self) -> None:
        self.prefill = PrefillCost()
        self._ratios = {1: 1.0, 2: 2.0}
        self._sizes = [1, 2]
        self._baseline = 0.0
        """The time of a recent decode pass of one token."""
        self._baseline_age = _BASELINE_LIFETIME
        self.pass_seconds = 0.0
        """The time of a pass of one token in an empty context."""
        self.save_ratio = self.load_ratio = 0.0
        """The time to save and to load a checkpoint of a recurrent state, as ratios likewise."""
        self.settling_ratio = 0.0
        """What a draft costs the plain passes that follow it, likewise."""

    def calibrate(self, timings: Timings, batch_size: int, *, on_cpu: bool = False) -> None:
        passes = timings.passes
        self.pass_seconds, self.settling_ratio = passes[1], timings.settling / passes[1]
        self.prefill.per_token = min(seconds / size for size, seconds in passes.items())
        self.save_ratio, self.load_ratio = timings.save / passes[1], timings.load / passes[1]
        self.prefill.set_machine(batch_size, on_cpu=on_cpu)
        self.set_ratios({size: max(1.0, seconds / passes[1]) for size, seconds in passes.items()})

    def set_ratios(self, ratios: dict[int, float]) -> None:
        self._ratios = ratios
        self._sizes = sorted(ratios)

    def ratio(self, size: int) -> float:
        """The time of a decode pass of `size` tokens, as a multiple of that of one token."""
        if size in self._ratios:
            return self._ratios[size]
        # Interpolate between the measured sizes, and assume proportional cost beyond them.
        above = min(bisect.bisect(self._sizes, size), len(self._sizes) - 1)
        low, high = self._sizes[above - 1], self._sizes[above]
        if size > high:
            return self._ratios[high] * size / high
        share = (size - low) / (high - low)
        return self._ratios[low] * (1 - share) + self._ratios[high] * share

    def background_chunk_size(self, last: tuple[int, float] | None = None) -> int:
        """The tokens in a pass that nobody has asked for. `last` has those of the last, and its time."""
        seconds = max(_BACKGROUND_SECONDS, _BACKGROUND_PASSES * self.pass_seconds)
        # The first guess is cautious, and no later one is more than twice the last.
        size = min(seconds / last[1], 2) * last[0] if last else seconds / self.prefill.per_token / 2
        if self.prefill.fixed > seconds / 2:
            size = min(size, _MIN_OFFLOADED_BATCH - 1)
        return max(round(size), 1)

    def min_checkpoint_gain(self) -> int:
        """The prefill that a checkpoint must be able to save, to pay for its copy and its extra pass."""
        seconds = self.pass_seconds * (1 + self.save_ratio) + self.prefill.fixed
        if seconds < _FREE_CHECKPOINT_SECONDS:
            return 0
        return round(_CHECKPOINTS_PER_USE * seconds / self.prefill.per_token)

    def record(self, size: int, seconds: float, *, has_prefill: bool) -> None:
        self._baseline_age += 1
        if has_prefill:
            self.prefill.record(size, seconds)
        elif size == 1:
            fresh = self._baseline_age <= _BASELINE_LIFETIME
            self._baseline = blend(self._baseline, seconds, 0.25) if fresh else seconds
            self._baseline_age = 0
        elif self._baseline_age <= _BASELINE_LIFETIME:
            expected = self.ratio(size)
            factor = blend(expected, max(1.0, seconds / self._baseline), 0.15) / expected
            # Large sizes are many and seldom come twice, so each teaches the nearest power of two.
            size = size if size <= _CALIBRATED_SIZES[-1] else 1 << round(math.log2(size))
            self.set_ratios(self._ratios | {size: self.ratio(size) * factor})


def _time_checkpoint(backend: Backend) -> tuple[float, float]:
    """The seconds to save the recurrent state of sequence 0, and to load it."""
    save = load = float("inf")
    backend.reserve_buffers(backend.checkpoint_size(0))
    for _ in range(3):
        start = perf_counter()
        state = backend.save_checkpoint(0, for_undo=True)
        saved = perf_counter()
        backend.load_checkpoint(0, state, for_undo=True)
        del state  # so that the next round gets the same buffer
        save, load = min(save, saved - start), min(load, perf_counter() - saved)
    return save, load


def blend(old: float, new: float, weight: float) -> float:
    """A moving average that one disturbed pass cannot throw far."""
    return old + (min(new, old * 1.5) - old) * weight
