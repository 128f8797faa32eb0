"""Forms of a message and of a history that survive a client's way of writing them."""

import hashlib
import json
from collections.abc import Iterable

from proxy.core.request import Message
from proxy.formats.writing import Call


def meaning(content: str, calls: list[Call]) -> str:
    """Text is stripped, keys are sorted, and 7.0 is 7."""
    numbers = calls and json.loads(
        json.dumps(calls), parse_float=lambda t: int(f) if (f := float(t)).is_integer() else f
    )
    return json.dumps([content.strip(), numbers], sort_keys=True)


def history_digests(messages: Iterable[Message]) -> list[str]:
    """The hash of the meanings of the messages before each message, and then that of all of them."""
    history = hashlib.sha256()
    digests = [history.hexdigest()]
    for message in messages:
        calls = [(call.name, call.arguments) for call in message.calls]
        history.update(meaning(message.content, calls).encode())
        for _, image in message.images:
            history.update(image.digest.encode())
        digests.append(history.hexdigest())
    return digests
