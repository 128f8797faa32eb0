"""A normalised schema as a flat list of alternatives, free of `$ref`, `allOf`, `anyOf` and `oneOf`.

It is like multiplying out a product of sums: `A and (B or C)` becomes `[A and B, A and C]`, where
each pair is merged into one node. Only the top level is flattened; properties and items have their
turn when someone asks for them. Where the result would be too large, or two keywords cannot be
merged, an alternative allows more than the schema does and says so under `UNMET`.
"""

from typing import Any

from proxy.core.schema.normalize import TYPE_ALIASES, TYPES, UNCHECKED, Node, target_of
from proxy.core.schema.validation import violations

UNMET = "x-unmet"
"""The key under which an alternative lists the keywords that flattening could not keep."""

MORE_PATTERNS = "x-more-patterns"
"""The key under which an alternative lists the patterns that must match beside its `pattern`."""

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_OWN_KEYS = (UNMET, MORE_PATTERNS)
_MAX_OPTIONS = 128
"""Two unions are multiplied out only if that gives at most this many alternatives."""
_MAX_STEPS = 2000
"""How many references and combinators are expanded for one node, in all."""
_MAX_DEPTH = 32
"""How deeply they may nest. This ends a cycle of references."""


def type_of(value: Any) -> str:
    """JSON Schema's name for the type of a parsed JSON value."""
    if value is None:
        return "null"
    return TYPE_ALIASES[type(value).__name__]


class Flattener:
    """Flattens one node, on the thread that made it, and is then thrown away.

    It owns the count of steps, which bounds the work: with references, a short schema can stand
    for an exponentially large one.
    """

    def __init__(self, definitions: Node) -> None:
        self._definitions = definitions
        self._steps = 0

    def flatten(self, node: Any, depth: int) -> list[Node]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if node.get("not") in ({}, True):
            return []
        options = [_own_keywords(node)]
        for keyword in _COMBINATORS:
            if keyword not in node:
                continue
            self._steps += 1
            for factor in self._factors(keyword, node[keyword], depth + 1):
                if len(options) * len(factor) > _MAX_OPTIONS and len(options) > 1:
                    factor = [{UNMET: [keyword]}]
                merged = (_merge(left, right) for left in options for right in factor)
                options = [option for option in merged if option.get("type") != []]
        return options

    def _factors(self, keyword: str, value: Any, depth: int) -> list[list[Node]]:
        """What one keyword demands, as lists of alternatives. A value must fit one of each list."""
        if keyword == "$ref":
            value = [target_of(value, self._definitions)]
        if depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return [[{UNMET: [keyword]}]]
        parts = [self.flatten(part, depth) for part in value]
        if keyword in ("$ref", "allOf"):
            return parts
        union = [option for part in parts for option in part]
        if keyword == "oneOf" and not self._are_exclusive(union):
            return [union, [{UNMET: ["oneOf"]}]]
        return [union]

    def _are_exclusive(self, options: list[Node]) -> bool:
        """Whether no value fits two of `options`. Then a `oneOf` means the same as an `anyOf`."""
        return len(options) <= _MAX_OPTIONS and all(
            self._are_disjoint(left, right)
            for i, left in enumerate(options)
            for right in options[:i]
        )

    def _are_disjoint(self, left: Node, right: Node) -> bool:
        """True if no value can fit both. False may also mean that these simple tests cannot tell."""
        both = _merge(left, right)
        if both.get("type") == [] or both.get("enum") == []:
            return True
        for listed, other in ((left, right), (right, left)):
            whole = other | {"$defs": self._definitions}
            if "enum" in listed and all(violations(whole, value) for value in listed["enum"]):
                return True
        return any(_tells_apart(key, left, right) for key in both.get("required", ()))


def _tells_apart(key: str, left: Node, right: Node) -> bool:
    """Whether no object that has `key` can fit both alternatives.

    Either one of them forbids the key, or it is a discriminator: each lists other values for it.
    """
    nodes = [side.get("properties", {}).get(key) for side in (left, right)]
    for side, node in zip((left, right), nodes, strict=True):
        if node is None and side.get("additionalProperties") is False:
            return True
    tags = [_own_keywords(node).get("enum") for node in nodes if isinstance(node, dict)]
    return bool(len(tags) == 2 and tags[0] and tags[1] and all(v not in tags[1] for v in tags[0]))


def _own_keywords(node: Node) -> Node:
    """A node's own keywords, with `const` as an `enum`, and with the types that an enum implies."""
    flat = {k: v for k, v in node.items() if k not in (*_COMBINATORS, "description", "$defs")}
    if "const" in flat:
        only = flat.pop("const")
        flat["enum"] = [only] if only in flat.get("enum", [only]) else []
    if "type" not in flat and flat.get("enum"):
        flat["type"] = sorted({type_of(value) for value in flat["enum"]})
    return flat


def _merge(left: Node, right: Node) -> Node:
    """One node that demands all that `left` and `right` do."""
    merged = {**left, **right}
    unmet = [*left.get(UNMET, ()), *right.get(UNMET, ())]
    for key in left.keys() & right.keys() - {*_OWN_KEYS, "pattern"}:
        a, b = left[key], right[key]
        if a == b:
            continue
        if key == "type":  # an integer is a number too
            wide = [{*side, "integer"} if "number" in side else {*side} for side in (a, b)]
            merged[key] = [name for name in TYPES if name in wide[0] & wide[1]]
        elif key == "enum":
            merged[key] = [value for value in a if value in b]
        elif key in ("required", UNCHECKED):
            merged[key] = list(dict.fromkeys(a + b))
        elif key == "properties":
            shared = {name: {"allOf": [a[name], b[name]]} for name in a if name in b}
            merged[key] = {**a, **b, **shared}
        elif key in ("items", "additionalProperties"):
            merged[key] = False if a is False or b is False else {"allOf": [a, b]}
        elif key in _LOWER_BOUNDS + _UPPER_BOUNDS:
            merged[key] = max(a, b) if key in _LOWER_BOUNDS else min(a, b)
        else:
            unmet.append(key)
    # A side that allows no other properties also forbids those that only the other side declares.
    for side in (left, right):
        closed = side.get("additionalProperties") is False and "patternProperties" not in side
        if closed and "properties" in merged:
            own = side.get("properties", {})
            merged["properties"] = {k: v for k, v in merged["properties"].items() if k in own}
    if "pattern" in left and "pattern" in right:
        more = [*left.get(MORE_PATTERNS, ()), *right.get(MORE_PATTERNS, ())]
        merged[MORE_PATTERNS] = [left["pattern"], *more]
    if unmet:
        merged[UNMET] = unmet
    return merged
