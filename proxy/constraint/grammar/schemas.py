"""Walking a schema to write its rules, however the values are spelled: as literals or between tags.

An `option` is one alternative of a flattened schema, free of `$ref`, `anyOf` and `allOf`.
"""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.lark import NOTHING, LarkBuilder, one_of
from proxy.core.schema import TYPES, Node, Schema, type_of
from proxy.core.schema.defects import has_room, is_satisfiable

_MAX_DEPTH = 40
_MAX_RULES = 4000
"""Once one schema's rules are nested deeper or number more than this, its other parts take any value."""


@dataclass(frozen=True)
class Property:
    """A member of an object. With no `key`, it stands for the undeclared keys."""

    key: str | None
    schema: Schema
    required: bool = False


class SchemaRules:
    """Owns the rules written so far for one schema, and their limits. It lives on its builder's thread.

    `_rules` has the name of each subschema's rule from before its body is written, which lets a
    schema refer to itself. `_depth` counts the bodies that are being written at the moment.
    """

    def __init__(self, lark: LarkBuilder) -> None:
        self.lark = lark
        self._rules: dict[tuple[object, str], str] = {}
        self._depth = 0

    def alternatives(self, schema: Schema) -> Iterator[tuple[str, Node]]:
        """Each type that is allowed here, with the keywords that apply to it."""
        for option in schema.options:
            for kind in option.get("type", TYPES):
                if kind == "integer" and "number" in option.get("type", TYPES):
                    continue
                if "enum" in option:
                    if allowed := _valid_enum_values(kind, option, schema):
                        yield kind, option | {"enum": allowed}
                elif has_room(kind, option):
                    yield kind, option

    def shared(self, key: object, schema: Schema, body: Callable[[Schema], str]) -> str:
        """The rule for `schema` in the role `key`. `body` writes it, the first time only."""
        identity = (key, json.dumps(schema.node))
        if identity not in self._rules:
            if (
                self._depth > _MAX_DEPTH or len(self.lark) > _MAX_RULES
            ) and schema.node is not True:
                return self.shared(key, Schema(), body)
            name = self._rules[identity] = self.lark.fresh()
            self._depth += 1
            self.lark.define(name, body(schema))
            self._depth -= 1
        return self._rules[identity]

    def properties(self, schema: Schema) -> list[Property]:
        """The members of one object alternative: the required, the optional, then the undeclared."""
        option = schema.node
        declared, required = option.get("properties", {}), option.get("required", [])
        found = [
            Property(key, schema.member(key), key in required)
            for key in dict.fromkeys([*required, *declared])
            if key in required or is_satisfiable(schema.member(key))
        ]
        others = option.get("additionalProperties", True)
        others = schema.at(True if option.get("patternProperties") else others)
        return found + [Property(None, others)] * is_satisfiable(others)

    def other_key(self, schema: Schema, characters: str) -> str:
        """A terminal for a key that is not declared."""
        taken = [*schema.node.get("properties", ()), *schema.node.get("required", ())]
        return self.lark.excluding(characters, taken)

    def any_order(self, found: list[Property], rules: list[str], separator: str) -> str:
        """An object's members, given what `properties` found and a rule for each."""
        declared = sum(member.key is not None for member in found)
        others = self.lark.rule(one_of(rules[declared:])) if rules[declared:] else None
        required = sum(member.required for member in found)
        return self.lark.any_order(rules[:declared], required, others, separator)

    def items(self, schema: Schema, item: Callable[[Schema], str], separator: str) -> str:
        """The items of one array alternative, without brackets. `item` gives the rule for each."""
        option = schema.node
        fixed = [item(schema.at(node)) for node in option.get("prefixItems", ())]
        later = schema.at(option.get("items", True))
        # The text is built from its end: the repeated items, and around them each fixed one, as in
        # `(a (, b (, c)*)?)?`. The first item is always fixed, because no separator precedes it.
        body = ""
        if is_satisfiable(later):
            fixed, body = fixed or [item(later)], f"({separator} {item(later)})*"
        for index in reversed(range(len(fixed))):
            body = f"({separator if index else ''} {fixed[index]} {body})?"
        return body or NOTHING


def _valid_enum_values(kind: str, option: Node, schema: Schema) -> list[Any]:
    """The enum's values of this type that meet the other keywords too."""
    kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    rest = {key: value for key, value in option.items() if key != "enum"}
    values = [value for value in option["enum"] if type_of(value) in kinds]
    may_be_fraction = kind == "integer" and any(type(value) is float for value in values)
    check = schema.at(rest) if len(rest) > 1 or may_be_fraction else None
    return [value for value in values if not check or check.violation(value) is None]
