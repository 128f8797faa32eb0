"""A normalised schema as a flat list of alternatives, free of `$ref`, `allOf`, `anyOf` and `oneOf`.

It is like multiplying out a product of sums: `A and (B or C)` becomes `[A and B, A and C]`, where
each pair is merged into one node. Only the top level is flattened; properties and items have their
turn when someone asks for them. Where the result would be too large, or two keywords cannot be
merged, an alternative allows more than the schema does. So does a `oneOf`, which counts as an
`anyOf`. Validation reads the schema itself, and still holds a value to all of it.
"""

from typing import Any

from proxy.core.schema.normalize import TYPE_ALIASES, TYPES, UNCHECKED, Node, definition_name

MORE_PATTERNS = "x-more-patterns"
"""The key under which an alternative lists the patterns that must match beside its `pattern`."""

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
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


def common_types(left: list[str], right: list[str]) -> set[str]:
    """The types that both lists allow. An integer is a number too."""
    wide = [{*side, "integer"} if "number" in side else {*side} for side in (left, right)]
    return wide[0] & wide[1]


def flatten(root: Any, definitions: Node) -> list[Node]:
    """The steps are counted, since with references a short schema can stand for a huge one."""
    steps = 0

    def options_of(node: Any, depth: int) -> list[Node]:
        nonlocal steps
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if node.get("not") in ({}, True):
            return []
        options = [_own_keywords(node)]
        for keyword in (each for each in _COMBINATORS if each in node):
            steps += 1
            if depth >= _MAX_DEPTH or steps > _MAX_STEPS:
                continue
            value = node[keyword]
            parts = [definitions[definition_name(value)]] if keyword == "$ref" else value
            # A value must fit one alternative of each factor.
            factors = [options_of(part, depth + 1) for part in parts]
            if keyword in ("anyOf", "oneOf"):
                factors = [[option for factor in factors for option in factor]]
            for factor in factors:
                if len(options) == 1 or len(options) * len(factor) <= _MAX_OPTIONS:
                    merged = (_merge(left, right) for left in options for right in factor)
                    options = [option for option in merged if option.get("type") != []]
        return options

    return options_of(root, 0)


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
    """One node that demands all that `left` and `right` do. Failing that, it has what `right` does."""
    merged = {**left, **right}
    for key in left.keys() & right.keys():
        a, b = left[key], right[key]
        if a == b:
            continue
        if key == "type":
            merged[key] = sorted(common_types(a, b), key=TYPES.index)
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
    # A side that allows no other properties also forbids those that only the other side declares.
    for side in (left, right):
        closed = side.get("additionalProperties") is False and "patternProperties" not in side
        if closed and "properties" in merged:
            own = side.get("properties", {})
            merged["properties"] = {k: v for k, v in merged["properties"].items() if k in own}
    if "pattern" in left and "pattern" in right:
        more = [*left.get(MORE_PATTERNS, ()), *right.get(MORE_PATTERNS, ())]
        merged[MORE_PATTERNS] = [left["pattern"], *more]
    return merged
