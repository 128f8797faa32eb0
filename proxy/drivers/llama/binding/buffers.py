"""Reusable buffers for copying state out of a context and into it.

A new buffer costs a page fault for each page, which takes several times as long as the copy itself.
Beside a GPU the buffers are pinned too, so that the device copies at the speed of its link.
"""

import ctypes
import weakref

import numpy as np

from proxy.drivers.llama.backend import State, new_buffer
from proxy.drivers.llama.binding.library import forget_errors, ggml_function, pinned_buffer_type

_ALIGNMENT = 4096


class BufferPool:
    """Lends parts of one region of memory, until the borrower drops them.

    One thread calls `take`, and any may drop a buffer. With `gpu`, the index of a device, the region
    is pinned if that device offers it.
    """

    def __init__(self, size: int = 0, gpu: int | None = None) -> None:
        pinned = _pinned(size, gpu) if size and gpu is not None else None
        self._region = memoryview(pinned or new_buffer(size).data).cast("B")
        self._lent: weakref.WeakValueDictionary[tuple[int, int], State] = (
            weakref.WeakValueDictionary()
        )
        """By their start and end in the region."""

    def take(self, size: int) -> State:
        """The first part of the region that is free and large enough, or else a new buffer."""
        start = 0
        for lent_start, lent_end in sorted(self._lent):
            if lent_start - start >= size:
                break
            start = lent_end + -lent_end % _ALIGNMENT
        if not size or start + size > len(self._region):
            return new_buffer(size)
        buffer = np.frombuffer(self._region[start : start + size], np.uint8)
        self._lent[start, start + size] = buffer
        return buffer


def _pinned(size: int, gpu: int) -> "ctypes.Array[ctypes.c_uint8] | None":
    pointer = ctypes.c_void_p
    kind = pinned_buffer_type(gpu)
    allocate = ggml_function("ggml_backend_buft_alloc_buffer", pointer, pointer, ctypes.c_size_t)
    if not (handle := kind and allocate(kind, size)):
        forget_errors()
        return None
    address = ggml_function("ggml_backend_buffer_get_base", pointer, pointer)(handle)
    region = (ctypes.c_uint8 * size).from_address(address)
    free = ggml_function("ggml_backend_buffer_free", None, pointer)
    weakref.finalize(region, free, handle).atexit = False
    return region
