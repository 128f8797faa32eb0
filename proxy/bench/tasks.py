"""Tool-calling tasks: how an answer is scored, where they come from, and which are run.

They are our own suite, or those of the Berkeley Function Calling Leaderboard (BFCL).
"""

import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any, Protocol, TypeVar

from proxy.core.errors import InputError
from proxy.core.schema import Schema
from proxy.support.client import Answer, Json
from proxy.support.files import read_json_values

OWN_CREDIT = "The suite is our own, model-written and model-labelled."

Call = tuple[str, Any]
"""A tool's name and its decoded arguments."""

_OWN_SUITE = Path(__file__).parent / "suite.json"
_SYSTEM_TEXT = (
    "You are a personal assistant. Be brief, and use a tool only when the request needs one."
)
_IGNORED_IN_STRINGS = re.compile(r"[ ,./\-_*^]")
"""Strings are compared without these characters and without case, so "New-York" is "new york"."""

BFCL_CREDIT = (
    "The tasks and answers are those of the Berkeley Function Calling Leaderboard, by Huanzhi Mao, "
    "Shishir Patil and others at UC Berkeley's Sky Computing Lab. The scoring is ours, after theirs."
)

_BFCL_CATEGORIES = {
    "simple_python": "single",
    "simple": "single",
    "multiple": "choice",
    "parallel": "parallel",
    "irrelevance": "no call",
}
"""Our category for each of BFCL's sets. Its other sets are skipped."""
_BFCL_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
"""JSON Schema's names for the Python types in BFCL's schemas."""

_ToolsByName = dict[str, Json]
_Entry = TypeVar("_Entry")


class _Categorised(Protocol):
    @property
    def category(self) -> str: ...


_AnyTask = TypeVar("_AnyTask", bound=_Categorised)


@dataclass(frozen=True)
class Task:
    id: str
    category: str
    messages: list[Json]
    tools: list[Json]
    calls: list[Json]
    """The expected calls, each with a list of the accepted values for each parameter.

    An example is `{"get_weather": {"city": ["Lisbon"], "unit": ["celsius", ""]}}`, where the empty
    string means that `unit` may be left out.
    """

    def is_right(self, calls: list[Call]) -> bool:
        return len(calls) == len(self.calls) and _match_in_any_order(calls, self.calls)


def own_suite(*, instructed: bool = False) -> list[Task]:
    """The file defines each tool once, and its tasks refer to the tools by name.

    `instructed` adds the category "system", whose right answers depend on a system text.
    """
    ((_, suite),) = read_json_values(_OWN_SUITE)
    tools = {tool["name"]: {"type": "function", "function": tool} for tool in suite["tools"]}
    tasks = suite["tasks"] + [
        {
            "id": f"{group['id']}-{number}",
            "category": "system",
            "messages": [
                {"role": "system", "content": group["system"]},
                {"role": "user", "content": task["question"]},
            ],
            "tools": group["tools"],
            "calls": task["calls"],
        }
        for group in (suite["instructed"] if instructed else ())
        for number, task in enumerate(group["tasks"], 1)
    ]
    return [Task(**task | {"tools": [tools[name] for name in task["tools"]]}) for task in tasks]


def with_system_text(task: Task) -> Task:
    """The task, with a general system text if it has none of its own."""
    if any(message["role"] == "system" for message in task.messages[:1]):
        return task
    return replace(task, messages=[{"role": "system", "content": _SYSTEM_TEXT}, *task.messages])


def decoded_calls(answer: Answer) -> list[Call]:
    """Each call's name and arguments. Arguments that are not JSON stay text."""
    functions = (call["function"] for call in answer.calls)
    return [(function["name"], _json_or_text(function["arguments"])) for function in functions]


def _json_or_text(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def is_valid(call: Call, tools: list[Json]) -> bool:
    """Whether the call names a declared tool, and its arguments fit that tool's schema."""
    name, arguments = call
    named = (tool["function"] for tool in tools if tool["function"]["name"] == name)
    return any(not Schema(function["parameters"]).violation(arguments) for function in named)


def _match_in_any_order(calls: list[Call], expected: list[Json]) -> bool:
    """Whether each call can be paired with an expected call of its own.

    One call may fit several expected ones, so each pairing is tried.
    """
    if not calls:
        return True
    name, arguments = calls[0]
    return any(
        name in candidate
        and fits(arguments, candidate[name])
        and _match_in_any_order(calls[1:], expected[:i] + expected[i + 1 :])
        for i, candidate in enumerate(expected)
    )


def fits(value: Any, accepted: Any) -> bool:
    """In an accepted object, each member is a value or a list of values to choose from."""
    if isinstance(accepted, dict):
        return isinstance(value, dict) and _object_fits(value, accepted)
    if isinstance(accepted, list):
        return (
            isinstance(value, list)
            and len(value) == len(accepted)
            and all(map(fits, value, accepted))
        )
    if isinstance(accepted, str) and isinstance(value, str):
        return _normalised(value) == _normalised(accepted)
    # 1 fits 1.0, but not true, although Python holds all three to be equal.
    return bool(value == accepted) and isinstance(value, bool) == isinstance(accepted, bool)


def _object_fits(value: Json, accepted: Json) -> bool:
    """No needed key is missing, and each key that is there has one of its accepted values."""
    choices = {key: each if isinstance(each, list) else [each] for key, each in accepted.items()}
    complete = all(key in value or "" in choices[key] for key in choices)
    return complete and all(
        any(fits(member, choice) for choice in choices.get(key, ()))
        for key, member in value.items()
    )


def _normalised(text: str) -> str:
    return _IGNORED_IN_STRINGS.sub("", text).lower()


def bfcl_suite(folder: Path) -> list[Task]:
    """The tasks of each file such as BFCL_v4_parallel.json, anywhere under `folder`."""
    tasks = []
    for path in sorted(folder.rglob("BFCL_v*.json")):
        category = _BFCL_CATEGORIES.get(path.stem.split("_", 2)[-1])
        if category and path.parent.name != "possible_answer":
            tasks += _read_set(path, category)
    if not tasks:
        raise InputError(f"{folder} has no file such as BFCL_v4_simple_python.json")
    return tasks


def _read_set(path: Path, category: str) -> list[Task]:
    """The expected calls are in a file of the same name, in the folder `possible_answer`."""
    needs_calls = category != "no call"
    answers = path.parent / "possible_answer" / path.name
    expected = dict(read_bfcl_entries(answers, _expected_calls)) if needs_calls else {}

    def task(entry: Json) -> Task:
        tools = [bfcl_tool(function) for function in entry["function"]]
        calls = expected[str(entry["id"])] if needs_calls else []
        return Task(entry["id"], category, entry["question"][0], tools, calls)

    return list(read_bfcl_entries(path, task))


def _expected_calls(entry: Json) -> tuple[str, list[Json]]:
    calls = entry["ground_truth"]
    return str(entry["id"]), [{_tool_name(name): v for name, v in call.items()} for call in calls]


def read_bfcl_entries(path: Path, read: Callable[[Json], _Entry]) -> Iterator[_Entry]:
    for line, entry in read_json_values(path):
        try:
            yield read(entry)
        except (LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path}:{line}: not in BFCL's format: {error!r}") from None


def _tool_name(name: str) -> str:
    """BFCL has names such as `math.factorial`, but hosted APIs allow no dot in a name."""
    return name.replace(".", "_")


def bfcl_tool(function: Json) -> Json:
    changed = {"name": _tool_name(function["name"]), "parameters": _schema(function["parameters"])}
    return {"type": "function", "function": function | changed}


def _schema(node: Json) -> Json:
    """BFCL's schema as JSON Schema, which says "any type" by giving none."""
    schema = {key: value for key, value in node.items() if (key, value) != ("type", "any")}
    if schema.get("type") in tuple(
        _BFCL_TYPES
    ):  # a list of types could not be looked up in the dict
        schema["type"] = _BFCL_TYPES[schema["type"]]
    if "properties" in schema:
        schema["properties"] = {key: _schema(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _schema(schema["items"])
    return schema


def select(
    suite: list[_AnyTask], categories: list[str], count: int | None, seed: int
) -> list[_AnyTask]:
    """`count` tasks of these categories."""
    known = sorted({task.category for task in suite})
    for name in set(categories) - set(known):
        raise InputError(f"no task has the category {name!r}; choose from {', '.join(known)}")
    return _sample([task for task in suite if task.category in (categories or known)], count, seed)


def with_more_tools(tasks: list[Task], count: int, suite: list[Task], seed: int) -> list[Task]:
    """A task that expects no call is dropped, since one of the added tools might suit it."""
    if not (with_calls := [task for task in tasks if task.calls]):
        raise InputError("--tools needs tasks that have a call")
    return _pad_tools(with_calls, count, _sample(suite, None, seed))


def _sample(tasks: list[_AnyTask], count: int | None, seed: int) -> list[_AnyTask]:
    """A stratified sample: the tasks are shuffled, and then taken from each category in turn."""
    groups: dict[str, list[_AnyTask]] = {}
    for task in random.Random(seed).sample(tasks, len(tasks)):
        groups.setdefault(task.category, []).append(task)
    interleaved = chain.from_iterable(zip_longest(*(groups[name] for name in sorted(groups))))
    return [task for task in interleaved if task][:count]


def _pad_tools(tasks: list[Task], count: int, pool: list[Task]) -> list[Task]:
    """Fill each task's list up to `count` tools, with those of its neighbours and then of `pool`.

    Consecutive tasks get the same list, as an agent's requests do, so they share a cached prefix.
    """
    groups = _group_by_shared_tools(tasks, count)
    for tools, _ in groups:
        for tool in (tool for task in pool for tool in task.tools):
            if len(tools) < count:
                tools.setdefault(tool["function"]["name"], tool)
    return [
        replace(task, tools=[tools[name] for name in sorted(tools)])
        for tools, group in groups
        for task in group
    ]


def _group_by_shared_tools(tasks: list[Task], count: int) -> list[tuple[_ToolsByName, list[Task]]]:
    """Runs of consecutive tasks, each with the tools that its tasks need."""
    groups: list[tuple[_ToolsByName, list[Task]]] = []
    for task in tasks:
        needed = {tool["function"]["name"]: tool for tool in task.tools}
        if not groups or not _can_merge(groups[-1][0], needed, count):
            groups.append(({}, []))
        tools, group = groups[-1]
        tools.update(needed)
        group.append(task)
    return groups


def _can_merge(tools: _ToolsByName, more: _ToolsByName, count: int) -> bool:
    """Whether they are at most `count` together, and no name stands for two different tools."""
    clash = any(tools.get(name, tool) != tool for name, tool in more.items())
    return len(tools | more) <= count and not clash
