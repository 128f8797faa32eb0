"""Single answers: how well each model calls tools, and what repair and the constraint add.

Two modes can differ on a task that needed no retry, since drafts change the shape of a batch, and so
its rounding.
"""

import math
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from proxy.bench.models.rates import (
    Z_95,
    Setup,
    by_setup,
    category_table,
    paired_score,
    rate_bars,
    rate_cell,
)
from proxy.bench.models.running import SERVER, Ask, Benchmark, Options, RefusedError, Trial
from proxy.bench.report import Report, Table
from proxy.bench.tasks import Call, Task, decoded_calls, is_valid
from proxy.core.events import RECOVERIES
from proxy.core.settings import ModelSettings
from proxy.support.client import Answer

_NOT_PARSER_REPAIRS = {
    "overruled",
    "forced-structure",
    "relaxed-schema",
    "invalid-call",
    "regenerated",
    "empty-call-list",
    "doubtful-value",
    "call-as-text",
    *RECOVERIES,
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


@dataclass(frozen=True)
class Result:
    """One task on one target in one mode. The JSON file and the journal hold these very fields."""

    key: str
    """Identifies the request in the journal."""
    target: str
    mode: str
    task: str
    category: str
    needs_call: bool
    right: bool
    valid: bool
    """Whether every call fits its tool's schema."""
    calls: list[Call]
    repairs: list[str]
    error: str
    prompt_tokens: int
    tokens: int
    seconds: float
    """The time of the answer. For a local model the prompt was cached by then."""
    prompt_seconds: float
    """The time of the prefill, or 0 for a URL."""


def run(targets: list[str], tasks: list[Task], options: Options) -> list[Result]:
    return Benchmark(_modes(options.settings), asdict, _measure, Result).run(
        targets, tasks, options
    )


def _modes(settings: ModelSettings) -> dict[str, ModelSettings]:
    no_budget = replace(settings, tool_budget=None)
    if settings.stable_prefix:
        return {"constraint": replace(settings, stable_prefix=False), "stable prefix": settings}
    if settings.tool_budget:
        return {"constraint": no_budget, "budget": settings}
    return {"repair": replace(no_budget, constrain=False, recover=False), "constraint": no_budget}


def _measure(ask: Ask, trial: Trial[Task], _before: Result | None) -> Result:
    task = trial.task
    body = {"messages": task.messages, "tools": task.tools}
    answer, prefill_seconds, error = Answer(), 0.0, ""
    try:
        # A request for one token times the prefill, and leaves the prompt cached for the real one.
        prefill_seconds = 0 if trial.mode == SERVER else ask(body | {"max_tokens": 1}).seconds
        answer = ask(body | {"max_tokens": trial.max_tokens})
    except RefusedError as refusal:
        error = str(refusal)
    calls = decoded_calls(answer)
    return Result(
        key=trial.key,
        target=trial.target,
        mode=trial.mode,
        task=task.id,
        category=task.category,
        needs_call=bool(task.calls),
        right=not error and task.is_right(calls),
        valid=all(is_valid(call, task.tools) for call in calls),
        calls=calls,
        repairs=answer.repair_kinds,
        error=error,
        prompt_tokens=answer.usage.get("prompt_tokens", 0),
        tokens=answer.usage.get("completion_tokens", 0),
        seconds=answer.seconds,
        prompt_seconds=prefill_seconds,
    )


_Groups = dict[Setup, list[Result]]
"""The results of each target and mode, in the order of the tasks."""


def report(results: list[Result], source: str) -> Report:
    """`source` is a note on where the tasks came from."""
    groups = _group(results)
    right = {setup: [result.right for result in group] for setup, group in groups.items()}
    by_category = {setup: [(r.category, r.right) for r in group] for setup, group in groups.items()}
    tables = [
        _calls_table(groups),
        category_table("Right by category", by_category),
        _speed_table(groups),
    ]
    notes = [source, _METHOD, *_paired_comparisons(right)]
    with_strict = [result for group in groups.values() for result in group]
    return Report("models", with_strict, tables, [rate_bars("Right, in percent", right)], notes)


def _group(results: list[Result]) -> _Groups:
    """The mode "strict" is never run. It is derived here from the results of "repair"."""
    strict = [_without_repair(result) for result in results if result.mode == "repair"]
    targets = list(dict.fromkeys(result.target for result in results))
    return by_setup(sorted(strict + results, key=lambda result: targets.index(result.target)))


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
            rate_cell([result.right for result in group]),
            rate_cell([result.valid for result in group if result.calls]),
            rate_cell(needless, lower_is_better=True),
            str(sum(bool(result.repairs) for result in group)),
            str(sum("overruled" in result.repairs for result in group)),
            str(sum(bool(result.error) for result in group)),
        )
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
        margin = Z_95 * statistics.pstdev(seconds) / math.sqrt(len(group))
        table.add(
            target,
            mode,
            f"{statistics.mean(result.prompt_tokens for result in group):.0f}",
            f"{statistics.mean(result.prompt_seconds for result in uncached):.2f}",
            f"{statistics.mean(seconds):.2f} ± {margin:.2f}",
            f"{sum(result.tokens for result in group) / (sum(seconds) or 1):.1f}",
        )
    return table


def _paired_comparisons(right: dict[Setup, list[bool]]) -> Iterator[str]:
    for (target, mode), outcomes in right.items():
        baseline = _BASELINES.get(mode, "")
        if before := right.get((target, baseline)):
            yield f"{target}: {mode} against {baseline} {paired_score(outcomes, before)}."
