"""Finding which parts of a tool's schema a template prints: render small tools, and compare."""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from proxy.core.schema import Node
from proxy.core.tools import Tool

Place = tuple[Literal["field", "item"], ...]
"""The steps from a parameter down to a node. A parameter's own place is empty."""

_MAX_STEPS = 5
"""Nothing deeper counts as printed, so there are only so many probes."""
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

    It prints as any string does, and equals only another of its kind.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UnlistedName) and str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


class SchemaSupport:
    """Owns what is known of how one template prints schemas.

    Whether it prints them whole is probed at load. For a template that does not, the answer depends
    on the keyword, the type and the place, so each such probe is rendered when first needed, once.
    """

    def __init__(self, source: str, render: Callable[[Tool], str | None]) -> None:
        """`render` gives the prompt for one tool, or None if the template fails on it."""
        self._render = render
        self._quoted = frozenset(re.findall(r"""(?<=['"])[\w$]+(?=['"])""", source))
        self._text = cache(self._rendered)
        self.prints_parameters = all(map(self._prints_all_of, _PARAMETERS))
        self.prints_whole = self.prints_parameters and self._prints_all_of(_ROOT_UNION)
        self._needs_padding = self._with(_object(a=_object(b={"type": "string"}))) is None

    def completed(self, node: Node) -> Node:
        """`node` with the empty keywords that this template cannot do without."""
        if node.get("type") == "object":
            # Some templates take the keywords of an object without `properties` for its fields.
            node = node | {"properties": node.get("properties", {})}
        return padded(node) if self._needs_padding else node

    def prints_texts(self, tool: Tool, texts: Iterable[str]) -> bool:
        """Whether every word of `texts` is in the prompt for this very tool."""
        printed = set(re.findall(r"\w+", self._render(tool) or ""))
        return printed.issuperset(re.findall(r"\w+", " ".join(texts)))

    def prints_type(self, place: Place, kind: str | list[str]) -> bool:
        if isinstance(kind, list):
            others = [name for name in kind if name in ("null", "object")] or ["boolean"]
            pairs = ((name[:4], {"type": ["string", name]}) for name in others)
            return all(self._adds(place, {"type": "string"}, pair, word) for word, pair in pairs)
        if kind == "number" and self._at(place, {"type": kind}) == self._at(
            place, {"type": "integer"}
        ):
            return self._adds(place, {}, {"type": kind}, kind)  # else it prints as a whole number
        return self._adds(place, {}, {"type": kind})

    def prints_keyword(self, place: Place, node: Node, keyword: str, value: Any) -> bool:
        """Whether a value like `value` is printed, beside the type and the enum that `node` has."""
        base = {key: node[key] for key in ("type",) if isinstance(node.get(key), str)}
        if "enum" in node:
            base["enum"] = [_sample(node["enum"][0], 1)]
        if keyword == "required":
            base["properties"] = {_FIELD: _TEXT}
            return self._adds(place, base, {keyword: [_FIELD]})
        sample = _sample(value, 2)
        return self._adds(place, base, {keyword: sample}, *_WORDS.findall(json.dumps(sample)))

    def spelling(self, place: Place, name: str) -> str | None:
        """How to pass the name of the property at `place` so that it is printed. None if it is not."""
        if name not in self._quoted:
            return name if _FIELD in (self._at(place, _TEXT) or "") else None
        others = (self._at(place, _TEXT) or "").replace(_FIELD, "").count(name)
        for unlisted in (False, True):
            if (self._at(place, _TEXT, name, unlisted) or "").count(name) > others:
                return UnlistedName(name) if unlisted else name
        return None

    def _adds(self, place: Place, base: Node, more: Node, *words: str) -> bool:
        before, after = (self._at(place, node) for node in (base, base | more))
        if before is None or after is None or before == after:
            return False
        return all(after.lower().count(word) > before.lower().count(word) for word in words)

    def _at(
        self, place: Place, node: Node, name: str = _FIELD, unlisted: bool = False
    ) -> str | None:
        """The prompt with `node` at `place`, where the innermost property is called `name`."""
        too_deep = len(place) > _MAX_STEPS
        return None if too_deep else self._text(place, json.dumps(node), name, unlisted)

    def _rendered(self, place: Place, node_json: str, name: str, unlisted: bool) -> str | None:
        node, name = json.loads(node_json), UnlistedName(name) if unlisted else name
        for step in reversed(("field", *place)):
            node = self.completed(node)
            if step == "item":
                node = {"type": "array", "items": node}
            else:
                node, name = _object() | {"properties": {name: node}}, "probe_outer"
        return self._with(node)

    def _prints_all_of(self, parameters: Node) -> bool:
        printed = set(_WORDS.findall(self._with(parameters) or ""))
        return printed.issuperset(_WORDS.findall(json.dumps(parameters)))

    def _with(self, parameters: Node) -> str | None:
        return self._render(Tool("probe_tool", "probe-description", parameters))


def padded(node: Node) -> Node:
    """`node` as the strictest template takes it."""
    kind = node.get("type")
    empty: Node = {"description": ""}
    if kind == "object":
        empty |= {"properties": {}, "additionalProperties": {}}
    elif kind == "array":
        empty["items"] = {}
    return node | {key: value for key, value in empty.items() if key not in node}


def _sample(value: Any, digit: int) -> Any:
    """One of a few values that stand for all. Templates tell types apart, and often skip zero."""
    if isinstance(value, bool) or not value:
        return value
    if isinstance(value, list):
        return [_sample("text" if isinstance(value[0], list) else value[0] or 1, digit)]
    if isinstance(value, dict):
        return {"a": f"probe-word-{digit}"}
    return f"probe-word-{digit}" if isinstance(value, str) else 70070 + digit
