"""Recent responses, to be fetched again or continued. The least recently used is evicted first."""

import json
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from itertools import chain
from typing import Any, Literal, NamedTuple

from proxy.api.common.fields import Objects
from proxy.api.http.bodies import refuse
from proxy.core.errors import RequestError
from proxy.core.request import request_id_of
from proxy.support.base64_files import split_at_files

Order = Literal["asc", "desc"]


def listed_items(items: Objects, key: str) -> Objects:
    """The items in full, where a request may send them short. Each has an id that no other has.

    `key` is the response's id without its prefix.
    """
    listed: dict[str, dict[str, Any]] = {}
    for index, item in enumerate(items):
        full = {"status": "completed"} | {k: v for k, v in item.items() if v is not None}
        if full.setdefault("type", "message") == "message":
            full["content"] = _parts(full["role"], full.get("content", ""))
        if not isinstance(full.get("id"), str) or full["id"] in listed:
            full["id"] = f"{'msg' if full['type'] == 'message' else 'item'}_{key}_input{index}"
        listed[full["id"]] = full
    return list(listed.values())


def page(items: Objects, order: Order, after: str | None, limit: int) -> dict[str, Any]:
    items = items if order == "asc" else items[::-1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        refuse("after", "is not the id of one of this response's input items")
    start = 0 if after is None else ids.index(after) + 1
    data = items[start : start + limit]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else "",
        "last_id": data[-1]["id"] if data else "",
        "has_more": start + limit < len(items),
    }


def _parts(role: str, content: Any) -> Objects:
    """Text has one type in the assistant's messages, and another in all others."""
    text: dict[str, Any] = {"type": "input_text"}
    if role == "assistant":
        text = {"type": "output_text", "annotations": []}
    parts = [{"text": content}] if isinstance(content, str) else content
    return [text | p | {"type": text["type"]} if "text" in p else _with_detail(p) for p in parts]


def _with_detail(part: dict[str, Any]) -> dict[str, Any]:
    is_image = part.get("type") == "input_image"
    return {"image_url": None, "detail": "auto"} | part if is_image else part


MAX_RESPONSES = 10_000
MAX_BYTES = 64 << 20
MAX_FILE_BYTES = 256 << 20
_REFERENCE_BYTES = 8


class Stored(NamedTuple):
    response: dict[str, Any]
    input: Objects
    """All the items before the response's output, with those of the responses that it continues."""


class _Pieces:
    """Byte strings that entries share. Each is kept once, until no entry has it."""

    def __init__(self) -> None:
        self.size = 0
        self._kept: dict[bytes, bytes] = {}
        self._uses: Counter[bytes] = Counter()

    def add(self, pieces: list[bytes]) -> list[bytes]:
        """The copies that are kept."""
        self.size += _size_of(pieces, {piece for piece in pieces if piece not in self._kept})
        kept = [self._kept.setdefault(piece, piece) for piece in pieces]
        self._uses.update(kept)
        return kept

    def remove(self, pieces: list[bytes]) -> None:
        self._uses.subtract(pieces)
        unused = {piece for piece in pieces if not self._uses[piece]}
        self.size -= _size_of(pieces, unused)
        for piece in unused:
            del self._kept[piece], self._uses[piece]


def _size_of(references: list[bytes], pieces: set[bytes]) -> int:
    return _REFERENCE_BYTES * len(references) + sum(map(len, pieces))


class _Entry(NamedTuple):
    """Lines of JSON without their large files. One of those follows each text that ends no line."""

    texts: list[bytes]
    files: list[bytes]

    def lines(self, count: int | None) -> bytes:
        """The first `count` of them, or all."""
        pieces, files, ended = [], iter(self.files), 0
        for text in self.texts:
            pieces.append(text)
            if not text.endswith(b"\n"):
                pieces.append(next(files))
            elif (ended := ended + 1) == count:
                break
        return b"".join(pieces)


def _key_of(item_id: object) -> str:
    """An item's id leads to its response: `msg_KEY_0` is an item of `resp_KEY`."""
    return f"{item_id}_".split("_")[1]


class NotStoredError(RequestError):
    """An id leads to nothing. That is a 404 for an id in the path, and a 400 for one in the body."""

    def __init__(self, id: object, param: str, code: str | None = None, status: int = 400) -> None:
        why = "it was deleted or not stored, has expired, or is from before a restart"
        super().__init__(f"{param}: {str(id)[:80]!r} was not found: {why}", param, code)
        self.status = status


class ResponseStore:
    """Recent responses, by their ids.

    An entry is the JSON of a response's output, of the response, and of all its input, so it stays
    usable when earlier responses are evicted or deleted. Each item and field has a line of its own, and
    entries share equal lines and files. So a step of a conversation adds only what is new in it. The
    event loop saves and worker threads look up. Even a lookup reorders the entries, so both take the
    lock.
    """

    def __init__(self) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._texts, self._files = _Pieces(), _Pieces()
        self._lock = threading.Lock()

    def save(self, stored: Stored) -> None:
        """A conversation that alone is over a limit is not kept."""
        fields = (stored.response | {"output": None}).items()
        lines = [stored.response["output"], len(fields), *fields, *stored.input]
        id, entry = (
            stored.response["id"],
            "".join(f"{json.dumps(line)}\n" for line in lines).encode(),
        )
        pieces = split_at_files(entry)
        texts = [line for text in pieces[::2] for line in text.splitlines(keepends=True)]
        files = pieces[1::2]
        if _size_of(texts, {*texts}) > MAX_BYTES or _size_of(files, {*files}) > MAX_FILE_BYTES:
            return
        with self._lock:
            self._remove(id)
            self._entries[id] = _Entry(self._texts.add(texts), self._files.add(files))
            while len(self._entries) > MAX_RESPONSES or self._texts.size > MAX_BYTES:
                self._remove(next(iter(self._entries)))
            while self._files.size > MAX_FILE_BYTES:
                self._remove(next(key for key, each in self._entries.items() if each.files))

    def _read(self, id: str, lines: int | None = None) -> bytes | None:
        """The entry, or its first `lines`."""
        with self._lock:
            if (entry := self._entries.get(id)) is None:
                return None
            self._entries.move_to_end(id)
        return entry.lines(lines)

    def get(self, id: str) -> Stored:
        if not (stored := self._find(id)):
            raise NotStoredError(id, "response_id", status=404)
        return stored

    def delete(self, id: str) -> None:
        with self._lock:
            if not self._remove(id):
                raise NotStoredError(id, "response_id", status=404)

    def conversation(self, id: str) -> Objects:
        """All items up to and including that response's output."""
        if not (stored := self._find(id)):
            raise NotStoredError(id, "previous_response_id", "previous_response_not_found")
        return [*stored.input, *stored.response["output"]]

    def latest(self, previous_id: str | None, items: Objects) -> dict[str, Any]:
        """The last response of a conversation, by the ids in its `items`. Empty if none is kept."""
        keys = (
            key
            for item in reversed(items)
            for key in (_key_of(item.get("id")), request_id_of(str(item.get("call_id"))))
        )
        found = map(self._find, chain((f"resp_{key}" for key in keys), [previous_id or ""]))
        return next((stored.response for stored in found if stored), {})

    def item(self, id: Any, where: str) -> dict[str, Any]:
        for item in self._items_of(_key_of(id)):
            if item["id"] == id:
                return item
        raise NotStoredError(id, where)

    def _items_of(self, key: str) -> Iterator[dict[str, Any]]:
        """The output comes first, since most references are to that, and it is quick to read."""
        yield from json.loads(self._read(f"resp_{key}", 1) or "[]")
        if stored := self._find(f"resp_{key}"):
            yield from listed_items(stored.input, key)

    def _find(self, id: str) -> Stored | None:
        if (entry := self._read(id)) is None:
            return None
        output, count, *rest = json.loads(b"[%b]" % entry[:-1].replace(b"\n", b","))
        return Stored(dict(rest[:count]) | {"output": output}, rest[count:])

    def _remove(self, id: str) -> bool:
        if entry := self._entries.pop(id, None):
            self._texts.remove(entry.texts)
            self._files.remove(entry.files)
        return bool(entry)
