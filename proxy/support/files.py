"""Text that people wrote: reading files as editors save them, matching patterns, and printing safely."""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from proxy.core.errors import InputError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
"""Control characters but tab and newline, the marks that reorder text, and lone surrogates."""


def decode(data: bytes, origin: str) -> str:
    """UTF-8, UTF-16 or UTF-32 as text, without its byte order mark. Line endings stay as they are.

    Without a mark, a NUL in the first two bytes means UTF-16 or UTF-32. `origin` names the source in
    an error message.
    """
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin}:{line}: not valid UTF-8; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    """The file's text, with every line ending as LF."""
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a file, with its line: one document, or one value to a line."""
    return json_values(read_text(path), path)


def json_values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """As `read_json_values`, for the `text` of that file."""
    decoder = json.JSONDecoder()
    at, line = 0, 1
    while True:
        start = at
        # Files that were joined together may each have brought a byte order mark.
        while at < len(text) and (text[at].isspace() or text[at] == "\ufeff"):
            at += 1
        if at == len(text):
            return
        line += text.count("\n", start, at)
        try:
            value, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            within = f", in the value that starts on line {line}" if error.lineno != line else ""
            raise InputError(
                f"{path}:{error.lineno}: not valid JSON: {error.msg} (column {error.colno}){within}"
            ) from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}:{line}: the JSON is nested too deeply or too large") from None
        yield line, value
        line += text.count("\n", at, end)
        at = end


def matches_wildcards(name: str, pattern: str) -> bool:
    """In `pattern`, `*` stands for any text and `?` for one character. Brackets are plain text."""
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that printing it cannot affect a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
