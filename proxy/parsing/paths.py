r"""Windows paths whose backslashes a model left single inside a quoted string.

In `D:\Sailing\trips`, `\t` is a valid escape and `\S` is not. The invalid one shows that the model
was not escaping, so each backslash of that path is literal. The rest of the string keeps its escapes,
since it may be a whole file in which `\n` is a line break. A valid string is never read as a path.
"""

import re

from proxy.parsing.source import SPACE, Reading, Source

_LONGEST_FIRST_FOLDER = 260
"""A path without a drive must have its first backslash within this many characters."""
_LONGEST = 2000
"""A run of this length is taken for other text, which bounds how far the reader looks ahead."""
_IN_PATH = re.compile(r'[^"<>|\x00-\x1f]*')
_IN_APOSTROPHES = re.compile(r"""[^"'<>|\x00-\x1f]*""")
_DRIVE = re.compile(r"(?:^|[^\w\\]|\\[nt])[A-Za-z]:$")
_ESCAPE = re.compile(r"\\(?:([\\/'bfnrt]|u[0-9a-fA-F]{4})|(?=.))")
_PYTHON_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U00[0-9a-fA-F]{6})")
_LINE_BREAK = re.compile(r"(?<!\\)(?:\\r)?\\n(?:[ A-Z#-]|\\[nt]|$)")
_CODE = re.compile(r"[{};]|\\\\.*\\\\")
_BETWEEN_NAMES = re.compile(r"[\w.%)]\\[^\W_]{2}")


def read_path(
    source: Source, begins: int, quote: str, *, first: bool, python: bool
) -> Reading[str]:
    """At a backslash: pass the rest of the path that it belongs to. Nothing, if it is an escape.

    The string `begins` at that position. A path may stand anywhere in it if it has a drive. One
    without must be the whole string, so only the `first` backslash can belong to it.
    """
    start = source.position
    first &= start - begins <= _LONGEST_FIRST_FOLDER
    before = source.slice(begins if first else max(begins, start - 4), start)
    has_drive = _DRIVE.search(before[-4:]) is not None
    if not (first or has_drive) or not source.can_replay:
        return ""
    text, ends_string = yield from _read_run(source, quote, opened_by=before[-3:-2] * has_drive)
    if line_break := _LINE_BREAK.search(text, int(has_drive)):
        text, ends_string = text[: line_break.start()], False
    invalid = [
        found.start()
        for found in _ESCAPE.finditer(text)
        if not found[1] and not (python and _PYTHON_ESCAPE.match(text, found.start()))
    ]
    if has_drive and not text.startswith("\\\\"):
        is_path = bool(invalid)
    else:
        is_path = (has_drive or ends_string) and _looks_like_path(before, text, invalid)
    if not is_path or len(text) == _LONGEST:
        source.seek(start)
        return ""
    source.seek(start + len(text))
    names_a_server = not before and text.startswith("\\\\") and not text.startswith("\\\\\\")
    return "\\" * names_a_server + text.replace("\\\\", "\\")


def _read_run(source: Source, quote: str, opened_by: str) -> Reading[tuple[str, bool]]:
    """The characters that a path may hold, and whether the string ends with them."""
    text = yield from source.take(
        _IN_APOSTROPHES if "'" in (quote, opened_by) else _IN_PATH, _LONGEST
    )
    if (yield from source.peek()) != quote:
        return text, False
    if (len(text) - len(text.rstrip("\\"))) % 2:
        # Either the path ends in a backslash, or that escapes a quote inside the string.
        source.skip(quote)
        if opened_by == quote or (yield from source.run(SPACE)) not in (",", "}", "]", ")"):
            return text[:-1], False
    return text, True


def _looks_like_path(before: str, text: str, invalid: list[int]) -> bool:
    r"""Whether text with `invalid` escapes is a path, and not a pattern's `\d` or Markdown's `\_`.

    It must not look like code, and if it has spaces, a backslash must stand between two names.
    """
    whole = before + text
    if not invalid or _CODE.search(whole.lstrip("\\")):
        return False
    return " " not in whole or any(
        _BETWEEN_NAMES.match(whole, len(before) + at - 1) for at in invalid
    )
