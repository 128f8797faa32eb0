"""A schema's constraints on a string, as regular expressions for llguidance."""

import re
from collections.abc import Callable

from proxy.constraint.grammar.lark import LarkBuilder, compiles, lexer_can_match
from proxy.core.schema import MORE_PATTERNS, Node
from proxy.core.schema.string_formats import STRING_FORMATS

_ATOM = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
"""In JSON Schema, `\\d` and `\\w` are ASCII only. A slash or a line break would end the literal."""
_MAX_LENGTH = 1 << 30
"""An upper bound from here on counts as no bound."""
_MAX_COMBINED = 300
"""The highest bound on a length that the lexer can combine with another regular expression."""


def patterns_of(option: Node, relax: Callable[[str], None]) -> list[str]:
    """The enforceable patterns that the string must match, with one for its `format`.

    As in JSON Schema, a pattern may match anywhere in the string unless it has anchors.
    """
    patterns = []
    for pattern in (option.get("pattern"), *option.get(MORE_PATTERNS, ())):
        if isinstance(pattern, str) and compiles(whole_match(pattern)):
            patterns.append(pattern)
        elif isinstance(pattern, str):
            relax("pattern")
    known = STRING_FORMATS.get(str(option.get("format")))
    return [*patterns, f"^{known}$"] if known else patterns


def whole_match(pattern: str) -> str:
    """A terminal for the strings in which `pattern` finds a match.

    A terminal must match the whole string and has no anchors, so `^a|b$` becomes `a.*|.*b`.
    """
    branches: list[list[str]] = [[]]
    depth = 0
    for atom in _ATOM.findall(pattern):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(atom)
    for atoms in branches:
        atoms[:] = atoms[1:] if atoms[:1] == ["^"] else ["(?s:.*)", *atoms]
        atoms[:] = atoms[:-1] if atoms[-1:] == ["$"] else [*atoms, "(?s:.*)"]
    joined = "|".join("".join(atoms) for atoms in branches)
    return "/(?:" + re.sub(r"(?s)\\.|.", lambda f: _ASCII.get(f.group(), f.group()), joined) + ")/"


def length_of(option: Node, low: str = "minLength", high: str = "maxLength") -> str:
    """The repetition that the bounds allow, such as `*` or `{1,20}`."""
    least = int(min(max(option.get(low, 0), 0), _MAX_LENGTH))
    if option.get(high, _MAX_LENGTH) >= _MAX_LENGTH:
        return f"{{{least},}}" if least else "*"
    return f"{{{least},{max(int(option[high]), least)}}}"


def short_bounds(option: Node, relax: Callable[[str], None]) -> dict[str, int]:
    """The bounds on the length that are at most `_MAX_COMBINED`. The others are relaxed."""
    bounds: dict[str, int] = {}
    for keyword in ("minLength", "maxLength"):
        if option.get(keyword, 0) > _MAX_COMBINED:
            relax(keyword)
        elif keyword in option:
            bounds[keyword] = max(int(option[keyword]), 0)
    return bounds


def plain_text(option: Node, relax: Callable[[str], None]) -> str | None:
    """A terminal for the string written without escapes, or None if any text will do."""
    conditions = [whole_match(pattern) for pattern in patterns_of(option, relax)]
    if (length := length_of(short_bounds(option, relax))) != "*":
        # The `CONTROL` before a control token is not part of the string, so it is not counted.
        conditions.append(rf"/(\x7f?[^\x7f]){length}/")
    return f"({' & '.join(conditions)})" if conditions else None


def raw_text(
    option: Node, relax: Callable[[str], None], lark: LarkBuilder, ends: list[str]
) -> str | None:
    """As `plain_text`, for a string that must contain none of the markers that would end it."""
    text = plain_text(option, relax)
    if text is None:
        return None
    if lark.tokenizer:
        terminal = f"({text} & ~{lark.containing(ends)})"
        if lexer_can_match(terminal, lark.tokenizer):
            return terminal
    relax_all([option], relax)
    return None


def relax_all(options: list[Node], relax: Callable[[str], None]) -> None:
    """Leave the rules of these strings to validation."""
    for option in options:
        for keyword in sorted(option.keys() & {"pattern", "format", "minLength", "maxLength"}):
            relax(keyword)
