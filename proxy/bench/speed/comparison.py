"""Comparing rates on a noisy machine: the contenders are measured side by side, in rounds."""

import statistics
from collections.abc import Callable, Iterator, Mapping

from proxy.bench.speed.figures import Figure
from proxy.core.settings import ModelSettings

OURS, OTHER, BARE, NO_DRAFT = "toolcall-proxy", "the other server", "a bare loop", "--no-draft"
"""The contenders. Their names become part of the figures' names."""

Contender = Callable[[int], float]
"""Takes one measurement in tokens a second, given the number of the round."""
Rates = dict[str, list[float]]
"""Each contender's rate in each round."""

_LEAST_AGAINST_NO_DRAFT = 0.97
"""Speculative decoding may cost 3% on text where it gains nothing."""


def shared_flags(settings: ModelSettings, parallel: int | None = None) -> list[str]:
    """The flags that every server of a comparison gets. llama-server spells them as we do."""
    given = {
        "--threads": settings.threads,
        "--gpu-layers": settings.gpu_layers,
        "--parallel": parallel,
    }
    return [str(word) for pair in given.items() if pair[1] is not None for word in pair]


def run_rounds(contenders: Mapping[str, Contender], rounds: int) -> Rates:
    """The order rotates from round to round, so that going first or last favours nobody."""
    names = list(contenders)
    rates: Rates = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(contenders[name](number))
    return rates


def rate_and_ratios(name: str, rates: Rates, least: float) -> Iterator[Figure]:
    """Our own rate, and then its ratio to that of each other contender.

    The ratios have the target `least`, except that against `NO_DRAFT`, which has its own.
    """
    yield Figure(name, statistics.median(rates[OURS]), "tokens/s")
    for other in rates:
        if other == NO_DRAFT:
            yield speculative_gain(name, rates)
        elif other != OURS:
            yield ratio(name, rates, other, least)


def speculative_gain(name: str, rates: Rates) -> Figure:
    """Our rate with speculative decoding, as a multiple of our rate without it."""
    return ratio(name, rates, NO_DRAFT, _LEAST_AGAINST_NO_DRAFT)


def added_milliseconds(name: str, seconds: Rates, other: str, most: float) -> Figure:
    """The median of how much longer we took than `other` in each round."""
    added = (ours - theirs for ours, theirs in zip(seconds[OURS], seconds[other], strict=True))
    return Figure(name, 1000 * statistics.median(added), "ms added", most=most)


def ratio(name: str, rates: Rates, other: str, least: float | None) -> Figure:
    """The median of each round's own ratio. A slow moment hits both sides, and so cancels out."""
    ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[other], strict=True)]
    spread = (min(ratios), max(ratios))
    return Figure(f"{name}, against {other}", statistics.median(ratios), "×", least, spread=spread)
