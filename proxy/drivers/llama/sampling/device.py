"""When the GPU picks each row's best tokens, so that the host need not fetch and scan whole rows.

llama.cpp's back-end samplers do the picking, and `sampler` finishes on the host, with the same
result as from a whole row. They are attached to all sequences or to none: one sequence without them
has every row of its pass copied. Attaching or removing them reserves the graph again, which takes as
long as hundreds of rows save. So they go as soon as a pass needs whole rows, and come back only after
a run of passes that would have paid for that several times.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter

from proxy.core.request import Sampling
from proxy.drivers.llama.backend import CANDIDATE_ROWS, Backend, Feed
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.sampler import Sampler

Switch = Callable[[bool], None]
"""Has the context's next passes return `Candidates`, or else whole rows."""

_ROUNDS = 8
_PATIENCE = 4
"""The samplers come back once they would have saved the time of this many switches."""


@dataclass(frozen=True)
class SamplingTimes:
    """In seconds: what the device saves on each row, which may be negative, and what a switch takes."""

    row: float
    switch: float


def time_sampling(backend: Backend, switch: Switch, token: int, streams: int) -> SamplingTimes:
    """Time a pass of `streams` requests with its sampling, in both ways. The context must be empty."""
    feeds = [Feed(sequence, 0, [token], 1) for sequence in range(streams)]
    sampler = Sampler(Sampling(), [])
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for on_device in (True, False):
        switch(on_device)
        for _ in range(_ROUNDS):
            start = perf_counter()
            for (row,) in backend.decode(feeds) or ():
                sampler.sample(row)
            seconds[on_device].append(perf_counter() - start)
            for feed in feeds:
                backend.truncate(feed.sequence, 0)
    host, device = min(seconds[False]), min(seconds[True])
    return SamplingTimes((host - device) / streams, seconds[False][0] - host)


class DeviceSampling:
    """Chooses between candidates and whole rows for each pass."""

    def __init__(self, switch: Switch, times: SamplingTimes) -> None:
        self._switch = switch
        self._times = times
        self._is_on = True
        self._missed = 0.0
        """The seconds that the device would have saved since a pass last needed whole rows."""
        switch(self._is_on)

    def prepare(self, generations: Sequence[Generation], feeds: Sequence[Feed]) -> None:
        """Call this before each pass, with the request of each of its feeds."""
        needs_whole_rows = any(
            feed.outputs > (0 if generation.needs_whole_rows else CANDIDATE_ROWS)
            for generation, feed in zip(generations, feeds, strict=True)
        )
        if needs_whole_rows:
            self._missed = 0
            self._set(on_device=False)
        elif not self._is_on:
            self._missed += self._times.row * sum(feed.outputs for feed in feeds)
            self._set(on_device=self._missed > _PATIENCE * self._times.switch)

    def _set(self, *, on_device: bool) -> None:
        if on_device != self._is_on:
            self._switch(on_device)
            self._is_on = on_device
