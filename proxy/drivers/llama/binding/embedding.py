"""A llama.cpp context that pools each sequence of a batch into one vector."""

import ctypes
from collections.abc import Sequence

import numpy as np

from proxy.core.errors import ModelError
from proxy.drivers.embedding import Tokens, Vectors
from proxy.drivers.llama.binding.context import process
from proxy.drivers.llama.binding.library import api, failure
from proxy.drivers.llama.binding.model import Model
from proxy.drivers.llama.fit.shape import ContextLayout


class EmbeddingContext:
    """A llama.cpp context that keeps nothing from one pass to the next.

    A pass holds up to `layout.size` tokens in up to `layout.sequences` texts. llama.cpp pools each
    micro-batch by itself, so `layout.batch_size` may be less than the size only for a causal model
    that takes the last token's state.
    """

    def __init__(self, model: Model, layout: ContextLayout, threads: int) -> None:
        parameters = api.llama_context_default_params()
        parameters.n_ctx = parameters.n_batch = layout.size
        parameters.n_ubatch = layout.batch_size
        parameters.n_seq_max = layout.sequences
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.embeddings = parameters.kv_unified = parameters.no_perf = True
        self._handle = api.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise failure(f"cannot make a context of {layout.size} tokens")
        self._memory = api.llama_get_memory(self._handle)
        self._batch = api.llama_batch_ext_init(self._handle)
        self._layout = layout
        self._threads = threads
        self._model = model

    def embed(self, texts: Sequence[Tokens]) -> Vectors:
        self._check(texts)
        batch, position = self._batch, ctypes.c_int32()
        api.llama_batch_ext_clear(batch)
        for sequence, tokens in enumerate(texts):
            for position.value, token in enumerate(tokens.tolist()):
                if (index := api.llama_batch_ext_add_token(batch, sequence, token)) < 0:
                    raise ModelError(f"llama.cpp refused token {token}")
                api.llama_batch_ext_set_pos(batch, index, position)
                api.llama_batch_ext_set_output_embd(batch, index, True)
        kind = api.LLAMA_PROCESS_TYPE_ENCODE
        if self._memory:
            kind = api.LLAMA_PROCESS_TYPE_DECODE
            api.llama_memory_clear(self._memory, False)
        if status := process(self._handle, kind, batch, self._threads):
            raise failure(f"llama.cpp failed with status {status}")
        return np.stack([self._pooled(sequence) for sequence in range(len(texts))])

    def _check(self, texts: Sequence[Tokens]) -> None:
        """llama.cpp asserts these limits, and a failed assertion would end the process."""
        lengths, layout = [len(tokens) for tokens in texts], self._layout
        if not (
            0 < len(lengths) <= layout.sequences
            and sum(lengths) <= layout.size
            and all(0 < length <= self._model.trained_size for length in lengths)
        ):
            raise ModelError(f"a pass cannot take texts of these lengths: {lengths}")

    def _pooled(self, sequence: int) -> Vectors:
        """A view of llama.cpp's own buffer."""
        if not (row := api.llama_get_embeddings_seq(self._handle, sequence)):
            raise failure("llama.cpp gave no vector")
        return np.ctypeslib.as_array(row, (self._model.width,))

    def close(self) -> None:
        api.llama_batch_ext_free(self._batch)
        api.llama_free(self._handle)
