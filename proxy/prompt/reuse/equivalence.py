"""Whether the arguments that a client sends back still mean what the model wrote."""

from typing import Any

from proxy.core.schema import ANY, Schema
from proxy.core.schema.normalize import annotated

_R_DECIMALS = 4
"""R's jsonlite rounds numbers to this many decimals."""


def same_arguments(ours: dict[str, Any], sent: dict[str, Any], parameters: dict[str, Any]) -> bool:
    """True if the two differ only in how they are serialised, or in defaults that one spells out.

    `parameters` is the tool's schema. It is read only if the two differ, as they seldom do.
    """
    if (ours == sent and _same(ours, sent, ANY)) or _same_through_r(ours, sent):
        return True
    root = annotated(parameters)[0]
    return _same(ours, sent, Schema(root, root.get("$defs", {})))


def _same(ours: Any, sent: Any, schema: Schema) -> bool:
    if isinstance(ours, dict) and isinstance(sent, dict):
        return all(
            _same(ours[key], sent[key], schema.member(key))
            if key in ours and key in sent
            else _is_default(ours.get(key, sent.get(key)), schema.member(key))
            for key in ours.keys() | sent.keys()
        )
    if isinstance(ours, list) and isinstance(sent, list):
        return len(ours) == len(sent) and all(
            _same(item, sent[index], schema.item(index)) for index, item in enumerate(ours)
        )
    return _equal(ours, sent)


def _is_default(value: Any, schema: Schema) -> bool:
    """Whether to give `value` is the same as to leave its key out. Without a default, null is."""
    nodes = (node for node in (schema.node, *schema.options) if isinstance(node, dict))
    default = next((node["default"] for node in nodes if "default" in node), None)
    return _same(default, value, ANY)


def _same_through_r(ours: Any, sent: Any) -> bool:
    """R has no scalars, so a client such as ellmer sends `{"n": 2}` back as `{"n": [2]}`.

    It also rounds numbers, and does not tell null, `{}` and `[]` apart.
    """
    if ours in (None, {}, []):
        return sent in (None, {}, [])
    if isinstance(ours, dict):
        return (
            isinstance(sent, dict)
            and ours.keys() == sent.keys()
            and all(_same_through_r(ours[key], sent[key]) for key in ours)
        )
    if not isinstance(sent, list):
        return False
    if isinstance(ours, list):
        return len(ours) == len(sent) and all(map(_same_through_r, ours, sent))

    spellings = (ours, round(ours, _R_DECIMALS)) if isinstance(ours, float) else (ours,)
    return len(sent) == 1 and any(_equal(each, sent[0]) for each in spellings)


def _equal(left: Any, right: Any) -> bool:
    """7 equals 7.0, but unlike in Python, 1 does not equal true."""
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)
