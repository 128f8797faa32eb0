"""The figures of `bench speed`, each with its target."""

import statistics
from dataclasses import dataclass

from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars


@dataclass(frozen=True)
class Figure:
    name: str
    value: float
    unit: str
    least: float | None = None
    most: float | None = None
    spread: tuple[float, float] | None = None

    @staticmethod
    def of_ratios(name: str, ratios: list[float], least: float) -> "Figure":
        return Figure(
            name, statistics.median(ratios), "×", least, spread=(min(ratios), max(ratios))
        )

    @property
    def met(self) -> bool | None:
        if self.least is not None:
            return self.value >= self.least
        return None if self.most is None else self.value <= self.most


def report(figures: list[Figure], setup: str) -> Report:
    table = Table("Speed", ["figure", "value", "range", "target", "met"])
    bars = Bars("Speed as a multiple of the other's")
    for figure in figures:
        target = f"≥ {figure.least:g}" if figure.least is not None else ""
        target = f"≤ {figure.most:g}" if figure.most is not None else target
        met = "" if figure.met is None else ("yes" if figure.met else "no", float(figure.met))
        value = f"{figure.value:.0f}" if abs(figure.value) >= 100 else f"{figure.value:.3g}"
        spread = "{:.2f}-{:.2f}".format(*figure.spread) if figure.spread else ""
        table.add(figure.name, f"{value} {figure.unit}", spread, target, met)
        if figure.spread:
            bars.bars.append((figure.name, figure.value, *figure.spread))
    method = (
        "A ratio is the median of turns taken side by side. Decoding and four streams are measured "
        "without drafts. The other server is not restarted: it "
        "is timed on a prompt that it has not seen. Its tool rows need a tool-aware template."
    )
    return Report("speed", figures, [table], [bars] if bars.bars else [], [setup, method])
