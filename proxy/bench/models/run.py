"""`bench models`: how well each model calls tools, and what repair and the constraint add."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from proxy.bench import local
from proxy.bench.tasks import Task, decoded_calls, is_valid
from proxy.core.errors import InputError, RequestError
from proxy.core.settings import ModelSettings
from proxy.support.client import Answer, Client, Json, ServerError

Ask = Callable[[Json], Answer]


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


def _is_url(target: str) -> bool:
    return target.startswith(("http://", "https://"))


def _modes(target: str, settings: ModelSettings) -> dict[str, ModelSettings]:
    whole = replace(settings, tool_budget=None)
    if _is_url(target):
        return {"server": whole}
    if settings.tool_budget:
        return {"constraint": whole, "budget": settings}
    return {"repair": replace(whole, constrain=False), "constraint": whole}


@contextmanager
def _askers(target: str, settings: ModelSettings, options: Options) -> Iterator[dict[str, Ask]]:
    if _is_url(target):
        client = Client(target, options.key)
        model = options.served_model or client.model()["id"]
        yield {"server": lambda body: client.ask(body | {"model": model})}
        return
    from proxy.drivers.llama.loading import load_engine
    from proxy.models.ollama_checks import ollama_checks
    from proxy.models.resolve import resolve
    from proxy.runtime.model import LoadedModel

    model = resolve(target, settings.cache_dir)
    with ollama_checks(model, settings.chat_template):
        engine = load_engine(model.path, model.name, settings)
    with closing(engine):
        modes = _modes(target, settings).items()
        yield {mode: partial(local.ask, LoadedModel(engine, each)) for mode, each in modes}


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
    calls = decoded_calls(answer)
    return Result(
        *head,
        task.id,
        task.category,
        bool(task.calls),
        not error and task.is_right(calls),
        all(is_valid(call, task.tools) for call in calls),
        calls,
        sorted({repair["kind"] for repair in answer.extension.get("repairs", ())}),
        error,
        answer.usage.get("prompt_tokens", 0),
        answer.usage.get("completion_tokens", 0),
        answer.seconds,
        reading,
    )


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
    targets: list[str], tasks: list[Task], settings: ModelSettings, options: Options, journal: Path
) -> list[Result]:
    """Each result goes to `journal` at once. What is already there is not run again."""

    def key(target: str, mode: str, task: Task) -> str:
        setup = [options.max_tokens, options.served_model, settings.tool_budget, settings.format]
        text = json.dumps([target, mode, asdict(task), setup])
        return hashlib.sha256(text.encode()).hexdigest()[:16]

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
