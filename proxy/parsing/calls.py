"""One call while it is being read: its name, and its arguments as growing JSON text."""

from dataclasses import dataclass

from proxy.events import Repair
from proxy.parsing.names import Toolbox
from proxy.parsing.source import Unreadable
from proxy.parsing.strings import escape
from proxy.parsing.values import MAX_DEPTH
from proxy.schema import Schema

_DETAILS = {
    "argument-envelope": "the arguments were not where they belong",
    "custom-quoting": "a value was not quoted as this format quotes",
    "malformed-json": "the JSON was mended without changing a value",
    "wrong-type": "a value was converted to its declared type",
}


@dataclass
class _Level:
    """An open object or array. A tag's value is neither until its first child arrives."""

    schema: Schema
    closer: str = ""
    count: int = 0


class OpenCall:
    def __init__(self, written: str, toolbox: Toolbox) -> None:
        self.tool, repair = toolbox.resolve(written)
        self.name = self.tool.name if self.tool else written
        self.schema = self.tool.schema if self.tool else Schema()
        self.repairs = [Repair(repair, f"{written!r} was read as {self.name!r}")] if repair else []
        self.pieces = ["{"]
        self.write = self.pieces.append
        self.given: dict[str, None] = {}
        """The keys so far, in order."""
        self.in_arguments = self.has_arguments = False
        self.quotes_a_call = False
        """Whether a raw value holds the tags of a call and of its arguments."""
        self._levels = [_Level(self.schema, "}")]

    @property
    def missing(self) -> set[str]:
        """The declared parameters that have no value yet."""
        return self.schema.keys - self.given.keys()

    @property
    def may_end_early(self) -> bool:
        """Whether ending here, without its closer, gives the call that the model meant."""
        return self.has_arguments or (self.tool is not None and not self.schema.requires_keys)

    @property
    def value_schema(self) -> Schema:
        return self._levels[-1].schema

    def note(self, kind: str, detail: str = "") -> None:
        repair = Repair(kind, detail or _DETAILS.get(kind, "the grammar tolerates this spelling"))
        if repair not in self.repairs:
            self.repairs.append(repair)

    def open_value(self, key: str, item: str = "") -> Schema:
        """Begin the value of `key`. In nested tags, `item` is the key of an array's items."""
        level = self._levels[-1]
        if len(self._levels) > MAX_DEPTH:
            raise Unreadable
        if not level.closer:
            listed = key == item and level.schema.allows("array") and key not in level.schema.keys
            level.closer = "]" if listed else "}"
            self.write("[" if listed else "{")
        lead = ", " if level.count else ""
        if level.closer == "]":
            schema = level.schema.item(level.count)
        else:
            schema = level.schema.member(key)
            lead += f'"{escape(key)}": '
        self.write(lead)
        level.count += 1
        if len(self._levels) == 1:
            self.given[key] = None
        self._levels.append(_Level(schema))
        return schema

    def close_value(self) -> None:
        if len(self._levels) == 1:
            raise Unreadable
        self.write(self._levels.pop().closer)
        self.has_arguments = True

    def close(self) -> str:
        if len(self._levels) > 1:
            raise Unreadable
        self.write("}")
        return "".join(self.pieces)
