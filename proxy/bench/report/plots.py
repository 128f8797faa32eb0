"""The geometry of the report's plots. The page draws them as SVG."""

import math
from dataclasses import dataclass, field

_LEFT, _WIDTH, _HEIGHT = 60, 440, 240


@dataclass
class Bars:
    title: str
    bars: list[tuple[str, float, float, float]] = field(default_factory=list)
    """A label, a value, and the two ends of its interval."""
    kind: str = "bars"

    @property
    def top(self) -> float:
        return max((high for *_, high in self.bars), default=0) or 1


@dataclass
class Lines:
    """Both axes are logarithmic."""

    title: str
    series: dict[str, dict[float, float]] = field(default_factory=dict)
    kind: str = "lines"

    def ticks(self, axis: int) -> list[float]:
        values = [point[axis] for line in self.series.values() for point in line.items()]
        low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        return [10.0**power for power in range(low, max(high, low + 1) + 1)]

    def x(self, value: float) -> float:
        return round(_LEFT + _WIDTH * self._share(value, 0), 1)

    def y(self, value: float) -> float:
        return round(10 + _HEIGHT * (1 - self._share(value, 1)), 1)

    def _share(self, value: float, axis: int) -> float:
        ticks = self.ticks(axis)
        return math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0])


Plot = Bars | Lines
