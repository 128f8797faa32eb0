"""A schema of any draft or dialect, rewritten once as draft 2020-12.

The validator, the parser and the constraint all read the result, so they cannot disagree on what a
keyword means. Malformed keywords are left out, and the rest of the schema still counts.
"""

import math
import re
from typing import Any

from referencing import Registry, Resource, Specification
from referencing.jsonschema import DRAFT4, DRAFT7, DRAFT202012

from proxy.core.schema.patterns import compiled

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

_SCHEMAS = (
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_SCHEMA_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SCHEMA_MAPS = ("properties", "dependentSchemas")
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


def normalized(schema: Any) -> Any:
    """`schema` in draft 2020-12, with every `type` as a list.

    Every `$ref` of the result has a target, and has the form `#/$defs/0`, `#/$defs/1` and so on.
    """
    return _Normalizer(schema).root() if isinstance(schema, dict) else schema is not False


def target_of(reference: str, definitions: Node) -> Any:
    """The node that a `$ref` leads to, in a normalised schema whose `$defs` are `definitions`."""
    return _look_up(reference, Resource.opaque({"$defs": definitions}))


def definition_name(reference: str) -> str:
    """The name that normalising gave to the target of a `$ref`."""
    return reference.removeprefix(_DEFS)


def _look_up(reference: str, root: Resource[Any]) -> Any:
    """The registry is empty and has no way to retrieve, so nothing is ever fetched."""
    return Registry().resolver_with_root(root).lookup(reference).contents


class _Normalizer:
    """Rewrites one schema, on the thread that made it, and is then thrown away.

    It owns the targets of the schema's references. They move to a fresh `$defs`, because rewriting
    a node changes the paths into it: draft 7's `#/items/0` is now `#/prefixItems/0`. `_targets`
    lists them as they are met, and `_names` maps the `id()` of each to its index there, which is
    its new name.
    """

    def __init__(self, schema: Node) -> None:
        self._schema = schema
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
            return described | {"anyOf": [result, {"type": ["null"]}]}
        return result

    def _subschemas(self, node: Node) -> Node:
        found: Node = {}
        for key, value in node.items():
            if key in _SCHEMAS and isinstance(value, dict | bool):
                found[key] = self._node(value)
            elif key in _SCHEMA_LISTS and isinstance(value, list) and value:
                found[key] = [self._node(part) for part in value]
            elif key in (*_SCHEMA_MAPS, "patternProperties") and isinstance(value, dict):
                kind = dict if key in _SCHEMA_MAPS else PatternProperties
                found[key] = kind((name, self._node(part)) for name, part in value.items())
        return found

    def _name_of(self, reference: Any) -> str | None:
        """The new name of a reference's target. None if it leads nowhere, or outside the schema."""
        try:
            target = _look_up(reference, self._draft.create_resource(self._schema))
        except Exception:  # on a malformed schema, `referencing` can raise any kind of error
            return None
        if id(target) not in self._names:
            self._names[id(target)] = str(len(self._targets))
            self._targets.append(target)
        return self._names[id(target)]


def _drop_bad_patterns(node: Node) -> list[str]:
    """Removes the keywords whose patterns do not compile, and returns their names."""
    dropped = []
    if "pattern" in node and not compiled(node["pattern"]):
        del node["pattern"]
        dropped.append("pattern")
    if not all(map(compiled, node.get("patternProperties", ()))):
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


def annotated(schema: Node) -> tuple[Node, dict[str, str]]:
    """`normalized(schema)` that also keeps what only a model needs to see, such as defaults.

    The second result gives, for each key of its `$defs`, the reference that the client wrote.
    """
    normalizer = _AnnotatingNormalizer(schema)
    return normalizer.root(), normalizer.references


class _AnnotatingNormalizer(_Normalizer):
    """Also keeps annotations, and owns `references`: how the client first referred to each target."""

    def __init__(self, schema: Node) -> None:
        super().__init__(schema)
        self.references: dict[str, str] = {}

    def _node(self, node: Any) -> Any:
        result = super()._node(node)
        if not isinstance(node, dict):
            return result
        notes = {key: node[key] for key in ("default", "examples") if node.get(key) is not None}
        if "const" in node and isinstance(node.get("title"), str):
            notes["title"] = node["title"]
        kind = node.get("type")
        if isinstance(kind, str) and kind.lower() not in (*TYPES, *TYPE_ALIASES, "any", ""):
            notes["format"] = kind  # an unknown type, such as "date", is still worth showing
        return result | {key: note for key, note in notes.items() if key not in result}

    def _name_of(self, reference: Any) -> str | None:
        if name := super()._name_of(reference):
            self.references.setdefault(name, reference)
        return name
