"""The canonical form of a message and of a history, which survives a client's way of writing them.

Some respellings of arguments, such as a default that is filled in, can be undone only with the tool's
schema. `same_arguments` allows for those.
"""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from proxy.core.request import Message, Request
from proxy.core.schema import ANY, Schema
from proxy.core.schema.normalize import annotated
from proxy.formats.writing import Call

_as_json = json.JSONEncoder(sort_keys=True).encode

_R_DECIMALS = 4
"""R's jsonlite rounds numbers to this many decimals."""


def canonical_form(content: str, calls: list[Call]) -> str:
    """Text is stripped, keys are sorted, and 7.0 is 7."""
    return _as_json([content.strip(), _with_whole_numbers(calls)])


def _with_whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_whole_numbers(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


def utf8(text: str) -> bytes:
    """A client's text may hold lone surrogates, which must not raise an error."""
    return text.encode(errors="surrogatepass")


def history_digests(request: Request, messages: Iterable[Message]) -> list[str]:
    """The hash of all that precedes each of the request's `messages`, and then that of everything.

    Beside the messages, that is whatever else a client has put into the prompt, and its salt. The
    switches among the template's variables do not count, since they may change in mid-conversation.
    """
    tools = [tool.definition for tool in request.tools if not tool.deferred]
    data = {name: v for name, v in request.template_kwargs.items() if not isinstance(v, bool)}
    history = hashlib.sha256(_as_json([request.cache_salt, tools, data]).encode())
    digests = [history.hexdigest()]
    for message in messages:
        calls = [(call.name, call.arguments) for call in message.calls]
        history.update((message.role + canonical_form(message.content, calls)).encode())
        for _, image in message.images:
            history.update(image.digest.encode())
        digests.append(history.hexdigest())
    return digests


def same_arguments(ours: dict[str, Any], sent: dict[str, Any], parameters: dict[str, Any]) -> bool:
    """True if the two differ only in how they are serialised, or in defaults that one spells out.

    `parameters` is the tool's schema. It is read only if the two differ, as they seldom do.
    """
    if (ours == sent and _same(ours, sent, ANY)) or _same_through_r(ours, sent):
        return True
    root = annotated(parameters)[0]
    return _same(ours, sent, Schema(root, root.get("$defs", {})))


def _same(ours: Any, sent: Any, schema: Schema) -> bool:
    if isinstance(ours, dict) and isinstance(sent, dict):
        return all(
            _same(ours[key], sent[key], schema.member(key))
            if key in ours and key in sent
            else _is_default(ours.get(key, sent.get(key)), schema.member(key))
            for key in ours.keys() | sent.keys()
        )
    if isinstance(ours, list) and isinstance(sent, list):
        return len(ours) == len(sent) and all(
            _same(item, sent[index], schema.item(index)) for index, item in enumerate(ours)
        )
    return _equal(ours, sent)


def _is_default(value: Any, schema: Schema) -> bool:
    """Whether to give `value` is the same as to leave its key out. Without a default, null is."""
    nodes = (node for node in (schema.node, *schema.options) if isinstance(node, dict))
    default = next((node["default"] for node in nodes if "default" in node), None)
    return _same(default, value, ANY)


def _same_through_r(ours: Any, sent: Any) -> bool:
    """R has no scalars, so a client such as ellmer sends `{"n": 2}` back as `{"n": [2]}`.

    It also rounds numbers, and does not tell null, `{}` and `[]` apart.
    """
    if ours in (None, {}, []):
        return sent in (None, {}, [])
    if isinstance(ours, dict):
        return (
            isinstance(sent, dict)
            and ours.keys() == sent.keys()
            and all(_same_through_r(ours[key], sent[key]) for key in ours)
        )
    if not isinstance(sent, list):
        return False
    if isinstance(ours, list):
        return len(ours) == len(sent) and all(map(_same_through_r, ours, sent))

    spellings = (ours, round(ours, _R_DECIMALS)) if isinstance(ours, float) else (ours,)
    return len(sent) == 1 and any(_equal(each, sent[0]) for each in spellings)


def _equal(left: Any, right: Any) -> bool:
    """7 equals 7.0, but unlike in Python, 1 does not equal true."""
    return bool(left == right) and isinstance(left, bool) == isinstance(right, bool)
