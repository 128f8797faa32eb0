"""A benchmark's result as tables and plots: for the terminal, as JSON and as one HTML file."""

import contextlib
import json
import math
import platform
from dataclasses import asdict, dataclass, field
from datetime import date
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from proxy.core.errors import InputError
from proxy.support.files import printable
from proxy.support.machine import usable_cores

FORMAT_VERSION = 1

Cell = str | tuple[str, float | None]
"""A table's cell is its text, or its text with its heat."""


@dataclass
class Bars:
    """A horizontal bar chart with error bars."""

    kind = "bars"
    title: str
    bars: list[tuple[str, float, float, float]] = field(default_factory=list)
    """Each bar has a label, a value, and the two ends of its interval."""

    def x(self, value: float) -> str:
        return f"{value / (max(high for *_, high in self.bars) or 1):.2%}"


@dataclass
class Lines:
    """A line plot with two logarithmic axes."""

    kind = "lines"
    title: str
    series: dict[str, dict[float, float]]
    """Each line's name leads to its y for each x."""

    def ticks(self, axis: int = 1) -> list[float]:
        """The powers of ten that span the values on an axis: 0 is x, and 1 is y."""
        values = [point[axis] for line in self.series.values() for point in line.items()]
        low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        return [10.0**power for power in range(low, max(high, low + 1) + 1)]

    def x(self, value: float) -> str:
        first, *_, last = self.ticks(0)
        return f"{math.log(value / first, last / first):.2%}"

    def y(self, value: float) -> str:
        first, *_, last = self.ticks(1)
        return f"{math.log(last / value, last / first):.2%}"


@dataclass
class Columns:
    """A column chart with a group for each numbered item, and in it a column for each series."""

    kind = "columns"
    title: str
    series: dict[str, list[float | None]]
    """Each series' name leads to its value for each item. None draws no column."""

    def ticks(self) -> list[float]:
        """Round values from 0 to the end of the axis, in at most five steps."""
        most = max((v or 0 for values in self.series.values() for v in values), default=0) or 1
        power = 10.0 ** math.floor(math.log10(most / 5))
        step = next(power * digit for digit in (1, 2, 5, 10, 20) if most <= 5 * power * digit)
        return [step * index for index in range(math.ceil(most / step) + 1)]

    @property
    def count(self) -> int:
        return max(map(len, self.series.values()))

    def x(self, items: float) -> str:
        return f"{items / self.count:.3%}"

    def y(self, value: float) -> str:
        return f"{1 - value / self.ticks()[-1]:.2%}"


Plot = Bars | Lines | Columns
"""A plot's `x` and `y` are percentages of its area, so that the page never scales its text."""


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[tuple[str, float | None]]] = field(default_factory=list)
    """Each cell has its text and its heat: how good it is from 0 to 1, which colours it in the HTML."""

    def add(self, *cells: Cell) -> None:
        self.rows.append([(cell, None) if isinstance(cell, str) else cell for cell in cells])


@dataclass
class Report:
    """All that one benchmark found.

    `results` and `notes` go into the JSON file. Programs read `results`, so its keys and the fields
    of its dataclasses are part of the file format. Tables, plots and failures are only shown.
    """

    benchmark: str
    results: Any
    tables: list[Table]
    plots: list[Plot]
    notes: list[str]
    failures: dict[str, str] = field(default_factory=dict)
    """A diff for each case that failed, by the case's name."""

    def publish(self, json_file: Path, html_file: Path | None = None) -> None:
        """Print the tables and notes, and write both files. By default they lie side by side."""
        html_file = html_file or json_file.with_suffix(".html")
        head = {
            "format_version": FORMAT_VERSION,
            "benchmark": self.benchmark,
            "toolcall_proxy": version("toolcall-proxy"),
            "date": date.today().isoformat(),
            "hardware": _hardware(),
        }
        self._print(str(head["hardware"]))
        source = (files("proxy.bench") / "report.html").read_text(encoding="utf-8")
        page = jinja2.Environment(autoescape=True).from_string(source).render(head | vars(self))
        body = {"notes": self.notes, "results": self.results}
        data = json.dumps(head | body, indent=1, default=asdict)
        for path, text in ((json_file, data), (html_file, page)):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(text + "\n", encoding="utf-8", errors="backslashreplace")
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror}") from None
        print(f"Wrote {json_file} and {html_file}.")

    def _print(self, machine: str) -> None:
        console = Console(highlight=False, markup=False, emoji=False)
        # In a pipe or a log, the default of 80 columns would fold the wide tables.
        console.width = console.width if console.is_terminal else 200
        for table in self.tables:
            shown = RichTable(title=table.title, title_justify="left", box=box.SIMPLE_HEAD)
            for column in table.columns:
                shown.add_column(Text(printable(column)), overflow="fold")
            for row in table.rows:
                shown.add_row(*(Text(printable(cell)) for cell, _ in row))
            console.print(shown)
        for note in (*self.notes, f"Hardware: {machine}."):
            console.print(printable(note), soft_wrap=True)


def _hardware() -> str:
    """The processor, cores, system and Python of this machine, in one line."""
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next(
            line.partition(":")[2].strip() for line in lines if line.startswith("model name")
        )
    return (
        f"{name}, {usable_cores()} cores, {platform.system()}, Python {platform.python_version()}"
    )
