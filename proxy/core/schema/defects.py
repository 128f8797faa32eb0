"""The places in a schema for which no value can be promised to be valid."""

import json
import math
from collections.abc import Iterator
from typing import Any

from proxy.core.schema import TYPES, Node, Schema
from proxy.core.schema.normalize import UNCHECKED

_MAX_PLACES = 2000
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_FORBIDDING: tuple[Any, ...] = (False, {"not": {}}, {"not": True})


def defects(schema: Schema) -> list[str]:
    """The keywords that cannot be validated, and the properties that nothing can fit."""
    places = _places(schema)
    paths = {k: path for path, at in places for o in at.options for k in o.get(UNCHECKED, ())}
    unchecked = dict.fromkeys(_unchecked([schema.node, schema.definitions]))
    found = [
        f"the keyword {keyword!r} at {paths.get(keyword, '$')} cannot be validated"
        for keyword in unchecked
    ]
    return found + [
        f"no value can fit the schema at {path}"
        for path, place in places
        if not is_satisfiable(place)
    ]


def is_satisfiable(schema: Schema) -> bool:
    """False where the keywords at this one place plainly contradict each other."""
    return any(
        any(not schema.at(option).violations(value) for value in option["enum"])
        if "enum" in option
        else any(has_room(kind, option) for kind in option.get("type", TYPES))
        for option in schema.options
    )


def has_room(kind: str, option: Node) -> bool:
    """Whether the bounds of an alternative leave any value of the type `kind`."""
    if counted := _COUNTED.get(kind):
        return bool(option.get(f"min{counted}", 0) <= option.get(f"max{counted}", math.inf))
    if kind not in ("integer", "number"):
        return True
    low, above = (option.get(key, -math.inf) for key in ("minimum", "exclusiveMinimum"))
    high, below = (option.get(key, math.inf) for key in ("maximum", "exclusiveMaximum"))
    if kind == "integer" and max(low, above) > -math.inf:
        low = math.ceil(low) if low > above else math.floor(above) + 1
    return bool(low <= high and max(low, above) < below and above < high)


def _places(schema: Schema) -> list[tuple[str, Schema]]:
    """The root, and the properties and items under it, without those forbidden on purpose."""
    places, seen = [("$", schema)], set()
    for path, place in places:  # the list grows meanwhile
        objects = place.of_type("object")
        required = [k for o in objects[:1] for k in o.get("required", ())]
        required = [k for k in required if all(k in o.get("required", ()) for o in objects)]
        inner = [(f"{path}.{k}", place.member(k), k in required) for k in (*required, *place.keys)]
        for step, part, needed in (*inner, (f"{path}[]", place.later_item, False)):
            identity = json.dumps(part.node)
            if (needed or part.node not in _FORBIDDING) and identity not in seen:
                seen.add(identity)
                places += [(step, part)] if len(places) < _MAX_PLACES else []
    return places


def _unchecked(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        yield from map(str, listed) if isinstance(listed := node.get(UNCHECKED), list) else ()
        node = list(node.values())
    for part in node if isinstance(node, list) else ():
        yield from _unchecked(part)
