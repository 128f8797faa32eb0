"""A schema's regular expressions: the patterns of clients, and ours for the `format` of a string.

Compiling and matching a client's pattern are bounded.
"""

import re
from functools import lru_cache

import regex

MATCH_SECONDS = 0.1
"""The time that the patterns of one validation may take."""

_MAX_UNROLLED = 20_000
"""The most atoms that a pattern may have once its repetitions are written out."""
PATTERN_PART = re.compile(r"\{(\d+),?\d*\}|\\.|\[\^?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
"""A repetition such as `{3,5}`, an escape, a character class, or any other character."""


@lru_cache(maxsize=256)
def compile_pattern(pattern: str) -> "regex.Pattern[str] | None":
    """Return None if the pattern is malformed, or too large to compile."""
    try:
        return regex.compile(pattern) if _unrolled_size(pattern) <= _MAX_UNROLLED else None
    except (regex.error, RecursionError, ValueError):
        return None


def finds(pattern: str, text: str, seconds: float = MATCH_SECONDS) -> bool:
    """Whether `pattern` matches somewhere in `text`. Raises `TimeoutError` after `seconds`."""
    expression = compile_pattern(pattern)
    return bool(expression and expression.search(text, timeout=max(seconds, 0)))


def _unrolled_size(pattern: str) -> int:
    """About how many atoms `pattern` has when compiled.

    `regex` writes out the minimum count of each repetition, as in `aaa` for `a{3,5}`. So a pattern
    as short as `(a{9999}){9999}` would take gigabytes.
    """
    groups = [0]  # the size so far of each group that is open
    last = 0  # the size of the atom or group that a repetition would apply to
    for part in PATTERN_PART.finditer(pattern):
        if part[1]:
            groups[-1] += last * max(int(part[1]) - 1, 0)
            last *= max(int(part[1]), 1)
        elif part[0] == "(":
            groups.append(0)
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


_YEAR = "([0-9]{3}[1-9]|[0-9]{2}[1-9]0|[0-9][1-9]00|[1-9]000)"  # any but 0000
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
# The 29th of February exists in a year divisible by 4, and of the centuries in every fourth.
_DATE = f"({_YEAR}-{_DAY}|([0-9]{{2}}{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"

_DURATION_TIME = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_DURATION_DATE = "([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)"

_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"
_GROUP = "[0-9a-fA-F]{1,4}"


def _ipv6() -> str:
    """Eight groups, of which `::` stands for one or more. An IPv4 address may be the last two."""

    def at_most(count: int) -> str:
        return f"({_GROUP}(:{_GROUP}){{0,{count - 1}}})?" if count else ""

    last_two = f"({_GROUP}:{_GROUP}|{_IPV4})"
    ways = [f"({_GROUP}:){{6}}{last_two}", f"{at_most(6)}::{_GROUP}", f"{at_most(7)}::"]
    ways += [f"{at_most(5 - count)}::({_GROUP}:){{{count}}}{last_two}" for count in range(6)]
    return f"({'|'.join(ways)})"


def _uri_text(also: str) -> str:
    """One character of a URI: one that every part allows, one of `also`, or a percent escape."""
    return f"([a-zA-Z0-9._~!$&'()*+,;={also}-]|%[0-9a-fA-F]{{2}})"


_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_AUTHORITY = rf"({_uri_text(':')}*@)?({_uri_text('')}*|\[{_ipv6()}\])(:[0-9]*)?"
_PATH = f"(//{_AUTHORITY}(/{_uri_text(':@/')}*)?|/?({_uri_text(':@')}{_uri_text(':@/')}*)?)"

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P({_DURATION_DATE}({_DURATION_TIME})?|{_DURATION_TIME}|[0-9]+W)",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "email": r"[^@\s]+@[^@\s]+",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?",
}
"""The formats that the validator and the constraint check. JSON Schema lets them ignore the others."""
