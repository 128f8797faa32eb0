"""Whether llama.cpp's expert cache pays on this machine, and which share of misses the CPU takes.

Both depend on the link to the card, on the speed of the RAM, and on how the model routes its tokens.
So each way is timed on the same text, which the model is given token by token. That text is this
file, since it mixes prose and code as an agent's work does.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from time import perf_counter

from proxy.core.errors import ModelError, is_out_of_memory
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.sampling.sampler import logprobs

_CPU_SHARES = (0.5, 0.95)
"""They are tried in turn after 0, for as long as each is faster than the last."""
_LEAST_GAIN = 1.05
_WARM_UP_TOKENS, _WARM_UP_BATCH = 192, 16
"""Small passes fill the cache, and until it is full the CPU takes no share."""
_TIMED_TOKENS = 64
_SURPRISE_TOLERANCE = 0.2
"""In nats for a token. Rounding moves the mean by far less, and wrong experts by far more."""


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
        binding.hushed(),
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
    except ModelError as error:
        if is_out_of_memory(error):
            raise  # a smaller plan is tried next
        return Verdict(fault=f"fails ({error})")
    if not abs(best.surprise - (rival or best).surprise) <= _SURPRISE_TOLERANCE:  # or it is NaN
        return Verdict(fault="changes the model's predictions")
    if rival and best.seconds > rival.seconds:
        rates = f"{1 / best.seconds:.1f} tokens a second against {1 / rival.seconds:.1f}"
        return Verdict(fault=f"is slower here, at {rates}")
    return Verdict(share)
