"""The multi-turn tasks of the Berkeley Function Calling Leaderboard (BFCL), from its own files.

Its simulated tools are Python classes, which are imported from the folder that the user has named.
What a model writes reaches them only as the arguments of a method, and is never evaluated.
"""

import importlib
import json
import sys
from copy import deepcopy
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

from proxy.bench.models.whole.task import State, Turn, WholeTask
from proxy.bench.tasks import bfcl_tool, read_bfcl_entries
from proxy.core.errors import InputError
from proxy.support.client import Json

_MAX_STEPS = 20
_MORE_TOOLS = "You have more tools now. Try again."
"""What the user says in a turn that only adds the tool that was missing."""


def bfcl_whole_tasks(folder: Path) -> list[WholeTask]:
    """The tasks of each file such as BFCL_v4_multi_turn_base.json, in the unpacked wheel."""
    tasks: list[WholeTask] = []
    for path in sorted(folder.resolve().rglob("data/BFCL_v*_multi_turn_*.json")):
        answers = path.parent / "possible_answer" / path.name
        solutions = dict(read_bfcl_entries(answers, lambda e: (e["id"], e["ground_truth"])))
        tasks += read_bfcl_entries(path, partial(_task, path, solutions))
    if not tasks:
        raise InputError(f"{folder} has no file such as data/BFCL_v4_multi_turn_base.json")
    return tasks


def _task(path: Path, solutions: dict[str, list[list[str]]], entry: Json) -> WholeTask:
    package, category = path.parents[1], path.stem.partition("multi_turn_")[2].replace("_", " ")
    backends = _import(package, "constants.executable_backend_config")
    docs = path.parent / "multi_turn_func_doc"
    names = entry["involved_classes"]
    tools = [
        tool
        for name in names
        for tool in _tools(docs / backends.MULTI_TURN_FUNC_DOC_FILE_MAPPING[name])
    ]
    arrives = {
        name: int(at) for at, late in entry.get("missed_function", {}).items() for name in late
    }

    def arrival(tool: Json) -> int:
        return arrives.get(tool["function"]["name"], 0)

    turns = [
        Turn(
            "\n\n".join(message["content"] for message in messages) or _MORE_TOOLS,
            sorted((tool for tool in tools if arrival(tool) <= at), key=arrival),
            solution,
        )
        for at, (messages, solution) in enumerate(
            zip(entry["question"], solutions[entry["id"]], strict=True)
        )
    ]
    modules = (backends.CLASS_FILE_PATH_MAPPING[name].partition(".")[2] for name in names)
    classes = [
        getattr(_import(package, each), name) for each, name in zip(modules, names, strict=True)
    ]
    simulate = partial(_Backends, classes, entry["initial_config"], category == "long context")
    return WholeTask(entry["id"], category, "", turns, simulate, _MAX_STEPS, needs_results=True)


@cache
def _tools(path: Path) -> list[Json]:
    """Chat Completions has no place for the schema of a `response`."""
    keys = ("name", "description", "parameters")
    return list(read_bfcl_entries(path, lambda doc: bfcl_tool({key: doc[key] for key in keys})))


@cache
def _import(package: Path, module: str) -> ModuleType:
    sys.path.insert(0, str(package.parent))
    try:
        return importlib.import_module(f"{package.name}.{module}")
    except ImportError as error:
        raise InputError(
            f"cannot import BFCL's simulated tools from {package}: {error}. They need the whole "
            "unpacked bfcl-eval wheel, and `pip install mpmath`"
        ) from None
    finally:
        sys.path.remove(str(package.parent))


class _Backends:
    """BFCL's objects for one attempt. Their public attributes are the state."""

    def __init__(self, classes: list[type], scenarios: Json, is_long: bool) -> None:
        self._objects = {each.__name__: each() for each in classes}
        for name, each in self._objects.items():
            if hasattr(each, "_load_scenario"):
                each._load_scenario(deepcopy(scenarios.get(name, {})), long_context=is_long)

    def call(self, name: str, /, *args: Any, **arguments: Any) -> str:
        owner = next(each for each in self._objects.values() if hasattr(each, name))
        try:
            result = getattr(owner, name)(*args, **arguments)
        except Exception as error:  # they raise whatever a bad argument leads to
            return f"Error: {error}"
        return result if isinstance(result, str) else json.dumps(result, default=str)

    def state(self) -> State:
        return {
            f"{name}.{key}": deepcopy(value)
            for name, each in self._objects.items()
            for key, value in vars(each).items()
            if not key.startswith("_")
        }
