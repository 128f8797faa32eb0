"""One call while it is being read: its name, and its arguments as growing JSON text."""

import json
from dataclasses import dataclass

from proxy.core.events import Repair, RepairKind, Site, ToolCall, locate, shown_call, sites_of
from proxy.core.schema import ANY, Schema
from proxy.parsing.block.names import Toolbox
from proxy.parsing.source import Part, Reading, Sink, Source, Unreadable, complete
from proxy.parsing.values.members import MemberWriter
from proxy.parsing.values.reader import MAX_DEPTH, Coercer, Dialect, ValueReader

ARGUMENT_KEYS = ("arguments", "parameters", "args", "params", "input", "tool_input")
"""The names under which models put all of a call's arguments."""

_MAX_SITES = 8
"""For how many places in one call a repair says where it was made."""
_NAME_SLACK = 32
"""How far the cursor may be past a name when its call begins: a quote, a colon and some space."""

_DETAILS: dict[str, str] = {
    RepairKind.ARGUMENT_ENVELOPE: "the arguments were not where they belong",
    RepairKind.CUSTOM_QUOTING: "a value was not quoted as this format quotes",
    RepairKind.DOUBTFUL_VALUE: "a value that may have been meant otherwise was read as it stands",
    RepairKind.MALFORMED_JSON: "the JSON was mended without changing a value",
    RepairKind.NOT_A_LITERAL: "text stood where a literal belongs, and was kept as a string",
    RepairKind.REPEATED_KEY: "a key came twice: copies count once, and nested elements make a list",
    RepairKind.UNSET_OPTIONAL: "an optional parameter was empty or null, and was left out",
    RepairKind.WRONG_CASE_VALUE: "an enum's member got its declared spelling",
    RepairKind.WRONG_TYPE: "a value was converted to its declared type",
}


@dataclass
class _Level:
    """An open value, which belongs to one `OpenCall`.

    In nested tags it is neither object nor array until its first child arrives. From then on,
    either `members` is set or `items` is above zero. Both stay unset for any other value.
    """

    schema: Schema
    sink: Sink
    key: str = ""
    members: MemberWriter | None = None
    items: int = 0
    item_key: str = ""
    """The name of an array's first element."""
    envelope: list[str] | None = None
    """Its JSON, held back while it may be a wrapper such as `arguments` around the real ones."""


@dataclass
class _Argument:
    """Where the value of one of the call's own keys stands in the text. It is empty while it is open."""

    key: str
    start: int
    end: int = 0


class OpenCall:
    """A call that is being read. `pieces` only grows, so it can be streamed.

    `_levels` is the stack of open values, with the arguments object at its bottom. Readers call
    `open_value`, `write` and `close_value` for each key. `tool` is None if the name is no declared
    tool, and any arguments then fit `schema`. `_notes` has the kind and detail of each repair, with
    the places where it was made; None stands for the call as a whole.
    Other packages only read it.
    """

    def __init__(self, written_name: str, toolbox: Toolbox, source: Source) -> None:
        self.tool, repair = toolbox.resolve(written_name)
        self.name = self.tool.name if self.tool else written_name
        self.schema = self.tool.schema if self.tool else ANY
        self.pieces = ["{"]
        self.write: Sink = self.pieces.append
        """Takes the JSON of the innermost open value."""
        self.given: dict[str, None] = {}
        """The keys so far, in order."""
        self.parts: list[Part] = []
        """Those in the text itself, in order, and not those that were read out of a string."""
        self.in_arguments = False
        """Whether an argument list has begun. Arguments that are written as tags do not set it."""
        self.has_arguments = False
        """Whether a whole value, or a whole list even if it is empty, has been read."""
        self._last_key = ""
        self._members = MemberWriter(self.schema, self.write, self.note)
        self._levels = [_Level(self.schema, self.write, members=self._members)]
        self._source = source
        self._argument: _Argument | None = None
        self._notes: dict[tuple[str, str], list[Site | _Argument | None]] = {}
        if name := self._site_of_name(written_name):
            self.parts.append(Part("name", name.start, name.end))
        if repair:
            self.note(repair, f"{written_name!r} was read as {self.name!r}", name)

    def _site_of_name(self, written: str) -> Site | None:
        """None if the name stands in the text with escapes."""
        end = self._source.position
        start = max(end - len(written) - _NAME_SLACK, 0)
        at = self._source.slice(start, end).rfind(written)
        return Site(start + at, start + at + len(written), self.name) if at >= 0 else None

    @property
    def missing(self) -> set[str]:
        """The declared parameters that have no value yet."""
        return self.schema.keys - self.given.keys()

    @property
    def may_end_early(self) -> bool:
        """Whether ending here, without its closer, gives the call that the model meant."""
        return self.has_arguments or (self.tool is not None and not self.schema.requires_keys)

    @property
    def in_value(self) -> bool:
        return len(self._levels) > 1

    @property
    def value_schema(self) -> Schema:
        return self._levels[-1].schema

    @property
    def closable_keys(self) -> tuple[str, str]:
        """The keys that a closing tag may name: of the open value, and of the one just read."""
        return self._levels[-1].key, self._last_key

    def note(self, kind: str, detail: str = "", site: Site | None = None) -> None:
        """Record a repair, once. It is emitted only if the call is.

        Without a `site` it is about the open argument, or else about the whole call.
        """
        detail = detail or _DETAILS.get(kind, "the grammar tolerates this spelling")
        places, place = self._notes.setdefault((kind, detail), []), site or self._argument
        if len(places) < _MAX_SITES and place not in places:
            places.append(place)

    def has_repair(self, kind: str) -> bool:
        return any(kind == noted for noted, _ in self._notes)

    def open_value(self, key: str, item: str = "") -> Schema:
        """Begin the value of `key`. In nested tags, `item` is the key of an array's items."""
        if len(self._levels) > MAX_DEPTH:
            raise Unreadable
        if key in (*ARGUMENT_KEYS, "properties") and not self.given and self._is_undeclared(key):
            self.given[key] = None
            parts: list[str] = []
            self.write = parts.append
            self._levels.append(_Level(self.schema, self.write, key, envelope=parts))
            return self.schema
        return self._open(key, item)

    def _is_undeclared(self, key: str) -> bool:
        """Whether the tool lists its parameters, and `key` is none of them."""
        return key not in self.schema.keys and any("properties" in o for o in self.schema.options)

    def _open(self, key: str, item: str = "") -> Schema:
        level = self._levels[-1]
        if not self.in_value:
            self.given[key] = None
            self._argument = _Argument(key, self._source.position)
        if not level.members and not level.items:
            self._choose_container(level, key, item)
        if level.items and key != level.item_key and level.item_key != item:
            raise Unreadable  # as items, the elements would lose their names
        if level.members:
            level.members.open(key)
            schema, self.write = level.schema.member(key), level.members.write
        else:
            level.sink(", " if level.items else "[")
            schema, self.write = level.schema.item(level.items), level.sink
            level.items += 1
        self._levels.append(_Level(schema, self.write, key))
        return schema

    def _choose_container(self, level: _Level, key: str, item: str) -> None:
        """A value between tags becomes an array or an object, by its schema and its first child."""
        schema = level.schema
        if not schema.allows("object") and key != item and key in schema.later_item.keys:
            level.schema = schema.later_item  # one of several elements that together are the array
        elif schema.allows("array") and key not in schema.keys:
            if key == item or not schema.allows("object"):
                level.item_key = key
                return
        level.sink("{")
        level.members = MemberWriter(level.schema, level.sink, self.note, repeats_make_list=True)

    def begin_raw_value(self) -> None:
        """The tags of the key have been passed, so the open value's text begins only here."""
        if self._argument and len(self._levels) == 2:
            self._argument.start = self._source.position

    def write_untyped(self, text: str) -> None:
        """Write text from between tags, which takes its type from the schema."""
        if (members := self._levels[-2].members) and self._levels[-1].envelope is None:
            members.allow_retyping(
                lambda schema: Coercer(lambda _: None).from_untyped(text, schema)
            )
        self.write(Coercer(self.note).from_untyped(text, self.value_schema))

    def close_value(self) -> None:
        if not self.in_value:
            raise Unreadable
        level = self._levels.pop()
        self._last_key = level.key
        if level.members:
            level.members.finish()
        if level.members or level.items:
            level.sink("}" if level.members else "]")
        if level.envelope is not None:
            self._unwrap(level.key, "".join(level.envelope))
        elif members := self._levels[-1].members:
            members.close()
        self.has_arguments = True
        if self._argument and not self.in_value:
            self._argument.end, self._argument = self._source.position, None

    def _unwrap(self, key: str, text: str) -> None:
        """An object of declared keys is the arguments. Anything else stays the value of `key`."""
        value = json.loads(text)
        if not isinstance(value, dict) or (value and value.keys().isdisjoint(self.schema.keys)):
            self._open(key)
            self.write(text)
            return self.close_value()
        self.note(RepairKind.ARGUMENT_ENVELOPE)
        del self.given[key]
        reader = ValueReader(Source(text), Dialect(), self.note, whole=True)

        def member(key: str) -> Reading[None]:
            yield from reader.value(self._open(key), self.write)
            self.close_value()

        complete(reader.members(member))

    def close(self, start: int, end: int) -> ToolCall:
        """End the call, which is the text from `start` to `end`."""
        if self.in_value:
            raise Unreadable
        self._members.finish()
        self.pieces.append("}")
        return locate(ToolCall(self.name, "".join(self.pieces)), Site(start, end))

    def repairs(self, closed: ToolCall) -> list[Repair]:
        """The repairs of the call that `close` returned, each with its sites."""
        repairs = []
        for note, places in self._notes.items():
            sites = [site for place in places if (site := self._site(place))]
            if len(sites) < len(places):
                sites = [site._replace(result=shown_call(closed)) for site in sites_of(closed)]
            repairs.append(locate(Repair(*note), *sites))
        return repairs

    def _site(self, place: Site | _Argument | None) -> Site | None:
        """An argument that was read out of a string or a wrapper has no text of its own."""
        if not isinstance(place, _Argument):
            return place
        has_text = place.end > place.start
        return Site(place.start, place.end, self._members.written(place.key)) if has_text else None
