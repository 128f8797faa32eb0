"""A llama.cpp context: running batches, and sharing, truncating and saving its sequences."""

import ctypes
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.drivers.llama.backend import (
    CANDIDATE_ROWS,
    CANDIDATES,
    TOKEN_BITS,
    Candidates,
    Embeddings,
    Feed,
    HiddenState,
    PassAbortedError,
    Row,
    State,
    StateSizes,
)
from proxy.drivers.llama.binding.buffers import BufferPool
from proxy.drivers.llama.binding.library import api, failure, forget_errors, holding_gil
from proxy.drivers.llama.binding.model import Model
from proxy.support.cores import core_share

_NO_ROOM, _ABORTED = 1, 2
"""Statuses of a pass. With the first, llama.cpp says that its KV cache has no room for the batch."""
_FLOATS, _FLOAT_BYTES = ctypes.POINTER(ctypes.c_float), ctypes.sizeof(ctypes.c_float)
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_TOKEN_MASK = (1 << TOKEN_BITS) - 1
_LAST_SEQUENCE = 255
"""A unified KV cache lets this sequence hold cells, however few sequences the context has."""

_clear = holding_gil(api.llama_batch_ext_clear)
_want_logits = holding_gil(api.llama_batch_ext_set_output_logits)
_count_threads = holding_gil(api.llama_n_threads)
_add_token = holding_gil(api.llama_batch_ext_add_token)
_set_position = holding_gil(api.llama_batch_ext_set_pos)
_get_logits = holding_gil(api.llama_get_logits_ith)
_get_candidates = holding_gil(api.llama_get_sampled_candidates_ith)
_count_candidates = holding_gil(api.llama_get_sampled_candidates_count_ith)


class ExpertCache(NamedTuple):
    """llama.cpp's cache on the GPU, of the experts that are in RAM."""

    size: int
    cpu_share: float
    """The share of the misses that the CPU computes. The others are copied into the cache."""


def process(handle: Any, kind: int, batch: Any, threads: int) -> int:
    """One forward pass, on as many of `threads` as the server's other models leave. Gives its status."""
    share = core_share.begin_pass(threads)
    try:
        if share != _count_threads(handle):
            api.llama_set_n_threads(handle, share, share)
        status: int = api.llama_process(handle, kind, batch)
    finally:
        core_share.end_pass()
    return status


class Context:
    """The `Backend` of a real model: a llama.cpp context and one reusable batch.

    All sequences share one KV cache of `size` tokens. The logits that `decode` returns are views of
    llama.cpp's own buffer, so they hold only until the next `decode`. With `head`, it runs the model's
    MTP head and nothing else.

    llama.cpp saves and loads only whole sequences, so a range of cells goes through a scratch
    sequence. That costs no memory, except on a recurrent model, where it needs a state of its own.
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
        experts: ExpertCache | None = None,
    ) -> None:
        parameters = api.llama_context_default_params()
        parameters.n_ctx = size
        parameters.n_batch = parameters.n_ubatch = batch_size
        has_scratch = model.recurrent and not head
        self._scratch = sequences if has_scratch else _LAST_SEQUENCE
        parameters.n_seq_max = sequences + has_scratch
        # llama.cpp asserts that a batch is longer than a feed that can be rolled back.
        parameters.n_rs_seq = max(min(snapshots, batch_size - 2, size - 2), 0)
        if head:
            parameters.ctx_type = api.LLAMA_CONTEXT_TYPE_MTP
        parameters.n_outputs_max = max(min(max_outputs, batch_size, size), parameters.n_seq_max)
        parameters.n_outputs_max_per_seq = CANDIDATE_ROWS  # it binds only the back-end samplers
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.kv_unified = parameters.no_perf = True
        parameters.swa_full = False
        if experts:
            parameters.moe_cache_size, parameters.moe_cache_cpu_share = experts
        parameters.type_k = parameters.type_v = getattr(api, f"GGML_TYPE_{cache_type.upper()}")
        self._handle = api.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise failure(f"cannot make a context of {size} tokens")
        self._memory = api.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError("this model keeps no state between tokens, so it cannot generate text")
        self._batch = api.llama_batch_ext_init(self._handle)
        self.outputs = Outputs(self._handle, sequences, model.tokens)
        self._width = model.width
        self._threads = threads
        self._gpu = model.first_gpu
        self._buffers = BufferPool()
        self._blanks: list[State] = []
        """Checkpoints that hold next to nothing; see `_keep_only_cells`."""
        # DeepSeek V4 keeps each sequence's compressed state apart, and can cut none of it. It also
        # only queues a copy, which the next pass carries out over whatever was loaded meanwhile.
        # So it counts as having no cells, and its checkpoints hold its whole state.
        self._has_cells: bool = api.llama_memory_seq_rm(self._memory, 0, 0, 1)
        self.size = size
        self.sequences = sequences
        self.batch_size: int = min(api.llama_n_ubatch(self._handle), size)
        self.max_outputs: int = min(parameters.n_outputs_max, self.batch_size)
        self.window: int = api.llama_model_n_swa(model.handle)
        self.can_truncate = not (model.recurrent or model.windowed)
        self.can_roll_back = head or not model.recurrent
        self.snapshots: int = api.llama_n_rs_seq(self._handle)
        self.can_abort = self._gpu is None
        if head:
            self.keep_hidden_states()

    def keep_hidden_states(self) -> None:
        """From now on a pass keeps one for each row of logits, which adds no work to a prefill."""
        api.llama_set_embeddings_nextn(self._handle, True, True)

    def decode(self, feeds: list[Feed]) -> list[list[Row]] | None:
        if (count := sum(feed.outputs for feed in feeds)) > self.max_outputs:
            # llama.cpp asserts this limit, and a failed assertion would end the process.
            raise ModelError(f"a pass asks for {count} rows of logits, of {self.max_outputs}")
        batch = self._batch
        _clear(batch)
        wanted = []
        for feed in feeds:
            index = self._add_image(feed, feed.image) if feed.image else self._add_tokens(feed)
            if feed.states:
                self._set_states(index + 1 - len(feed.tokens), feed.states)
            wanted.append(range(index + 1 - feed.outputs, index + 1))
            for row in wanted[-1]:
                _want_logits(batch, row, True)
        status = self._process(causal=not (image := feeds[0].image) or image.causal)
        if status == _NO_ROOM:
            forget_errors()
            return None
        if status == _ABORTED:
            forget_errors()
            raise PassAbortedError
        if status:
            raise failure(f"llama.cpp failed with status {status}")
        api.llama_synchronize(self._handle)
        first = next((each.start for each in wanted if each), None)
        rows = iter(() if first is None else self.outputs.rows(first, count))
        return [list(islice(rows, len(each))) for each in wanted]

    def abort_when(self, condition: Callable[[], bool] | None) -> None:
        kind = api.ggml_abort_callback
        self._abort_callback = kind(lambda _: condition()) if condition else kind()  # kept alive
        api.llama_set_abort_callback(self._handle, self._abort_callback, None)

    def _add_tokens(self, feed: Feed) -> int:
        """Returns the index of the last in the batch, as does `_add_image`."""
        batch, position, index = self._batch, ctypes.c_int32(), -1
        for at, token in enumerate(feed.tokens, feed.position - feed.lag):
            index = _add_token(batch, feed.sequence, token & _TOKEN_MASK)
            if index < 0:
                raise ModelError(f"llama.cpp refused token {token}")
            position.value = at
            _set_position(batch, index, position)
        return index

    def _add_image(self, feed: Feed, image: Embeddings) -> int:
        index = -1
        for row, position in zip(image.rows, image.positions, strict=True):
            embedding = api.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            index = api.llama_batch_ext_add_embd(self._batch, feed.sequence, embedding)
            if index < 0:
                raise failure("llama.cpp refused an image's embedding")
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

    def _set_states(self, first: int, states: Sequence[HiddenState]) -> None:
        for index, state in enumerate(states, first):
            row = api.llama_embd(state.ctypes.data_as(_FLOATS), 1, len(state))
            if not api.llama_batch_ext_set_embd_state(self._batch, index, row):
                raise failure("llama.cpp refused a hidden state")

    def hidden_state(self, index: int) -> HiddenState:
        if not (row := api.llama_get_embeddings_nextn_ith(self._handle, index)):
            raise failure("llama.cpp kept no hidden state")
        return np.frombuffer(ctypes.string_at(row, self._width * _FLOAT_BYTES), np.float32)

    def truncate(self, sequence: int, length: int) -> None:
        if not api.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise ModelError(f"llama.cpp cannot cut a sequence back to {length} tokens")

    def measure_state(self) -> StateSizes:
        empty = self.save_checkpoint(0)
        self.decode([Feed(0, 0, [0], 1)])
        checkpoint = self.checkpoint_size(0)
        cell = self._state_size(0, partial=False) - checkpoint
        if not self.can_truncate and self._has_cells:
            self._blanks = [empty]
            if self.window:
                self.load_checkpoint(0, empty)
                self._blanks.append(self.save_checkpoint(0))
                checkpoint += (len(self._blanks[1]) - len(empty)) * min(self.window, self.size)
        self.truncate(0, 0)
        return StateSizes(cell, 0 if self.can_truncate else checkpoint)

    def reserve_buffers(self, size: int) -> None:
        self._buffers = BufferPool(size, self._gpu)

    def buffer(self, size: int) -> State:
        return self._buffers.take(size)

    def share_cells(self, source: int, target: int, length: int) -> None:
        if not (length and self._has_cells):
            return self.truncate(target, 0)
        api.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._keep_only_cells(target, range(length))

    def save_cells(self, sequence: int, positions: range) -> State:
        if not self._has_cells:
            return self.buffer(0)
        scratch = self._scratch
        # A sequence beyond the context's own cannot be saved. So it only holds on to the cells,
        # while the sequence itself is cut down, saved, and then given them back.
        cut = sequence if scratch == _LAST_SEQUENCE else scratch
        api.llama_memory_seq_cp(self._memory, sequence, scratch, -1, -1)
        try:
            self._keep_only_cells(cut, positions)
            return self._save(cut, partial=False)
        finally:
            if cut == sequence:
                self.truncate(sequence, 0)
                api.llama_memory_seq_cp(self._memory, scratch, sequence, -1, -1)
            self.truncate(scratch, 0)

    def load_cells(self, sequence: int, state: State, positions: range) -> bool:
        if not self._has_cells:
            return True
        if loaded := self._load(self._scratch, state, partial=False):
            self._cut_to(self._scratch, positions)
            api.llama_memory_seq_cp(self._memory, self._scratch, sequence, -1, -1)
        self.truncate(self._scratch, 0)
        return loaded

    def checkpoint_size(self, sequence: int) -> int:
        return self._state_size(sequence, partial=self._has_cells)

    def save_checkpoint(self, sequence: int, *, for_undo: bool = False) -> State:
        return self._save(sequence, partial=for_undo or self._has_cells)

    def load_checkpoint(self, sequence: int, state: State, *, for_undo: bool = False) -> bool:
        return self._load(sequence, state, partial=for_undo or self._has_cells)

    def _keep_only_cells(self, sequence: int, positions: range) -> None:
        """No call removes a window or a recurrent state alone, but loading a checkpoint replaces it.

        An empty checkpoint removes a recurrent state. llama.cpp skips an empty window, so a second
        checkpoint has a window of one token, which stays until a real checkpoint replaces it.
        """
        for blank in self._blanks:
            self.load_checkpoint(sequence, blank)
        self._cut_to(sequence, positions)

    def _cut_to(self, sequence: int, positions: range) -> None:
        if positions.start:
            api.llama_memory_seq_rm(self._memory, sequence, 0, positions.start)
        self.truncate(sequence, positions.stop)

    def _state_size(self, sequence: int, *, partial: bool) -> int:
        size: int = api.llama_state_seq_get_size_ext(self._handle, sequence, int(partial))
        return size

    def _save(self, sequence: int, *, partial: bool) -> State:
        state = self.buffer(self._state_size(sequence, partial=partial))
        address = ctypes.cast(state.ctypes.data, _BYTES)
        if not api.llama_state_seq_get_data_ext(
            self._handle, address, len(state), sequence, int(partial)
        ):
            raise failure("llama.cpp cannot save a sequence")
        return state

    def _load(self, sequence: int, state: State, *, partial: bool) -> bool:
        address = ctypes.cast(state.ctypes.data, _BYTES)
        read = api.llama_state_seq_set_data_ext(
            self._handle, address, len(state), sequence, int(partial)
        )
        forget_errors()
        return bool(read)

    def close(self) -> None:
        self.outputs.close()
        api.llama_batch_ext_free(self._batch)
        api.llama_free(self._handle)


class Outputs:
    """Reads a pass's rows of logits: whole, or cut to their best tokens by back-end samplers."""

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
