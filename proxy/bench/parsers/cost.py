"""What a parser costs for each chunk as its input grows, in yardsticks timed in the same run."""

import gc
import json
import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable

from proxy.bench.parsers.adapters import OWN, Adapter, token_markers
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Lines
from proxy.cases.case import Case
from proxy.core.errors import FormatError
from proxy.core.tools import Tool
from proxy.core.vocabulary import any_of
from proxy.formats import Format
from proxy.formats.writing import write_calls

_KILOBYTES = (1, 10, 100, 1000)
_ONE_OF_EACH_SHAPE = ("hermes", "qwen3-coder", "lfm2", "gemma4", "harmony")
_AWKWARD = ("<", "`", "[")
_LONGEST_SECONDS = 30
_SOURCE = '''def tide(hour):
    """Height in metres."""
    if hour < 6 and table["high"]:
        return f"{hour}\\n"

'''
_SAVE = Tool("save", "", {"type": "object", "properties": {"text": {"type": "string"}}})
_NOTE = (
    "Cost is CPU time for each 4-character chunk. A yardstick is one json.dumps of a streamed chunk, "
    "timed before each run. Up to 100 KB it is the median of five runs, since one pause would "
    "swamp a single one. The garbage collector is on, but does not scan the benchmark's own data. "
    "A size is skipped where it would take over half a minute."
)


def _yardstick() -> float:
    chunk = {"choices": [{"index": 0, "delta": {"content": "abcd"}}]}
    times = timeit.repeat(lambda: json.dumps(chunk), timer=time.process_time, number=2000, repeat=3)
    return min(times) / 2000


def _chunks(case: Case) -> list[str]:
    chunks, at = [], 0
    for found in [*any_of(token_markers(case.format)).finditer(case.output), None]:
        end = found.start() if found else len(case.output)
        chunks += [case.output[start : min(start + 4, end)] for start in range(at, end, 4)]
        if found:
            chunks, at = [*chunks, found.group()], found.end()
    return chunks


def _costs(adapter: Adapter, format: Format, output: Callable[[int], str]) -> dict[float, float]:
    costs: dict[float, float] = {}
    for size in _KILOBYTES:
        case = Case("cost", format, (_SAVE,), output(size * 1000))
        chunks = _chunks(case)
        gc.freeze()
        runs = [(_yardstick(), adapter.parse(case, chunks)) for _ in range(5 if size <= 100 else 1)]
        gc.unfreeze()
        timed = [(o.seconds, yardstick) for yardstick, o in runs if o and o.seconds and not o.error]
        if not timed:
            break
        costs[size] = statistics.median(taken / yardstick for taken, yardstick in timed) / len(
            chunks
        )
        seconds = min(timed)[0]
        growth = max(1, costs[size] / costs.get(size // 10, costs[size]))
        if seconds * 10 * growth > _LONGEST_SECONDS:
            break
    return costs


def _bytes_per_character(format: Format, unit: str, size: int) -> float:
    case = Case("memory", format, (_SAVE,), unit * size)
    tracemalloc.start()
    case.parse(4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / size


def cost_report(report: Report, adapters: list[Adapter], formats: list[Format]) -> None:
    if len(formats) > len(_ONE_OF_EACH_SHAPE):
        formats = [format for format in formats if format.name in _ONE_OF_EACH_SHAPE] or formats[:5]
    plot = Lines("Yardsticks for each chunk, by kilobytes of argument")
    for adapter in adapters:
        for format in formats:

            def call(size: int, format: Format = format) -> str:
                text = (_SOURCE * (size // len(_SOURCE) + 1))[:size]
                return write_calls(format, [("save", {"text": text})])

            try:
                costs = _costs(adapter, format, call)
            except FormatError:  # a user's grammar that cannot write this call
                continue
            if costs:
                plot.series[f"{adapter.name}, {format.name}"] = costs
    own = next(adapter for adapter in adapters if adapter.name == OWN)
    awkward, memory = {}, {}
    for unit in _AWKWARD:
        name = f"{OWN}, text of only {unit}"
        awkward[name] = _costs(own, formats[0], unit.__mul__)
        memory[name] = {
            size: _bytes_per_character(formats[0], unit, size * 1000) for size in (10, 100)
        }
    table = Table("Yardsticks for each chunk", ["parser, input", *(f"{k} KB" for k in _KILOBYTES)])
    for name, costs in (plot.series | awkward).items():
        cells = (
            (f"{costs[k]:.2f}", min(1, 1.5 / costs[k])) if k in costs else "-" for k in _KILOBYTES
        )
        table.add(name, *cells)
    held = Table("Peak bytes for each character", ["parser, input", "10 KB", "100 KB"])
    for name, sizes in memory.items():
        held.add(name, *(f"{size:.0f}" for size in sizes.values()))
    report.results |= {
        "yardsticks_by_kilobytes": plot.series | awkward,
        "bytes_per_character": memory,
    }
    report.tables += [table, held]
    report.plots += [plot] if plot.series else []
    report.notes.append(_NOTE)
