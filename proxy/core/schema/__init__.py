"""JSON Schema, as the parser, the constraint and the prompt need it.

`normalize` rewrites a client's schema once, and every other module works on the result:

- `flatten` turns it into a list of plain alternatives, which `Schema` answers questions about.
- `validation` says which rules a value breaks, and `defects` which rules cannot be checked or met.
- `outline` turns it into short text for a model to read.

`patterns` has the regular expressions, of clients and of formats. Any thread may run all of this.
"""

from functools import cached_property
from typing import Any

from proxy.core.schema.flatten import MORE_PATTERNS, flatten, type_of
from proxy.core.schema.normalize import TYPES, Node, normalize
from proxy.core.schema.patterns import finds
from proxy.core.schema.validation import Violation, violations

__all__ = ["ANY", "MORE_PATTERNS", "TYPES", "Node", "Schema", "Violation", "type_of"]

_LONG_TEXT = 256
"""A string that may have this many characters counts as free text."""


class Schema:
    """One place in a schema: its root, or a property or item that `member` or `item` leads to.

    `node` is the normalised schema at this place. `definitions` holds the targets of every `$ref`,
    and all places of one schema share it. Neither changes. The other fields are caches that can
    only ever be filled with the same answer, so any thread may use a `Schema` without a lock.

    A malformed part of a schema allows anything, so that one bad tool does not fail a request.
    """

    def __init__(self, node: Any = True, definitions: Node | None = None) -> None:
        """Without `definitions`, `node` is a whole schema as a client wrote it."""
        if definitions is None:
            node = normalize(node)
            definitions = node.pop("$defs", {}) if isinstance(node, dict) else {}
        self.node = node
        self.definitions: Node = definitions
        self._members: dict[str, Schema] = {}

    @cached_property
    def options(self) -> list[Node]:
        """The alternatives, of which a value must fit one. None has `$ref`, `allOf` or the like.

        `{"minimum": 0, "anyOf": [{"type": "integer"}, {"type": "null"}]}` has the options
        `{"minimum": 0, "type": ["integer"]}` and `{"minimum": 0, "type": ["null"]}`.
        """
        return flatten(self.node, self.definitions)

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that are allowed here. There are none if the schema does not say."""
        if any("type" not in option for option in self.options):
            return frozenset()
        return frozenset(name for option in self.options for name in option["type"])

    @cached_property
    def keys(self) -> tuple[str, ...]:
        """The properties that some alternative declares, in their order."""
        found = (key for option in self.options for key in option.get("properties", ()))
        return tuple(dict.fromkeys(found))

    @property
    def requires_keys(self) -> bool:
        """Whether every alternative requires a key, so that `{}` cannot be valid."""
        return all(option.get("required") for option in self.options)

    @cached_property
    def always_required(self) -> tuple[str, ...]:
        """The keys that every object alternative requires, in the order of the first."""
        lists = [option.get("required", ()) for option in self.of_type("object")]
        return tuple(key for key in lists[0] if all(key in keys for keys in lists)) if lists else ()

    @cached_property
    def ever_required(self) -> frozenset[str]:
        """The keys that some alternative requires."""
        return frozenset(key for option in self.options for key in option.get("required", ()))

    @property
    def is_enum(self) -> bool:
        return bool(self.options) and all("enum" in option for option in self.options)

    @cached_property
    def enum_strings(self) -> frozenset[str]:
        """The strings that are allowed here, if they are listed."""
        options = self.of_type("string")
        if not all("enum" in option for option in options):
            return frozenset()
        return frozenset(v for option in options for v in option["enum"] if isinstance(v, str))

    @property
    def takes_any_text(self) -> bool:
        """Whether long free text, such as a file's content, is allowed here."""
        strings = self.of_type("string")
        return any(
            "enum" not in o and o.get("maxLength", _LONG_TEXT) >= _LONG_TEXT for o in strings
        )

    def allows(self, name: str) -> bool:
        """Whether a value may have the type of this name."""
        return not self.types or name in self.types

    def at(self, node: Any) -> "Schema":
        """The place of another normalised node of the same schema, such as one of `options`."""
        return ANY if node is True else Schema(node, self.definitions)

    def member(self, key: str) -> "Schema":
        """The schema of an object's value under `key`, whether or not the key is declared."""
        if key not in self._members:
            objects = self.of_type("object")
            found = [o["properties"][key] for o in objects if key in o.get("properties", ())]
            if not found:
                # Not cached: a schema outlives many calls, and a model can invent keys without end.
                return self._any_of([_undeclared(option, key) for option in objects])
            self._members[key] = self._any_of(found)
        return self._members[key]

    def item(self, index: int) -> "Schema":
        arrays = self.of_type("array")
        if all(index >= len(option.get("prefixItems", ())) for option in arrays):
            return self.later_item
        return self._any_of(
            [
                option["prefixItems"][index]
                if index < len(option.get("prefixItems", ()))
                else option.get("items", True)
                for option in arrays
            ]
        )

    def violations(self, value: Any) -> list[Violation]:
        whole = (
            self.node if isinstance(self.node, bool) else self.node | {"$defs": self.definitions}
        )
        return violations(whole, value)

    def violation(self, value: Any) -> str | None:
        """The first rule that `value` breaks here, in words."""
        return next(map(str, self.violations(value)), None)

    @cached_property
    def later_item(self) -> "Schema":
        """Any item after those that `prefixItems` describes."""
        return self._any_of([option.get("items", True) for option in self.of_type("array")])

    def of_type(self, name: str) -> list[Node]:
        """The alternatives that allow the type of this name."""
        return [option for option in self.options if name in option.get("type", TYPES)]

    def _any_of(self, nodes: list[Any]) -> "Schema":
        return self.at(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else True)


ANY = Schema()
"""This allows every value. One is shared, since the parser asks for it at each untyped value."""


def _undeclared(option: Node, key: str) -> Any:
    """The schema for a key that is not among the `properties` of an object alternative."""
    patterns = option.get("patternProperties", {})
    try:
        matched = [node for pattern, node in patterns.items() if finds(pattern, key)]
    except TimeoutError:
        return True
    return {"allOf": matched} if matched else option.get("additionalProperties", True)
