"""The figures of `bench speed`, how they are compared, and their table.

The machine may be noisy, so the contenders are measured side by side, in rounds.
"""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from proxy.bench.report import Bars, Report, Table
from proxy.core.settings import ModelSettings

_METHOD = (
    "A ratio is the median of rounds in which both sides are measured one after the other. Decode "
    "and the four streams are measured without speculative decoding. The other server is not "
    "restarted: it is timed on a prompt that it has not seen. Its rows for tool calls need a chat "
    "template that supports tools. The rows against llama-server are from servers that ran in turn."
)

OURS, OTHER, BARE, NO_DRAFT = "toolcall-proxy", "the other server", "a bare loop", "--no-draft"
"""The contenders. Their names become part of the figures' names."""

Rates = dict[str, list[float]]
"""Each contender's rate in each round."""

_LEAST_AGAINST_NO_DRAFT = 0.97
"""Speculative decoding may cost 3% on text where it gains nothing."""


@dataclass(frozen=True)
class Figure:
    """One measurement. The JSON file holds these very fields."""

    name: str
    value: float
    unit: str
    least: float | None = None
    """The target is at `least` or at `most` this value, or there is none."""
    most: float | None = None
    spread: tuple[float, float] | None = None
    """For a ratio, the lowest and the highest of its rounds."""

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most


def report(figures: list[Figure], setup: str) -> Report:
    """`setup` is a note on the model and the servers."""
    table = Table("Speed", ["figure", "value", "range", "target", "met"])
    bars = Bars("Speed as a multiple of the other side's")
    for figure in figures:
        value = f"{figure.value:.0f}" if abs(figure.value) >= 100 else f"{figure.value:.3g}"
        spread = "{:.2f}-{:.2f}".format(*figure.spread) if figure.spread else ""
        met = "" if figure.met is None else ("yes" if figure.met else "no", float(figure.met))
        table.add(figure.name, f"{value} {figure.unit}", spread, _target(figure), met)
        if figure.spread:
            bars.bars.append((figure.name, figure.value, *figure.spread))
    return Report("speed", figures, [table], [bars] if bars.bars else [], [setup, _METHOD])


def _target(figure: Figure) -> str:
    if figure.most is not None:
        return f"≤ {figure.most:g}"
    return "" if figure.least is None else f"≥ {figure.least:g}"


def shared_flags(settings: ModelSettings, parallel: int | None = None) -> list[str]:
    """The flags that every server of a comparison gets. llama-server spells them as we do."""
    given = {
        "--threads": settings.threads,
        "--gpu-layers": settings.gpu_layers,
        "--parallel": parallel,
    }
    return [str(word) for pair in given.items() if pair[1] is not None for word in pair]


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
    figure = ratio(name, rates, NO_DRAFT, _LEAST_AGAINST_NO_DRAFT)
    return replace(figure, name=f"{name}, speculative decoding on vs off")


def added_milliseconds(name: str, seconds: Rates, other: str, most: float) -> Figure:
    """The median of how much longer we took than `other` in each round."""
    added = (ours - theirs for ours, theirs in zip(seconds[OURS], seconds[other], strict=True))
    return Figure(name, 1000 * statistics.median(added), "ms added", most=most)


def ratio(name: str, rates: Rates, other: str, least: float | None) -> Figure:
    """The median of each round's own ratio. A slow moment hits both sides, and so cancels out."""
    ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[other], strict=True)]
    spread = (min(ratios), max(ratios))
    return Figure(f"{name}, against {other}", statistics.median(ratios), "×", least, spread=spread)
