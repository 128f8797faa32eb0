"""Reading a pass's rows of logits: whole, or cut to their best tokens by back-end samplers."""

import ctypes
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proxy.drivers.llama.backend import CANDIDATES, Candidates, Row
from proxy.drivers.llama.binding.library import api, holding_gil

_get_logits = holding_gil(api.llama_get_logits_ith)
_get_candidates = holding_gil(api.llama_get_sampled_candidates_ith)
_count_candidates = holding_gil(api.llama_get_sampled_candidates_count_ith)


class Outputs:
    """Owns the back-end samplers of one context's sequences. It must be closed before the context."""

    def __init__(self, handle: Any, sequences: int, tokens: int) -> None:
        self._handle = handle
        self._sequences = sequences
        self._tokens = tokens
        self._samplers: list[Any] = []

    def pick_on_device(self, on_device: bool) -> None:
        """llama.cpp lets a sampler be attached only once, so each time gets new ones."""
        self.close()
        for sequence in range(self._sequences if on_device and self._tokens > CANDIDATES else 0):
            chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
            api.llama_sampler_chain_add(chain, api.llama_sampler_init_top_k(CANDIDATES))
            api.llama_set_sampler(self._handle, sequence, chain)
            self._samplers.append(chain)

    def rows(self, first: int, count: int) -> list[Row]:
        """Those of the last pass, which must have ended. `first` is the first one's place in the batch.

        They lie one after another in llama.cpp's buffer, each with room for the whole vocabulary.
        """
        scores = _matrix(_address(_get_logits(self._handle, first)), count, self._tokens, "f")
        # A device that cannot run the samplers gives whole rows all the same.
        if not (self._samplers and _count_candidates(self._handle, first)):
            return list(scores)
        tokens = _matrix(_address(_get_candidates(self._handle, first)), count, self._tokens, "i")
        return list(map(Candidates, tokens[:, :CANDIDATES], scores[:, :CANDIDATES]))

    def close(self) -> None:
        for sequence, chain in enumerate(self._samplers):
            api.llama_set_sampler(self._handle, sequence, None)
            api.llama_sampler_free(chain)
        self._samplers.clear()


def _address(pointer: Any) -> int:
    return ctypes.addressof(pointer.contents)


@lru_cache(64)
def _matrix(address: int, rows: int, columns: int, kind: str) -> NDArray[Any]:
    """A view of four-byte numbers. It is kept, since the next pass most often needs the same."""
    memory = (ctypes.c_int32 * (rows * columns)).from_address(address)
    return np.frombuffer(memoryview(memory), kind).reshape(rows, columns)
