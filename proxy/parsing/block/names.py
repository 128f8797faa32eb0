"""From the name that a model wrote to the name that was declared.

Only letter case, separators and known decorations are undone, so `functions.Find-Bird:0` becomes
`find_bird`. A misspelt letter is never corrected, since that could run the wrong tool.
"""

import re
from collections.abc import Iterable

from proxy.core.events import RepairKind
from proxy.core.tools import Tool
from proxy.parsing.source import markers

NAME = re.compile(r"[\w!#&*+./:?\\-]*")

_PREFIX = re.compile(r"(?i)^(?:functions?|tools?)[_-]?")
_NAMESPACE = re.compile(r"[.:/]|__")
_METHODS = ("", "*", "call", "run", "invoke", "execute", "exec")
"""After a tool's name and a dot, these say nothing. Another word may name another action."""
_COUNTER = re.compile(r"[:_.#-]\d+$")
_MAX_DOTS = 3
"""How many words such as `.call` are taken off the end of a name."""
_LONGEST_NAME = 400
"""A longer name is not repaired, which bounds the work on it."""


def _folded(name: str) -> str:
    return re.sub(r"[-_\s]", "", name).casefold()


class Toolbox:
    """Owns one turn's declared tools, by exact name and by name without case and separators.

    `odd_names` are those with a character that `NAME` does not match, such as a space. Nothing
    changes once it is built, so any thread may use it.
    """

    def __init__(self, tools: Iterable[Tool], *, as_namespaces: bool = False) -> None:
        """With `as_namespaces`, the model knows a tool as `name.*`, and may fill in any word."""
        self._as_namespaces = as_namespaces
        self.by_name = {tool.name: tool for tool in tools}
        self.odd_names = markers(name for name in self.by_name if not NAME.fullmatch(name))
        self._by_fold: dict[str, list[Tool]] = {}
        for name, tool in self.by_name.items():
            self._by_fold.setdefault(_folded(name), []).append(tool)

    def resolve(self, written: str) -> tuple[Tool | None, str]:
        """The one tool that `written` can mean, and the repair that this takes."""
        if written in self.by_name:
            return self.by_name[written], ""
        if len(written) > _LONGEST_NAME:
            return None, ""
        if found := self._by_fold.get(_folded(written)):
            return (found[0], RepairKind.WRONG_CASE_NAME) if len(found) == 1 else (None, "")
        bare = {written, *(written[cut.end() :] for cut in _NAMESPACE.finditer(written))}
        if unprefixed := {_PREFIX.sub("", written)} - {written}:
            bare |= unprefixed | {name.rstrip("0123456789") for name in unprefixed}
        uncounted = {_COUNTER.sub("", name) for name in bare}
        # The longest candidate that is a declared tool wins, so as little as possible is cut off.
        for name in sorted(bare | uncounted, key=lambda name: (-len(name), name)):
            found = (
                [self.by_name[name]] if name in self.by_name else self._by_fold.get(_folded(name))
            )
            if found:
                return (found[0], RepairKind.DECORATED_NAME) if len(found) == 1 else (None, "")
        return self._before_dot(written)

    def _before_dot(self, written: str) -> tuple[Tool | None, str]:
        """The tool in a name such as `search.run`, unless other tools are named `search.…`."""
        head, dot, member = written.rpartition(".")
        tool = self.resolve(head)[0] if dot and head.count(".") < _MAX_DOTS else None
        if tool is None or any(name.startswith(f"{tool.name}.") for name in self.by_name):
            return None, ""
        if self._as_namespaces or member in _METHODS or member in tool.schema.keys:
            return tool, RepairKind.DECORATED_NAME
        return None, ""

    def before_key(self, written: str) -> str:
        """The tool's name, if `written` is that and one of its keys with nothing between them."""
        names = [
            written[:cut]
            for cut in range(1, len(written))
            if (tool := self.by_name.get(written[:cut])) and written[cut:] in tool.schema.keys
        ]
        return names[0] if len(names) == 1 else ""
