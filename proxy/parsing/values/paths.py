r"""A quoted string that is one Windows path, whose backslashes the model left single.

In `D:\Sailing\trips`, `\t` is a valid escape and `\S` is not. The invalid one shows that the model
was not escaping, so each backslash is literal. A path amid other text is not read like this, since
that text may well mean `\t` as a tab.
"""

import re

from proxy.parsing.source import SPACE, Reading, Source

_LONGEST = 1000
_UNTIL_QUOTE = {quote: re.compile(rf"[^{quote}\x00-\x1f]*") for quote in "\"'"}
_NAME = r"[\w$.*][\w .()'&~$*-]*+(?<! )"
_ROOTED = rf"(?:[A-Za-z]:|\\|%\w+%|\.\.?)(?:\\{_NAME})+\\?"
_RELATIVE_FILE = r"(?:\w[\w-]*+\\)+\w[\w-]*+(?:\.\w+)+"
_PATH = re.compile(f"{_ROOTED}|{_RELATIVE_FILE}")
_INVALID_ESCAPE = re.compile(r"\\(?![\\bfnrt]|u[0-9a-fA-F]{4}|$)")


def read_path(source: Source, begins: int, quote: str) -> Reading[str]:
    """At the first backslash of the string that `begins` there: pass the rest, if all is a path."""
    start = source.position
    if start - begins > _LONGEST or not source.can_replay:
        return ""
    before = source.slice(begins, start)
    rest = yield from source.take(_UNTIL_QUOTE[quote], _LONGEST)
    is_path = (yield from source.peek()) == quote and bool(_PATH.fullmatch(before + rest))
    if is_path and rest.endswith("\\"):  # That backslash may instead escape the quote.
        source.skip(quote)
        is_path = (yield from source.run(SPACE)) in (",", "}", "]", ")")
    path = rest if is_path and _INVALID_ESCAPE.search(rest) else ""
    source.seek(start + len(path))
    return path
