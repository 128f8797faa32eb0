"""Files that clients send in base64, and where they stand in a JSON text."""

import base64
import re
from urllib.parse import unquote_to_bytes

_DATA_URL_HEAD = re.compile(r"(?:\s*data:[^,]{0,300},)*", re.IGNORECASE)
"""A client that is given a data URL where it expects base64 adds a second head."""
_LARGE_FILE = re.compile(
    rb'"(?:data:[^",]{0,300},|(?=iVBORw0KGgo|\\?/9j|UklGR|R0lGOD|JVBERi))([^"]{16384,}+)(?<!\\)'
)
"""A long string that is a data URL, or that begins as a PNG, JPEG, WebP, GIF or PDF file does."""


def decode_file(text: str) -> bytes:
    """The bytes of a data URL, or of base64 alone. It raises `ValueError` if the text is neither.

    Either alphabet is taken, with or without padding, line breaks and percent signs.
    """
    head = _DATA_URL_HEAD.match(text)
    payload = text[head.end() if head else 0 :]
    return base64.urlsafe_b64decode(unquote_to_bytes(payload) + b"==")


def split_at_files(json_text: bytes) -> list[bytes]:
    """The text in pieces, of which those with odd indexes are the base64 of its large files.

    It is far quicker than parsing. Each such piece ends one JSON string, and keeps its escapes.
    """
    pieces, start = [], 0
    for file in _LARGE_FILE.finditer(json_text):
        pieces += [json_text[start : file.start(1)], file[1]]
        start = file.end()
    return [*pieces, json_text[start:]]


def size_without_files(json_text: bytes) -> int:
    return len(json_text) - sum(
        file.end() - file.start(1) for file in _LARGE_FILE.finditer(json_text)
    )
