"""Windows paths whose backslashes a model left single inside a quoted string.

In `D:\\Sailing\\trips`, `\\t` is a valid escape and `\\S` is not. The invalid one shows that the model
was not escaping, so each backslash of that path is literal. The rest of the string keeps its escapes,
since it may be a whole file in which `\\n` is a line break.
"""

import re

from proxy.parsing.source import SPACE, Reading, Source

LOOK_BACK = 260
"""A path that has no drive must begin the string, and reach a backslash within this many characters."""

_LONGEST = 2000
_IN_PATH = {
    "'": re.compile(r"""[^"'<>|\x00-\x1f]*"""),
    '"': re.compile(r'[^"<>|\x00-\x1f]*'),
}
_DRIVE = re.compile(r"(?:^|[^\w\\]|\\[nt])[A-Za-z]:$")
_ESCAPE = re.compile(r"\\(?:([\\/'bfnrt]|u[0-9a-fA-F]{4})|(?=.))")
_PYTHON_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{2}|U00[0-9a-fA-F]{6})")
_LINE_BREAK = re.compile(r"(?<!\\)(?:\\r)?\\n(?:[ A-Z#-]|\\[nt]|$)")
_CODE = re.compile(r"[{};]|\\\\.*\\\\")
_NAME = re.compile(r"[\w.%)]\\[^\W_]{2}")


def follows_drive(before: str) -> bool:
    """Whether a text ends in a drive's letter and its colon."""
    return _DRIVE.search(before[-4:]) is not None


def read_path(source: Source, before: str, quote: str, *, python: bool) -> Reading[str]:
    """At a backslash: the rest of the path that it belongs to, or nothing if it is an escape.

    `before` is the string so far, or its end if that is a drive. The cursor ends after what is returned.
    """
    start, rooted = source.position, follows_drive(before)
    in_apostrophes = quote == "'" or before[-3:-2] == "'"
    text = yield from source.take(_IN_PATH["'" if in_apostrophes else '"'], _LONGEST)
    ends_string = (yield from source.peek()) == quote
    if ends_string and (len(text) - len(text.rstrip("\\"))) % 2:
        # Either the path ends in a backslash, or that escapes a quote inside the string.
        source.skip(quote)
        ends_string = before[-3:-2] != quote and (yield from source.run(SPACE)) in (
            ",",
            "}",
            "]",
            ")",
        )
        text = text if ends_string else text[:-1]
    if line_break := _LINE_BREAK.search(text, 1 if rooted else 0):
        text, ends_string = text[: line_break.start()], False
    invalid = [
        found.start()
        for found in _ESCAPE.finditer(text)
        if not found[1] and not (python and _PYTHON_ESCAPE.match(text, found.start()))
    ]
    is_path = bool(invalid) and len(text) < _LONGEST
    if is_path and (not rooted or text.startswith("\\\\")):
        whole = before + text
        names = (_NAME.match(whole, len(before) + at - 1) for at in invalid)
        is_path = (rooted or ends_string) and not _CODE.search(whole.lstrip("\\"))
        is_path &= " " not in whole or any(names)
    source.seek(start + len(text) * is_path)
    if not is_path:
        return ""
    share = not before and text.startswith("\\\\") and not text.startswith("\\\\\\")
    return "\\" * share + text.replace("\\\\", "\\")
