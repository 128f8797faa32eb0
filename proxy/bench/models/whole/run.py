"""Running whole tasks on each target, and the report that compares them."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from proxy.bench.models.rates import (
    Setup,
    by_setup,
    category_table,
    paired_score,
    rate_bars,
    rate_cell,
)
from proxy.bench.models.running import SERVER, Ask, Benchmark, Options, Trial
from proxy.bench.models.whole.attempt import Attempt
from proxy.bench.models.whole.failures import Failure, failure_of
from proxy.bench.models.whole.task import WholeTask
from proxy.bench.report import Report, Table
from proxy.core.events import RECOVERIES
from proxy.support.client import Json

_DEFAULT, _NO_RECOVERY = "default", "no recovery"
_METHOD = (
    "Decoding is greedy. Brackets hold 95% Wilson intervals. A task is finished if, after each of the "
    "user's messages, the tools' state is that which the task's solution leaves, the answer has what "
    "was asked for, and no call was made that nobody asked for. A run ends at the first turn that "
    "fails. A task is run again with --no-recover only if a recovery had a part in it. A failure is "
    "classed by its symptom, so a server that prevents it may still not finish the task."
)


@dataclass(frozen=True)
class Result:
    """One task on one target in one mode. The JSON file and the journal hold these very fields."""

    key: str
    target: str
    mode: str
    task: str
    category: str
    finished: bool
    failure: str
    """Its class, or nothing if the task is finished."""
    turns: int
    turns_finished: int
    unasked_calls: int
    repairs: list[str]
    error: str
    requests: int
    tokens: int
    seconds: float
    messages: list[Json]


def run(targets: list[str], tasks: list[WholeTask], options: Options) -> list[Result]:
    """Tasks with the same tools run one after the other, so that they share a cached prefix."""
    tasks = sorted(tasks, key=lambda task: (task.system, json.dumps(task.turns[0].tools)))
    modes = {_DEFAULT: options.settings, _NO_RECOVERY: replace(options.settings, recover=False)}
    return Benchmark(modes, WholeTask.describe, _measure, Result).run(targets, tasks, options)


def _measure(ask: Ask, trial: Trial[WholeTask], before: Result | None) -> Result:
    if before and not before.error and RECOVERIES.isdisjoint(before.repairs):
        return replace(before, key=trial.key, mode=trial.mode)
    attempt = Attempt(trial.task, ask, trial.max_tokens)
    attempt.run()
    answers = [answer for turn in attempt.turns for answer in turn.answers]
    failure = failure_of(attempt)
    return Result(
        key=trial.key,
        target=trial.target,
        mode=trial.mode,
        task=trial.task.id,
        category=trial.task.category,
        finished=not failure,
        failure=failure or "",
        turns=len(trial.task.turns),
        turns_finished=sum(turn.is_right for turn in attempt.turns),
        unasked_calls=sum(turn.unasked for turn in attempt.turns),
        repairs=sorted({kind for answer in answers for kind in answer.repair_kinds}),
        error=attempt.turns[-1].error,
        requests=len(answers),
        tokens=sum(answer.usage.get("completion_tokens", 0) for answer in answers),
        seconds=sum(answer.seconds for answer in answers),
        messages=attempt.messages,
    )


_Groups = dict[Setup, list[Result]]


def report(results: list[Result], source: str) -> Report:
    """`source` is a note on where the tasks came from."""
    groups = by_setup(results)
    finished = {setup: _finished(group) for setup, group in groups.items()}
    by_category = {key: [(r.category, r.finished) for r in group] for key, group in groups.items()}
    tables = [
        _tasks_table(groups),
        category_table("Finished by category", by_category),
        _failures_table(groups),
    ]
    notes = [source, _METHOD, *_comparisons(groups)]
    failures = {
        f"{r.target}, {r.mode}: {r.task}: {r.failure}": _conversation(r)
        for r in results
        if r.failure and r.mode != _NO_RECOVERY
    }
    plots = [rate_bars("Finished, in percent", finished)]
    return Report("whole-tasks", results, tables, [*plots], notes, failures)


def _finished(group: list[Result]) -> list[bool]:
    return [result.finished for result in group]


def _tasks_table(groups: _Groups) -> Table:
    columns = ["finished", "turns finished", "unasked calls", "requests", "tokens", "seconds"]
    table = Table("Whole tasks", ["model", "mode", *columns])
    for setup, group in groups.items():
        table.add(
            *setup,
            rate_cell(_finished(group)),
            f"{sum(r.turns_finished for r in group)}/{sum(r.turns for r in group)}",
            str(sum(result.unasked_calls for result in group)),
            str(sum(result.requests for result in group)),
            str(sum(result.tokens for result in group)),
            f"{sum(result.seconds for result in group):.0f}",
        )
    return table


def _failures_table(groups: _Groups) -> Table:
    table = Table("Failures", ["class", "whose", *(", ".join(setup) for setup in groups)])
    counts = [Counter(result.failure for result in group) for group in groups.values()]
    for failure in Failure:
        if any(each[failure] for each in counts):
            whose = "a server could prevent it" if failure.is_preventable else "the model's"
            table.add(failure, whose, *(str(each[failure]) for each in counts))
    return table


def _comparisons(groups: _Groups) -> Iterator[str]:
    """Each model, or else the first server, is compared with each other server."""
    servers = [setup for setup in groups if setup[1] == SERVER]
    models = [setup for setup in groups if setup[1] == _DEFAULT]
    for ours in models or servers[:1]:
        for theirs in servers:
            if theirs != ours:
                score = paired_score(_finished(groups[ours]), _finished(groups[theirs]))
                yield f"{ours[0]} against {theirs[0]} {score}."
    for target, _ in models:
        pairs = list(zip(groups[target, _DEFAULT], groups[target, _NO_RECOVERY], strict=True))
        for kind in sorted(RECOVERIES):
            if met := [(new, old) for new, old in pairs if kind in new.repairs]:
                score = paired_score([n.finished for n, _ in met], [o.finished for _, o in met])
                more = sum(new.unasked_calls - old.unasked_calls for new, old in met)
                yield (
                    f"{target}: the recovery {kind} had a part in {len(met)} of the tasks. It {score}, "
                    f"and changes the number of unasked calls by {more:+}."
                )


def _conversation(result: Result) -> str:
    lines = []
    for message in result.messages:
        calls = (call["function"] for call in message.get("tool_calls", ()))
        parts = [message["content"], *(f"{call['name']} {call['arguments']}" for call in calls)]
        lines += [f"{message['role']}: {part}" for part in parts if part]
    return "\n".join([*lines, result.error])
