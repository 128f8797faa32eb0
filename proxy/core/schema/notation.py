"""A node of an outline as text, in the manner of a TypeScript type.

Models read this notation well, and it is much shorter than the same schema as JSON. An object
with a required string and an optional integer, for example, becomes:

    {city: string, days?: integer /* How far to look. (maximum: 7) */}
"""

import json
import re
from typing import Any

from proxy.core.schema.normalize import Node
from proxy.core.schema.outline import SUBSCHEMAS, without

SHAPE = frozenset(
    {"type", "nullable", "enum", "$ref", "anyOf", "allOf", "items", "prefixItems"}
    | {"properties", "required", "additionalProperties", "patternProperties"}
)
"""The keywords that make up a type. The others are its rules."""

NAME_ONLY: Node = {"x-described-elsewhere": True}
"""Stands for a property that is written without its type."""

_NAME = re.compile(r"[^\W\d]\w*")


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
