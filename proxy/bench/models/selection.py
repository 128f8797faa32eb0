"""The tasks that `bench models` was asked for."""

import random
from dataclasses import replace
from itertools import chain, zip_longest

from proxy.bench.tasks import Task
from proxy.core.errors import InputError
from proxy.support.client import Json

_ToolsByName = dict[str, Json]


def select(
    suite: list[Task], categories: list[str], count: int | None, seed: int, tool_count: int | None
) -> list[Task]:
    """`count` tasks of these categories, each with `tool_count` tools if that is given."""
    known = sorted({task.category for task in suite})
    for name in set(categories) - set(known):
        raise InputError(f"no task has the category {name!r}; choose from {', '.join(known)}")
    tasks = _sample([task for task in suite if task.category in (categories or known)], count, seed)
    if tool_count:
        # A task that expects no call is dropped, since one of the added tools might suit it.
        with_calls = [task for task in tasks if task.calls]
        tasks = _pad_tools(with_calls, tool_count, _sample(suite, None, seed))
    if not tasks:
        raise InputError("--tools needs tasks that have a call")
    return tasks


def _sample(tasks: list[Task], count: int | None, seed: int) -> list[Task]:
    """A stratified sample: the tasks are shuffled, and then taken from each category in turn."""
    groups: dict[str, list[Task]] = {}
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
