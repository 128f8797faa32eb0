"""The results of `bench models` as rates, with their confidence intervals."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from proxy.bench.models.run import Result
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars

_Groups = dict[tuple[str, str], list[Result]]
"""The results of each target and mode, in the order of the tasks."""

_Z_95 = 1.96
"""The standard deviations on each side of a 95% interval."""
_NOT_PARSER_REPAIRS = {
    "overruled",
    "forced-structure",
    "relaxed-schema",
    "invalid-call",
    "regenerated",
    "empty-call-list",
    "doubtful-value",
    "reasoning-cut",
}
"""These kinds do not mean that the parser mended a call, so the mode "strict" ignores them."""
_BASELINES = {"constraint": "repair", "budget": "constraint", "stable prefix": "constraint"}
"""The mode that each mode is compared with, task by task."""
_METHOD = (
    "Decoding is greedy, under tool_choice auto. Brackets hold 95% Wilson intervals. An answer is "
    "right if it has exactly the expected calls with accepted values, or no call where none is "
    "needed. Schema-valid is a share of the answers that have calls, and needless calls are a share "
    "of the tasks that need none. Values overruled counts the answers in which a grammar, and not "
    "the model, decided on a value. The mode strict is the unconstrained answer, counted as having "
    "no call if it needed any repair. For a local model, the answer's seconds leave out the prefill, "
    "which has its own column; for a URL they include it."
)


def report(results: list[Result], source: str) -> Report:
    """`source` is a note on where the tasks came from."""
    groups = _group(results)
    tables = [_calls_table(groups), _category_table(groups), _speed_table(groups)]
    notes = [source, _METHOD, *_paired_comparisons(groups)]
    with_strict = [result for group in groups.values() for result in group]
    return Report("models", with_strict, tables, [_right_bars(groups)], notes)


def wilson(hits: int, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval of the share `hits / count`."""
    z, share = _Z_95, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    centre, scale = share + z * z / (2 * count), 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _group(results: list[Result]) -> _Groups:
    """The mode "strict" is never run. It is derived here from the results of "repair"."""
    groups: _Groups = {}
    for result in results:
        for each in (_without_repair(result), result) if result.mode == "repair" else (result,):
            groups.setdefault((each.target, each.mode), []).append(each)
    return groups


def _without_repair(result: Result) -> Result:
    """What a parser that repairs nothing would have made of the same answer."""
    if set(result.repairs) <= _NOT_PARSER_REPAIRS:
        return replace(result, mode="strict", repairs=[])
    return replace(result, mode="strict", right=not result.needs_call, calls=[], repairs=[])


def _calls_table(groups: _Groups) -> Table:
    rates = ["right", "schema-valid", "needless calls"]
    counts = ["repaired", "values overruled", "refused"]
    table = Table("Calls", ["model", "mode", *rates, *counts])
    for (target, mode), group in groups.items():
        needless = [bool(result.calls) for result in group if not result.needs_call]
        table.add(
            target,
            mode,
            _rate_cell([result.right for result in group]),
            _rate_cell([result.valid for result in group if result.calls]),
            _rate_cell(needless, lower_is_better=True),
            str(sum(bool(result.repairs) for result in group)),
            str(sum("overruled" in result.repairs for result in group)),
            str(sum(bool(result.error) for result in group)),
        )
    return table


def _rate_cell(outcomes: list[bool], *, lower_is_better: bool = False) -> str | tuple[str, float]:
    """A cell such as "8/10 80% (49-94)", with its heat."""
    if not outcomes:
        return "-"
    hits, count = sum(outcomes), len(outcomes)
    share, (low, high) = hits / count, wilson(hits, count)
    text = f"{hits}/{count} {share:.0%} ({100 * low:.0f}-{100 * high:.0f})"
    return text, 1 - share if lower_is_better else share


def _category_table(groups: _Groups) -> Table:
    categories = sorted({result.category for group in groups.values() for result in group})
    table = Table("Right by category", ["model", "mode", *categories])
    for (target, mode), group in groups.items():
        cells = []
        for category in categories:
            right = [result.right for result in group if result.category == category]
            cells.append((f"{sum(right)}/{len(right)}", sum(right) / len(right)))
        table.add(target, mode, *cells)
    return table


def _speed_table(groups: _Groups) -> Table:
    columns = ["model", "mode", "prompt tokens", "prefill seconds", "answer seconds", "tokens/s"]
    table = Table("Speed, as means", columns)
    for (target, mode), group in groups.items():
        if mode == "strict":
            continue
        # "repair" runs each task first. The mode after it finds the same prompt already cached.
        uncached = groups.get((target, "repair"), group)
        seconds = [result.seconds for result in group]
        margin = _Z_95 * statistics.pstdev(seconds) / math.sqrt(len(group))
        table.add(
            target,
            mode,
            f"{statistics.mean(result.prompt_tokens for result in group):.0f}",
            f"{statistics.mean(result.prompt_seconds for result in uncached):.2f}",
            f"{statistics.mean(seconds):.2f} ± {margin:.2f}",
            f"{sum(result.tokens for result in group) / (sum(seconds) or 1):.1f}",
        )
    return table


def _right_bars(groups: _Groups) -> Bars:
    plot = Bars("Right, in percent")
    for (target, mode), group in groups.items():
        right = [result.right for result in group]
        low, high = wilson(sum(right), len(right))
        plot.bars.append((f"{target}, {mode}", 100 * statistics.mean(right), 100 * low, 100 * high))
    return plot


def _paired_comparisons(groups: _Groups) -> Iterator[str]:
    """Compare two modes task by task, which shows a difference better than their intervals do."""
    for (target, mode), group in groups.items():
        baseline = _BASELINES.get(mode, "")
        if before := groups.get((target, baseline)):
            pairs = list(zip(before, group, strict=True))
            won = sum(new.right and not old.right for old, new in pairs)
            lost = sum(old.right and not new.right for old, new in pairs)
            score = f"wins {won} and loses {lost} (sign test, p = {_sign_test(won, lost):.2f})"
            yield f"{target}: {mode} against {baseline} {score}."


def _sign_test(won: int, lost: int) -> float:
    """The two-sided p-value: how often fair coin tosses would give a score this uneven."""
    count = won + lost
    tail: float = sum(math.comb(count, k) for k in range(min(won, lost) + 1)) / 2**count
    return min(1, 2 * tail)
