"""Forms of a message and of a history that survive a client's way of writing them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from proxy.core.request import Message
from proxy.formats.writing import Call

_encoded = json.JSONEncoder(sort_keys=True).encode


def meaning(content: str, calls: list[Call]) -> str:
    """Text is stripped, keys are sorted, and 7.0 is 7."""
    return _encoded([content.strip(), _with_whole_numbers(calls)])


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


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
