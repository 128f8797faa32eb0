"""Recent responses, to be fetched again or continued. The least recently used is evicted first."""

import json
import threading
from itertools import chain, zip_longest
from typing import Any, NamedTuple

from cachetools import LRUCache

from proxy.api.common.fields import Objects
from proxy.api.responses.input_items import listed_items
from proxy.core.errors import RequestError
from proxy.support.base64_files import split_at_files

MAX_RESPONSES = 1000
MAX_BYTES = 64 << 20
MAX_FILE_BYTES = 256 << 20


class Stored(NamedTuple):
    response: dict[str, Any]
    input: Objects
    """All the items before the response's output, with those of the responses that it continues."""


class _Entry(NamedTuple):
    """JSON without its large files. The key of one of those stands between each two `texts`."""

    texts: list[bytes]
    files: list[int]

    def size(self) -> int:
        return sum(map(len, self.texts))


class NotStoredError(RequestError):
    """An id leads to nothing. That is a 404 for an id in the path, and a 400 for one in the body."""

    def __init__(self, id: object, param: str, code: str | None = None, status: int = 400) -> None:
        why = "it was deleted or not stored, has expired, or is from before a restart"
        super().__init__(f"{param}: {str(id)[:80]!r} was not found: {why}", param, code)
        self.status = status


class ResponseStore:
    """Owns recent responses, by their ids.

    An entry is the JSON of a `Stored`, so it stays usable when earlier responses are evicted or
    deleted. Only its images are shared with other entries: `_files` has each once, by its hash, and an
    entry that has lost one has expired. The caches enforce the limits in bytes, and `write`
    `MAX_RESPONSES`. The event loop saves and worker threads look up. Even a lookup reorders a cache, so
    both take the lock.
    """

    def __init__(self) -> None:
        self._cache: LRUCache[str, _Entry] = LRUCache(MAX_BYTES, getsizeof=_Entry.size)
        self._files: LRUCache[int, bytes] = LRUCache(MAX_FILE_BYTES, getsizeof=len)
        self._lock = threading.Lock()

    def save(self, stored: Stored) -> None:
        self.write(stored.response["id"], json.dumps(stored).encode())

    def write(self, id: str, entry: bytes) -> None:
        """A conversation that alone is over a limit is not kept."""
        pieces = split_at_files(entry)
        files = {hash(file): file for file in pieces[1::2]}
        kept = _Entry(pieces[::2], [hash(file) for file in pieces[1::2]])
        with self._lock:
            if kept.size() > self._cache.maxsize or len(entry) - kept.size() > self._files.maxsize:
                return
            self._files.update(files)
            self._cache[id] = kept
            if len(self._cache) > MAX_RESPONSES:
                self._cache.popitem()

    def read(self, id: str) -> bytes | None:
        with self._lock:
            entry = self._cache.get(id)
            if entry is None or not all(key in self._files for key in entry.files):
                return None
            files = [self._files[key] for key in entry.files]
        return b"".join(chain.from_iterable(zip_longest(entry.texts, files, fillvalue=b"")))

    def get(self, id: str) -> Stored:
        if not (stored := self._find(id)):
            raise NotStoredError(id, "response_id", status=404)
        return stored

    def delete(self, id: str) -> None:
        with self._lock:
            if self._cache.pop(id, None) is None:
                raise NotStoredError(id, "response_id", status=404)

    def conversation(self, id: str) -> Objects:
        """All items up to and including that response's output."""
        if not (stored := self._find(id)):
            raise NotStoredError(id, "previous_response_id", "previous_response_not_found")
        return [*stored.input, *stored.response["output"]]

    def item(self, id: Any, where: str) -> dict[str, Any]:
        """An item's id leads to its response: `msg_KEY_0` is an item of `resp_KEY`."""
        _, key, *_ = f"{id}_".split("_")
        if stored := self._find(f"resp_{key}"):
            for item in (*stored.response["output"], *listed_items(stored.input, key)):
                if item["id"] == id:
                    return dict(item)
        raise NotStoredError(id, where)

    def _find(self, id: str) -> Stored | None:
        entry = self.read(id)
        return None if entry is None else Stored(*json.loads(entry))
