"""What stops us from promising a valid value: rules that cannot be checked, or cannot be met."""

import json
import math
from functools import lru_cache
from typing import Any

from proxy.core.schema import TYPES, Node, Schema
from proxy.core.schema.normalize import UNCHECKED, objects_in

_MAX_PLACES = 2000
"""How many places of one schema are examined, which bounds the work on a huge one."""
_SIZE_KEYWORDS = {"string": "Length", "array": "Items", "object": "Properties"}
"""For each type that has a size, what follows `min` and `max` in the keywords that bound it."""
_FORBIDDING: tuple[Any, ...] = (False, {"not": {}}, {"not": True})
"""The ways to forbid a property on purpose. That is a defect only if it is also required."""


def defects(schema: Schema) -> list[str]:
    """The keywords that cannot be validated, and the properties that nothing can fit."""
    places = _places(schema)
    paths = {k: path for path, at in places for o in at.options for k in o.get(UNCHECKED, ())}
    lists = (node.get(UNCHECKED) for node in objects_in([schema.node, schema.definitions]))
    unchecked = dict.fromkeys(str(k) for each in lists if isinstance(each, list) for k in each)
    found = [
        f"the keyword {keyword!r} at {paths.get(keyword, '$')} cannot be validated"
        for keyword in unchecked
    ]
    return found + [
        f"no value can fit the schema at {path}"
        for path, place in places
        if not is_satisfiable(place)
    ]


@lru_cache(maxsize=1024)
def cached_defects(schema: str) -> list[str]:
    """The `defects` of a schema's JSON, cached since clients send the same schemas every turn."""
    return defects(Schema(json.loads(schema)))


def is_satisfiable(schema: Schema) -> bool:
    """Whether the keywords at this one place are free of plain contradictions."""
    return any(
        any(not schema.at(option).violations(value) for value in option["enum"])
        if "enum" in option
        else any(has_room(kind, option) for kind in option.get("type", TYPES))
        for option in schema.options
    )


def has_room(kind: str, option: Node) -> bool:
    """Whether the bounds of an alternative leave any value of the type `kind`."""
    if suffix := _SIZE_KEYWORDS.get(kind):
        return bool(option.get(f"min{suffix}", 0) <= option.get(f"max{suffix}", math.inf))
    if kind not in ("integer", "number"):
        return True
    low, above = (option.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
    high, below = (option.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
    if kind == "integer" and max(low, above) > -math.inf:
        # The least integer that both lower bounds allow.
        low = math.ceil(low) if low > above else math.floor(above) + 1
    return bool(low <= high and max(low, above) < below and above < high)


def _places(schema: Schema) -> list[tuple[str, Schema]]:
    """The root, and the properties and items under it, without those forbidden on purpose."""
    places, seen = [("$", schema)], set()
    for path, place in places:  # the list grows meanwhile
        required = place.always_required
        inner = [(f"{path}.{k}", place.member(k), k in required) for k in (*required, *place.keys)]
        inner.append((f"{path}[]", place.later_item, False))
        for inner_path, part, is_required in inner:
            identity = json.dumps(part.node)
            if (is_required or part.node not in _FORBIDDING) and identity not in seen:
                seen.add(identity)
                if len(places) < _MAX_PLACES:
                    places.append((inner_path, part))
    return places
