"""JSON Schema as the parser and the constraint need it: flat alternatives, references followed."""

from functools import cached_property
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft202012Validator
from referencing import Registry

Node = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
UNMET = "x-unmet"
"""The key under which an alternative lists the keywords that flattening could not keep."""

MORE_PATTERNS = "x-more-patterns"
"""The key under which it lists the patterns that must match beside its `pattern`."""

_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_ANNOTATIONS = ("description", "title", "default", "examples", "$comment", "deprecated")
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf")
_OWN_KEYS = (UNMET, MORE_PATTERNS)
_MAX_OPTIONS = 128
_MAX_STEPS = 2000
_MAX_DEPTH = 32


def type_of(value: Any) -> str:
    if value is None:
        return "null"
    return _ALIASES[type(value).__name__]


class Schema:
    """One place in a schema. Malformed parts allow anything, so no tool fails a request."""

    def __init__(self, node: Any = True, root: Any = None) -> None:
        self.node = node
        self.root = node if root is None else root
        self._members: dict[str, Schema] = {}

    @cached_property
    def options(self) -> list[Node]:
        """The alternatives, free of `$ref` and combinators. `type` is a list where it is known."""
        return _Flattener(self.root).flatten(self.node, 0)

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

    @property
    def takes_any_text(self) -> bool:
        """Whether a text as long as a file could stand here."""
        strings = self._of_type("string")
        return any("enum" not in o and o.get("maxLength", 256) >= 256 for o in strings)

    def allows(self, name: str) -> bool:
        return not self.types or name in self.types

    def at(self, node: Any) -> "Schema":
        return Schema(node, self.root)

    def member(self, key: str) -> "Schema":
        if key not in self._members:
            objects = self._of_type("object")
            found = [o["properties"][key] for o in objects if key in o.get("properties", ())]
            found = found or [option.get("additionalProperties", True) for option in objects]
            self._members[key] = self._any_of(found)
        return self._members[key]

    def item(self, index: int) -> "Schema":
        arrays = self._of_type("array")
        if all(index >= len(option.get("prefixItems", ())) for option in arrays):
            return self._later_item
        return self._any_of(
            [
                option["prefixItems"][index]
                if index < len(option.get("prefixItems", ()))
                else option.get("items", True)
                for option in arrays
            ]
        )

    def violation(self, value: Any) -> str | None:
        """Why `value` is invalid here. A schema that cannot be evaluated has no objection."""
        try:
            # An empty registry: a remote reference is an error, never a fetch.
            validator = Draft202012Validator(self.root, registry=Registry())
            error = next(validator.evolve(schema=self.node).iter_errors(value), None)
        except Exception:  # jsonschema raises whatever a malformed schema leads it into
            return None
        return None if error is None else f"{error.json_path}: {error.message}"

    @cached_property
    def _later_item(self) -> "Schema":
        return self._any_of([option.get("items", True) for option in self._of_type("array")])

    def _of_type(self, name: str) -> list[Node]:
        return [option for option in self.options if name in option.get("type", TYPES)]

    def _any_of(self, nodes: list[Any]) -> "Schema":
        return self.at(nodes[0] if len(nodes) == 1 else {"anyOf": nodes} if nodes else True)


def resolve(root: Any, reference: Any) -> Any:
    """The target of a local reference, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        if isinstance(node, dict):
            node = node.get(key)
        elif isinstance(node, list) and key.isdecimal() and int(key) < len(node):
            node = node[int(key)]
        else:
            return None
    return node


class _Flattener:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._steps = 0

    def flatten(self, node: Any, depth: int) -> list[Node]:
        if not isinstance(node, dict):
            return [] if node is False else [{}]
        if node.get("not") in ({}, True):
            return []
        options = [_tidy(node)]
        for keyword in _COMBINATORS:
            if keyword not in node:
                continue
            self._steps += 1
            for factor in self._factors(keyword, node[keyword], depth + 1):
                if len(options) * len(factor) > _MAX_OPTIONS and len(options) > 1:
                    factor = [{UNMET: [keyword]}]
                merged = (_merge(left, right) for left in options for right in factor)
                options = [option for option in merged if option.get("type") != []]
        if node.get("nullable") is True:
            options.append({"type": ["null"]})
        return options

    def _factors(self, keyword: str, value: Any, depth: int) -> list[list[Node]]:
        """The lists of alternatives that must each be met."""
        if keyword == "$ref":
            target = resolve(self._root, value)
            value = None if target is None else [target]
        if not isinstance(value, list) or depth > _MAX_DEPTH or self._steps > _MAX_STEPS:
            return [[{UNMET: [keyword]}]]
        parts = [self.flatten(part, depth) for part in value]
        if keyword in ("$ref", "allOf"):
            return parts
        union = [option for part in parts for option in part]
        if keyword == "oneOf" and not self._exclusive(union):
            return [union, [{UNMET: ["oneOf"]}]]
        return [union]

    def _exclusive(self, options: list[Node]) -> bool:
        return len(options) <= _MAX_OPTIONS and all(
            self._disjoint(left, right) for i, left in enumerate(options) for right in options[:i]
        )

    def _disjoint(self, left: Node, right: Node) -> bool:
        both = _merge(left, right)
        if both.get("type") == [] or both.get("enum") == []:
            return True
        for listed, other in ((left, right), (right, left)):
            if "enum" in listed and all(map(Schema(other, self._root).violation, listed["enum"])):
                return True
        for key in both.get("required", ()):
            sides = [side.get("properties", {}).get(key) for side in (left, right)]
            for side, node in zip((left, right), sides, strict=True):
                if node is None and side.get("additionalProperties") is False:
                    return True
            tags = [_tidy(node).get("enum") for node in sides if isinstance(node, dict)]
            if len(tags) == 2 and tags[0] and tags[1] and all(v not in tags[1] for v in tags[0]):
                return True
        return False


def _tidy(node: Node) -> Node:
    """A node's own keywords, each in one spelling, without the malformed ones."""
    flat = {k: v for k, v in node.items() if k not in _COMBINATORS + _ANNOTATIONS + _OWN_KEYS}
    if isinstance(flat.get("items"), list):
        flat["prefixItems"], flat["items"] = flat["items"], flat.pop("additionalItems", True)
    if "const" in flat:
        flat["enum"] = [flat.pop("const")]
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if flat.get(exclusive) is True:
            flat[exclusive] = flat.pop(bound, None)
    shapes = {"properties": dict, "required": list, "enum": list, "prefixItems": list}
    for key, shape in shapes.items():
        if not isinstance(flat.get(key), shape):
            flat.pop(key, None)
    for key in _LOWER_BOUNDS + _UPPER_BOUNDS:
        if type(flat.get(key)) not in (int, float):
            flat.pop(key, None)
    if "required" in flat:
        flat["required"] = [key for key in flat["required"] if isinstance(key, str)]
    declared = flat.pop("type", None)
    names = declared if isinstance(declared, list) else [declared]
    names = [_ALIASES.get(str(name).lower(), str(name).lower()) for name in names]
    if declared and all(name in TYPES for name in names):
        flat["type"] = names
    elif flat.get("enum"):
        flat["type"] = sorted({type_of(value) for value in flat["enum"]})
    return flat


def _merge(left: Node, right: Node) -> Node:
    """The node that demands both."""
    merged = {**left, **right}
    unmet = [*left.get(UNMET, ()), *right.get(UNMET, ())]
    for key in left.keys() & right.keys() - {*_OWN_KEYS, "pattern"}:
        a, b = left[key], right[key]
        if a == b:
            continue
        if key == "type":
            wide = [{*side, "integer"} if "number" in side else {*side} for side in (a, b)]
            merged[key] = [name for name in TYPES if name in wide[0] & wide[1]]
        elif key == "enum":
            merged[key] = [value for value in a if value in b]
        elif key == "required":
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
    for side in (left, right):
        if side.get("additionalProperties") is False and "properties" in merged:
            own = side.get("properties", {})
            merged["properties"] = {k: v for k, v in merged["properties"].items() if k in own}
    if "pattern" in left and "pattern" in right:
        more = [*left.get(MORE_PATTERNS, ()), *right.get(MORE_PATTERNS, ())]
        merged[MORE_PATTERNS] = [left["pattern"], *more]
    if unmet:
        merged[UNMET] = unmet
    return merged
