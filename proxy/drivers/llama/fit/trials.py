"""Timed trials, which decide whether two parts of a plan pay on this machine.

Whether llama.cpp's expert cache pays, and which share of its misses the CPU should take, depend on the
link to the card, on the speed of the RAM, and on how the model routes its tokens. So each way is timed
on the same text, which the model is given token by token. That text is this file, since it mixes prose
and code as an agent's work does.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

from proxy.core.errors import ModelError
from proxy.drivers import OutOfMemoryError
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Backend, Feed
from proxy.drivers.llama.fit.shape import ContextLayout
from proxy.drivers.llama.sampling.sampler import logprobs

_CPU_SHARES = (0.5, 0.95)
"""They are tried in turn after 0, for as long as each is faster than the last."""
_LEAST_GAIN = 1.05
_WARM_UP_TOKENS, _WARM_UP_BATCH = 192, 16
"""Small passes fill the cache, and until it is full the CPU takes no share."""
_TIMED_TOKENS = 64
_SURPRISE_TOLERANCE = 0.2
"""In nats for a token. Rounding moves the mean by far less, and wrong experts by far more."""
MAX_SLOWDOWN = 1.02
"""Drafts may cost 3% where no guess is right, and some of that goes to guessing."""

_SNAPSHOT_ROUNDS, _MIN_ROUNDS, _WARM_UP_ROUNDS = 60, 5, 2
_SNAPSHOT_SECONDS = 1.5
_SMALL_CONTEXT = 64


class UselessCacheError(Exception):
    """The message completes the sentence "the expert cache ..."."""


@dataclass(frozen=True)
class Trial:
    seconds: float
    """The time of a pass of one token."""
    surprise: float
    """The mean negative log probability that the model gave to the text's tokens."""


@dataclass(frozen=True)
class Verdict:
    cpu_share: float = 0.0
    fault: str = ""
    """Why the cache is not to be used, if that is so."""


def run_trial(model: binding.Model, threads: int, cache: binding.ExpertCache | None) -> Trial:
    length = _WARM_UP_TOKENS + _TIMED_TOKENS
    tokens = model.raw_tokens(Path(__file__).read_text())[: length + 1]
    seconds, surprises = [], []
    with (
        binding.mute_log(),
        closing(binding.Context(model, 2 * length, 1, threads, experts=cache)) as context,
    ):
        for start in range(0, _WARM_UP_TOKENS, _WARM_UP_BATCH):
            context.decode([Feed(0, start, tokens[start : start + _WARM_UP_BATCH], 0)])
        for at in range(_WARM_UP_TOKENS, length):
            began = perf_counter()
            rows = context.decode([Feed(0, at, [tokens[at]], 1)])
            seconds.append(perf_counter() - began)
            assert rows, "the context has room for the text"
            surprises.append(-logprobs(rows[0][0], tokens[at + 1], 0)[0])
    return Trial(median(seconds), fmean(surprises))


def judge(with_cpu_share: Callable[[float], Trial], rival: Trial | None) -> Verdict:
    """`rival` is the trial of the plan without a cache. There is none if the user asked for one."""
    try:
        share, best = 0.0, with_cpu_share(0.0)
        for larger in _CPU_SHARES:
            trial = with_cpu_share(larger)
            if trial.seconds * _LEAST_GAIN > best.seconds:
                break
            share, best = larger, trial
    except OutOfMemoryError:
        raise  # a smaller plan is tried next
    except ModelError as error:
        return Verdict(fault=f"fails ({error})")
    if not abs(best.surprise - (rival or best).surprise) <= _SURPRISE_TOLERANCE:  # or it is NaN
        return Verdict(fault="changes the model's predictions")
    if rival and best.seconds > rival.seconds:
        rates = f"{1 / best.seconds:.1f} tokens a second against {1 / rival.seconds:.1f}"
        return Verdict(fault=f"is slower here, at {rates}")
    return Verdict(share)


def time_snapshots(model: binding.Model, layout: ContextLayout, threads: int) -> float:
    """Give the factor by which the layout's rollback snapshots slow a pass.

    A context with snapshots writes its recurrent state in a slower way in every pass, with a draft or
    without. A checkpoint costs more when it is taken, but nothing otherwise. Two small contexts are
    timed, while the memory of the real one is still free.
    """
    small = replace(layout, size=_SMALL_CONTEXT, sequences=1, batch_size=_SMALL_CONTEXT)
    with (
        closing(binding.open_context(model, small, threads)) as with_snapshots,
        closing(binding.open_context(model, replace(small, snapshots=0), threads)) as without,
    ):
        return _slowdown(with_snapshots, without)


def _slowdown(with_snapshots: Backend, without: Backend) -> float:
    """The time of a pass of one token in the first context, as a multiple of that in the second.

    It is 1 for a model so slow that there is no time to tell. Its weights then dwarf its state.
    """
    ratios, deadline = [], float("inf")
    for position in range(_SNAPSHOT_ROUNDS):
        seconds = {}
        for backend in (with_snapshots, without)[:: 1 if position % 2 else -1]:
            start = perf_counter()
            backend.decode([Feed(0, position, [0], 1)])
            seconds[backend] = perf_counter() - start
        if position >= _WARM_UP_ROUNDS:
            ratios.append(seconds[with_snapshots] / seconds[without])
        if perf_counter() > (deadline := min(deadline, perf_counter() + _SNAPSHOT_SECONDS)):
            break
    return median(ratios) if len(ratios) >= _MIN_ROUNDS else 1.0
