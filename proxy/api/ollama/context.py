"""The `context` of `/api/generate`: numbers that carry a conversation to the next request.

Ollama sends the prompt's tokens. Ours are the bytes of the messages as JSON, so the next prompt is
rendered like any other history, and nothing in them can become a control token. Clients only send
the numbers back.
"""

import json
from collections.abc import Iterable

from proxy.api.http.bodies import load_json, refuse
from proxy.core.request import Message


def write_context(messages: Iterable[Message]) -> list[int]:
    pairs = [(message.role, message.content) for message in messages]
    text = json.dumps(pairs, ensure_ascii=False, separators=(",", ":"))
    return list(text.encode(errors="replace"))


def read_context(numbers: list[int]) -> list[Message]:
    try:
        pairs = load_json(bytes(numbers).decode())
    except ValueError:
        pairs = None
    if not isinstance(pairs, list) or not all(map(_is_message, pairs)):
        refuse("context", "is not one that this server returned; leave it out, or use /api/chat")
    return [Message(role, content) for role, content in pairs]


def _is_message(pair: object) -> bool:
    match pair:
        case ["system" | "user" | "assistant", str()]:
            return True
    return False
