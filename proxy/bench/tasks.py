"""A tool-calling task, how an answer to it is scored, and our own suite of tasks."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
        and _fits(arguments, candidate[name])
        and _match_in_any_order(calls[1:], expected[:i] + expected[i + 1 :])
        for i, candidate in enumerate(expected)
    )


def _fits(value: Any, accepted: Any) -> bool:
    if isinstance(accepted, dict):
        return isinstance(value, dict) and _object_fits(value, accepted)
    if isinstance(accepted, list):
        return (
            isinstance(value, list)
            and len(value) == len(accepted)
            and all(map(_fits, value, accepted))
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
        any(_fits(member, choice) for choice in choices.get(key, ()))
        for key, member in value.items()
    )


def _normalised(text: str) -> str:
    return _IGNORED_IN_STRINGS.sub("", text).lower()
