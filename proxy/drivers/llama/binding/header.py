"""A GGUF file's header, read by ggml. The `gguf` package would take seconds over a large vocabulary."""

import ctypes
import os
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from proxy.core.errors import ModelError
from proxy.drivers.llama.binding.library import forget_errors, ggml_function, start

_HANDLE, _INDEX = ctypes.c_void_p, ctypes.c_int64
_STRING, _ARRAY = 8, 9
_GETTERS: dict[int, tuple[str, Any]] = {
    4: ("u32", ctypes.c_uint32),
    5: ("i32", ctypes.c_int32),
    7: ("bool", ctypes.c_bool),
    _STRING: ("str", ctypes.c_char_p),
}
"""For each type of value that we read, by its number in the file, how ggml returns it."""
_PRE_TOKENIZER = "tokenizer.ggml.pre"
Metadata = Callable[[str], str | None]
"""Looks up a key of the file."""

_POOLINGS = {"1": "mean", "2": "CLS", "3": "last", "4": "rank"}


class _Options(ctypes.Structure):
    _fields_ = (("no_alloc", ctypes.c_bool), ("context", ctypes.c_void_p))


class Header:
    """The metadata and the list of tensors of one file. It works only inside `open_header`."""

    def __init__(self, handle: int) -> None:
        self._handle = handle

    def metadata(self, key: str) -> str | None:
        """A value as `Model.metadata` spells it, or None if it is missing or of another type."""
        index, kind = self._find(key)
        if kind not in _GETTERS:
            return None
        name, result = _GETTERS[kind]
        value = ggml_function(f"gguf_get_val_{name}", result, _HANDLE, _INDEX)(self._handle, index)
        return value.decode(errors="replace") if isinstance(value, bytes) else str(value).lower()

    def has(self, key: str) -> bool:
        return self._find(key)[1] is not None

    def token(self, token: int) -> str | None:
        """A token as the file spells it, or None if it has no such token."""
        index, kind = self._find("tokenizer.ggml.tokens")
        kind_of_items = ggml_function("gguf_get_arr_type", ctypes.c_int, _HANDLE, _INDEX)
        count = ggml_function("gguf_get_arr_n", ctypes.c_size_t, _HANDLE, _INDEX)
        if kind != _ARRAY or kind_of_items(self._handle, index) != _STRING:
            return None
        if token >= count(self._handle, index):
            return None
        item = ggml_function("gguf_get_arr_str", ctypes.c_char_p, _HANDLE, _INDEX, ctypes.c_size_t)
        return str(item(self._handle, index, token), errors="replace")

    def _find(self, key: str) -> tuple[int, int | None]:
        """A key's index and type. A getter of the wrong type would end the process."""
        find = ggml_function("gguf_find_key", _INDEX, _HANDLE, ctypes.c_char_p)
        kind = ggml_function("gguf_get_kv_type", ctypes.c_int, _HANDLE, _INDEX)
        index = find(self._handle, key.encode())
        return index, kind(self._handle, index) if index >= 0 else None

    def tensor_sizes(self) -> dict[str, int]:
        """The bytes of each tensor, by its name."""
        name_of = ggml_function("gguf_get_tensor_name", ctypes.c_char_p, _HANDLE, _INDEX)
        size_of = ggml_function("gguf_get_tensor_size", ctypes.c_size_t, _HANDLE, _INDEX)
        count = ggml_function("gguf_get_n_tensors", _INDEX, _HANDLE)(self._handle)
        return {
            name_of(self._handle, tensor).decode(errors="replace"): size_of(self._handle, tensor)
            for tensor in range(count)
        }


@contextmanager
def open_header(path: Path) -> Iterator[Header]:
    start()
    read = ggml_function("gguf_init_from_file", _HANDLE, ctypes.c_char_p, _Options)
    if not (handle := read(os.fsencode(path), _Options(no_alloc=True))):
        forget_errors()
        raise ModelError(f"{path} is not a GGUF file, or is damaged")
    try:
        yield Header(handle)
    finally:
        ggml_function("gguf_free", None, _HANDLE)(handle)


def missing_pre_tokenizer(path: Path) -> dict[str, str]:
    """Give the key and the value that a file lacks if it names no pre-tokenizer.

    llama.cpp would split such a file's text wrongly. Only a vocabulary that we know is recognised.
    """
    with suppress(OSError, ModelError):  # the load reports these
        return _recognise(path, path.stat().st_mtime_ns)
    return {}


@lru_cache(maxsize=16)
def _recognise(path: Path, _modified: int) -> dict[str, str]:
    """A model is opened several times at a start, and a large header is slow to read."""
    with open_header(path) as header:
        if header.metadata(_PRE_TOKENIZER) in (None, "", "default"):
            known = files(__package__).joinpath("pre_tokenizers.toml").read_text(encoding="utf-8")
            for name, tokens in tomllib.loads(known).items():
                if all(header.token(int(token)) == text for token, text in tokens.items()):
                    return {_PRE_TOKENIZER: name}
    return {}


def pooling(metadata: Metadata) -> str | None:
    """None if the file names no way to pool. "rank" is a reranker's, and gives a score."""
    return _POOLINGS.get(_own_value(metadata, "pooling_type") or "")


def is_causal(metadata: Metadata) -> bool:
    return _own_value(metadata, "attention.causal") != "false"


def embeds(metadata: Metadata) -> bool:
    """Whether the model is made to read whole texts, and not to continue them."""
    return pooling(metadata) is not None or not is_causal(metadata)


def _own_value(metadata: Metadata, key: str) -> str | None:
    return metadata(f"{metadata('general.architecture')}.{key}")
