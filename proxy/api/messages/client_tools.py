"""Anthropic's tools that the client runs, which a request declares by their type alone.

Anthropic's models know them from training. Ours need a definition, whose parameters must be those
that clients expect of that version.
"""

from typing import Any

from proxy.api.common.toolset import parameter, parameters
from proxy.api.http.bodies import LenientModel, validated

_EDITORS_WITH_UNDO = ("20241022", "20250124")
"""These versions also take the text to insert as `new_str`."""

_EDITING_COMMANDS = {
    "view": "shows a file, or lists a folder",
    "create": "writes file_text to a file",
    "str_replace": "replaces old_str with new_str",
    "insert": "adds text after a line",
}
_EDITING_PARAMETERS = {
    "view_range": parameter(
        "array",
        "For view: the first and last line to show, counted from 1. A last of -1 is the end.",
        items={"type": "integer"},
    ),
    "file_text": parameter("string", "For create: all the text of the file."),
    "old_str": parameter(
        "string", "For str_replace: text that occurs exactly once in the file, with its whitespace."
    ),
    "new_str": parameter("string", "For str_replace: the text to put in its place."),
    "insert_line": parameter("integer", "For insert: the line to add after. 0 is the top."),
    "insert_text": parameter("string", "For insert: the text to add."),
}


class _Declaration(LenientModel):
    max_characters: int | None = None
    max_wait_seconds: int | None = None


def define(item: dict[str, Any], where: str) -> dict[str, Any] | None:
    """The function for a type such as `bash_20250124`. It keeps the client's name and other fields."""
    family, _, version = str(item.get("type")).rpartition("_")
    if family == "bash":
        return _bash() | item
    if family == "text_editor":
        return _text_editor(version, validated(item, _Declaration, where).max_characters) | item
    if family == "memory":
        return _memory() | item
    if family == "wait":
        return _wait(validated(item, _Declaration, where).max_wait_seconds) | item
    return None


def _bash() -> dict[str, Any]:
    return {
        "name": "bash",
        "description": "Run a command in a bash shell, and get its output. The shell lives on "
        "between calls, with its working directory and its variables. It takes no typed input.",
        "parameters": parameters(
            {
                "command": parameter("string", "The command line. Give it unless you restart."),
                "restart": parameter("boolean", "Set it to true to get a new shell."),
            }
        ),
    }


def _text_editor(version: str, max_characters: int | None) -> dict[str, Any]:
    name, commands, more = "str_replace_based_edit_tool", _EDITING_COMMANDS, _EDITING_PARAMETERS
    if version in _EDITORS_WITH_UNDO:
        name = "str_replace_editor"
        commands = commands | {"undo_edit": "takes back the last change to a file"}
        more = {key: schema for key, schema in more.items() if key != "insert_text"}
        more["new_str"] = parameter("string", "For str_replace and insert: the new text.")
    limit = f" A view shows at most {max_characters} characters." if max_characters else ""
    properties = {
        "command": _command(commands),
        "path": parameter("string", "The path of the file or folder."),
    }
    return {
        "name": name,
        "description": f"Read, create and change text files.{limit}",
        "parameters": parameters(properties | more, "command", "path"),
    }


def _memory() -> dict[str, Any]:
    commands = _EDITING_COMMANDS | {
        "delete": "removes a file or folder",
        "rename": "moves old_path to new_path",
    }
    properties = {
        "command": _command(commands),
        "path": parameter("string", "For all but rename: /memories, or a path inside it."),
        **_EDITING_PARAMETERS,
        "old_path": parameter("string", "For rename: the present path."),
        "new_path": parameter("string", "For rename: the new path."),
    }
    return {
        "name": "memory",
        "description": "Keep notes in files under /memories, which outlast this conversation. "
        "View that folder before you begin a task, and write down what you will need later.",
        "parameters": parameters(properties, "command"),
    }


def _wait(max_seconds: int | None) -> dict[str, Any]:
    limit = f" One wait lasts at most {max_seconds} seconds." if max_seconds else ""
    return {
        "name": "wait",
        "description": f"Wait until a call that is still running has a result.{limit}",
        "parameters": parameters(
            {"timeout_seconds": parameter("integer", "Stop waiting after this many seconds.")}
        ),
    }


def _command(commands: dict[str, str]) -> dict[str, Any]:
    meanings = "; ".join(f"{name} {meaning}" for name, meaning in commands.items())
    return parameter("string", f"What to do: {meanings}.", enum=list(commands))
