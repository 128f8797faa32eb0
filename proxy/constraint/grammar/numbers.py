"""A schema's constraints on a number, as rules for llguidance."""

import json
from collections.abc import Callable
from decimal import Decimal

from proxy.constraint.grammar.lark import LarkBuilder, compiles
from proxy.core.schema import Node

NUMBER_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_WHOLE = r"-?(0|[1-9][0-9]{0,79})"
NUMBERS = {
    "integer": rf"/{_WHOLE}(\.0{{1,4}})?/",
    "number": rf"/{_WHOLE}(\.[0-9]{{1,80}})?([eE](\+?[0-9]{{1,2}}|-[0-9]{{1,3}}))?/",
}
"""Terminals for a number without bounds. The digits are counted, so that a number must end."""
_MAX_REMAINDERS = 20_000
"""llguidance visits each remainder of a `multipleOf`, and this many take a tenth of a second."""
_SIZE_OF_REMAINDER = 3
"""One remainder takes as long to compile as this many characters of a grammar."""


class NumberRules:
    """Owns what one schema may still spend on `multipleOf`. It lives on its builder's thread.

    A rule that is in `_written` has been paid for, so using it again is free.
    """

    def __init__(self, lark: LarkBuilder) -> None:
        self._lark = lark
        self._remainders_left = _MAX_REMAINDERS
        self._written: set[str] = set()

    def bounded(self, kind: str, option: Node, relax: Callable[[str], None]) -> str | None:
        """A rule for the bounds that can be enforced, or None if there are none."""
        bounds = {keyword: option[keyword] for keyword in NUMBER_BOUNDS if keyword in option}
        if _body(kind, bounds) not in self._written and _remainders(bounds) > self._remainders_left:
            relax("multipleOf")
            del bounds["multipleOf"]
        while bounds and not compiles(_body(kind, bounds)):
            # Drop a keyword that fails by itself or, if only their combination does, the last one.
            failing = (k for k, v in bounds.items() if not compiles(_body(kind, {k: v})))
            keyword = next(failing, list(bounds)[-1])
            relax(keyword)
            del bounds[keyword]
        if not bounds:
            return None
        if (body := _body(kind, bounds)) not in self._written:
            self._written.add(body)
            self._remainders_left -= _remainders(bounds)
            self._lark.spend(_remainders(bounds) * _SIZE_OF_REMAINDER)
        return self._lark.rule(body)


def _body(kind: str, bounds: Node) -> str:
    return f"%json {json.dumps({'type': kind} | bounds)}"


def _remainders(bounds: Node) -> int:
    """The step's digits without the decimal point: 25 for 0.25, and 2500 for 2500."""
    step = Decimal(str(bounds.get("multipleOf", 0))).normalize()
    return int(step.scaleb(max(-int(step.as_tuple().exponent), 0)))
