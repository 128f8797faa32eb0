"""A schema of any draft or dialect, rewritten once as draft 2020-12.

The validator, the parser and the constraint all read the result, so they cannot disagree on what a
keyword means. Malformed keywords are left out, and the rest of the schema still counts.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from referencing import Registry, Specification
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT202012

from proxy.core.schema.patterns import compile_pattern

Node = dict[str, Any]

TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
TYPE_ALIASES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "tuple": "array",
    "dict": "object",
}
"""Python's names for the types, which some tools use in their schemas."""
UNCHECKED = "x-unchecked"
"""The key under which a node lists the keywords that cannot be validated, and were left out."""

SUBSCHEMAS = (
    *("items", "additionalProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
SUBSCHEMA_LISTS = ("anyOf", "allOf", "oneOf", "prefixItems")
SUBSCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
"""These three have the keywords whose value is a schema, a list of schemas, or a map of them."""

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNTS = tuple(
    end + what for end in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")
)
_PLAIN = {"enum": list, "const": object, "uniqueItems": bool, "format": str, "description": str}
"""The keywords that are kept as they are, if their value has this type."""
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEFS = "#/$defs/"


class PatternProperties(dict[str, Any]):
    """The value of the keyword `patternProperties`.

    The class lets validation find these in a schema, and not mistake a property of that name, or
    a part of a `const`, for one.
    """


def normalize(schema: Any) -> Any:
    """`schema` in draft 2020-12, with every `type` as a list.

    Every `$ref` of the result has a target, and has the form `#/$defs/0`, `#/$defs/1` and so on.
    """
    return _Normalizer(schema).root() if isinstance(schema, dict) else schema is not False


def annotated(schema: Node) -> tuple[Node, dict[str, str]]:
    """The normalised schema, with what only a model needs to see, such as defaults.

    The second result gives, for each key of its `$defs`, the reference that the client first wrote.
    """
    normalizer = _Normalizer(schema, keeps_annotations=True)
    return normalizer.root(), normalizer.references


def definition_name(reference: str) -> str:
    """The name that normalising gave to the target of a `$ref`."""
    return reference.removeprefix(_DEFS)


def objects_in(value: Any) -> Iterator[Node]:
    """Every object in a JSON value, at any depth, with the outer ones first."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for part in value if isinstance(value, list) else ():
        yield from objects_in(part)


class _Normalizer:
    """Rewrites one schema, and is then thrown away.

    The targets of its references move to a fresh `$defs`, because rewriting a node changes the paths
    into it: draft 7's `#/items/0` is now `#/prefixItems/0`. `_targets` lists them as they are met,
    and `_names` maps the `id()` of each to its index there, which is its new name.
    """

    def __init__(self, schema: Node, *, keeps_annotations: bool = False) -> None:
        self.references: dict[str, str] = {}
        self._schema = schema
        self._keeps_annotations = keeps_annotations
        draft = re.search(r"draft-0(\d)", str(schema.get("$schema")))
        # Up to draft 7, the keywords beside a `$ref` do not count.
        self._ignores_ref_siblings = draft is not None
        self._draft: Specification[Any] = (
            DRAFT202012 if not draft else DRAFT4 if draft[1] <= "4" else DRAFT7
        )
        self._targets: list[Any] = []
        self._names: dict[int, str] = {}

    def root(self) -> Node:
        root, definitions = self._node(self._schema), {}
        for target in self._targets:  # the list grows meanwhile
            definitions[self._names[id(target)]] = self._node(target)
        return dict(root | {"$defs": definitions} if definitions else root)

    def _node(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node is not False
        annotations = _annotations(node) if self._keeps_annotations else {}
        if self._ignores_ref_siblings and "$ref" in node:
            node = {key: node[key] for key in ("$ref", "description", "nullable") if key in node}
        modern = _modernized(node)
        result = _assertions(modern) | self._subschemas(modern)
        unchecked = []
        if reference := next((node[key] for key in _REFERENCES if key in node), None):
            if name := self._name_of(reference):
                result["$ref"] = _DEFS + name
            else:
                unchecked.append("$ref")
        unchecked += _drop_bad_patterns(result)
        if unchecked:
            result[UNCHECKED] = unchecked
        if node.get("nullable") is True:
            described = {key: result.pop(key) for key in ("description",) if key in result}
            result = described | {"anyOf": [result, {"type": ["null"]}]}
        return result | {key: note for key, note in annotations.items() if key not in result}

    def _subschemas(self, node: Node) -> Node:
        found: Node = {}
        for key, value in node.items():
            if key in SUBSCHEMAS and isinstance(value, dict | bool):
                found[key] = self._node(value)
            elif key in SUBSCHEMA_LISTS and isinstance(value, list) and value:
                found[key] = [self._node(part) for part in value]
            elif key in SUBSCHEMA_MAPS and isinstance(value, dict):
                kind = PatternProperties if key == "patternProperties" else dict
                found[key] = kind((name, self._node(part)) for name, part in value.items())
        return found

    def _name_of(self, reference: Any) -> str | None:
        """The new name of a reference's target. None if it leads nowhere, or outside the schema."""
        try:
            # The registry is empty and has no way to retrieve, so nothing is ever fetched.
            resolver = Registry().resolver_with_root(self._draft.create_resource(self._schema))
            target = resolver.lookup(reference).contents
        except Exception:  # on a malformed schema, `referencing` can raise any kind of error
            return None
        if id(target) not in self._names:
            name = self._names[id(target)] = str(len(self._targets))
            self.references[name] = reference
            self._targets.append(target)
        return self._names[id(target)]


def _drop_bad_patterns(node: Node) -> list[str]:
    """Remove the keywords whose patterns do not compile, and return their names."""
    dropped = []
    if "pattern" in node and not compile_pattern(node["pattern"]):
        del node["pattern"]
        dropped.append("pattern")
    if not all(map(compile_pattern, node.get("patternProperties", ()))):
        del node["patternProperties"]
        # This would now also apply to the keys that the patterns were meant for.
        node.pop("additionalProperties", None)
        dropped.append("patternProperties")
    return dropped


def _modernized(node: Node) -> Node:
    """`node` with the keywords of older drafts in their present spelling."""
    node = dict(node)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if node.get(exclusive) is True:
            node[exclusive] = node.pop(bound, None)
    for keyword in ("dependencies", "dependentRequired"):
        if isinstance(dependencies := node.get(keyword), dict):
            earlier = node.get("dependentSchemas")
            node["dependentSchemas"] = (earlier if isinstance(earlier, dict) else {}) | {
                key: {"required": needs} if isinstance(needs, list) else needs
                for key, needs in dependencies.items()
            }
    return node


def _assertions(node: Node) -> Node:
    """The well-formed keywords of `node` that hold no schema."""
    found = {k: v for k, v in node.items() if k in _PLAIN and isinstance(v, _PLAIN[k])}
    for key, value in node.items():
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            if key in _BOUNDS or (key == "multipleOf" and value > 0):
                found[key] = value
            elif key in _COUNTS and value >= 0:
                found[key] = int(value)
    if isinstance(node.get("pattern"), str):
        found["pattern"] = node["pattern"]
    if isinstance(node.get("required"), list):
        found["required"] = list(dict.fromkeys(k for k in node["required"] if isinstance(k, str)))
    declared = node.get("type")
    names = [str(name).lower() for name in (declared if isinstance(declared, list) else [declared])]
    names = [TYPE_ALIASES.get(name, name) for name in names]
    if names and all(name in TYPES for name in names):
        found["type"] = names
    return found


def _annotations(node: Node) -> Node:
    notes = {key: node[key] for key in ("default", "examples") if node.get(key) is not None}
    if "const" in node and isinstance(node.get("title"), str):
        notes["title"] = node["title"]
    kind = node.get("type")
    if isinstance(kind, str) and kind.lower() not in (*TYPES, *TYPE_ALIASES, "any", ""):
        notes["format"] = kind  # an unknown type, such as "date", is still worth showing
    return notes
