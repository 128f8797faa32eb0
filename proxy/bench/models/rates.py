"""Scores as rates with their intervals, and two lists of scores compared task by task."""

import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from proxy.bench.report import Bars, Cell, Table

Z_95 = 1.96
"""The standard deviations on each side of a 95% interval."""

Setup = tuple[str, str]
"""A target and one of its modes."""


class _Measured(Protocol):
    @property
    def target(self) -> str: ...

    @property
    def mode(self) -> str: ...


_Result = TypeVar("_Result", bound=_Measured)


def by_setup(results: list[_Result]) -> dict[Setup, list[_Result]]:
    groups: dict[Setup, list[_Result]] = {}
    for result in results:
        groups.setdefault((result.target, result.mode), []).append(result)
    return groups


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of the share `hits / count`."""
    z, share = Z_95, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    centre, scale = share + z * z / (2 * count), 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def rate_cell(outcomes: Sequence[bool], *, lower_is_better: bool = False) -> Cell:
    """A cell such as "8/10 80% (49-94)", with its heat."""
    if not outcomes:
        return "-"
    hits, count = sum(outcomes), len(outcomes)
    share, (low, high) = hits / count, wilson(hits, count)
    text = f"{hits}/{count} {share:.0%} ({100 * low:.0f}-{100 * high:.0f})"
    return text, 1 - share if lower_is_better else share


def rate_bars(title: str, outcomes: dict[Setup, list[bool]]) -> Bars:
    plot = Bars(title)
    for (target, mode), each in outcomes.items():
        low, high = wilson(sum(each), len(each))
        plot.bars.append((f"{target}, {mode}", 100 * sum(each) / len(each), 100 * low, 100 * high))
    return plot


def category_table(title: str, outcomes: dict[Setup, list[tuple[str, bool]]]) -> Table:
    """Each outcome comes with its task's category, and each setup has had the same tasks."""
    categories = sorted({category for each in outcomes.values() for category, _ in each})
    table = Table(title, ["model", "mode", *categories])
    for setup, each in outcomes.items():
        columns = ([right for of, right in each if of == category] for category in categories)
        table.add(*setup, *((f"{sum(c)}/{len(c)}", sum(c) / len(c)) for c in columns))
    return table


def paired_score(new: Sequence[bool], old: Sequence[bool]) -> str:
    """To compare task by task shows a difference better than two intervals do."""
    pairs = list(zip(new, old, strict=True))
    won, lost = pairs.count((True, False)), pairs.count((False, True))
    return f"wins {won} and loses {lost} (sign test, p = {_sign_test(won, lost):.2f})"


def _sign_test(won: int, lost: int) -> float:
    """The two-sided p-value: how often fair coin tosses would give a score this uneven."""
    count = won + lost
    tail: float = sum(math.comb(count, k) for k in range(min(won, lost) + 1)) / 2**count
    return min(1, 2 * tail)
