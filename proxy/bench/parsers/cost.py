"""What a parser costs for each streamed chunk, as its input grows.

The unit is a "yardstick": the CPU time of one `json.dumps` of a streamed chunk, which a server pays
for each token anyway. It is timed beside each parse, so the machine's speed cancels out.
"""

import gc
import json
import statistics
import time
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial

from proxy.bench.parsers.adapters import OWN, Adapter, OwnParser, as_tokens
from proxy.bench.report import Lines, Report, Table
from proxy.cases.case import Case
from proxy.core.errors import FormatError
from proxy.core.tools import Tool
from proxy.formats import Format
from proxy.formats.writing import write_calls

_Costs = dict[float, float]
"""Yardsticks for each chunk, by the input's size in kilobytes."""

_KILOBYTES = (1, 10, 100, 1000)
_MEMORY_KILOBYTES = (10, 100)
_CHUNK_CHARACTERS = 4
_TARGET_YARDSTICKS = 1.5
_ONE_OF_EACH_SHAPE = ("hermes", "qwen3-coder", "lfm2", "gemma4", "harmony")
"""Timing every format would take too long, so these stand for the different kinds of call syntax."""
_MARKER_STARTS = ("<", "`", "[")
"""Text of only one of these is a worst case, since each character might begin a marker."""
_LONGEST_SECONDS = 30
"""A size is skipped if one parse of it would probably take longer."""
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


def add_costs(report: Report, adapters: list[Adapter], formats: list[Format]) -> None:
    """Time each parser on a long call, and ours on worst-case text, and add that to `report`."""
    if len(formats) > len(_ONE_OF_EACH_SHAPE):
        formats = [format for format in formats if format.name in _ONE_OF_EACH_SHAPE] or formats[:5]
    calls = _call_costs(adapters, formats)
    costs, memory = dict(calls), {}
    for character in _MARKER_STARTS:
        name = f"{OWN}, text of only {character}"
        costs[name] = _costs(OwnParser(), formats[0], character.__mul__)
        memory[name] = {
            size: _peak_bytes_per_character(formats[0], character * size * 1000)
            for size in _MEMORY_KILOBYTES
        }
    report.results |= {"yardsticks_by_kilobytes": costs, "bytes_per_character": memory}
    report.tables += [_cost_table(costs), _memory_table(memory)]
    if calls:
        report.plots.append(Lines("CPU time per chunk in yardsticks, by KB of argument", calls))
    report.notes.append(_NOTE)


def _call_costs(adapters: list[Adapter], formats: list[Format]) -> dict[str, _Costs]:
    by_name = {}
    for adapter in adapters:
        for format in formats:
            try:
                costs = _costs(adapter, format, partial(_long_call, format))
            except FormatError:  # a user's grammar that cannot write this call
                continue
            if costs:
                by_name[f"{adapter.name}, {format.name}"] = costs
    return by_name


def _long_call(format: Format, characters: int) -> str:
    """A call whose one argument is source code of that length."""
    text = (_SOURCE * (characters // len(_SOURCE) + 1))[:characters]
    return write_calls(format, [("save", {"text": text})])


def _costs(adapter: Adapter, format: Format, output: Callable[[int], str]) -> _Costs:
    """The cost at each size, until one fails or the next would take too long.

    `output(n)` gives a text of about n characters.
    """
    costs: _Costs = {}
    for size in _KILOBYTES:
        case = Case("cost", format, (_SAVE,), output(size * 1000))
        chunks = as_tokens(case, _CHUNK_CHARACTERS)
        timings = _time_parses(adapter, case, chunks, repeats=5 if size <= 100 else 1)
        if not timings:
            break
        yardsticks = statistics.median(seconds / yardstick for seconds, yardstick in timings)
        costs[size] = yardsticks / len(chunks)
        # The next size is ten times this one. If the cost of a chunk has just grown, as it does in
        # a quadratic parser, it will grow by as much again.
        growth = max(1, costs[size] / costs.get(size // 10, costs[size]))
        fastest = min(seconds for seconds, _ in timings)
        if fastest * 10 * growth > _LONGEST_SECONDS:
            break
    return costs


def _time_parses(
    adapter: Adapter, case: Case, chunks: list[str], repeats: int
) -> list[tuple[float, float]]:
    """The seconds of each parse that worked, with those of the yardstick timed just before it."""
    gc.freeze()  # or the parser would pay for the collector's scans of the benchmark's own data
    runs = [(_yardstick_seconds(), adapter.parse(case, chunks)) for _ in range(repeats)]
    gc.unfreeze()
    return [
        (outcome.seconds, yardstick)
        for yardstick, outcome in runs
        if outcome and outcome.seconds and not outcome.error
    ]


def _yardstick_seconds() -> float:
    chunk = {"choices": [{"index": 0, "delta": {"content": "abcd"}}]}
    times = timeit.repeat(lambda: json.dumps(chunk), timer=time.process_time, number=2000, repeat=3)
    return min(times) / 2000


def _peak_bytes_per_character(format: Format, text: str) -> float:
    case = Case("memory", format, (_SAVE,), text)
    tracemalloc.start()
    case.parse(_CHUNK_CHARACTERS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / len(text)


def _cost_table(costs_by_name: dict[str, _Costs]) -> Table:
    columns = ["parser, input", *(f"{size} KB" for size in _KILOBYTES)]
    table = Table("CPU time per chunk, in yardsticks", columns)
    for name, costs in costs_by_name.items():
        table.add(name, *(_cost_cell(costs[size]) if size in costs else "-" for size in _KILOBYTES))
    return table


def _cost_cell(yardsticks: float) -> tuple[str, float]:
    return f"{yardsticks:.2f}", min(1, _TARGET_YARDSTICKS / yardsticks)


def _memory_table(memory: dict[str, dict[int, float]]) -> Table:
    columns = ["parser, input", *(f"{size} KB" for size in _MEMORY_KILOBYTES)]
    table = Table("Peak memory, in bytes per character", columns)
    for name, by_size in memory.items():
        table.add(name, *(f"{peak:.0f}" for peak in by_size.values()))
    return table
