"""The parts of a message's content, in the shapes of every protocol."""

from dataclasses import dataclass
from typing import Any

from proxy.api.http.bodies import refuse

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


@dataclass(frozen=True)
class Attachment:
    """A part that is not text. `where` is its place in the request, and `kind` its `type`."""

    where: str
    kind: str
    name: str
    """What a note calls it."""


def read_part(part: dict[str, Any], where: str) -> str | Attachment:
    kind = str(part.get("type", "text"))[:40]
    if kind == "document" and isinstance(source := part.get("source"), dict):
        return Attachment(f"{where}.source", str(source.get("type"))[:40], kind)
    if kind not in _TEXT_PARTS:
        name = next((name for name in ("image", "audio") if name in kind), kind)
        return Attachment(where, kind, name)
    text = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(text, str):
        refuse(f"{where}.text", "must be a string")
    return text
