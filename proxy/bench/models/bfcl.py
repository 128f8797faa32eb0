"""Tasks from the files of the Berkeley Function Calling Leaderboard (BFCL)."""

from pathlib import Path

from proxy.bench.tasks import Task
from proxy.core.errors import InputError
from proxy.support.client import Json
from proxy.support.files import read_json_values

BFCL_CREDIT = (
    "The tasks and answers are those of the Berkeley Function Calling Leaderboard, by Huanzhi Mao, "
    "Shishir Patil and others at UC Berkeley's Sky Computing Lab. The scoring is ours, after theirs."
)

_CATEGORIES = {
    "simple_python": "single",
    "simple": "single",
    "multiple": "choice",
    "parallel": "parallel",
    "irrelevance": "no call",
}
"""Our category for each of BFCL's sets. Its other sets are skipped."""
_TYPES = {"dict": "object", "float": "number", "tuple": "array"}
"""JSON Schema's names for the Python types in BFCL's schemas."""


def bfcl_suite(folder: Path) -> list[Task]:
    """The tasks of each file such as BFCL_v4_parallel.json, anywhere under `folder`."""
    tasks = []
    for path in sorted(folder.rglob("BFCL_v*.json")):
        category = _CATEGORIES.get(path.stem.split("_", 2)[-1])
        if category and path.parent.name != "possible_answer":
            tasks += _read_set(path, category)
    if not tasks:
        raise InputError(f"{folder} has no file such as BFCL_v4_simple_python.json")
    return tasks


def _read_set(path: Path, category: str) -> list[Task]:
    """The expected calls are in a file of the same name, in the folder `possible_answer`."""
    needs_calls = category != "no call"
    expected = _read_answers(path.parent / "possible_answer" / path.name) if needs_calls else {}
    tasks = []
    for line, entry in read_json_values(path):
        try:
            tools = [_tool(function) for function in entry["function"]]
            calls = expected[entry["id"]] if needs_calls else []
            tasks.append(Task(entry["id"], category, entry["question"][0], tools, calls))
        except (LookupError, TypeError, AttributeError) as error:
            raise _malformed(path, line, error) from None
    return tasks


def _read_answers(path: Path) -> dict[str, list[Json]]:
    """The expected calls of each task, by the task's id."""
    expected = {}
    for line, entry in read_json_values(path):
        try:
            expected[entry["id"]] = [
                {_tool_name(name): accepted for name, accepted in call.items()}
                for call in entry["ground_truth"]
            ]
        except (LookupError, TypeError, AttributeError) as error:
            raise _malformed(path, line, error) from None
    return expected


def _malformed(path: Path, line: int, error: Exception) -> InputError:
    return InputError(f"{path}:{line}: not in BFCL's format: {error!r}")


def _tool_name(name: str) -> str:
    """BFCL has names such as `math.factorial`, but hosted APIs allow no dot in a name."""
    return name.replace(".", "_")


def _tool(function: Json) -> Json:
    changed = {"name": _tool_name(function["name"]), "parameters": _schema(function["parameters"])}
    return {"type": "function", "function": function | changed}


def _schema(node: Json) -> Json:
    """BFCL's schema as JSON Schema, which says "any type" by giving none."""
    schema = {key: value for key, value in node.items() if (key, value) != ("type", "any")}
    if schema.get("type") in tuple(_TYPES):  # a list of types could not be looked up in the dict
        schema["type"] = _TYPES[schema["type"]]
    if "properties" in schema:
        schema["properties"] = {key: _schema(value) for key, value in schema["properties"].items()}
    if isinstance(schema.get("items"), dict):
        schema["items"] = _schema(schema["items"])
    return schema
