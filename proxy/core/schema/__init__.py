"""JSON Schema as the parser and the constraint need it: one meaning, as flat alternatives."""

from functools import cached_property
from typing import Any

from proxy.core.schema.flatten import MORE_PATTERNS, UNMET, Flattener, type_of
from proxy.core.schema.normalize import TYPES, Node, normalized
from proxy.core.schema.patterns import finds
from proxy.core.schema.validation import Violation, violations

__all__ = ["ANY", "MORE_PATTERNS", "TYPES", "UNMET", "Node", "Schema", "Violation", "type_of"]


class Schema:
    """One place in a schema. Malformed parts allow anything, so no tool fails a request."""

    def __init__(self, node: Any = True, definitions: Node | None = None) -> None:
        """Without `definitions`, `node` is a whole schema as a client wrote it."""
        if definitions is None:
            node = normalized(node)
            definitions = node.pop("$defs", {}) if isinstance(node, dict) else {}
        self.node = node
        self.definitions: Node = definitions
        self._members: dict[str, Schema] = {}

    @cached_property
    def options(self) -> list[Node]:
        """The alternatives, free of `$ref` and combinators. `type` is a list where it is known."""
        return Flattener(self.definitions).flatten(self.node, 0)

    @cached_property
    def types(self) -> frozenset[str]:
        """The types that are allowed here. Empty when the schema does not say."""
        if any("type" not in option for option in self.options):
            return frozenset()
        return frozenset(name for option in self.options for name in option["type"])

    @cached_property
    def keys(self) -> tuple[str, ...]:
        found = (key for option in self.options for key in option.get("properties", ()))
        return tuple(dict.fromkeys(found))

    @property
    def requires_keys(self) -> bool:
        return all(option.get("required") for option in self.options)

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
        """Whether a text as long as a file could stand here."""
        strings = self.of_type("string")
        return any("enum" not in o and o.get("maxLength", 256) >= 256 for o in strings)

    def allows(self, name: str) -> bool:
        return not self.types or name in self.types

    def at(self, node: Any) -> "Schema":
        return ANY if node is True else Schema(node, self.definitions)

    def member(self, key: str) -> "Schema":
        if key not in self._members:
            objects = self.of_type("object")
            found = [o["properties"][key] for o in objects if key in o.get("properties", ())]
            if not found:
                # Only declared keys are kept, since a schema outlives the calls that are read by it.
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
        return [option for option in self.options if name in option.get("type", TYPES)]

    def _any_of(self, nodes: list[Any]) -> "Schema":
        return self.at(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else True)


ANY = Schema()
"""It allows every value. One is shared, since the parser asks for it at each untyped value."""


def _undeclared(option: Node, key: str) -> Any:
    """The schema for a key that is not among the `properties` of an object alternative."""
    patterns = option.get("patternProperties", {})
    try:
        matched = [node for pattern, node in patterns.items() if finds(pattern, key)]
    except TimeoutError:
        return True
    return {"allOf": matched} if matched else option.get("additionalProperties", True)
