"""Ollama's `messages` and `context`, as a history. Prompt building pairs results with their calls.

The `context` of `/api/generate` is numbers that carry a conversation to the next request. Ollama sends
the prompt's tokens. Ours are the bytes of the messages as JSON, so the next prompt is rendered like any
other history, and nothing in them can become a control token. An image would be millions of numbers, so
a context has only its digest, and the server keeps the files of recent ones.
"""

import json
import threading
from collections.abc import Iterable
from typing import Any

from cachetools import LRUCache

from proxy.api.common.attachments import Attachment, Attachments
from proxy.api.common.fields import Objects, Skips, past_arguments
from proxy.api.http.bodies import LenientModel, load_json, refuse
from proxy.core.request import Message, PastCall, Role

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
}


class OllamaFunction(LenientModel):
    name: str
    arguments: Any = None


class OllamaCall(LenientModel):
    id: str | None = None
    function: OllamaFunction

    def translated(self) -> PastCall:
        return PastCall(self.id or "", self.function.name, past_arguments(self.function.arguments))


class OllamaMessage(LenientModel):
    role: str
    content: str | Objects | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[OllamaCall] | None = None
    tool_call_id: str | None = None
    tool_name: str | None = None
    name: str | None = None  # clients that are older than `tool_name` send this

    def result(self, ids: set[str], where: str, attachments: Attachments) -> Message:
        """`ids` are those of the calls before it, among which "" stands for a call without one.

        Some clients keep a result's id and drop its call's. That id can then pair nothing.
        """
        text = attachments.text_of(self.content, f"{where}.content", "tool")
        images = attach(self.images, f"{where}.images", "tool", attachments)
        content = attachments.joined(filter(None, (text, *images)))
        id = "" if "" in ids and self.tool_call_id not in ids else self.tool_call_id or ""
        name = self.tool_name or self.name or ""
        return Message("tool", content, call_id=id, name=name)

    def said(self, role: Role, where: str, attachments: Attachments) -> Message:
        images = attach(self.images, f"{where}.images", role, attachments)
        text = attachments.text_of(self.content, f"{where}.content", role)
        content = attachments.joined(filter(None, (*images, text)))
        if role != "assistant":
            return Message(role, content)
        calls = tuple(call.translated() for call in self.tool_calls or ())
        return Message(role, content, self.thinking or "", calls)


def attach(
    images: list[Any] | None, where: str, sender: Role, attachments: Attachments
) -> list[str]:
    """The text that stands for each image in a field named `images`."""
    return [
        attachments.add(Attachment.image(f"{where}[{index}]", image), sender)
        for index, image in enumerate(images or ())
    ]


def read_history(
    sent: list[OllamaMessage], skips: Skips, attachments: Attachments
) -> tuple[Message, ...]:
    """Ollama takes any role, and leaves it to the template. One that we lack is reported."""
    messages: list[Message] = []
    call_ids: set[str] = set()
    for index, message in enumerate(sent):
        where, role = f"messages[{index}]", _ROLES.get(message.role.lower())
        if role is None:
            skips.input(f"{where}.role", message.role)
            continue
        for name in ("thinking", "tool_calls"):
            if role != "assistant" and getattr(message, name):
                skips.field(f"{where}.{name}", "only the assistant's messages can have it")
        if role == "tool":
            messages.append(message.result(call_ids, where, attachments))
        else:
            messages.append(message.said(role, where, attachments))
            call_ids = {call.id for call in messages[-1].calls}
    if not messages:
        refuse("messages[0].role", f"must be one of {', '.join(_ROLES)}")
    return attachments.resolve(messages)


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
