"""A llama.cpp context: running batches, and copying, truncating and saving its sequences."""

import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from proxy.core.errors import ModelError
from proxy.drivers.llama.backend import Embeddings, Feed, HiddenState, Logits
from proxy.drivers.llama.binding.library import api, cause, forget_errors
from proxy.drivers.llama.binding.model import Model
from proxy.support.cores import core_share

_NO_ROOM = 1
"""The status with which llama.cpp says that its KV cache has no room for a batch."""
_FLOATS, _FLOAT_BYTES = ctypes.POINTER(ctypes.c_float), ctypes.sizeof(ctypes.c_float)


def process(handle: Any, kind: int, batch: Any, threads: int) -> int:
    """One forward pass, on as many of `threads` as the server's other models leave. Gives its status."""
    share = core_share.begin_pass(threads)
    try:
        api.llama_set_n_threads(handle, share, share)
        status: int = api.llama_process(handle, kind, batch)
    finally:
        core_share.end_pass()
    return status


class Context:
    """The `Backend` of a real model. It owns a llama.cpp context and one reusable batch.

    All sequences share one KV cache of `size` tokens. The logits that `decode` returns are views of
    llama.cpp's own buffer, so they hold only until the next `decode`. A context is not thread-safe:
    the thread that loads the model uses it first, and from then on only the engine thread does.
    It must be closed before its model. With `head`, it runs the model's MTP head and nothing else.
    """

    def __init__(
        self,
        model: Model,
        size: int,
        sequences: int,
        threads: int,
        cache_type: str = "f16",
        *,
        batch_size: int = 512,
        max_outputs: int = 128,
        snapshots: int = 0,
        head: bool = False,
    ) -> None:
        parameters = api.llama_context_default_params()
        parameters.n_ctx = size
        parameters.n_batch = parameters.n_ubatch = batch_size
        parameters.n_seq_max = sequences
        # llama.cpp asserts that a batch is longer than a feed that can be rolled back.
        parameters.n_rs_seq = max(min(snapshots, batch_size - 2, size - 2), 0)
        if head:
            parameters.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP
        parameters.n_outputs_max = max(min(max_outputs, batch_size, size), sequences)
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.kv_unified = parameters.no_perf = True
        parameters.swa_full = False
        parameters.type_k = parameters.type_v = getattr(api, f"GGML_TYPE_{cache_type.upper()}")
        self._handle = api.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise ModelError(f"cannot make a context of {size} tokens: {cause()}")
        self._memory = api.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError("this model keeps no state between tokens, so it cannot generate text")
        self._batch = api.llama_batch_ext_init(self._handle)
        self._row = ctypes.c_float * model.tokens
        self._width = model.width
        self._threads = threads
        self._rolled_back: dict[int, int] = {}
        """For each sequence, the length to which it was last truncated by a snapshot."""
        self.size = size
        self.sequences = sequences
        self.batch_size: int = min(api.llama_n_ubatch(self._handle), size)
        self.max_outputs: int = min(parameters.n_outputs_max, self.batch_size)
        self.window: int = api.llama_model_n_swa(model.handle)
        self.can_truncate = not (model.recurrent or model.windowed)
        self.can_roll_back = head or not model.recurrent
        self.snapshots: int = api.llama_n_rs_seq(self._handle)
        if head:
            self.keep_hidden_states()

    def keep_hidden_states(self) -> None:
        """From now on a pass keeps one for each row of logits, which adds no work to a prefill."""
        api.llama_set_embeddings_nextn(self._handle, True, True)

    def decode(self, feeds: list[Feed]) -> list[list[Logits]] | None:
        if (count := sum(feed.outputs for feed in feeds)) > self.max_outputs:
            # llama.cpp asserts this limit, and a failed assertion would end the process.
            raise ModelError(f"a pass asks for {count} rows of logits, of {self.max_outputs}")
        batch = self._batch
        api.llama_batch_ext_clear(batch)
        wanted = []
        for feed in feeds:
            index = self._add_image(feed, feed.image) if feed.image else self._add_tokens(feed)
            if feed.states:
                self._set_states(index + 1 - len(feed.tokens), feed.states)
            wanted.append(range(index + 1 - feed.outputs, index + 1))
            for row in wanted[-1]:
                api.llama_batch_ext_set_output_logits(batch, row, True)
        status = self._process(causal=not (image := feeds[0].image) or image.causal)
        if status == _NO_ROOM:
            forget_errors()
            return None
        if status:
            raise ModelError(f"llama.cpp failed with status {status}: {cause()}")
        if not any(wanted):
            api.llama_synchronize(self._handle)
        return [[self._logits(row) for row in rows] for rows in wanted]

    def _add_tokens(self, feed: Feed) -> int:
        """Returns the index of the last in the batch, as does `_add_image`."""
        batch, position, index = self._batch, ctypes.c_int32(), -1
        for at, token in enumerate(feed.tokens, feed.position - feed.lag):
            index = api.llama_batch_ext_add_token(batch, feed.sequence, token)
            if index < 0:
                raise ModelError(f"llama.cpp refused token {token}")
            position.value = at
            api.llama_batch_ext_set_pos(batch, index, position)
        return index

    def _add_image(self, feed: Feed, image: Embeddings) -> int:
        index = -1
        for row, position in zip(image.rows, image.positions, strict=True):
            embedding = api.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            index = api.llama_batch_ext_add_embd(self._batch, feed.sequence, embedding)
            if index < 0:
                raise ModelError(f"llama.cpp refused an image's embedding: {cause()}")
            api.llama_batch_ext_set_pos(self._batch, index, (ctypes.c_int32 * 4)(*position))
        return index

    def _process(self, *, causal: bool) -> int:
        if not causal:
            api.llama_set_causal_attn(self._handle, False)
        try:
            return process(self._handle, api.LLAMA_PROCESS_TYPE_DECODE, self._batch, self._threads)
        finally:
            if not causal:
                api.llama_set_causal_attn(self._handle, True)

    def _logits(self, row: int) -> Logits:
        address = ctypes.addressof(api.llama_get_logits_ith(self._handle, row).contents)
        return np.frombuffer(memoryview(self._row.from_address(address)), np.float32)

    def _set_states(self, first: int, states: Sequence[HiddenState]) -> None:
        for index, state in enumerate(states, first):
            row = api.llama_embd(state.ctypes.data_as(_FLOATS), 1, len(state))
            if not api.llama_batch_ext_set_embd_state(self._batch, index, row):
                raise ModelError(f"llama.cpp refused a hidden state: {cause()}")

    def hidden_state(self, index: int) -> HiddenState:
        if not (row := api.llama_get_embeddings_nextn_ith(self._handle, index)):
            raise ModelError(f"llama.cpp kept no hidden state: {cause()}")
        return np.frombuffer(ctypes.string_at(row, self._width * _FLOAT_BYTES), np.float32)

    def copy(self, source: int, target: int) -> None:
        # Until its next pass, a rollback is only a note on the source that names a snapshot. A copy
        # would share the state without the note, whereas saving follows it.
        length = api.llama_memory_seq_pos_max(self._memory, source) + 1
        state = self.save(source, partial=True) if self._rolled_back.get(source) == length else None
        api.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        if state and not self.load(target, state, partial=True):
            raise ModelError("llama.cpp cannot copy a sequence that was rolled back")

    def truncate(self, sequence: int, length: int) -> None:
        if self.snapshots and 0 < length <= api.llama_memory_seq_pos_max(self._memory, sequence):
            self._rolled_back[sequence] = length
        if not api.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise ModelError(f"llama.cpp cannot cut a sequence back to {length} tokens")

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        size: int = api.llama_state_seq_get_size_ext(self._handle, sequence, int(partial))
        return size

    def save(self, sequence: int, *, partial: bool = False) -> bytearray:
        state = bytearray(self.state_size(sequence, partial=partial))
        view = (ctypes.c_uint8 * len(state)).from_buffer(state)
        api.llama_state_seq_get_data_ext(self._handle, view, len(state), sequence, int(partial))
        return state

    def load(self, sequence: int, state: bytearray, *, partial: bool = False) -> bool:
        view = (ctypes.c_uint8 * len(state)).from_buffer(state)
        read = api.llama_state_seq_set_data_ext(
            self._handle, view, len(state), sequence, int(partial)
        )
        forget_errors()
        return bool(read)

    def save_file(self, sequence: int, path: Path) -> bool:
        no_tokens = (ctypes.c_int32 * 1)()
        written = api.llama_state_seq_save_file(self._handle, bytes(path), sequence, no_tokens, 0)
        forget_errors()
        return bool(written) and written == path.stat().st_size

    def load_file(self, sequence: int, path: Path) -> bool:
        tokens, count = (ctypes.c_int32 * 1)(), ctypes.c_size_t()
        read = api.llama_state_seq_load_file(self._handle, bytes(path), sequence, tokens, 1, count)
        forget_errors()
        return bool(read)

    def close(self) -> None:
        api.llama_batch_ext_free(self._batch)
        api.llama_free(self._handle)
