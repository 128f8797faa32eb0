"""Walking a schema to write its rules, however the values are spelled: as literals or between tags.

A `path` such as `$.items[]` says where in the schema a rule is, for the report of a relaxed keyword.
An `option` is one alternative of a flattened schema, free of `$ref`, `anyOf` and `allOf`.
"""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from proxy.constraint.grammar.lark import (
    MAX_TRACKED,
    NOTHING,
    LarkBuilder,
    Relaxed,
    compiles,
    one_of,
    quoted,
)
from proxy.constraint.grammar.patterns import (
    length_of,
    plain_text,
    whole_match,
)
from proxy.core.schema import TYPES, UNMET, Node, Schema, type_of
from proxy.core.schema.defects import has_room, is_satisfiable

# The keywords that no grammar enforces, by the type that they apply to ("" for all). Each has the
# values with which it constrains nothing, and so need not be reported as relaxed.
_UNENFORCED: dict[str, dict[str, tuple[Any, ...]]] = {
    "": {"not": (False,), "if": ()},
    "array": {"uniqueItems": (False,), "contains": (), "unevaluatedItems": (True, {})},
    "object": {
        "patternProperties": ({},),
        "minProperties": (0,),
        "maxProperties": (),
        "dependentSchemas": ({},),
        "unevaluatedProperties": (True, {}),
    },
}
_MAX_DEPTH = 40
_MAX_RULES = 4000
"""Once one schema's rules are nested deeper or number more than this, its other parts take any value."""
_MAX_ITEMS = 10_000
"""A higher `minItems` or `maxItems` is relaxed."""
_ALWAYS_ENFORCED = frozenset(
    {"type", "description", "enum", "const", "anyOf"}
    | {"properties", "required", "additionalProperties", "items"}
)
_MAX_PLAIN_PARTS = 400
"""A schema with no more parts than this stays well below `_MAX_RULES`."""


@dataclass(frozen=True)
class Property:
    """A member of an object. With no `key`, it stands for the undeclared keys that match `names`."""

    key: str | None
    schema: Schema
    path: str
    required: bool = False
    names: str | None = None


class SchemaRules:
    """Owns the rules written so far for one schema, and their limits. It lives on its builder's thread.

    `_rules` has the name of each subschema's rule from before its body is written, which lets a
    schema refer to itself. `_depth` counts the bodies that are being written at the moment.
    """

    def __init__(self, lark: LarkBuilder, owner: str) -> None:
        """`owner` names the schema in reports."""
        self.lark = lark
        self._owner = owner
        self._rules: dict[tuple[object, str], str] = {}
        self._first_rule = len(lark)
        self._depth = 0

    def relaxer(self, path: str) -> Callable[[str], None]:
        """A function that records a keyword at `path` as relaxed."""
        return lambda keyword: self.lark.relax(Relaxed(self._owner, keyword, path))

    def alternatives(self, schema: Schema, path: str) -> Iterator[tuple[str, Node]]:
        """Each type that is allowed here, with the keywords that apply to it."""
        relax = self.relaxer(path)
        for option in schema.options:
            for keyword in option.get(UNMET, ()):
                relax(keyword)
            for kind in option.get("type", TYPES):
                if kind == "integer" and "number" in option.get("type", TYPES):
                    continue
                for keyword, harmless in (_UNENFORCED[""] | _UNENFORCED.get(kind, {})).items():
                    if keyword in option and option[keyword] not in harmless:
                        relax(keyword)
                kept = self.lark.enforceable(kind, option, relax)
                if "enum" in kept:
                    if allowed := _valid_enum_values(kind, kept, schema):
                        yield kind, kept | {"enum": allowed}
                elif has_room(kind, kept):
                    yield "number" if kept.get("type") == ["number"] else kind, kept

    def shared(self, key: object, schema: Schema, path: str, body: Callable[[Schema], str]) -> str:
        """The rule for `schema` in the role `key`. `body` writes it, the first time only."""
        identity = (key, json.dumps(schema.node))
        if identity not in self._rules:
            if self._depth > _MAX_DEPTH or len(self.lark) - self._first_rule > _MAX_RULES:
                if schema.node is not True:
                    self.relaxer(path)("$ref")
                    return self.shared(key, Schema(), path, body)
            name = self._rules[identity] = self.lark.fresh()
            self._depth += 1
            self.lark.define(name, body(schema))
            self._depth -= 1
        return self._rules[identity]

    def properties(self, schema: Schema, path: str) -> list[Property]:
        """The members of one object alternative: the required, the optional, then the undeclared."""
        option = schema.node
        declared, required = option.get("properties", {}), option.get("required", [])
        found = [
            Property(key, schema.member(key), f"{path}.{key}", key in required)
            for key in dict.fromkeys([*required, *declared])
            if key in required or is_satisfiable(schema.member(key))
        ]
        if len(required) > MAX_TRACKED:
            self.relaxer(path)("required")
        if self.lark.closed and option.get("maxProperties", math.inf) <= len(required):
            return found[: len(required)]
        return found + self._other_properties(schema, path)

    def _other_properties(self, schema: Schema, path: str) -> list[Property]:
        """The undeclared members: one for each of `patternProperties`, and one for all other keys."""
        option, relax = schema.node, self.relaxer(path)
        naming = schema.at(option.get("propertyNames", True)).options
        if not naming:
            return []
        if len(naming) > 1:
            relax("propertyNames")
        names = plain_text(naming[0], relax) if len(naming) == 1 else None
        if len(naming) == 1 and naming[0].get("enum"):
            names = one_of(quoted(str(name)) for name in naming[0]["enum"])
        patterns = {whole_match(p): node for p, node in option.get("patternProperties", {}).items()}
        if patterns and not (self.lark.tokenizer and all(map(compiles, patterns))):
            return [Property(None, Schema(), f"{path}.*", names=names)]
        # JSON Schema allows additional keys by default. The closed grammar does so only for a schema
        # that describes no key, which could otherwise only be empty.
        describes_keys = "properties" in option or patterns
        default = (
            option.get("unevaluatedProperties", not describes_keys) if self.lark.closed else True
        )
        unmatched = f"~{one_of(patterns)}" if patterns else ""
        kinds = {**patterns, unmatched: option.get("additionalProperties", default)}
        return [
            Property(None, schema.at(node), f"{path}.*", names=_all_of(names, matching))
            for matching, node in kinds.items()
            if is_satisfiable(schema.at(node))
        ]

    def other_key(self, schema: Schema, other: Property, characters: str) -> str:
        """A terminal for a key that is not declared."""
        taken = [*schema.node.get("properties", ()), *schema.node.get("required", ())]
        return self.lark.excluding(
            f"({characters} & {other.names})" if other.names else characters, taken
        )

    def any_order(
        self, found: list[Property], rules: list[str], separator: str, *, trailing: bool = False
    ) -> str:
        """An object's members, given what `properties` found and a rule for each."""
        declared = sum(member.key is not None for member in found)
        others = self.lark.rule(one_of(rules[declared:])) if rules[declared:] else None
        required = sum(member.required for member in found)
        return self.lark.any_order(rules[:declared], required, others, separator, trailing)

    def items(
        self, schema: Schema, path: str, item: Callable[[Schema, str], str], separator: str
    ) -> str:
        """The items of one array alternative, without brackets. `item` gives the rule for each."""
        option = schema.node
        fixed = [
            item(schema.at(node), f"{path}[{i}]")
            for i, node in enumerate(option.get("prefixItems", ()))
        ]
        default = option.get("unevaluatedItems", True) if "contains" not in option else True
        later = schema.at(option.get("items", default))
        least, most = _item_counts(option, self.relaxer(path))
        if not is_satisfiable(later):
            most = min(most, len(fixed))
        # The text is built from its end: the repeated items, and around them each fixed one, as in
        # `(a (, b (, c)*)?)?`. The first item is always fixed, because no separator precedes it.
        body = ""
        if most > len(fixed):
            fixed = fixed or [item(later, f"{path}[]")]
            bounds = {"minItems": least - len(fixed), "maxItems": most - len(fixed)}
            if most > len(fixed):
                body = f"({separator} {item(later, f'{path}[]')}){length_of(bounds, *bounds)}"
        for index in reversed(range(int(min(len(fixed), most)))):
            body = f"({separator if index else ''} {fixed[index]} {body})" + "?" * (index >= least)
        return body or NOTHING


def is_plain(schema: Schema) -> bool:
    """Whether the schema is so small and simple that its rules are certain to relax nothing.

    This is much cheaper than writing the rules to find out, which matters with hundreds of tools.
    """
    places = [(schema.node, 0)]
    for node, depth in places:  # the list grows meanwhile
        if isinstance(node, dict):
            if node.keys() - _ALWAYS_ENFORCED or len(node.get("required", ())) > MAX_TRACKED:
                return False
            listed = [*node.get("enum", ()), node.get("const")]
            if any(isinstance(value, dict | list) for value in listed):
                return False
            inner = [node[key] for key in ("items", "additionalProperties") if key in node]
            inner += [*node.get("properties", {}).values(), *node.get("anyOf", ()), *listed[:-1]]
            places += [(part, depth + 1) for part in inner]
        if len(places) > _MAX_PLAIN_PARTS or depth > _MAX_DEPTH // 4:
            return False
    return True


def _item_counts(option: Node, relax: Callable[[str], None]) -> tuple[int, float]:
    """The least and the greatest number of items that the grammar allows."""
    least = max(int(min(option.get("minItems", 0), 1e9)), 0)
    most = option.get("maxItems", math.inf)
    if least > _MAX_ITEMS:
        relax("minItems")
        least = 0
    if _MAX_ITEMS < most < math.inf:
        relax("maxItems")
        most = math.inf
    return least, most


def _all_of(*terminals: str | None) -> str | None:
    return f"({' & '.join(filter(None, terminals))})" if any(terminals) else None


def _valid_enum_values(kind: str, option: Node, schema: Schema) -> list[Any]:
    """The enum's values of this type that meet the other keywords too."""
    kinds = ("integer", "number") if kind in ("integer", "number") else (kind,)
    rest = {key: value for key, value in option.items() if key != "enum"}
    values = [value for value in option["enum"] if type_of(value) in kinds]
    may_be_fraction = kind == "integer" and any(type(value) is float for value in values)
    check = schema.at(rest) if len(rest) > 1 or may_be_fraction else None
    return [value for value in values if not check or check.violation(value) is None]
