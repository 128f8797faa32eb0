"""The `context` of `/api/generate`: numbers that carry a conversation to the next request.

Ollama sends the prompt's tokens. Ours are the bytes of the messages as JSON, so the next prompt is
rendered like any other history, and nothing in them can become a control token. Clients only send
the numbers back.

An image would be millions of numbers. So a context has only its digest, and the server keeps the files
of recent ones.
"""

import json
import threading
from collections.abc import Iterable

from cachetools import LRUCache

from proxy.api.common.attachments import Attachments
from proxy.api.common.parts import Attachment
from proxy.api.http.bodies import load_json, refuse
from proxy.core.request import Message

MAX_KEPT_BYTES = 64 << 20


class KeptImages:
    """The files of recent images, by their digests. Worker threads share it."""

    def __init__(self) -> None:
        self._files: LRUCache[str, bytes] = LRUCache(MAX_KEPT_BYTES, len)
        self._lock = threading.Lock()

    def keep(self, messages: Iterable[Message]) -> None:
        with self._lock:
            for image in (image for message in messages for _, image in message.images):
                if len(image.data) <= self._files.maxsize:
                    self._files[image.digest] = image.data

    def get(self, digest: str) -> bytes | None:
        with self._lock:
            return self._files.get(digest)


def write_context(messages: Iterable[Message]) -> list[int]:
    rows = [(m.role, m.content, *(image.digest for _, image in m.images)) for m in messages]
    text = json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
    return list(text.encode(errors="replace"))


def read_context(
    numbers: list[int], attachments: Attachments, kept: KeptImages | None
) -> list[Message]:
    def attached(digest: str) -> str:
        data = kept.get(digest) if kept else None
        image = Attachment.image("context", data)
        if data is None:
            return attachments.note(image, "the server no longer has it")
        return attachments.add(image, "user")

    try:
        rows = load_json(bytes(numbers).decode())
    except ValueError:
        rows = None
    if not isinstance(rows, list) or not all(map(_is_message, rows)):
        refuse("context", "is not one that this server returned; leave it out, or use /api/chat")
    return [
        Message(role, attachments.joined(filter(None, (*map(attached, digests), content))))
        for role, content, *digests in rows
    ]


def _is_message(row: object) -> bool:
    match row:
        case ["system" | "assistant", str()]:
            return True
        case ["user", str(), *digests]:
            return all(isinstance(digest, str) for digest in digests)
    return False
