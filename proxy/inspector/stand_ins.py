"""A request's JSON without its large files, which would soon push every other trace out of memory."""

import base64
import hashlib
import json
import threading
from collections.abc import Iterable
from functools import lru_cache

from cachetools import LRUCache, cached

from proxy.core.images import Image
from proxy.core.request import Message
from proxy.support.base64_files import decode_file, split_at_files
from proxy.support.images import blank

_NO_IMAGE = base64.b64encode(b"left out")
_MAX_REMEMBERED = 1024
"""Each turn of a conversation has the images of the turns before it."""


def with_stand_ins(json_text: bytes, messages: Iterable[Message]) -> bytes:
    """The JSON with a tiny file in the place of each large one. It runs on a worker thread.

    An image that is among those of `messages` becomes a blank one of its size, whose colour is drawn
    from its digest. So a replay has the same tokens and the same cache hits. Any other file was a note
    for the model, and will be one again.
    """
    shown = {image.digest: image for message in messages for _, image in message.images}
    pieces = split_at_files(json_text)
    for index in range(1, len(pieces), 2):
        image: Image | None = shown.get(_digest(pieces[index])) if shown else None
        pieces[index] = _blank(image.width, image.height, image.digest) if image else _NO_IMAGE
    return b"".join(pieces)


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
