"""The geometry of the report's plots. The page draws them as SVG."""

import math
from dataclasses import dataclass, field
from functools import cached_property

# The drawing area of a plot with axes, in SVG units. The axes in report.html assume these numbers.
_LEFT, _TOP, _WIDTH, _HEIGHT = 60, 10, 440, 240


@dataclass
class Bars:
    """A horizontal bar chart with error bars. The benchmark that makes it appends the bars."""

    title: str
    bars: list[tuple[str, float, float, float]] = field(default_factory=list)
    """A label, a value, and the two ends of its interval."""
    kind: str = "bars"

    @property
    def top(self) -> float:
        """The value at the end of the axis. It is never 0, since the page divides by it."""
        return max((high for *_, high in self.bars), default=0) or 1


@dataclass
class Lines:
    """A line plot with two logarithmic axes. The benchmark that makes it adds the series."""

    title: str
    series: dict[str, dict[float, float]] = field(default_factory=dict)
    """For each line's name, its y by its x."""
    kind: str = "lines"

    def ticks(self, axis: int) -> list[float]:
        """The powers of ten that span the values on an axis: 0 is x, and 1 is y."""
        values = [point[axis] for line in self.series.values() for point in line.items()]
        low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        return [10.0**power for power in range(low, max(high, low + 1) + 1)]

    def x(self, value: float) -> float:
        return round(_LEFT + _WIDTH * self._fraction(value, 0), 1)

    def y(self, value: float) -> float:
        return round(_TOP + _HEIGHT * (1 - self._fraction(value, 1)), 1)

    def _fraction(self, value: float, axis: int) -> float:
        """How far along the axis the value lies, from 0 to 1."""
        ticks = self.ticks(axis)
        return math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0])


@dataclass
class Columns:
    """A column chart with a group for each numbered item, and in it a column for each series."""

    title: str
    series: dict[str, list[float | None]]
    """For each series' name, its value for each item. None draws no column."""
    kind: str = "columns"

    @cached_property
    def ticks(self) -> list[float]:
        """Round values from 0 to the end of the axis, in at most five steps."""
        most = max((v or 0 for values in self.series.values() for v in values), default=0) or 1
        power = 10.0 ** math.floor(math.log10(most / 5))
        step = next(power * digit for digit in (1, 2, 5, 10, 20) if most <= 5 * power * digit)
        return [step * index for index in range(math.ceil(most / step) + 1)]

    @property
    def count(self) -> int:
        return max(map(len, self.series.values()))

    def y(self, value: float) -> float:
        return round(_TOP + _HEIGHT * (1 - value / self.ticks[-1]), 1)


Plot = Bars | Lines | Columns
