"""Tool-calling tasks: our own, or those of the Berkeley Function Calling Leaderboard (BFCL)."""

import json
import random
import re
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from proxy.core.errors import InputError
from proxy.core.schema import Schema
from proxy.support.client import Answer, Json
from proxy.support.files import read_json_values

OWN_CREDIT = "The suite is our own, model-written and model-labelled."
BFCL_CREDIT = (
    "The tasks and answers are those of the Berkeley Function Calling Leaderboard, by Huanzhi Mao, "
    "Shishir Patil and others at UC Berkeley's Sky Computing Lab. The scoring is ours, after theirs."
)

_OWN = Path(__file__).parent / "suite.json"
_BFCL_CATEGORIES = {
    "simple_python": "single",
    "simple": "single",
    "multiple": "choice",
    "parallel": "parallel",
    "irrelevance": "no call",
}
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
_IGNORED = re.compile(r"[ ,./\-_*^]")


@dataclass(frozen=True)
class Task:
    id: str
    category: str
    messages: list[Json]
    tools: list[Json]
    calls: list[Json]
    """Each is a tool's name with, for each parameter, the accepted values. "" accepts its absence."""

    def is_right(self, calls: list[tuple[str, Any]]) -> bool:
        return len(calls) == len(self.calls) and _assigned(calls, self.calls)


def decoded_calls(answer: Answer) -> list[tuple[str, Any]]:
    """Each call's name and arguments. Arguments that are not JSON stay text."""
    functions = (call["function"] for call in answer.calls)
    return [(function["name"], _loaded(function["arguments"])) for function in functions]


def _loaded(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def is_valid(call: tuple[str, Any], tools: list[Json]) -> bool:
    name, arguments = call
    named = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    return any(not Schema(function["parameters"]).violation(arguments) for function in named)


def _assigned(calls: list[tuple[str, Any]], wanted: list[Json]) -> bool:
    """Whether the calls are the wanted ones, in any order."""
    if not calls:
        return True
    name, arguments = calls[0]
    return any(
        name in call
        and _fits(arguments, call[name])
        and _assigned(calls[1:], wanted[:i] + wanted[i + 1 :])
        for i, call in enumerate(wanted)
    )


def _fits(value: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        options = {key: o if isinstance(o, list) else [o] for key, o in accepted.items()}
        return (
            isinstance(value, dict)
            and all(key in value or "" in choices for key, choices in options.items())
            and all(
                any(_fits(v, choice) for choice in options.get(k, ())) for k, v in value.items()
            )
        )
    if isinstance(accepted, list):
        return (
            isinstance(value, list)
            and len(value) == len(accepted)
            and all(map(_fits, value, accepted))
        )
    if isinstance(accepted, str) and isinstance(value, str):
        return _IGNORED.sub("", value).lower() == _IGNORED.sub("", accepted).lower()
    return bool(value == accepted) and isinstance(value, bool) == isinstance(accepted, bool)


def own_suite() -> list[Task]:
    ((_, suite),) = read_json_values(_OWN)
    tools = {tool["name"]: {"type": "function", "function": tool} for tool in suite["tools"]}
    return [
        Task(**task | {"tools": [tools[name] for name in task["tools"]]}) for task in suite["tasks"]
    ]


def bfcl_suite(folder: Path) -> list[Task]:
    tasks = []
    for path in sorted(folder.rglob("BFCL_v*.json")):
        category = _BFCL_CATEGORIES.get(path.stem.split("_", 2)[-1])
        answers = path.parent / "possible_answer" / path.name
        if not category or path.parent.name == "possible_answer":
            continue
        line, source = 0, answers
        try:
            truth = {}
            for line, entry in read_json_values(answers) if category != "no call" else ():  # noqa: B007
                truth[entry["id"]] = [
                    {_name(k): v for k, v in c.items()} for c in entry["ground_truth"]
                ]
            source = path
            for line, entry in read_json_values(path):  # noqa: B007
                tools = [_tool(function) for function in entry["function"]]
                calls = [] if category == "no call" else truth[entry["id"]]
                tasks.append(Task(entry["id"], category, entry["question"][0], tools, calls))
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{source}:{line}: not in BFCL's format: {error!r}") from None
    if not tasks:
        raise InputError(f"{folder} has no file such as BFCL_v4_simple_python.json")
    return tasks


def _name(name: str) -> str:
    """Hosted APIs take no dot in a name."""
    return name.replace(".", "_")


def _tool(function: Json) -> Json:
    described = {"name": _name(function["name"]), "parameters": _schema(function["parameters"])}
    return {"type": "function", "function": function | described}


def _schema(node: Json) -> Json:
    schema = {key: value for key, value in node.items() if (key, value) != ("type", "any")}
    if schema.get("type") in tuple(_BFCL_TYPES):
        schema["type"] = _BFCL_TYPES[schema["type"]]
    if "properties" in schema:
        schema["properties"] = {key: _schema(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _schema(schema["items"])
    return schema


def sampled(tasks: list[Task], count: int | None, seed: int) -> list[Task]:
    """The categories take turns, so that any start of the list holds equally many of each."""
    groups: dict[str, list[Task]] = {}
    for task in random.Random(seed).sample(tasks, len(tasks)):
        groups.setdefault(task.category, []).append(task)
    turns = chain.from_iterable(zip_longest(*(groups[name] for name in sorted(groups))))
    return [task for task in turns if task][:count]


def crowded(tasks: list[Task], count: int, pool: list[Task]) -> list[Task]:
    """Each task with `count` tools. Tasks in a row share theirs, as an agent's requests do."""
    groups: list[tuple[dict[str, Json], list[Task]]] = []
    for task in tasks:
        own = {tool["function"]["name"]: tool for tool in task.tools}
        tools = groups[-1][0] if groups else {}
        if (
            not groups
            or len(tools | own) > count
            or any(tools.get(k, v) != v for k, v in own.items())
        ):
            groups.append(({}, []))
        groups[-1][0].update(own)
        groups[-1][1].append(task)
    for tools, _ in groups:
        for tool in (tool for task in pool for tool in task.tools if len(tools) < count):
            tools.setdefault(tool["function"]["name"], tool)
    return [
        replace(task, tools=[tools[name] for name in sorted(tools)])
        for tools, group in groups
        for task in group
    ]
