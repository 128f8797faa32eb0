"""Finding which parts of a tool's schema a template prints: render small tools, and compare.

Many templates do not print a schema as JSON. They turn it into a notation of their own, and
silently omit what that notation lacks. To learn whether one prints `enum`, for example, we render a
tool with and without an enum, and look for the enum's value in the output.
"""

import json
import re
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, Literal

from proxy.core.schema import Node
from proxy.core.tools import Tool

Place = tuple[Literal["field", "item"], ...]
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


class SchemaSupport:
    """Owns what is known of how one template prints schemas.

    Two flags are probed at load. `prints_parameters` says that it prints everything inside the
    parameters, and `prints_whole` that it also prints a union at the root. For other templates the
    answer depends on the keyword, the type and the place, so each such probe is rendered when it is
    first needed, and cached. Worker threads share that cache, which is all that changes.
    """

    def __init__(self, source: str, render: Callable[[Tool], str | None]) -> None:
        """`render` gives the prompt for one tool, or None if the template fails on it."""
        self._render = render
        self._quoted_words = frozenset(re.findall(r"""(?<=['"])[\w$]+(?=['"])""", source))
        self._cached_prompt = cache(self._render_at)
        self.prints_parameters = all(map(self._prints_all_of, _PARAMETERS))
        self.prints_whole = self.prints_parameters and self._prints_all_of(_ROOT_UNION)
        self._needs_padding = self._prompt_with(_object(a=_object(b={"type": "string"}))) is None

    def completed(self, node: Node) -> Node:
        """`node` with the empty keywords that this template cannot do without."""
        if node.get("type") == "object":
            # Some templates take the keywords of an object without `properties` for its fields.
            node = node | {"properties": node.get("properties", {})}
        return padded(node) if self._needs_padding else node

    def prints_texts(self, tool: Tool, texts: Iterable[str]) -> bool:
        """Whether every word of `texts` is in the prompt for this tool itself, and not for a probe."""
        printed = set(re.findall(r"\w+", self._render(tool) or ""))
        return printed.issuperset(re.findall(r"\w+", " ".join(texts)))

    def prints_type(self, place: Place, kind: str | list[str]) -> bool:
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

    def prints_keyword(self, place: Place, node: Node, keyword: str, value: Any) -> bool:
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

    def spelling(self, place: Place, name: str) -> str | None:
        """How to pass the name of the property at `place` so that it is printed. None if it is not."""
        if name not in self._quoted_words:
            return name if _FIELD in (self._prompt_at(place, _TEXT) or "") else None
        others = (self._prompt_at(place, _TEXT) or "").replace(_FIELD, "").count(name)
        for unlisted in (False, True):
            if (self._prompt_at(place, _TEXT, name, unlisted) or "").count(name) > others:
                return UnlistedName(name) if unlisted else name
        return None

    def _changes_prompt(self, place: Place, base: Node, more: Node, *words: str) -> bool:
        """Whether adding the keywords `more` to `base` changes the prompt, and adds each of `words`."""
        before, after = (self._prompt_at(place, node) for node in (base, base | more))
        if before is None or after is None or before == after:
            return False
        return all(after.lower().count(word) > before.lower().count(word) for word in words)

    def _prompt_at(
        self, place: Place, node: Node, name: str = _FIELD, unlisted: bool = False
    ) -> str | None:
        """The prompt with `node` at `place`, where the innermost property is called `name`."""
        too_deep = len(place) > _MAX_STEPS
        return None if too_deep else self._cached_prompt(place, json.dumps(node), name, unlisted)

    def _render_at(self, place: Place, node_json: str, name: str, unlisted: bool) -> str | None:
        node, name = json.loads(node_json), UnlistedName(name) if unlisted else name
        for step in reversed(("field", *place)):
            node = self.completed(node)
            if step == "item":
                node = {"type": "array", "items": node}
            else:
                node, name = _object() | {"properties": {name: node}}, "probe_outer"
        return self._prompt_with(node)

    def _prints_all_of(self, parameters: Node) -> bool:
        printed = set(_WORDS.findall(self._prompt_with(parameters) or ""))
        return printed.issuperset(_WORDS.findall(json.dumps(parameters)))

    def _prompt_with(self, parameters: Node) -> str | None:
        return self._render(Tool("probe_tool", "probe-description", parameters))


def padded(node: Node) -> Node:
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
