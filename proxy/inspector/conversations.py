"""Which requests form one conversation, what the list calls them, and their run for `bench replay`."""

import base64
import hashlib
import json
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, takewhile
from typing import Any

from cachetools import LRUCache, cached

from proxy.core.request import Message, Request
from proxy.support.base64_files import decode_file, split_at_files
from proxy.support.images import blank

_NO_IMAGE = base64.b64encode(b"left out")
_MAX_REMEMBERED = 1024
"""Each turn of a conversation has the images of the turns before it."""


@dataclass(frozen=True, eq=False)
class Sent:
    """A request's path and its JSON. No header is kept.

    Large files would soon push every other trace out of memory, so the JSON is kept in pieces, with the
    digest of each such file in its place.
    """

    path: str
    body: list[bytes | str]
    resolved: list[bytes | str]
    """A JSON object of the fields that replace those which refer to responses stored here."""
    stored_as: str
    """The id of its response, if a client can delete that."""
    image_sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    """See `Accepted.image_sizes`."""

    @staticmethod
    def of(path: str, body: bytes, resolved: bytes, stored_as: str, request: Request) -> "Sent":
        """It decodes new files, so it is for a worker thread."""
        has_images = any(message.images for message in request.messages)

        def without_files(json_text: bytes) -> list[bytes | str]:
            pieces = enumerate(split_at_files(json_text))
            return [(_digest(each) if has_images else "") if i % 2 else each for i, each in pieces]

        return Sent(path, without_files(body), without_files(resolved), stored_as)

    def line(self) -> str:
        body = self._with_stand_ins(self.body) | self._with_stand_ins(self.resolved)
        return json.dumps({"path": self.path, "body": body}) + "\n"

    def _with_stand_ins(self, pieces: list[bytes | str]) -> dict[str, Any]:
        """An image that the model saw becomes a blank one of its size, whose colour is from its digest.

        So a replay has the same tokens and the same cache hits. Any other file was a note for the model,
        and will be one again.
        """

        def stand_in(digest: str) -> bytes:
            size = self.image_sizes.get(digest)
            return _blank(*size, digest) if size else _NO_IMAGE

        return dict(json.loads(b"".join(stand_in(p) if isinstance(p, str) else p for p in pieces)))


class Lineage:
    """A request's place among the others. It holds hashes, and none of the request's text.

    No API names its conversations. So a request continues the earlier one whose messages it begins
    with, and `conversation` is the id of the request that began that chain. `parent` is the id
    of the one that it continues.
    """

    def __init__(self, id: int, request: Request, earlier: Iterable["Lineage"]) -> None:
        """Of equal histories, we take the latest with our system text."""
        self.id = id
        *beginnings, self._history = accumulate(
            _marks(request), lambda *pair: hash(pair), initial=0
        )
        self._system = hash(tuple(m.content for m in request.messages[:1] if m.role == "system"))
        lengths = {history: length for length, history in enumerate(beginnings) if length}
        parent = max(
            (other for other in earlier if other._history in lengths),
            key=lambda other: (lengths[other._history], other._system == self._system, other.id),
            default=None,
        )
        self.parent: int | None = parent.id if parent else None
        self.conversation: int = parent.conversation if parent else id


def _marks(request: Request) -> Iterator[object]:
    """What identifies each message, without what clients change from one request to the next.

    They renew the system text, drop reasoning, shorten old results and add reminders. Call ids tell
    conversations apart, so after the first of those only the answers' ids count.
    """
    has_ids = False
    for message in request.messages:
        ids = tuple(call.id for call in message.calls if call.id)
        has_ids |= bool(ids)
        if message.role == "assistant" or (message.role != "system" and not has_ids):
            yield ids if has_ids else (message.role, message.content.strip(), message.images)


@cached(LRUCache(_MAX_REMEMBERED), key=hash, lock=threading.Lock())
def _digest(escaped: bytes) -> str:
    """The key is the text's hash, so that the cache does not hold on to the text."""
    try:
        return hashlib.sha256(decode_file(json.loads(b'"%b"' % escaped))).hexdigest()
    except ValueError:
        return ""


@lru_cache(_MAX_REMEMBERED)
def _blank(width: int, height: int, digest: str) -> bytes:
    return base64.b64encode(blank(width, height, bytes.fromhex(digest[:6])))


_MAX_CHARACTERS = 200
_WRAPPED = re.compile(r"\s*(<([\w-]+)>.*?</\2>|</[\w-]+>)", re.DOTALL)
"""What an agent client puts before the user's own words, such as a `<system-reminder>`."""


def one_line(text: str) -> str:
    words = " ".join(text.lstrip()[: 4 * _MAX_CHARACTERS].split())
    return words if len(words) <= _MAX_CHARACTERS else words[:_MAX_CHARACTERS] + "…"


def topic(messages: Sequence[Message]) -> str:
    """What the user said before the first answer."""
    return _said(takewhile(lambda message: message.role != "assistant", messages))


def news(messages: Sequence[Message]) -> tuple[str, str]:
    """Who has spoken since the last answer, which is the user or some tools, and what they said."""
    answers = [index for index, message in enumerate(messages) if message.role == "assistant"]
    new = messages[answers[-1] + 1 :] if answers else messages
    results = [message for message in new if message.role == "tool"]
    if (said := _said(new)) or not results:
        return "user", said
    called = {call.id: call.name for call in messages[answers[-1]].calls} if answers else {}
    names = dict.fromkeys(called.get(each.call_id) or each.name or "tool" for each in results)
    return one_line(", ".join(names)), one_line(" · ".join(one_line(_text(r)) for r in results))


def _said(messages: Iterable[Message]) -> str:
    """Where the user's messages are long together, the last one is the likeliest to be the task."""
    texts = [_text(message) for message in messages if message.role == "user"]
    own = [words for text in texts if (words := one_line(_unwrapped(text)))]
    joined = " ".join(own or map(one_line, texts[-1:]))
    return joined if len(joined) <= _MAX_CHARACTERS or not own else own[-1]


def _text(message: Message) -> str:
    return message.content or " ".join("[image]" for _ in message.images)


def _unwrapped(text: str) -> str:
    at = 0
    while found := _WRAPPED.match(text, at):
        at = found.end()
    return text[at:]
