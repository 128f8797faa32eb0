"""Running each task on each target, which is a model to load or the URL of a server."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from proxy.bench import local
from proxy.bench.tasks import Call, Task, decoded_calls, is_valid
from proxy.core.errors import InputError, RequestError
from proxy.core.settings import ModelSettings
from proxy.support.client import Answer, Client, Json, ServerError

Ask = Callable[[Json], Answer]

_TASK_FAILURES = (400, 422, 500)
"""These statuses count against one task. Any other, such as that of a wrong key, ends the run."""


@dataclass(frozen=True)
class Options:
    max_tokens: int
    served_model: str | None = None
    api_key: str | None = None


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
    targets: list[str], tasks: list[Task], settings: ModelSettings, options: Options, journal: Path
) -> list[Result]:
    """Each result is appended to `journal` at once, so that an interrupted run can be resumed."""

    def key(target: str, mode: str, task: Task) -> str:
        setup = [options.max_tokens, options.served_model, settings.tool_budget, settings.format]
        setup += [] if settings.thinking is None else [settings.thinking]
        text = json.dumps([target, mode, asdict(task), setup])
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
                _clients(target, settings, options) as clients,
                Progress(*columns, console=console) as bar,
            ):
                for id, mode, task in bar.track(left, description=""):
                    done[id] = _measure(clients[mode], task, id, target, mode, options.max_tokens)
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
def _clients(target: str, settings: ModelSettings, options: Options) -> Iterator[dict[str, Ask]]:
    """For each mode, a function that sends a request. A local model's modes share one engine."""
    if _is_url(target):
        client = Client(target, options.api_key)
        name = options.served_model or client.model()["id"]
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
