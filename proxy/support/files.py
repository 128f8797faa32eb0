"""Reading the files that people save: any BOM, any line ending, and errors that name the line."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from proxy.core.errors import InputError

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, origin: str) -> str:
    """Decode by the BOM, else as UTF-8. Line endings stay as they are."""
    encoding = next((name for bom, name in _BOMS if data.startswith(bom)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{origin}:{line}: not valid UTF-8; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return decode(data, str(path)).replace("\r\n", "\n").replace("\r", "\n")


def read_json_values(path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value in a file, with its line: one document, or one value to a line."""
    text = read_text(path)
    decoder = json.JSONDecoder()
    at, line = 0, 1
    while True:
        start = at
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


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)
