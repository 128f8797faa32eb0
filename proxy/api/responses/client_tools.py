"""OpenAI's tools that the client runs, which have types of item of their own.

OpenAI's models know them from training. Ours see each as a function, whose arguments are the
`action` or `operation` of the item, except that a new file is given as plain text and not as a diff.
An item cannot hold a malformed call, so the functions are strict.
"""

from typing import Any

from proxy.api.common.fields import Objects
from proxy.api.common.toolset import parameter, parameters
from proxy.api.http.bodies import LenientModel, validated
from proxy.core.events import ToolCall

CLIENT_TOOLS = ("shell", "local_shell", "apply_patch")
"""Each is a tool's type and its name. Its calls are items of the type `NAME_call`."""

_TIMEOUT = parameter("integer", "The most milliseconds to wait.")
_SHELL = parameters(
    {
        "commands": parameter(
            "array", "Whole command lines, such as `ls -l src`.", items={"type": "string"}
        ),
        "timeout_ms": _TIMEOUT,
        "max_output_length": parameter("integer", "The most characters of output to return."),
    },
    "commands",
)
_LOCAL_SHELL = parameters(
    {
        "command": parameter(
            "array",
            'The program and then its arguments, such as ["bash", "-c", "ls -l src"].',
            items={"type": "string"},
        ),
        "working_directory": parameter("string", "The folder to run it in."),
        "env": parameter(
            "object", "Environment variables.", additionalProperties={"type": "string"}, default={}
        ),
        "timeout_ms": _TIMEOUT,
    },
    "command",
)
_OPERATIONS = {"create_file": ["content"], "update_file": ["diff"], "delete_file": []}
_APPLY_PATCH = parameters(
    {
        "type": parameter("string", "What to do.", enum=list(_OPERATIONS)),
        "path": parameter("string", "The path of the file."),
        # Asked for a new file as a diff, models forget the + before its lines, and clients refuse it.
        "content": parameter("string", "For create_file: the whole text of the new file."),
        "diff": parameter(
            "string",
            "For update_file: for each change, a line with @@, and then the lines to remove after "
            "a -, the lines to add after a +, and a few unchanged lines around them after a space. "
            "Write no file header and no line numbers.",
        ),
    },
    "type",
    "path",
) | {
    "anyOf": [
        parameters({"type": {"const": operation}, "path": {}} | {key: {} for key in keys}, *keys)
        for operation, keys in _OPERATIONS.items()
    ]
}


class _Skill(LenientModel):
    name: str = ""
    description: str = ""
    path: str = ""


class _Environment(LenientModel):
    type: str = "local"
    skills: list[_Skill] | None = None


class _Shell(LenientModel):
    environment: _Environment | None = None


class _Outcome(LenientModel):
    type: str
    exit_code: int | None = None


class _CommandOutput(LenientModel):
    stdout: str = ""
    stderr: str = ""
    outcome: _Outcome | None = None


def define(item: dict[str, Any], where: str) -> dict[str, Any] | None:
    """The function for a declaration such as `{"type": "shell"}`. None if the provider would run it."""
    match item.get("type"):
        case "tool_search" if item.get("execution") == "client":
            return item | {"name": "tool_search"}
        case "shell":
            environment = validated(item, _Shell, where).environment or _Environment()
            if environment.type != "local":
                return None
            description, schema = _shell_description(environment.skills or []), _SHELL
        case "local_shell":
            description, schema = "Run a program, and get its output.", _LOCAL_SHELL
        case "apply_patch":
            description, schema = "Create, change or delete one file.", _APPLY_PATCH
        case _:
            return None
    return {"name": item["type"], "description": description, "parameters": schema, "strict": True}


def _shell_description(skills: list[_Skill]) -> str:
    lines = ["Run commands in a shell, in order, and get the output of each."]
    if skills:
        lines.append("Before you use one of these skills, read the file SKILL.md in its folder:")
    return "\n".join([*lines, *(f"- {s.name}, in {s.path}: {s.description}" for s in skills)])


def call_fields(tool: str, call: ToolCall) -> dict[str, Any]:
    """The fields that hold the call in its item."""
    arguments = {key: value for key, value in call.arguments.items() if value is not None}
    if tool == "shell":
        return {"action": arguments}
    if tool == "local_shell":
        return {"action": {"type": "exec", "env": {}} | arguments}
    if arguments["type"] == "create_file":
        arguments["diff"] = "+" + arguments.pop("content").replace("\n", "\n+")
    return {"operation": arguments}


def call_arguments(tool: str, fields: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `call_fields`, given the `action` or `operation`. Clients add nulls to those."""
    arguments = {key: value for key, value in fields.items() if value not in (None, {})}
    if tool == "local_shell":
        arguments.pop("type", None)
    elif arguments.get("type") == "create_file" and isinstance(arguments.get("diff"), str):
        lines = arguments.pop("diff").removesuffix("\n").split("\n")
        arguments["content"] = "\n".join(line.removeprefix("+") for line in lines)
    return arguments


def shell_output(outputs: Objects, where: str) -> str:
    """What the model reads of a shell call: for each command, its output and how it ended."""
    lines = []
    for index, given in enumerate(outputs):
        output = validated(given, _CommandOutput, f"{where}[{index}]")
        lines += [output.stdout, output.stderr and f"[standard error]\n{output.stderr}"]
        if outcome := output.outcome:
            timed_out = outcome.type == "timeout"
            lines.append("[timed out]" if timed_out else f"[exit code {outcome.exit_code}]")
    return "\n".join(line.removesuffix("\n") for line in lines if line)
