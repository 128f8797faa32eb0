"""What a pass costs on this machine, as measured while it runs."""

import bisect
import math
from dataclasses import dataclass
from time import perf_counter

from proxy.drivers.llama.backend import Backend, Feed
from proxy.drivers.llama.prefill_cost import PrefillCost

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
    """Owns two running estimates: of prefill, to size its chunks, and of decode, to size drafts.

    Decode costs are ratios to a pass of one token, by batch size. `_sizes` is the sorted keys of
    `_ratios`. The loading thread calibrates them, and after that only the engine thread uses them.
    """

    def __init__(self) -> None:
        self._prefill = PrefillCost()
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

    @property
    def per_token(self) -> float:
        """Seconds for each token of a prompt, without the fixed cost of a pass."""
        return self._prefill.per_token

    @per_token.setter
    def per_token(self, seconds: float) -> None:
        self._prefill.per_token = seconds

    def calibrate(self, timings: Timings, batch_size: int, *, on_cpu: bool = False) -> None:
        passes = timings.passes
        self.pass_seconds, self.settling_ratio = passes[1], timings.settling / passes[1]
        self.per_token = min(seconds / size for size, seconds in passes.items())
        self.save_ratio, self.load_ratio = timings.save / passes[1], timings.load / passes[1]
        self._prefill.set_machine(batch_size, on_cpu=on_cpu)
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

    def chunk_size(self, remaining: int, *, alone: bool, abortable: bool = False) -> int:
        """How many of the `remaining` prompt tokens to prefill in one pass.

        They are few enough that nobody waits long for the next pass, but enough to be worth its
        fixed cost. A chunk is larger if it is `alone`, with no decoding request in the same pass,
        and larger again if a request that arrives can abort it.
        """
        return self._prefill.chunk_size(remaining, alone=alone, abortable=abortable)

    def background_chunk_size(self, last: tuple[int, float] | None = None) -> int:
        """The tokens in a pass that nobody has asked for. `last` has those of the last, and its time."""
        seconds = max(_BACKGROUND_SECONDS, _BACKGROUND_PASSES * self.pass_seconds)
        return self._prefill.background_chunk_size(seconds, last)

    def min_checkpoint_gain(self) -> int:
        """The prefill that a checkpoint must be able to save, to pay for its copy and its extra pass."""
        seconds = self.pass_seconds * (1 + self.save_ratio) + self._prefill.fixed
        if seconds < _FREE_CHECKPOINT_SECONDS:
            return 0
        return round(_CHECKPOINTS_PER_USE * seconds / self.per_token)

    def record(self, size: int, seconds: float, *, has_prefill: bool) -> None:
        self._baseline_age += 1
        if has_prefill:
            self._prefill.record(size, seconds)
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
