"""`bench models`: how well each model calls tools, and what repair and the constraint add."""

import hashlib
import json
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from proxy.bench import local
from proxy.bench.plots import Bars
from proxy.bench.report import Report, Table
from proxy.bench.suites import Task
from proxy.client import Answer, Client, Json, ServerError
from proxy.errors import InputError, RequestError
from proxy.schema import Schema
from proxy.settings import Settings

Ask = Callable[[Json], Answer]

_NOT_PARSER_REPAIRS = {
    "overruled",
    "relaxed-schema",
    "invalid-call",
    "regenerated",
    "empty-call-list",
}
_METHOD = (
    "Greedy decoding under tool_choice auto. Intervals are 95% Wilson intervals. Right: exactly the "
    "expected calls with accepted values, or none where none is needed. Schema-valid: of the answers "
    "with calls. Needless: of the tasks that need no call. Strict is the unconstrained answer, with "
    "no call counted if it needed any repair. A local model's seconds leave out reading the prompt, "
    "which is given apart; a URL's include it."
)


@dataclass(frozen=True)
class Options:
    max_tokens: int
    served_model: str | None = None
    key: str | None = None


@dataclass
class Result:
    key: str
    target: str
    mode: str
    task: str
    category: str
    needs_call: bool
    right: bool
    valid: bool
    calls: list[tuple[str, Any]]
    repairs: list[str]
    error: str
    prompt_tokens: int
    tokens: int
    seconds: float
    prompt_seconds: float


def wilson(hits: int, count: int) -> tuple[float, float]:
    z, share = 1.96, hits / count
    spread = z * math.sqrt(share * (1 - share) / count + (z / count) ** 2 / 4)
    centre, scale = share + z * z / (2 * count), 1 + z * z / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _modes(target: str, settings: Settings) -> dict[str, Settings]:
    whole = replace(settings, tool_budget=None)
    if _is_url(target):
        return {"server": whole}
    if settings.tool_budget:
        return {"constraint": whole, "budget": settings}
    return {"repair": replace(whole, constrain=False), "constraint": whole}


@contextmanager
def _askers(target: str, settings: Settings, options: Options) -> Iterator[dict[str, Ask]]:
    if _is_url(target):
        client = Client(target, options.key)
        model = options.served_model or client.model()["id"]
        yield {"server": lambda body: client.ask(body | {"model": model})}
        return
    from proxy.drivers.llama.loading import load_engine
    from proxy.models.resolve import resolve
    from proxy.turn.service import Service

    model = resolve(target, settings.cache_dir)
    with closing(load_engine(model.path, model.name, settings)) as engine:
        modes = _modes(target, settings).items()
        yield {mode: partial(local.ask, Service(engine, each)) for mode, each in modes}


def _measure(ask: Ask, task: Task, head: tuple[str, str, str], max_tokens: int) -> Result:
    body = {"messages": task.messages, "tools": task.tools, "temperature": 0}
    answer, reading, error = Answer(), 0.0, ""
    try:
        reading = 0 if head[2] == "server" else ask(body | {"max_tokens": 1}).seconds
        answer = ask(body | {"max_tokens": max_tokens})
    except (RequestError, ServerError) as refusal:
        if isinstance(refusal, ServerError) and refusal.status not in (400, 422, 500):
            raise
        error = str(refusal)
    calls = [(c["function"]["name"], _loaded(c["function"]["arguments"])) for c in answer.calls]
    schemas = {
        tool["function"]["name"]: Schema(tool["function"]["parameters"]) for tool in task.tools
    }
    return Result(
        *head,
        task.id,
        task.category,
        bool(task.calls),
        not error and task.is_right(calls),
        all(name in schemas and not schemas[name].violation(value) for name, value in calls),
        calls,
        sorted({repair["kind"] for repair in answer.extension.get("repairs", ())}),
        error,
        answer.usage.get("prompt_tokens", 0),
        answer.usage.get("completion_tokens", 0),
        answer.seconds,
        reading,
    )


def _loaded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def _finished(journal: Path) -> dict[str, Result]:
    results = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        try:
            result = Result(**json.loads(line))
        except (ValueError, TypeError):  # the line that the interruption cut
            continue
        results[result.key] = result
    return results


def run(
    targets: list[str], tasks: list[Task], settings: Settings, options: Options, journal: Path
) -> list[Result]:
    """Each result goes to `journal` at once. What is already there is not run again."""

    def key(target: str, mode: str, task: Task) -> str:
        setup = [options.max_tokens, options.served_model, settings.tool_budget, settings.format]
        return hashlib.sha256(json.dumps([target, mode, asdict(task), setup]).encode()).hexdigest()[
            :16
        ]

    done, console = _finished(journal), Console(stderr=True, markup=False, highlight=False)
    plan = {t: [(task, mode) for task in tasks for mode in _modes(t, settings)] for t in targets}
    try:
        journal.parent.mkdir(parents=True, exist_ok=True)
        journal.touch()
    except OSError as error:
        raise InputError(f"cannot write {journal}: {error.strerror}") from None
    for target, steps in plan.items():
        left = [(task, mode) for task, mode in steps if key(target, mode, task) not in done]
        console.print(f"{target}: {len(left)} of {len(steps)} requests to run")
        if not left:
            continue
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with (
            _askers(target, settings, options) as askers,
            Progress(*columns, console=console) as bar,
        ):
            for task, mode in bar.track(left, description=""):
                head = (key(target, mode, task), target, mode)
                result = done[head[0]] = _measure(askers[mode], task, head, options.max_tokens)
                with journal.open("a", encoding="utf-8") as file:
                    file.write("\n" + json.dumps(asdict(result)))
    return [done[key(target, mode, task)] for target, steps in plan.items() for task, mode in steps]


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
        "Calls", ["model", "mode", "right", "schema-valid", "needless", "repaired", "refused"]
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
