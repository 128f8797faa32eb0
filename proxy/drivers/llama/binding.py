"""llama.cpp's C API. This is the one module that touches ctypes."""

import ctypes
import logging
import os
from collections import deque
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from proxy.drivers.llama.backend import Feed, Logits
from proxy.errors import ModelError
from proxy.settings import Placement
from proxy.vocabulary import Vocabulary, tokens_after

try:
    from llama_cpp import __version__, _ggml, llama_cpp
except (ImportError, OSError, RuntimeError) as error:
    if "libcuda.so" in str(error):
        raise ModelError(
            "this is a CUDA build, and the NVIDIA driver (libcuda.so.1) is missing; start the "
            "container with --gpus all and the NVIDIA Container Toolkit, or use a CPU build"
        ) from None
    raise ModelError(f"llama.cpp cannot be loaded: {error}") from None

_api: Any = llama_cpp
VERSION: str = __version__
BATCH_SIZE = 512

_log = logging.getLogger("proxy.llama")
_errors: deque[str] = deque(maxlen=8)
_listeners: list[Callable[[str], None]] = []
_ERROR_LEVEL = 4
_GPU_TYPES = (1, 2)
_NO_ROOM = 1


def _on_log(level: int, text: bytes, _data: object) -> None:
    line = text.decode(errors="replace").strip()
    if level == _ERROR_LEVEL:
        _errors.append(line)
    for listener in _listeners:
        listener(line)
    _log.debug("%s", line)


@cache
def _start() -> object:
    """Returns the log callback, which must stay alive."""
    callback = _api.llama_log_callback(_on_log)
    _api.llama_log_set(callback, None)
    _api.llama_backend_init()
    _errors.clear()
    return callback


def _cause() -> str:
    """llama.cpp's first complaint since the last one was read."""
    cause = " ".join(_errors[0].split(": ", 1)[-1].split()) if _errors else "no cause was given"
    _errors.clear()
    return cause


@cache
def _base() -> Any:
    return _ggml.ctypes_ext.load_shared_library("ggml-base", _ggml.libggml_base_path)  # type: ignore[attr-defined]


def gpus() -> list[tuple[str, int]]:
    """Each usable GPU's name and free bytes."""
    _start()
    ggml, found = _ggml.libggml, []
    ggml.ggml_backend_dev_count.restype = ctypes.c_size_t
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    base = _base()
    base.ggml_backend_dev_description.restype = ctypes.c_char_p
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        base.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
        name = base.ggml_backend_dev_description(device).decode(errors="replace")
        if base.ggml_backend_dev_type(device) in _GPU_TYPES:
            found.append((name, free.value))
    return found


def quantize(source: Path, target: Path, kind: str, on_tensor: Callable[[], None]) -> None:
    _start()
    parameters = _api.llama_model_quantize_default_params()
    parameters.ftype = getattr(_api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    _listeners.append(lambda line: on_tensor() if line.startswith("[") else None)
    try:
        if _api.llama_model_quantize(bytes(source), bytes(target), ctypes.byref(parameters)):
            raise ModelError(f"cannot quantise to {kind}: {_cause()}")
    finally:
        _listeners.pop()


def _place(parameters: Any, placement: Placement) -> object:
    """Returns the arrays that `parameters` now points to, which must stay alive."""
    parameters.split_mode = getattr(_api, f"LLAMA_SPLIT_MODE_{placement.split_mode.upper()}")
    if len(placement.tensor_split) > _api.llama_max_devices():
        raise ModelError(f"--tensor-split takes at most {_api.llama_max_devices()} shares")
    shares = (ctypes.c_float * _api.llama_max_devices())(*placement.tensor_split)
    if placement.tensor_split:
        parameters.tensor_split = shares
    overrides = (_Override * 2)()  # the second, empty, ends the list
    if placement.cpu_moe:
        cpu = _base().ggml_backend_cpu_buffer_type
        cpu.restype = ctypes.c_void_p
        overrides[0] = _Override(rb"\.ffn_\w+_(ch)?exps", cpu())
        parameters.tensor_buft_overrides = ctypes.addressof(overrides)
    return shares, overrides


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class Model:
    def __init__(
        self,
        path: Path,
        gpu_layers: int,
        placement: Placement | None = None,
        *,
        vocabulary_only: bool = False,
    ) -> None:
        _start()
        parameters = _api.llama_model_default_params()
        self._placed = _place(parameters, placement) if placement else None
        parameters.n_gpu_layers = gpu_layers
        parameters.vocab_only = vocabulary_only
        self.handle = _api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.handle:
            raise ModelError(f"cannot load {path}: {_cause()}")
        self._vocab = _api.llama_model_get_vocab(self.handle)
        self.trained_size: int = _api.llama_model_n_ctx_train(self.handle)
        self.layers: int = _api.llama_model_n_layer(self.handle)
        self.bytes: int = _api.llama_model_size(self.handle)
        self.tokens: int = _api.llama_vocab_n_tokens(self._vocab)
        self.windowed: bool = _api.llama_model_n_swa(self.handle) > 0
        self.recurrent = bool(
            _api.llama_model_is_recurrent(self.handle) or _api.llama_model_is_hybrid(self.handle)
        )
        self._newline: list[int] = []
        if _api.llama_model_has_encoder(self.handle) or not self.tokens:
            raise ModelError(f"{path} is not a model that generates text from a prompt")

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        found = _api.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if found >= 0 else None

    def template(self) -> str | None:
        texts = (_api.llama_model_chat_template(self.handle, name) for name in (b"tool_use", None))
        return next((text.decode(errors="replace") for text in texts if text), None)

    def suppressed(self) -> list[int]:
        count = ctypes.c_int32()
        tokens = _api.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        return list(tokens[: count.value]) if tokens else []

    def vocabulary(self) -> Vocabulary:
        vocab, buffer = self._vocab, ctypes.create_string_buffer(1 << 16)
        pieces, controls, added, stops = [], {}, {}, set()
        for token in range(self.tokens):
            size = _api.llama_token_to_piece(vocab, token, buffer, len(buffer), 0, True)
            pieces.append(ctypes.string_at(buffer, max(size, 0)))
            kind = _api.llama_vocab_get_attr(vocab, token)
            if kind & (_api.LLAMA_TOKEN_ATTR_CONTROL | _api.LLAMA_TOKEN_ATTR_UNKNOWN):
                controls[pieces[-1].decode(errors="replace")] = token
            elif kind & _api.LLAMA_TOKEN_ATTR_USER_DEFINED:
                added[pieces[-1].decode(errors="replace")] = token
            if _api.llama_vocab_is_eog(vocab, token):
                stops.add(token)
        controls.pop("", None)
        if b"".join(pieces[token] for token in self._split("a", False)) != b"a":
            self._newline = self._split("\n", False)
        bos, eos = _api.llama_vocab_bos(vocab), _api.llama_vocab_eos(vocab)
        return Vocabulary(
            pieces,
            controls,
            added,
            frozenset(stops),
            self._split,
            bos if bos >= 0 else None,
            eos if eos >= 0 else None,
            _api.llama_vocab_get_add_bos(vocab),
        )

    def _split(self, text: str, continues: bool) -> list[int]:
        return tokens_after(self._newline if continues else [], text, self._tokenize)

    def _tokenize(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        buffer = (ctypes.c_int32 * (len(data) * 3 + 8))()
        count = _api.llama_tokenize(self._vocab, data, len(data), buffer, len(buffer), False, True)
        tokens: list[int] = buffer[:count]
        return tokens

    def close(self) -> None:
        _api.llama_model_free(self.handle)


class Context:
    """The `Backend` of a real model: one cache that all sequences share."""

    def __init__(
        self, model: Model, size: int, sequences: int, threads: int, cache_type: str = "f16"
    ) -> None:
        parameters = _api.llama_context_default_params()
        parameters.n_ctx = size
        parameters.n_batch = parameters.n_ubatch = BATCH_SIZE
        parameters.n_seq_max = sequences
        parameters.n_threads = parameters.n_threads_batch = threads
        parameters.kv_unified = parameters.no_perf = True
        parameters.swa_full = False
        parameters.type_k = parameters.type_v = getattr(_api, f"GGML_TYPE_{cache_type.upper()}")
        self._handle = _api.llama_init_from_model(model.handle, parameters)
        if not self._handle:
            raise ModelError(f"cannot make a context of {size} tokens: {_cause()}")
        self._memory = _api.llama_get_memory(self._handle)
        if not self._memory:
            raise ModelError("this model keeps no state between tokens, so it cannot generate text")
        self._batch = _api.llama_batch_ext_init(self._handle)
        self._row = ctypes.c_float * model.tokens
        self.size = size
        self.sequences = sequences
        self.batch_size: int = min(_api.llama_n_ubatch(self._handle), size)
        self.rewinds = not (model.recurrent or model.windowed)
        self.undoes = not model.recurrent

    def decode(self, feeds: list[Feed]) -> list[list[Logits]] | None:
        batch, position = self._batch, ctypes.c_int32()
        _api.llama_batch_ext_clear(batch)
        wanted = []
        for feed in feeds:
            for offset, token in enumerate(feed.tokens):
                index = _api.llama_batch_ext_add_token(batch, feed.sequence, token)
                if index < 0:
                    raise ModelError(f"llama.cpp refused token {token}")
                position.value = feed.position + offset
                _api.llama_batch_ext_set_pos(batch, index, position)
            wanted.append(range(index + 1 - feed.outputs, index + 1))
            for row in wanted[-1]:
                _api.llama_batch_ext_set_output_logits(batch, row, True)
        status = _api.llama_process(self._handle, _api.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status == _NO_ROOM:
            _errors.clear()
            return None
        if status:
            raise ModelError(f"llama.cpp failed with status {status}: {_cause()}")
        if not any(wanted):
            _api.llama_synchronize(self._handle)
        return [[self._logits(row) for row in rows] for rows in wanted]

    def _logits(self, row: int) -> Logits:
        address = ctypes.addressof(_api.llama_get_logits_ith(self._handle, row).contents)
        return np.frombuffer(memoryview(self._row.from_address(address)), np.float32)

    def copy(self, source: int, target: int) -> None:
        _api.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def trim(self, sequence: int, length: int) -> None:
        if not _api.llama_memory_seq_rm(self._memory, sequence, length or -1, -1):
            raise ModelError(f"llama.cpp cannot cut a sequence back to {length} tokens")

    def state_size(self, sequence: int, *, partial: bool = False) -> int:
        size: int = _api.llama_state_seq_get_size_ext(self._handle, sequence, int(partial))
        return size

    def save(self, sequence: int, *, partial: bool = False) -> bytearray:
        state = bytearray(self.state_size(sequence, partial=partial))
        view = (ctypes.c_uint8 * len(state)).from_buffer(state)
        _api.llama_state_seq_get_data_ext(self._handle, view, len(state), sequence, int(partial))
        return state

    def load(self, sequence: int, state: bytearray, *, partial: bool = False) -> bool:
        view = (ctypes.c_uint8 * len(state)).from_buffer(state)
        read = _api.llama_state_seq_set_data_ext(
            self._handle, view, len(state), sequence, int(partial)
        )
        _errors.clear()
        return bool(read)

    def save_file(self, sequence: int, path: Path) -> bool:
        no_tokens = (ctypes.c_int32 * 1)()
        written = _api.llama_state_seq_save_file(self._handle, bytes(path), sequence, no_tokens, 0)
        _errors.clear()
        return bool(written) and written == path.stat().st_size

    def load_file(self, sequence: int, path: Path) -> bool:
        tokens, count = (ctypes.c_int32 * 1)(), ctypes.c_size_t()
        read = _api.llama_state_seq_load_file(self._handle, bytes(path), sequence, tokens, 1, count)
        _errors.clear()
        return bool(read)

    def close(self) -> None:
        _api.llama_batch_ext_free(self._batch)
        _api.llama_free(self._handle)
