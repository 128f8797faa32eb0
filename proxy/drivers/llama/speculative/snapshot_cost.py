"""Whether rollback snapshots are worth having on this machine.

A context with snapshots writes its recurrent state in a slower way in every pass, with a draft or
without. A checkpoint costs more when it is taken, but nothing otherwise.
"""

from statistics import median
from time import perf_counter

from proxy.drivers.llama.backend import Backend, Feed

MAX_SLOWDOWN = 1.02
"""Drafts may cost 3% where no guess is right, and some of that goes to guessing."""

_ROUNDS, _MIN_ROUNDS, _WARM_UP_ROUNDS = 60, 5, 2
_SECONDS = 1.5


def slowdown(with_snapshots: Backend, without: Backend) -> float:
    """The time of a pass of one token in the first context, as a multiple of that in the second.

    It is 1 for a model so slow that there is no time to tell. Its weights then dwarf its state.
    """
    ratios, deadline = [], float("inf")
    for position in range(_ROUNDS):
        seconds = {}
        for backend in (with_snapshots, without)[:: 1 if position % 2 else -1]:
            start = perf_counter()
            backend.decode([Feed(0, position, [0], 1)])
            seconds[backend] = perf_counter() - start
        if position >= _WARM_UP_ROUNDS:
            ratios.append(seconds[with_snapshots] / seconds[without])
        if perf_counter() > (deadline := min(deadline, perf_counter() + _SECONDS)):
            break
    return median(ratios) if len(ratios) >= _MIN_ROUNDS else 1.0
