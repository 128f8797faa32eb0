"""Recent responses, for `previous_response_id`. The least recently used go first."""

import json
import threading
from collections import OrderedDict
from typing import Any

from proxy.api.common.fields import Objects
from proxy.core.errors import RequestError

MAX_RESPONSES = 1000
MAX_BYTES = 64 << 20

_WHY = "it was sent with store set to false, has expired, or is from before a restart"


class ResponseStore:
    def __init__(self) -> None:
        self._kept: OrderedDict[str, bytes] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def keep(self, id: str, conversation: Objects) -> None:
        data = json.dumps(conversation).encode()
        with self._lock:
            self._kept[id] = data
            self._bytes += len(data)
            while len(self._kept) > MAX_RESPONSES or self._bytes > MAX_BYTES:
                self._bytes -= len(self._kept.popitem(last=False)[1])

    def conversation(self, id: str) -> Objects:
        with self._lock:
            if id not in self._kept:
                message = f"previous_response_id: {id[:80]!r} was not found: {_WHY}"
                raise RequestError(message, "previous_response_id", "previous_response_not_found")
            self._kept.move_to_end(id)
            data = self._kept[id]
        items: Objects = json.loads(data)
        return items

    def item(self, id: Any, where: str) -> dict[str, Any]:
        """An output item. Its id holds that of its response."""
        try:
            items = self.conversation(f"resp_{str(id).split('_')[1]}")
            return next(item for item in items if item.get("id") == id)
        except (IndexError, RequestError, StopIteration):
            raise RequestError(f"{where}: {str(id)[:80]!r} was not found: {_WHY}", where) from None
