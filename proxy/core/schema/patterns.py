"""A schema's regular expressions. They come from clients, so compiling and matching are bounded."""

import re
from functools import lru_cache

import regex

MATCH_SECONDS = 0.1
"""The time that the patterns of one validation may take."""

_MAX_UNROLLED = 20_000
"""The most atoms that a pattern may have once its repetitions are written out."""
_PART = re.compile(r"\{(\d+),?\d*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
"""A repetition such as `{3,5}`, an escape, a character class, or any other character."""


@lru_cache(maxsize=256)
def compiled(pattern: str) -> "regex.Pattern[str] | None":
    """None if the pattern is malformed, or too large to compile."""
    try:
        return regex.compile(pattern) if _unrolled_size(pattern) <= _MAX_UNROLLED else None
    except (regex.error, RecursionError, ValueError):
        return None


def finds(pattern: str, text: str, seconds: float = MATCH_SECONDS) -> bool:
    """Whether `pattern` matches somewhere in `text`. Raises `TimeoutError` after `seconds`."""
    expression = compiled(pattern)
    return bool(expression and expression.search(text, timeout=max(seconds, 0)))


def _unrolled_size(pattern: str) -> int:
    """About how many atoms `pattern` has when compiled.

    `regex` writes out the minimum count of each repetition, as in `aaa` for `a{3,5}`. So a pattern
    as short as `(a{9999}){9999}` would take gigabytes.
    """
    groups = [0]  # the size so far of each group that is open
    last = 0  # the size of the atom or group that a repetition would apply to
    for part in _PART.finditer(pattern):
        if part[1]:
            groups[-1] += last * max(int(part[1]) - 1, 0)
            last *= max(int(part[1]), 1)
        elif part[0] == "(":
            groups.append(0)
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)
