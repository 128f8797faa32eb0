"""A tool's schema, rewritten so that the model sees all of it. Only the prompt gets the result.

What the template prints stays a keyword, in the form that the model was trained on. The rest is
written into the nearest description that the template prints. For example, if it prints neither
`items` nor `maxItems`, an array's description gains `Type: string[]. (maxItems: 3)`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from proxy.core.schema import Node
from proxy.core.schema.normalize import SUBSCHEMA_MAPS, SUBSCHEMAS
from proxy.core.schema.outline import (
    NAME_ONLY,
    SHAPE,
    Outline,
    described,
    property_name,
    rules,
    shape,
    union,
    without,
)
from proxy.core.tools import Tool
from proxy.prompt.template.schema_probing import Place, SchemaSupport, padded

_Note = tuple[str, str]
"""A path such as `legs[].port`, and what the template cannot print of the node there."""

_NEVER_KEYWORDS = SHAPE.union(SUBSCHEMAS, SUBSCHEMA_MAPS, ["description"])


def forms(tool: Tool, support: SchemaSupport) -> Iterator[Tool]:
    """Forms of the tool, from the most faithful to the one that needs the least from the template.

    The first is the tool as declared, if the template prints all of it. The next keeps the keywords
    that are printed, and has notes for the rest. The last has flat parameters, and gives the whole
    schema in the tool's description.
    """
    if as_declared := support.prints_whole or not tool.parameters:
        yield tool
    outline = Outline(tool.parameters)
    root, rest = _split_root(outline.root)
    if support.prints_parameters and not as_declared and not rest:
        # The template passed the probes but does not print plain JSON, so it may follow references
        # only to some depth. This tool's own prompt has to show that nothing is lost.
        if support.prints_texts(tool, outline.texts()):
            yield tool
    own = outline.root.get("description", "")
    head = [tool.description, "" if own in tool.description else own]
    types = [f"type {name} = {described(node)};" for name, node in outline.named.items()]

    def form(properties: Node, required: list[str], *notes: str) -> Tool:
        parameters = {"type": "object", "properties": properties, "required": required}
        description = _sentences(*head, *notes, *types)
        return replace(tool, description=description, parameters=parameters)

    rest_note = f"The arguments must fit: {described(rest)}." if rest else ""
    if fields := _Rewriter(outline, support).fields(root, None, ""):
        properties, required, notes = fields
        yield form(properties, required, *(f"{path}: {text}" for path, text in notes), rest_note)
    flat = _flat_properties(root, outline)
    yield form(flat, root["required"], f"Parameters: {shape(root)}.", rest_note)


def _flat_properties(root: Node, outline: Outline) -> Node:
    """Each parameter with nothing but its type, if it has a single one."""
    flat = {}
    for name, node in root["properties"].items():
        kinds = outline.types(node)
        flat[name] = padded({"type": kinds[0]} if len(kinds) == 1 else {})
    return flat


class _Rewriter:
    """Divides each node of one outline into the keywords that the template prints, and notes.

    It changes no state of its own, and lives for one tool, on the thread that builds the prompt.
    """

    def __init__(self, outline: Outline, support: SchemaSupport) -> None:
        self._outline = outline
        self._support = support

    def fields(
        self, node: Node, place: Place | None, path: str
    ) -> tuple[Node, list[str], list[_Note]] | None:
        """The properties, the required names and the notes of an object. The root's `place` is None.

        Returns None if the template would not print every property's name.
        """
        inner: Place = () if place is None else (*place, "field")
        spellings = {name: self._support.spelling(inner, name) for name in node["properties"]}
        names = {name: spelling for name, spelling in spellings.items() if spelling is not None}
        if len(names) < len(spellings):
            return None
        properties, notes = {}, []
        for name, part in node["properties"].items():
            inner_path = f"{path}.{property_name(name)}".removeprefix(".")
            properties[names[name]], more = self._node(part, inner, inner_path)
            notes += more
        return properties, [names.get(name, name) for name in node.get("required", ())], notes

    def _node(self, node: Node, place: Place, path: str) -> tuple[Node, list[_Note]]:
        """The node to give to the template, and the notes that a description further up has to take."""
        shown, type_is_clear = self._type(node, place)
        notes: list[_Note] = []
        if type_is_clear:
            notes = self._add_parts(node, shown, place, path)
        for keyword, value in node.items():
            if keyword not in _NEVER_KEYWORDS and self._prints(place, shown, keyword, value):
                shown[keyword] = value
        if "nullable" in node:
            self._add_null(shown, place)
        texts = [node.get("description", ""), _unprinted(node, shown, type_is_clear)]
        if not self._prints(place, shown, "description", "text"):
            text = _sentences(*texts)
            return self._support.completed(shown), [(path, text), *notes] if text else notes
        if description := _sentences(*texts, *(f"{inner}: {text}" for inner, text in notes)):
            shown["description"] = description
        return self._support.completed(shown), []

    def _type(self, node: Node, place: Place) -> tuple[Node, bool]:
        """The keyword `type` to give to the template, and whether the model will see the right type."""
        kinds = self._outline.types(node)
        if len(kinds) == 1:
            return {"type": kinds[0]}, self._support.prints_type(place, kinds[0])
        if kinds and self._prints_type_list(place, kinds):
            return {"type": kinds}, True
        return {"type": "any"} if self._support.prints_type(place, "any") else {}, not kinds

    def _add_parts(self, node: Node, shown: Node, place: Place, path: str) -> list[_Note]:
        """Adds the enum, the items or the properties to `shown`, if they are printed."""
        kind = shown.get("type")
        if "enum" in node:
            is_scalar = kind in ("string", "integer", "number", "boolean")
            if is_scalar and node["enum"] and self._prints(place, shown, "enum", node["enum"]):
                shown["enum"] = node["enum"]
        elif kind == "array" and "items" in node and "prefixItems" not in node:
            if self._support.prints_type((*place, "item"), "string"):
                shown["items"], notes = self._node(node["items"], (*place, "item"), f"{path}[]")
                return notes
        elif kind == "object" and "properties" in node:
            if fields := self.fields(node, place, path):
                shown["properties"], required, notes = fields
                if required and self._prints(place, shown, "required", required):
                    shown["required"] = required
                return notes
        return []

    def _add_null(self, shown: Node, place: Place) -> None:
        """Allows null in `shown`, by `nullable` or a list of types, if either is printed."""
        kind = shown.get("type")
        if self._prints(place, shown, "nullable", True):
            shown["nullable"] = True
        elif shown.keys() <= {"type"} and kind not in (None, "any"):
            kinds = [*kind, "null"] if isinstance(kind, list) else [kind, "null"]
            if self._prints_type_list(place, kinds):
                shown["type"] = kinds

    def _prints_type_list(self, place: Place, kinds: list[str]) -> bool:
        # As an item's type, a list would print as `string | null[]`, which means something else.
        return place[-1:] != ("item",) and self._support.prints_type(place, kinds)

    def _prints(self, place: Place, shown: Node, keyword: str, value: object) -> bool:
        return self._support.prints_keyword(place, shown, keyword, value)


def _unprinted(node: Node, shown: Node, type_is_clear: bool) -> str:
    """In words, what `node` says and `shown` does not."""
    rest = without(node, "description", *(shown.keys() - {"type"}))
    if isinstance(shown.get("type"), list) and "null" in shown["type"]:
        rest = without(rest, "nullable")
    text = ""
    if not type_is_clear or rest.keys() & SHAPE - {"type", "nullable"}:
        label = "It must also fit" if shown.keys() & {"properties", "items", "enum"} else "Type"
        text = f"{label}: {shape(rest | {'nullable': True} if 'nullable' in node else rest)}."
    elif "nullable" in rest:
        text = "May be null."
    return " ".join(filter(None, (text, rules(rest))))


def _split_root(root: Node) -> tuple[Node, Node]:
    """The root as a plain object, and whatever else it requires of the arguments.

    The properties of a union's branches become parameters too, since a template lists only the
    root's own properties.
    """
    options = root.get("anyOf", [])
    variants: dict[str, list[Node]] = {}
    for option in options:
        for name, node in option.get("properties", {}).items():
            variants.setdefault(name, []).append(node)
    hoisted = {name: union(nodes) for name, nodes in variants.items()}
    hoisted = without(hoisted, *root.get("properties", ()))
    counts = Counter(name for option in options for name in option.get("required", ()))
    always = [name for name, count in counts.items() if count == len(options)]
    plain = {
        "type": ["object"],
        "properties": root.get("properties", {}) | hoisted,
        "required": list(dict.fromkeys([*root.get("required", ()), *always])),
    }
    rest = without(root, "type", "nullable", "description", "properties", "required")
    if options:
        rest["anyOf"] = [_without_known_types(option, hoisted) for option in options]
    return plain, rest | {"type": ["object"]} if rest else {}


def _without_known_types(option: Node, parameters: Node) -> Node:
    """A branch of the root, without the types that the list of parameters already gives."""
    properties = {
        name: NAME_ONLY if parameters.get(name) == node else node
        for name, node in option.get("properties", {}).items()
    }
    return option | {"properties": properties} if properties else option


def _sentences(*texts: str) -> str:
    """The texts on one line, with a full stop between two where the first ends in mid-sentence."""
    parts = [text for text in texts if text.strip()]
    ended = (text.rstrip() + ("." if text.rstrip()[-1].isalnum() else "") for text in parts[:-1])
    return " ".join([*ended, *parts[-1:]])
