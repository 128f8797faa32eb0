"""Forms of a message and of a history that survive a client's way of writing them."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from proxy.core.request import Message, Request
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


def history_digests(request: Request, messages: Iterable[Message]) -> list[str]:
    """The hash of all that precedes each of the request's `messages`, and then that of everything.

    Beside the messages, that is whatever else a client has put into the prompt, and its salt. The
    switches among the template's variables do not count, since they may change in mid-conversation.
    """
    tools = [tool.definition for tool in request.tools if not tool.deferred]
    data = {name: v for name, v in request.template_kwargs.items() if not isinstance(v, bool)}
    history = hashlib.sha256(_encoded([request.cache_salt, tools, data]).encode())
    digests = [history.hexdigest()]
    for message in messages:
        calls = [(call.name, call.arguments) for call in message.calls]
        history.update((message.role + meaning(message.content, calls)).encode())
        for _, image in message.images:
            history.update(image.digest.encode())
        digests.append(history.hexdigest())
    return digests
