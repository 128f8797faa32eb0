"""The geometry of the report's plots. The page draws them as SVG."""

import math
from dataclasses import dataclass, field

# The drawing area of a line plot, in SVG units. The axes in report.html assume these numbers.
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


Plot = Bars | Lines
