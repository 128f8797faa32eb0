"""`bench models`: how well each model calls tools, and what repair and the constraint add.

Each task is run on each target, which is a model to load or the URL of a server. The report gives
the results as rates, with their confidence intervals. Two modes can differ on a task that needed no
retry, since drafts change the shape of a batch, and so its rounding.
"""

import hashlib
import json
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from proxy.bench import local
from proxy.bench.report import Bars, Cell, Report, Table
from proxy.bench.tasks import Call, Task, decoded_calls, is_valid
from proxy.core.errors import InputError, RequestError
from proxy.core.settings import ModelSettings
from proxy.support.client import Answer, Client, Json, ServerError

Ask = Callable[[Json], Answer]

_TASK_FAILURES = (400, 422, 500)
"""These statuses count against one task. Any other, such as that of a wrong key, ends the run."""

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


def run(
    targets: list[str],
    tasks: list[Task],
    settings: ModelSettings,
    journal: Path,
    *,
    max_tokens: int,
    served_model: str | None,
    api_key: str | None,
) -> list[Result]:
    """Each result is appended to `journal` at once, so that an interrupted run can be resumed."""

    def key(target: str, mode: str, task: Task) -> str:
        setup = [max_tokens, served_model, settings.tool_budget, settings.format]
        text = json.dumps([target, mode, asdict(task), setup, settings.thinking])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    done = _open_journal(journal)
    console = Console(stderr=True, markup=False, highlight=False)
    results = []
    for target in targets:
        modes = _modes(target, settings)
        requests = [(key(target, mode, task), mode, task) for task in tasks for mode in modes]
        left = [(id, mode, task) for id, mode, task in requests if id not in done]
        console.print(f"{target}: {len(left)} of {len(requests)} requests to run")
        if left:
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with (
                _clients(target, settings, served_model, api_key) as clients,
                Progress(*columns, console=console) as bar,
            ):
                for id, mode, task in bar.track(left, description=""):
                    done[id] = _measure(clients[mode], task, id, target, mode, max_tokens)
                    _append(journal, done[id])
        results += [done[id] for id, _, _ in requests]
    return results


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _modes(target: str, settings: ModelSettings) -> dict[str, ModelSettings]:
    """The settings to compare, by the name of their mode. A server is measured as it is."""
    no_budget = replace(settings, tool_budget=None)
    if _is_url(target):
        return {"server": no_budget}
    if settings.stable_prefix:
        return {"constraint": replace(settings, stable_prefix=False), "stable prefix": settings}
    if settings.tool_budget:
        return {"constraint": no_budget, "budget": settings}
    return {"repair": replace(no_budget, constrain=False), "constraint": no_budget}


@contextmanager
def _clients(
    target: str, settings: ModelSettings, served_model: str | None, api_key: str | None
) -> Iterator[dict[str, Ask]]:
    """For each mode, a function that sends a request. A local model's modes share one engine."""
    if _is_url(target):
        client = Client(target, api_key)
        name = served_model or client.model()["id"]
        fields: Json = {"model": name}
        if settings.thinking is not None:
            fields["chat_template_kwargs"] = {"enable_thinking": settings.thinking}
        yield {"server": lambda body: client.ask(body | fields)}
        return
    from proxy.drivers.llama.loading import load_engine
    from proxy.models.ollama.checks import check_servable
    from proxy.models.resolve import resolve
    from proxy.runtime.model import LoadedModel

    model = resolve(target, settings.cache_dir)
    settings = model.modelfile.fill(settings, model.path)
    check_servable(model, settings.chat_template)
    with closing(load_engine(model.path, model.name, settings)) as engine:
        modes = _modes(target, settings).items()
        yield {mode: partial(local.ask, LoadedModel(engine, each)) for mode, each in modes}


def _measure(ask: Ask, task: Task, key: str, target: str, mode: str, max_tokens: int) -> Result:
    body = {"messages": task.messages, "tools": task.tools, "temperature": 0}
    answer, prefill_seconds, error = Answer(), 0.0, ""
    try:
        # A request for one token times the prefill, and leaves the prompt cached for the real one.
        prefill_seconds = 0 if mode == "server" else ask(body | {"max_tokens": 1}).seconds
        answer = ask(body | {"max_tokens": max_tokens})
    except (RequestError, ServerError) as refusal:
        if isinstance(refusal, ServerError) and refusal.status not in _TASK_FAILURES:
            raise
        error = str(refusal)
    calls = decoded_calls(answer)
    return Result(
        key=key,
        target=target,
        mode=mode,
        task=task.id,
        category=task.category,
        needs_call=bool(task.calls),
        right=not error and task.is_right(calls),
        valid=all(is_valid(call, task.tools) for call in calls),
        calls=calls,
        repairs=sorted({repair["kind"] for repair in answer.extension.get("repairs", ())}),
        error=error,
        prompt_tokens=answer.usage.get("prompt_tokens", 0),
        tokens=answer.usage.get("completion_tokens", 0),
        seconds=answer.seconds,
        prompt_seconds=prefill_seconds,
    )


def _open_journal(journal: Path) -> dict[str, Result]:
    """The results that it already holds, by key. It is created if it is not there."""
    results = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        try:
            result = Result(**json.loads(line))
        except (ValueError, TypeError):  # an empty line, or one that the interruption cut short
            continue
        results[result.key] = result
    try:
        journal.parent.mkdir(parents=True, exist_ok=True)
        journal.touch()
    except OSError as error:
        raise InputError(f"cannot write {journal}: {error.strerror}") from None
    return results


def _append(journal: Path, result: Result) -> None:
    """The newline comes first, so that a line that was cut short cannot spoil the next one."""
    with journal.open("a", encoding="utf-8") as file:
        file.write("\n" + json.dumps(asdict(result)))


_Groups = dict[tuple[str, str], list[Result]]
"""The results of each target and mode, in the order of the tasks."""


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


def _rate_cell(outcomes: list[bool], *, lower_is_better: bool = False) -> Cell:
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
