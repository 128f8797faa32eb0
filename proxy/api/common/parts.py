"""The parts of a message's content, in the shapes of every protocol."""

import re
from dataclasses import dataclass, field
from typing import Any

from proxy.api.http.bodies import refuse
from proxy.core.errors import ImageError
from proxy.core.images import Origin
from proxy.support.base64_files import decode_file

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")
_FILE_PARTS = ("image", "image_url", "input_image", "file", "input_file", "document")
"""Any of these may hold an image."""
_NESTING_FIELDS = ("image_url", "file", "source")
"""Each of these is an object with the part's own fields, in one protocol or another."""
_SOURCE_FIELDS = ("image_url", "url", "file_data", "data", "base64", "image", "file_url")
_DOWNSIZING: tuple[object, ...] = (None, {}, {"oversized_image": "downsize"})
_URL = re.compile(r"\s*(?!data:)[a-z][a-z0-9+.-]{1,20}:", re.IGNORECASE)


@dataclass(frozen=True)
class Attachment(Origin):
    """A part that is not text."""

    fields: dict[str, Any] | None = field(default=None, repr=False)
    """The part's fields, with those of the objects in it. None if it cannot be an image."""

    @staticmethod
    def image(where: str, data: object) -> "Attachment":
        """An image that is no part, but only its base64 or its bytes."""
        return Attachment(where, fields={"data": data})

    def data(self) -> bytes:
        """The file that it holds. If it holds none, an `ImageError` says why."""
        if self.fields is None:
            raise ImageError(f"is of type {self.kind!r}, and this model takes only text and images")
        sources = (self.fields.get(name) for name in _SOURCE_FIELDS)
        source = next((each for each in sources if each and isinstance(each, str | bytes)), None)
        if isinstance(source, bytes):
            return source
        if source is None and self.fields.get("file_id"):
            raise ImageError("names a file id, but the server stores no files and needs base64")
        if source is None:
            raise ImageError("holds no data")
        if _URL.match(source):
            raise ImageError("is a URL, but the server fetches nothing and needs base64")
        try:
            return decode_file(source)
        except ValueError:
            raise ImageError("is not valid base64") from None

    def scaling_options(self) -> list[str]:
        """The names of its fields that ask for anything but the model's usual resolution."""
        fields = self.fields or {}
        asked = {
            "detail": fields.get("detail") in ("low", "original"),
            "transformations": fields.get("transformations") not in _DOWNSIZING,
        }
        return [name for name in asked if asked[name]]


def read_part(part: dict[str, Any], where: str) -> str | Attachment:
    kind = str(part.get("type", "text"))[:40]
    if kind not in _TEXT_PARTS:
        return _attachment(part, kind, where)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        refuse(f"{where}.text", "must be a string")
    return text


def _attachment(part: dict[str, Any], kind: str, where: str) -> Attachment:
    name = next((name for name in ("image", "audio") if name in kind), kind)
    if kind not in _FILE_PARTS:
        return Attachment(where, kind, name)
    fields = dict(part)
    for nested in map(part.get, _NESTING_FIELDS):
        fields |= nested if isinstance(nested, dict) else {}
    if kind == "document" and isinstance(source := part.get("source"), dict):
        # A document of text is taken, so it is the source that is at fault.
        return Attachment(f"{where}.source", str(source.get("type"))[:40], name, fields=fields)
    return Attachment(where, kind, name, fields=fields)
