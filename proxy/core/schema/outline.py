"""A schema as a tree to show to a model: references inlined, `allOf` merged, unions simplified.

A node of the tree is always a dict, with the keywords of a normalised schema. These differ:

- `nullable` says that null is allowed, and `type` and `enum` list only the other values.
- `const` is an `enum`, and `oneOf` is an `anyOf`. An empty `enum` allows nothing.
- `allOf` holds only what could not be merged.
- `$ref` is a key of `Outline.named`.

Unlike `Schema.options`, the tree keeps descriptions and never multiplies unions out.

`described` writes a node in the manner of a TypeScript type, which models read well, and which is
much shorter than JSON. An object with a required string and an optional integer becomes:

    {city: string, days?: integer /* How far to look. (maximum: 7) */}
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any

from proxy.core.schema.flatten import common_types, type_of
from proxy.core.schema.normalize import (
    SUBSCHEMA_LISTS,
    SUBSCHEMA_MAPS,
    SUBSCHEMAS,
    TYPES,
    UNCHECKED,
    Node,
    annotated,
    definition_name,
)

SHAPE = frozenset(
    {"type", "nullable", "enum", "$ref", "anyOf", "allOf", "items", "prefixItems"}
    | {"properties", "required", "additionalProperties", "patternProperties"}
)
"""The keywords that make up a type. The others are its rules."""

NAME_ONLY: Node = {"x-described-elsewhere": True}
"""This node stands for a property that is written without its type."""

_NAME = re.compile(r"[^\W\d]\w*")
_MAX_REPEATED = 1500
"""The most characters of JSON that the further copies of one inlined definition may add."""
_MAX_DEPTH = 24
"""A definition that stands deeper than this is named and not inlined."""
_MAX_ROOT_REFERENCES = 32
"""How many references are inlined, whatever their size, because they describe the root."""
_LARGEST_SAFE_INTEGER = 2**53 - 1
"""Some generators bound every integer by it, which tells a reader nothing."""
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')
"""Finds the references in the JSON text of a normalised node, in order to count them."""
_LEFT_OUT = ("$ref", "allOf", "anyOf", "oneOf", "const", "title", UNCHECKED)
_CATCH_ALLS = ("items", "additionalProperties", "unevaluatedItems", "unevaluatedProperties")
"""The keywords that describe all remaining items or properties."""
_ANNOTATIONS = ("description", "default", "examples")


class Outline:
    """The tree of one schema (`root`), and the definitions that it refers to by name (`named`).

    A definition is inlined, unless it is recursive, its copies would be long, or it stands too
    deep. So the tree is finite, and its size is linear in the schema's.

    The constructor builds both, and the private fields are its working state, which knows each
    definition by its key in the normalised `$defs`. Afterwards only the cache behind `types`
    changes. It holds unfinished answers while `types` runs, so an outline stays on one thread.
    """

    def __init__(self, schema: Node) -> None:
        root, self._references = annotated(schema)
        self._definitions: Node = root.pop("$defs", {})
        texts = {key: json.dumps(node) for key, node in self._definitions.items()}
        self._sizes = {key: len(text) for key, text in texts.items()}
        self._refers_to = {key: _REFERENCE.findall(text) for key, text in texts.items()}
        self._uses = Counter(_REFERENCE.findall(json.dumps(root) + "".join(texts.values())))
        self._inlined = {key for key in texts if self._is_worth_inlining(key)}
        self._names: dict[str, str] = {}
        self._named_keys: list[str] = []
        self._used_names = {*TYPES, "any", "never", "Array"}
        self._root_references = 0
        self._types: dict[str, list[str]] = {}
        self.root = self._node(root, 0, root_path=())
        self.named: dict[str, Node] = {}
        for key in self._named_keys:  # the list grows meanwhile
            self.named[self._names[key]] = self._node(self._definitions[key], 0)

    def types(self, node: Node, depth: int = 0) -> list[str]:
        """The types that a node of this outline allows. There are none where it does not say."""
        if "type" in node or depth > _MAX_DEPTH:
            types = node.get("type", ())
            return [name for name in types if name != "integer" or "number" not in types]
        if name := node.get("$ref"):
            if name not in self._types:
                self._types[name] = []  # for a definition that leads straight back to itself
                self._types[name] = self.types(self.named[name], depth + 1)
            return self._types[name]
        each = [self.types(option, depth + 1) for option in node.get("anyOf", ())]
        return _distinct(name for names in each for name in names) if all(each) else []

    def texts(self) -> Iterator[str]:
        """The names of all properties, their descriptions, and the members of all enums."""
        nodes = [without(self.root, "description"), *self.named.values()]
        for node in nodes:  # the list grows meanwhile
            yield from (node.get("description", ""), *node.get("properties", ()))
            yield from (str(v) for v in node.get("enum", ()) if type(v) in (str, int))
            nodes += [node[key] for key in SUBSCHEMAS if key in node]
            nodes += [part for key in SUBSCHEMA_MAPS for part in node.get(key, {}).values()]
            nodes += [part for key in SUBSCHEMA_LISTS for part in node.get(key, ())]

    def _is_worth_inlining(self, key: str) -> bool:
        """Whether all uses after the first add little text, with all that they refer to in turn.

        For a recursive definition with several uses, the sum grows until it passes the limit.
        """
        copies, size, pending = self._uses[key] - 1, 0, [key]
        while copies and pending and size * copies <= _MAX_REPEATED:
            part = pending.pop()
            size += self._sizes.get(part, 0)
            pending += self._refers_to.get(part, ())[:_MAX_REPEATED]
        return size * copies <= _MAX_REPEATED

    def _node(self, node: Any, depth: int, root_path: tuple[str, ...] | None = None) -> Node:
        """The tree for a normalised node.

        `root_path` is None inside a property or an item. While `node` still describes the root, it
        lists the definitions that were inlined on the way here.
        """
        if not isinstance(node, dict):
            return {} if node else {"enum": []}
        depth += 1
        parts = [self._own(node, depth)]
        if "$ref" in node:
            parts.append(self._target(definition_name(node["$ref"]), depth, root_path))
        parts += [self._node(part, depth, root_path) for part in node.get("allOf", ())]
        for keyword in ("anyOf", "oneOf"):
            if keyword in node:
                options = map(_with_title_as_description, node[keyword])
                parts.append(union([self._node(part, depth, root_path) for part in options]))
        return reduce(_merge, parts)

    def _own(self, node: Node, depth: int) -> Node:
        """The node without its references and combinators."""
        own: Node = {}
        for key, value in node.items():
            if key in _LEFT_OUT or _says_nothing(key, value):
                continue
            if key in SUBSCHEMAS:
                value = self._node(value, depth)
            elif key in SUBSCHEMA_MAPS:
                value = {name: self._node(part, depth) for name, part in value.items()}
            elif key == "prefixItems":
                value = [self._node(part, depth) for part in value]
            own[key] = value
        if "const" in node:
            own["enum"] = [node["const"]]
        return _with_types(own)

    def _target(self, key: str, depth: int, root_path: tuple[str, ...] | None) -> Node:
        """What stands for a reference: the definition itself, or its name."""
        if depth <= _MAX_DEPTH:
            # The root is inlined even if it is recursive, since its properties are the parameters.
            at_root = root_path is not None and key not in root_path
            if at_root and self._root_references < _MAX_ROOT_REFERENCES:
                self._root_references += 1
                return self._node(self._definitions[key], depth, (*(root_path or ()), key))
            if key in self._inlined:
                return self._node(self._definitions[key], depth)
        return {"$ref": self._name(key)}

    def _name(self, key: str) -> str:
        """A unique name after the client's own: `#/$defs/Boat` gives `Boat`, and `#` `Arguments`."""
        if key not in self._names:
            last = self._references[key].rpartition("/")[2]
            name = re.sub(r"\W+", "_", last)[:60].strip("_") or "Arguments"
            while name in self._used_names or name[0].isdigit():
                name = f"Type{key}_{name}"
            self._used_names.add(name)
            self._names[key] = name
            self._named_keys.append(key)
        return self._names[key]


def union(options: list[Node]) -> Node:
    """The simplest node that allows what any of `options` allows."""
    flat: list[Node] = []
    nullable = False
    for option in options:
        nullable = nullable or "nullable" in option or option == {"type": ["null"]}
        option = without(option, "nullable")
        flat += option["anyOf"] if option.keys() == {"anyOf"} else [option]
    flat = _distinct(option for option in flat if option != {"type": ["null"]})
    if not flat:
        return {"type": ["null"]}
    keywords = {frozenset(option) for option in flat}
    if len(flat) == 1:
        result = flat[0]
    elif keywords in ({frozenset({"type"})}, {frozenset({"type", "enum"})}):
        # Bare types join into one list of types, and bare enums into one enum.
        result = {key: _distinct(v for option in flat for v in option[key]) for key in flat[0]}
    else:
        result = {"anyOf": flat}
    return result | {"nullable": True} if nullable else result


def without(node: Node, *keywords: str) -> Node:
    return {key: value for key, value in node.items() if key not in keywords}


def _with_title_as_description(option: Any) -> Any:
    """A union of constants with titles is the usual way to explain the members of an enum."""
    if isinstance(option, dict) and "title" in option:
        return {"description": option["title"]} | option
    return option


def _says_nothing(keyword: str, value: Any) -> bool:
    """Whether a keyword is not worth its tokens, such as an empty `required` or `items: true`."""
    if keyword in _CATCH_ALLS:
        return isinstance(value, bool) or not value
    if keyword in ("minimum", "maximum"):
        return bool(abs(value) == _LARGEST_SAFE_INTEGER)
    if keyword == "propertyNames":
        return value in (True, {}, {"type": ["string"]})
    return keyword in ("description", "required", "properties") and not value


def _with_types(node: Node) -> Node:
    """`node` with the type that its other keywords imply, and with null set apart."""
    types, values = node.get("type", []), node.get("enum")
    if values and not types:
        types = _distinct(map(type_of, values))
    elif not types and node.keys() & {"properties", "additionalProperties", "patternProperties"}:
        types = ["object"]
    elif not types and node.keys() & {"items", "prefixItems"}:
        types = ["array"]
    others = [name for name in _distinct(types) if name != "null"]
    if types and (not others or values == [None]):
        return without(node, "enum") | {"type": ["null"]}
    typed = node | {"type": others} if others else dict(node)
    if values:
        typed["enum"] = [value for value in values if value is not None]
    if "null" in types and (values is None or None in values):
        typed["nullable"] = True
    return typed


def _merge(left: Node, right: Node) -> Node:
    """One node that demands all that `left` and `right` do.

    `left` is the place of use and `right` what it refers to, so of two defaults the left one wins.
    """
    merged = without(left | right, "nullable")
    unmerged: Node = {}
    for key in (key for key in right if key in left and key != "nullable"):
        a, b = left[key], right[key]
        if key == "type":
            merged[key] = _distinct(name for name in a + b if name in common_types(a, b)) or a
        elif key == "enum":
            allowed = set(map(json.dumps, b))
            merged[key] = [value for value in a if json.dumps(value) in allowed]
        elif key in ("required", "allOf"):
            merged[key] = list(dict.fromkeys(a + b)) if key == "required" else a + b
        elif key in SUBSCHEMA_MAPS:
            merged[key] = a | b | {name: _merge(a[name], b[name]) for name in b if name in a}
        elif key in _CATCH_ALLS:
            merged[key] = _merge(a, b)
        elif key == "description":
            merged[key] = a if b in a else f"{a} {b}"
        else:
            merged[key] = a
            if a != b and key not in _ANNOTATIONS:
                unmerged[key] = b
    if unmerged:
        merged["allOf"] = [*merged.get("allOf", ()), unmerged]
    # Null is allowed only if every side that says anything about the type allows it.
    sides = [side for side in (left, right) if side.keys() & {"type", "$ref", "anyOf", "nullable"}]
    if sides and all("nullable" in side for side in sides):
        merged["nullable"] = True
    return merged


def _distinct(values: Iterable[Any]) -> list[Any]:
    """Each value once, in order. They are compared as JSON, since in Python 1 equals True."""
    return list({json.dumps(value): value for value in values}.values())


def described(node: Node) -> str:
    """The node's type, with its description and rules in a comment."""
    comment = " ".join(text for text in (node.get("description"), rules(node)) if text)
    return f"{shape(node)} /* {comment} */" if comment else shape(node)


def shape(node: Node) -> str:
    """The node's type. The nodes inside it are described in full."""
    # A value must fit every factor (`&`), and one of the alternatives within each (`|`).
    factors = [[node["$ref"]]] if "$ref" in node else []
    if "anyOf" in node:
        factors.append([described(option) for option in node["anyOf"]])
    factors += [[described(part)] for part in node.get("allOf", ())]
    own = _alternatives(node)
    if own and (not factors or own != node.get("type")):
        factors.insert(0, own)
    texts = [" | ".join(factor) for factor in factors]
    if len(texts) > 1:
        texts = [f"({text})" if " | " in text else text for text in texts]
    text = " & ".join(texts) or "any"
    return f"{text} | null" if "nullable" in node else text


def rules(node: Node) -> str:
    """The node's bounds, pattern, default and the like, in parentheses. Empty if it has none."""
    rest = without(node, "description", *SHAPE)
    if "prefixItems" in node:  # a tuple's type already shows its length
        length = len(node["prefixItems"])
        rest = without(rest, *(key for key in ("minItems", "maxItems") if rest.get(key) == length))
    listed = [f"{keyword}: {_rule(keyword, value)}" for keyword, value in rest.items()]
    return f"({', '.join(listed)})" if listed else ""


def property_name(name: str) -> str:
    return name if _NAME.fullmatch(name) else _json(name)


def _rule(keyword: str, value: Any) -> str:
    if keyword in SUBSCHEMAS:
        return described(value)
    if keyword == "dependentSchemas":
        needs = (f"{property_name(name)} needs {described(part)}" for name, part in value.items())
        return " and ".join(needs)
    return str(value) if keyword in ("pattern", "format") else _json(value)


def _alternatives(node: Node) -> list[str]:
    if "enum" in node:
        return [_json(value) for value in node["enum"]] or ["never"]
    types = node.get("type", ["object"] if "required" in node else [])
    return [_object(node) if t == "object" else _array(node) if t == "array" else t for t in types]


def _object(node: Node) -> str:
    required = dict.fromkeys(node.get("required", ()), NAME_ONLY)
    properties = node.get("properties", {})
    fields = []
    # The declared properties in their order, and then the required keys that are not declared.
    for name, part in (properties | required | properties).items():
        head = property_name(name) + ("" if name in required else "?")
        fields.append(head if part is NAME_ONLY else f"{head}: {described(part)}")
    for pattern, part in node.get("patternProperties", {}).items():
        fields.append(f"[key matching {pattern}]: {described(part)}")
    if "additionalProperties" in node:
        fields.append(f"[key: string]: {described(node['additionalProperties'])}")
    return f"{{{', '.join(fields)}}}" if fields else "object"


def _array(node: Node) -> str:
    if not node.keys() & {"items", "prefixItems"}:
        return "array"
    item = described(node.get("items", {}))
    repeated = f"{item}[]" if _NAME.fullmatch(item.rstrip("[]")) else f"Array<{item}>"
    if "prefixItems" not in node:
        return repeated
    later = [f"...{repeated}"] if "items" in node else []
    return f"[{', '.join([*map(described, node['prefixItems']), *later])}]"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
