"""Large byte buffers that go back to the system as soon as they are dropped."""

import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

_LARGE = 1 << 20


def new_buffer(size: int) -> NDArray[np.uint8]:
    """The C allocator would keep a freed buffer of up to 32 MiB, so a large one is mapped instead."""
    if size < _LARGE:
        return np.empty(size, np.uint8)
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError as error:
        raise MemoryError(error) from None
    with suppress(AttributeError, OSError):  # only Linux has huge pages, which fault far less often
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
