"""A string's patterns and format, as regular expressions for llguidance."""

import re

from proxy.constraint.grammar.lark import LarkBuilder, compiles, lexer_can_match
from proxy.core.schema import MORE_PATTERNS, Node
from proxy.core.schema.string_formats import STRING_FORMATS

_ATOM = re.compile(r"\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
_ASCII = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
"""In JSON Schema, `\\d` and `\\w` are ASCII only. A slash or a line break would end the literal."""


def patterns_of(option: Node) -> list[str]:
    """The enforceable patterns that the string must match, with one for its `format`.

    As in JSON Schema, a pattern may match anywhere in the string unless it has anchors.
    """
    given = (option.get("pattern"), *option.get(MORE_PATTERNS, ()))
    patterns = [each for each in given if isinstance(each, str) and compiles(whole_match(each))]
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


def plain_text(option: Node) -> str | None:
    """A terminal for the string written without escapes, or None if any text will do."""
    conditions = [whole_match(pattern) for pattern in patterns_of(option)]
    return f"({' & '.join(conditions)})" if conditions else None


def raw_text(option: Node, lark: LarkBuilder, ends: list[str]) -> str | None:
    """As `plain_text`, for a string that must contain none of the markers that would end it."""
    if text := plain_text(option):
        terminal = f"({text} & ~{lark.containing(ends)})"
        if lexer_can_match(terminal, lark.tokenizer):
            return terminal
    return None
