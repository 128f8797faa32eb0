"""Recent responses, for `previous_response_id`. The least recently used is evicted first."""

import json
import threading
from typing import Any

from cachetools import LRUCache

from proxy.api.common.fields import Objects
from proxy.core.errors import RequestError

MAX_RESPONSES = 1000
MAX_BYTES = 64 << 20

_WHY_MISSING = "it was sent with store set to false, has expired, or is from before a restart"


class ResponseStore:
    """Owns the conversations that recent responses ended, by response id.

    An entry is the JSON of all items up to and including that response's output, so it stays usable
    when earlier responses are evicted. The cache enforces `MAX_BYTES`, and `save` `MAX_RESPONSES`.
    The event loop saves and worker threads look up. Even a lookup reorders the cache, so both take
    the lock.
    """

    def __init__(self) -> None:
        self._cache: LRUCache[str, bytes] = LRUCache(MAX_BYTES, getsizeof=len)
        self._lock = threading.Lock()

    def save(self, id: str, conversation: Objects) -> None:
        """A conversation that alone is over `MAX_BYTES` is not kept."""
        data = json.dumps(conversation).encode()
        with self._lock:
            if len(data) > self._cache.maxsize:
                return
            self._cache[id] = data
            if len(self._cache) > MAX_RESPONSES:
                self._cache.popitem()

    def conversation(self, id: str) -> Objects:
        with self._lock:
            data = self._cache.get(id)
        if data is None:
            message = f"previous_response_id: {id[:80]!r} was not found: {_WHY_MISSING}"
            raise RequestError(message, "previous_response_id", "previous_response_not_found")
        items: Objects = json.loads(data)
        return items

    def item(self, id: Any, where: str) -> dict[str, Any]:
        """An output item. Its id leads to its response: `msg_KEY_0` is an item of `resp_KEY`."""
        try:
            items = self.conversation(f"resp_{str(id).split('_')[1]}")
            return next(item for item in items if item.get("id") == id)
        except (IndexError, RequestError, StopIteration):
            message = f"{where}: {str(id)[:80]!r} was not found: {_WHY_MISSING}"
            raise RequestError(message, where) from None
