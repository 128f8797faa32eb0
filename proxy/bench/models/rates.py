"""The results of `bench models` as rates, with their intervals."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import replace

from proxy.bench.models.run import Result
from proxy.bench.report.output import Report, Table
from proxy.bench.report.plots import Bars

_NOT_PARSER_REPAIRS = {
    "overruled",
    "forced-structure",
    "relaxed-schema",
    "invalid-call",
    "regenerated",
    "empty-call-list",
}
_METHOD = (
    "Greedy decoding under tool_choice auto. Intervals are 95% Wilson intervals. Right: exactly the "
    "expected calls with accepted values, or none where none is needed. Schema-valid: of the answers "
    "with calls. Needless: of the tasks that need no call. Values overruled: the answers in which a "
    "grammar, and not the model, decided on a value. Strict is the unconstrained answer, with "
    "no call counted if it needed any repair. A local model's seconds leave out reading the prompt, "
    "which is given apart; a URL's include it."
)


def wilson(hits: int, count: int) -> tuple[float, float]:
    z, share = 1.96, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    centre, scale = share + z * z / (2 * count), 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _strict(result: Result) -> Result:
    if set(result.repairs) <= _NOT_PARSER_REPAIRS:
        return replace(result, mode="strict", repairs=[])
    return replace(result, mode="strict", right=not result.needs_call, calls=[], repairs=[])


def _rate(outcomes: list[bool], *, bad: bool = False) -> str | tuple[str, float]:
    if not outcomes:
        return "-"
    hits, count = sum(outcomes), len(outcomes)
    low, high = wilson(hits, count)
    return f"{hits}/{count} {hits / count:.0%} ({100 * low:.0f}-{100 * high:.0f})", abs(
        bad - hits / count
    )


def report(results: list[Result], source: str) -> Report:
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        for each in (_strict(result), result) if result.mode == "repair" else (result,):
            groups.setdefault((each.target, each.mode), []).append(each)
    categories = sorted({result.category for result in results})
    quality = Table(
        "Calls",
        [
            "model",
            "mode",
            "right",
            "schema-valid",
            "needless",
            "repaired",
            "values overruled",
            "refused",
        ],
    )
    by_category = Table("Right by category", ["model", "mode", *categories])
    speed = Table(
        "Speed, as means",
        ["model", "mode", "prompt tokens", "prompt seconds", "answer seconds", "tokens/s"],
    )
    bars = Bars("Right, in percent")
    for (target, mode), group in groups.items():
        right = [result.right for result in group]
        quality.add(
            target,
            mode,
            _rate(right),
            _rate([result.valid for result in group if result.calls]),
            _rate([bool(result.calls) for result in group if not result.needs_call], bad=True),
            str(sum(bool(result.repairs) for result in group)),
            str(sum("overruled" in result.repairs for result in group)),
            str(sum(bool(result.error) for result in group)),
        )
        shares = ([r.right for r in group if r.category == category] for category in categories)
        by_category.add(target, mode, *((f"{sum(s)}/{len(s)}", sum(s) / len(s)) for s in shares))
        low, high = wilson(sum(right), len(right))
        bars.bars.append((f"{target}, {mode}", 100 * statistics.mean(right), 100 * low, 100 * high))
        if mode != "strict":
            speed.add(target, mode, *_speeds(group, groups.get((target, "repair"), group)))
    notes = [source, _METHOD, *_pairings(groups)]
    everything = [result for group in groups.values() for result in group]
    return Report("models", everything, [quality, by_category, speed], [bars], notes)


def _speeds(group: list[Result], cold: list[Result]) -> list[str]:
    """`cold` is the mode that read these prompts first."""
    seconds = [result.seconds for result in group]
    margin = 1.96 * statistics.pstdev(seconds) / math.sqrt(len(group))
    return [
        f"{statistics.mean(result.prompt_tokens for result in group):.0f}",
        f"{statistics.mean(result.prompt_seconds for result in cold):.2f}",
        f"{statistics.mean(seconds):.2f} ± {margin:.2f}",
        f"{sum(result.tokens for result in group) / (sum(seconds) or 1):.1f}",
    ]


def _pairings(groups: dict[tuple[str, str], list[Result]]) -> Iterator[str]:
    """The same tasks under two modes, which shows a difference better than two intervals do."""
    for (target, mode), group in groups.items():
        base = {"constraint": "repair", "budget": "constraint"}.get(mode, "")
        if before := groups.get((target, base)):
            changed = [
                new.right for old, new in zip(before, group, strict=True) if old.right != new.right
            ]
            won, count = sum(changed), len(changed)
            tail = sum(math.comb(count, k) for k in range(min(won, count - won) + 1)) / 2**count
            score = f"wins {won} and loses {count - won} (sign test, p = {min(1, 2 * tail):.2f})"
            yield f"{target}: {mode} against {base} {score}."
