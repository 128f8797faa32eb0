"""A pass that gives way to a request. On a CPU, long passes are the efficient ones."""

from collections.abc import Callable

from proxy.core.errors import ModelError
from proxy.drivers.llama.backend import Backend, Feed, PassAbortedError, Row


def decode_unless(
    condition: Callable[[], bool], backend: Backend, feed: Feed
) -> list[list[Row]] | None:
    """Like `Backend.decode`, but it raises `PassAbortedError` as soon as `condition` holds.

    The sequence is then as it was before. The backend must be one that `can_abort`.
    """
    checkpoint = None
    if feed.position and not backend.can_roll_back:
        checkpoint = backend.save_checkpoint(feed.sequence, for_undo=True)
    backend.abort_when(condition)
    try:
        return backend.decode([feed])
    except PassAbortedError:
        if checkpoint is not None:
            if not backend.load_checkpoint(feed.sequence, checkpoint, for_undo=True):
                raise ModelError("llama.cpp cannot undo a pass") from None
        backend.truncate(feed.sequence, feed.position - feed.lag)
        raise
    finally:
        backend.abort_when(None)
