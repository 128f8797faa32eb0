"""A model's weights, metadata and tokenizer."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import regex

from proxy.core.errors import ModelError
from proxy.core.vocabulary import Vocabulary, tokens_after
from proxy.drivers import ModelFile
from proxy.drivers.llama.binding.header import embeds, missing_pre_tokenizer
from proxy.drivers.llama.binding.library import (
    api,
    device_handle,
    failure,
    ggml_function,
    holding_gil,
    mute_log,
    start,
)

EXPERTS = r"\.ffn_\w+_(ch)?exps"
"""What the names of the experts' tensors have after their layer's number."""
_STRIP_ACCENTS = "tokenizer.ggml.normalizer.strip_accents"
_LONGEST_RUN = 4096
_RUN_MARGIN = 256
"""No cut is made this close to a run's end, where a control token such as `<|im_end|>` may begin."""
_RUN_KINDS = (r"[\p{L}\p{M}]", r"\p{N}", r"[^\p{L}\p{N}]")
_RUNS = [
    regex.compile(rf"(?<!{kind}){kind}{{{_LONGEST_RUN + _RUN_MARGIN},}}") for kind in _RUN_KINDS
]
_RUN_PROBE = regex.compile("|".join(f"{kind}{{{_RUN_MARGIN}}}" for kind in _RUN_KINDS))
"""It matches at some multiple of `_LONGEST_RUN` in any run to be cut, which saves a full search."""


@dataclass(frozen=True)
class Devices:
    """Which GPUs hold a model's offloaded layers, and what of those stays in RAM."""

    shares: Mapping[int, float] = field(default_factory=dict)
    """Each GPU's share of the layers, by its index. The first GPU gets the first layers."""
    split_tensors: bool = False
    cpu_expert_layers: Sequence[int] = ()
    pinned: bool = False
    """Whether what stays in RAM is read into pinned memory. If not, the file is mapped."""


class _Override(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _use_devices(parameters: Any, devices: Devices) -> object:
    """Returns the arrays that `parameters` now points to, which must stay alive."""
    handles = (ctypes.c_void_p * (len(devices.shares) + 1))(*map(device_handle, devices.shares))
    shares = (ctypes.c_float * api.llama_max_devices())(*devices.shares.values())
    parameters.devices, parameters.tensor_split = ctypes.addressof(handles), shares
    if devices.split_tensors:
        parameters.split_mode = api.LLAMA_SPLIT_MODE_TENSOR
    if devices.pinned:
        parameters.load_mode = api.LLAMA_LOAD_MODE_NONE
    layers = "|".join(map(str, devices.cpu_expert_layers))
    # Even an override that matches nothing turns off pipeline parallelism. That would keep four
    # copies of a pass's inputs on each GPU, and gains nothing where a pass is one micro-batch.
    return handles, shares, _keep_in_ram(parameters, rf"^blk\.({layers}){EXPERTS}")


def _keep_in_ram(parameters: Any, pattern: str) -> object:
    """Returns the array that `parameters` now points to, which must stay alive."""
    ram = ggml_function("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
    overrides = (_Override * 2)(_Override(pattern.encode(), ram))  # the empty one ends the list
    parameters.tensor_buft_overrides = ctypes.addressof(overrides)
    return overrides


def _override(parameters: Any, values: Mapping[str, bool | str]) -> object:
    """Replace values of the header. Returns the array that `parameters` now points to."""
    overrides = (api.llama_model_kv_override * (len(values) + 1))()  # the empty one ends the list
    for override, (key, value) in zip(overrides, values.items(), strict=False):
        override.key = key.encode()
        if isinstance(value, str):
            override.tag, override.value.val_str = api.LLAMA_KV_OVERRIDE_TYPE_STR, value.encode()
        else:
            override.tag, override.value.val_bool = api.LLAMA_KV_OVERRIDE_TYPE_BOOL, value
    parameters.kv_overrides = overrides
    return overrides


class Model:
    """A model in llama.cpp, and the arrays that its load parameters point to.

    With `layout_only`, no weight is read and no memory is taken. The file's MTP head is left out
    unless `with_head`. The file must hold a model that generates text, unless `embedding`. Nothing
    changes once `vocabulary` has been called, so any thread may tokenize while the engine thread
    runs the model.
    """

    def __init__(
        self,
        path: Path,
        gpu_layers: int = 0,
        devices: Devices | None = None,
        *,
        vocabulary_only: bool = False,
        layout_only: bool = False,
        with_head: bool = False,
        embedding: bool = False,
    ) -> None:
        start()
        parameters = api.llama_model_default_params()
        self._arrays = [_use_devices(parameters, devices)] if devices else []
        parameters.n_gpu_layers = gpu_layers
        parameters.vocab_only = vocabulary_only
        parameters.load_mtp = with_head
        values: dict[str, bool | str] = {_STRIP_ACCENTS: False} if embedding else {}
        self._arrays.append(_override(parameters, {**values, **missing_pre_tokenizer(path)}))
        if layout_only:
            parameters.no_alloc, parameters.load_mode = True, api.LLAMA_LOAD_MODE_NONE
            # This makes llama.cpp log every tensor that it uses, with the kind of buffer it chose.
            self._arrays.append(_keep_in_ram(parameters, ""))
        with mute_log() if layout_only else nullcontext():
            self.handle = api.llama_model_load_from_file(os.fsencode(path), parameters)
        if not self.handle:
            raise failure(f"cannot load {path}")
        self._path = path
        self.embedding = embedding
        self.first_gpu = next(iter(devices.shares), None) if devices else None
        """Its index among llama.cpp's devices."""
        self._vocab = api.llama_model_get_vocab(self.handle)
        self.trained_size: int = api.llama_model_n_ctx_train(self.handle)
        self.layers: int = api.llama_model_n_layer(self.handle)
        self.head_layers: int = api.llama_model_n_layer_nextn(self.handle)
        self.width: int = api.llama_model_n_embd_out(self.handle)
        self.tokens: int = api.llama_vocab_n_tokens(self._vocab)
        self.windowed: bool = api.llama_model_n_swa(self.handle) > 0
        self.recurrent = bool(
            api.llama_model_is_recurrent(self.handle) or api.llama_model_is_hybrid(self.handle)
        )
        self._newline: list[int] = []
        if fault := self._fault_for_embedding() if embedding else self._fault_for_chat():
            self.close()
            raise ModelError(f"{path} {fault}")

    def _fault_for_chat(self) -> str | None:
        if embeds(self.metadata):
            return "is an embedding model, which cannot generate text; this needs a chat model"
        if api.llama_model_has_encoder(self.handle) or not self.tokens:
            return "is not a model that generates text from a prompt"
        return None

    def _fault_for_embedding(self) -> str | None:
        if api.llama_model_has_encoder(self.handle) and api.llama_model_has_decoder(self.handle):
            return "has both an encoder and a decoder, so it cannot be served as an embedding model"
        if not self.tokens or api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_NONE:
            return "has no tokenizer, so it cannot embed text"
        return None

    @property
    def has_word_pieces(self) -> bool:
        """Whether its tokenizer is BERT's, WordPiece."""
        return bool(api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_WPM)

    def metadata(self, key: str) -> str | None:
        buffer = ctypes.create_string_buffer(256)
        found = api.llama_model_meta_val_str(self.handle, key.encode(), buffer, len(buffer))
        return buffer.value.decode(errors="replace") if found >= 0 else None

    def file(self) -> ModelFile:
        prefix, number = "LLAMA_FTYPE_MOSTLY_", self.metadata("general.file_type")
        kinds = {str(v): k.removeprefix(prefix) for k, v in vars(api).items() if prefix in k}
        return ModelFile(
            api.llama_model_size(self.handle),
            self._path.stat().st_mtime,
            self.metadata("general.architecture") or "",
            api.llama_model_n_params(self.handle),
            (kinds | {"0": "F32"}).get(number or "", ""),
            self.width,
        )

    def template(self) -> str | None:
        texts = (api.llama_model_chat_template(self.handle, name) for name in (b"tool_use", None))
        return next((text.decode(errors="replace") for text in texts if text), None)

    def suppressed(self) -> list[int]:
        count = ctypes.c_int32()
        tokens = api.llama_vocab_get_suppress_tokens(self._vocab, ctypes.byref(count))
        return list(tokens[: count.value]) if tokens else []

    def pieces(self) -> list[bytes]:
        if api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_NONE:
            return [b""] * self.tokens  # asking for a piece would end the process
        buffer, to_piece = (
            ctypes.create_string_buffer(1 << 16),
            holding_gil(api.llama_token_to_piece),
        )
        view, room = memoryview(buffer), len(buffer)
        sizes = (
            to_piece(self._vocab, token, buffer, room, 0, True) for token in range(self.tokens)
        )
        return [view[: max(size, 0)].tobytes() for size in sizes]

    def vocabulary(self) -> Vocabulary:
        self._check_tokenizer()
        vocab, pieces = self._vocab, self.pieces()
        controls, added, stops = {}, {}, set()
        kind_of, is_stop = map(holding_gil, (api.llama_vocab_get_attr, api.llama_vocab_is_eog))
        for token, piece in enumerate(pieces):
            kind = kind_of(vocab, token)
            if kind & (api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_UNKNOWN):
                controls[piece.decode(errors="replace")] = token
            elif kind & api.LLAMA_TOKEN_ATTR_USER_DEFINED:
                added[piece.decode(errors="replace")] = token
            if is_stop(vocab, token):
                stops.add(token)
        controls.pop("", None)
        # A SentencePiece tokenizer adds a space before any text; see `tokens_after`.
        if b"".join(pieces[token] for token in self._tokenize("a", False)) != b"a":
            self._newline = self._tokenize("\n", False)
        bos, eos = api.llama_vocab_bos(vocab), api.llama_vocab_eos(vocab)
        getters = (api.llama_vocab_fim_pre, api.llama_vocab_fim_suf, api.llama_vocab_fim_mid)
        infill = tuple(get(vocab) for get in getters)
        return Vocabulary(
            pieces,
            controls,
            added,
            frozenset(stops),
            self._tokenize,
            bos if bos >= 0 else None,
            eos if eos >= 0 else None,
            api.llama_vocab_get_add_bos(vocab),
            infill=infill if all(0 <= token < self.tokens for token in infill) else (),
        )

    def _tokenize(self, text: str, continues: bool) -> list[int]:
        return tokens_after(self._newline if continues else [], text, self.raw_tokens)

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens that the model expects before a whole text, and those after it."""
        vocab = self._vocab
        bos, eos = api.llama_vocab_bos(vocab), api.llama_vocab_eos(vocab)
        opening = [bos] * api.llama_vocab_get_add_bos(vocab)
        closing = [eos] * api.llama_vocab_get_add_eos(vocab)
        if self.has_word_pieces:
            opening, closing = [bos], [api.llama_vocab_sep(vocab)]
        if not all(0 <= token < self.tokens for token in opening + closing):
            raise ModelError(f"{self._path} asks for a special token that is not in its vocabulary")
        return opening, closing

    def unknown_token(self) -> int:
        """WordPiece gives it for a word that it cannot spell. The C API has no getter for it."""
        token = int(self.metadata("tokenizer.ggml.unknown_token_id") or 100)
        if not 0 <= token < self.tokens:
            raise ModelError(f"{self._path} has no token for unknown words in its vocabulary")
        return token

    def strips_accents(self) -> bool:
        """Whether WordPiece needs text without accents. With `embedding`, the caller must strip them."""
        lowercase = self.metadata("tokenizer.ggml.normalizer.lowercase")
        return (self.metadata(_STRIP_ACCENTS) or lowercase) != "false"

    def raw_tokens(self, text: str) -> list[int]:
        """No special token is added, but text that spells one becomes that token."""
        self._check_tokenizer()
        if api.llama_vocab_type(self._vocab) != api.LLAMA_VOCAB_TYPE_BPE:
            return self._tokens_of_part(text)
        return [token for part in safe_parts(text) for token in self._tokens_of_part(part)]

    def _check_tokenizer(self) -> None:
        """Without a tokenizer, llama.cpp would end the process at the first question about a token."""
        if api.llama_vocab_type(self._vocab) == api.LLAMA_VOCAB_TYPE_NONE:
            raise ModelError(f"{self._path} has no tokenizer, so it cannot read a prompt")

    def _tokens_of_part(self, text: str) -> list[int]:
        data = text.encode(errors="replace")
        buffer = (ctypes.c_int32 * (len(data) * 3 + 8))()
        count = api.llama_tokenize(self._vocab, data, len(data), buffer, len(buffer), False, True)
        tokens: list[int] = buffer[:count]
        return tokens

    def close(self) -> None:
        api.llama_model_free(self.handle)


def safe_parts(text: str) -> list[str]:
    """Cut the text inside each very long run of letters, of digits, or of other characters.

    For some vocabularies llama.cpp splits words with C++'s regular expressions. Those recurse for each
    character of a match, so a word of about 30,000 letters would overflow the stack and end the process.

    The tokens at a cut may differ from those of the whole word, but no text is lost.
    """
    if not any(_RUN_PROBE.match(text, at) for at in range(0, len(text), _LONGEST_RUN)):
        return [text]
    runs = (run.span() for pattern in _RUNS for run in pattern.finditer(text))
    step = _LONGEST_RUN
    cuts = {cut for start, end in runs for cut in range(start + step, end - _RUN_MARGIN, step)}
    return [text[start:end] for start, end in pairwise([0, *sorted(cuts), len(text)])]
