"""A tool's schema, rewritten so that the model sees all of it. Only the prompt gets the result.

Many templates do not print a schema as JSON. They turn it into a notation of their own, and silently
omit what that notation lacks. To learn whether one prints `enum`, for example, we render a tool with
and without an enum, and look for the enum's value in the output.

What the template prints stays a keyword, in the form that the model was trained on. The rest is
written into the nearest description that the template prints. For example, if it prints neither
`items` nor `maxItems`, an array's description gains `Type: string[]. (maxItems: 3)`.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any, Literal

from proxy.core.errors import RequestError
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
from proxy.prompt.render.renderer import Renderer
from proxy.prompt.template.probes import TOOLS, render_probe
from proxy.prompt.template.sandbox import TemplateLimitError

_Note = tuple[str, str]
"""A path such as `legs[].port`, and what the template cannot print of the node there."""

_NEVER_KEYWORDS = SHAPE.union(SUBSCHEMAS, SUBSCHEMA_MAPS, ["description"])

_Place = tuple[Literal["field", "item"], ...]
"""The steps from a parameter down to a node of its schema.

A parameter's own place is `()`, and that of `port` in `legs[].port` is `("item", "field")`.
"""

_MAX_STEPS = 5
"""Anything deeper counts as not printed, which bounds the number of probes."""
_FIELD = "probe_field_with_a_name_so_long_that_a_template_may_give_up_on_its_type"
_TEXT = {"type": "string", "description": "probe-text"}
_KEYWORDS = ("type", "description", "properties", "required", "nullable", "items", "enum")


def _object(**properties: Node) -> Node:
    return {"type": "object", "properties": properties, "required": []}


def _word(number: int) -> Node:
    return {"type": "string", "description": f"probe-word-{number}"}


_PARAMETERS: tuple[Node, ...] = (
    _object(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": _object(b=_word(1))}},
    _object(
        a={"anyOf": [_object(b=_word(1)), {"type": "null"}]},
        c={"oneOf": [_object(d={"const": "probe-word-2"}), _object(e=_word(3))]},
        f={"type": "array", "items": _object(g=_word(4))},
        h={"type": "object", "additionalProperties": _object(i=_word(5))},
        j={"type": "integer", "enum": [70071], "maximum": 70072},
        **{name: _word(10 + index) for index, name in enumerate(_KEYWORDS)},
    ),
    _object(a={"allOf": [_object(b=_word(1))]}, c={"type": "array", "prefixItems": [_word(2)]}),
)
"""A template that prints every word and number of these is given parameters as they are."""
_ROOT_UNION = _object(a=_word(1)) | {"anyOf": [_object(b=_word(2)), _object(c=_word(3))]}
_WORDS = re.compile(r"probe-word-\d+|7007\d")


class UnlistedName(str):
    """A property's name that a template does not find in its own list of keywords to skip.

    Some templates skip a property that is called `type` or `description`, because they take it for
    a keyword. This string prints like any other, but equals only another of its kind, so the
    template's comparison fails and the property is printed.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnlistedName) and str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class _SchemaSupport:
    """What is known of how one template prints schemas.

    Two flags are probed at load. `prints_parameters` says that it prints everything inside the
    parameters, and `prints_whole` that it also prints a union at the root. For other templates the
    answer depends on the keyword, the type and the place, so each such probe is rendered when it is
    first needed, and cached.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        source = renderer.template.source
        self._quoted_words = frozenset(re.findall(r"""(?<=['"])[\w$]+(?=['"])""", source))
        self._cached_prompt = cache(self._render_at)
        self.prints_parameters = all(map(self._prints_all_of, _PARAMETERS))
        self.prints_whole = self.prints_parameters and self._prints_all_of(_ROOT_UNION)
        self._needs_padding = not self._prompt_with(_object(a=_object(b={"type": "string"})))

    def completed(self, node: Node) -> Node:
        """`node` with the empty keywords that this template cannot do without."""
        if node.get("type") == "object":
            # Some templates take the keywords of an object without `properties` for its fields.
            node = node | {"properties": node.get("properties", {})}
        return _padded(node) if self._needs_padding else node

    def prints_texts(self, tool: Tool, texts: Iterable[str]) -> bool:
        """Whether every word of `texts` is in the prompt for this tool itself, and not for a probe."""
        printed = set(re.findall(r"\w+", render_probe(self._renderer, tools=(tool,))))
        return printed.issuperset(re.findall(r"\w+", " ".join(texts)))

    def prints_type(self, place: _Place, kind: str | list[str]) -> bool:
        """Whether the template prints this type, or this list of types, at `place`."""
        if isinstance(kind, list):
            others = [name for name in kind if name in ("null", "object")] or ["boolean"]
            pairs = ((name[:4], {"type": ["string", name]}) for name in others)
            return all(
                self._changes_prompt(place, {"type": "string"}, pair, word) for word, pair in pairs
            )
        if kind == "number":
            as_number = self._prompt_at(place, {"type": kind})
            if as_number == self._prompt_at(place, {"type": "integer"}):
                # Both types print alike, which is right only if they print as "number".
                return self._changes_prompt(place, {}, {"type": kind}, kind)
        return self._changes_prompt(place, {}, {"type": kind})

    def prints_keyword(self, place: _Place, node: Node, keyword: str, value: Any) -> bool:
        """Whether a value like `value` is printed, beside the type and the enum that `node` has."""
        base = {key: node[key] for key in ("type",) if isinstance(node.get(key), str)}
        if "enum" in node:
            base["enum"] = [_sample(node["enum"][0], 1)]
        if keyword == "required":
            base["properties"] = {_FIELD: _TEXT}
            return self._changes_prompt(place, base, {keyword: [_FIELD]})
        sample = _sample(value, 2)
        return self._changes_prompt(
            place, base, {keyword: sample}, *_WORDS.findall(json.dumps(sample))
        )

    def spelling(self, place: _Place, name: str) -> str | None:
        """How to pass the name of the property at `place` so that it is printed. None if it is not."""
        if name not in self._quoted_words:
            return name if _FIELD in self._prompt_at(place, _TEXT) else None
        others = self._prompt_at(place, _TEXT).replace(_FIELD, "").count(name)
        for unlisted in (False, True):
            if self._prompt_at(place, _TEXT, name, unlisted).count(name) > others:
                return UnlistedName(name) if unlisted else name
        return None

    def _changes_prompt(self, place: _Place, base: Node, more: Node, *words: str) -> bool:
        """Whether adding the keywords `more` to `base` changes the prompt, and adds each of `words`."""
        before, after = (self._prompt_at(place, node) for node in (base, base | more))
        if not before or not after or before == after:
            return False
        return all(after.lower().count(word) > before.lower().count(word) for word in words)

    def _prompt_at(
        self, place: _Place, node: Node, name: str = _FIELD, unlisted: bool = False
    ) -> str:
        """The prompt with `node` at `place`, where the innermost property is called `name`."""
        too_deep = len(place) > _MAX_STEPS
        return "" if too_deep else self._cached_prompt(place, json.dumps(node), name, unlisted)

    def _render_at(self, place: _Place, node_json: str, name: str, unlisted: bool) -> str:
        node, name = json.loads(node_json), UnlistedName(name) if unlisted else name
        for step in reversed(("field", *place)):
            node = self.completed(node)
            if step == "item":
                node = {"type": "array", "items": node}
            else:
                node, name = _object() | {"properties": {name: node}}, "probe_outer"
        return self._prompt_with(node)

    def _prints_all_of(self, parameters: Node) -> bool:
        printed = set(_WORDS.findall(self._prompt_with(parameters)))
        return printed.issuperset(_WORDS.findall(json.dumps(parameters)))

    def _prompt_with(self, parameters: Node) -> str:
        return render_probe(self._renderer, tools=(replace(TOOLS[0], parameters=parameters),))


def _padded(node: Node) -> Node:
    """`node` with every empty keyword that the strictest templates need."""
    kind = node.get("type")
    empty: Node = {"description": ""}
    if kind == "object":
        empty |= {"properties": {}, "additionalProperties": {}}
    elif kind == "array":
        empty["items"] = {}
    return node | {key: value for key, value in empty.items() if key not in node}


def _sample(value: Any, digit: int) -> Any:
    """A stand-in for `value` that is easy to find in a prompt. Using few of them keeps probes few.

    It has the same type, since templates tell types apart. Zero and empty values stay as they are,
    since templates often skip those.
    """
    if isinstance(value, bool) or not value:
        return value
    if isinstance(value, list):
        return [_sample("text" if isinstance(value[0], list) else value[0] or 1, digit)]
    if isinstance(value, dict):
        return {"a": f"probe-word-{digit}"}
    return f"probe-word-{digit}" if isinstance(value, str) else 70070 + digit


class ToolRewriter:
    """Gives each tool as declared, or rewritten if the template fails on it or omits a part of it.

    A client sends the same tools with every request, so `_last` pairs the `repr` of the last tools
    with their rewritten forms. It is replaced as a whole, so that the two always belong together.
    """

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._support = _SchemaSupport(renderer)
        self._last: tuple[str, tuple[Tool, ...]] = ("", ())

    def rewrite(self, tools: tuple[Tool, ...]) -> tuple[Tool, ...]:
        """The best forms of all tools are checked in one rendering, and only then each alone."""
        if not tools:
            return ()
        key, (known, shown) = repr(tools), self._last
        if key != known:
            try:
                shown = tuple(next(_forms(tool, self._support)) for tool in tools)
                if not self._prints_parameter_names(shown):
                    shown = tuple(map(self._rewrite_alone, tools))
            except TemplateLimitError as error:
                raise RequestError(str(error), "tools") from None
            self._last = (key, shown)
        return shown

    def _rewrite_alone(self, tool: Tool) -> Tool:
        """The first form whose parameter names the template prints, or else the last form."""
        for form in _forms(tool, self._support):
            if self._prints_parameter_names((form,)):
                break
        return form

    def _prints_parameter_names(self, tools: tuple[Tool, ...]) -> bool:
        prompt = render_probe(self._renderer, tools=tools, ignore_limits=True)
        words = set(re.findall(r"\w+", prompt))
        keys = (str(key) for tool in tools for key in tool.schema.keys)
        return bool(words) and all(
            key in words for key in keys if key.isidentifier() and key.isascii()
        )


def _forms(tool: Tool, support: _SchemaSupport) -> Iterator[Tool]:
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
    if fields := _NodeRewriter(outline, support).fields(root, None, ""):
        properties, required, notes = fields
        yield form(properties, required, *(f"{path}: {text}" for path, text in notes), rest_note)
    flat = _flat_properties(root, outline)
    yield form(flat, root["required"], f"Parameters: {shape(root)}.", rest_note)


def _flat_properties(root: Node, outline: Outline) -> Node:
    """Each parameter with nothing but its type, if it has a single one."""
    flat = {}
    for name, node in root["properties"].items():
        kinds = outline.types(node)
        flat[name] = _padded({"type": kinds[0]} if len(kinds) == 1 else {})
    return flat


class _NodeRewriter:
    """Divides each node of one outline into the keywords that the template prints, and notes."""

    def __init__(self, outline: Outline, support: _SchemaSupport) -> None:
        self._outline = outline
        self._support = support
        self._prints = support.prints_keyword

    def fields(
        self, node: Node, place: _Place | None, path: str
    ) -> tuple[Node, list[str], list[_Note]] | None:
        """The properties, the required names and the notes of an object. The root's `place` is None.

        Returns None if the template would not print every property's name.
        """
        inner: _Place = () if place is None else (*place, "field")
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

    def _node(self, node: Node, place: _Place, path: str) -> tuple[Node, list[_Note]]:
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

    def _type(self, node: Node, place: _Place) -> tuple[Node, bool]:
        """The keyword `type` to give to the template, and whether the model will see the right type."""
        kinds = self._outline.types(node)
        if len(kinds) == 1:
            return {"type": kinds[0]}, self._support.prints_type(place, kinds[0])
        if kinds and self._prints_type_list(place, kinds):
            return {"type": kinds}, True
        return {"type": "any"} if self._support.prints_type(place, "any") else {}, not kinds

    def _add_parts(self, node: Node, shown: Node, place: _Place, path: str) -> list[_Note]:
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

    def _add_null(self, shown: Node, place: _Place) -> None:
        """Allows null in `shown`, by `nullable` or a list of types, if either is printed."""
        kind = shown.get("type")
        if self._prints(place, shown, "nullable", True):
            shown["nullable"] = True
        elif shown.keys() <= {"type"} and kind not in (None, "any"):
            kinds = [*kind, "null"] if isinstance(kind, list) else [kind, "null"]
            if self._prints_type_list(place, kinds):
                shown["type"] = kinds

    def _prints_type_list(self, place: _Place, kinds: list[str]) -> bool:
        # As an item's type, a list would print as `string | null[]`, which means something else.
        return place[-1:] != ("item",) and self._support.prints_type(place, kinds)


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
