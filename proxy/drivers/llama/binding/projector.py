"""A vision projector, through libmtmd: how an image is laid out in a prompt, and its embeddings."""

import ctypes
import os
import re
import weakref
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from proxy.core.errors import ImageError, ModelError
from proxy.drivers.llama.backend import Chunk, ChunkShape
from proxy.drivers.llama.binding.header import open_header
from proxy.drivers.llama.binding.library import (
    api,
    cause,
    device_handle,
    failure,
    listen_to_log,
    mute_log,
    start,
)
from proxy.drivers.llama.binding.model import Devices, Model
from proxy.drivers.llama.fit.shape import MIB, ProjectorShape
from proxy.support.cores import core_share
from proxy.support.images import Pixels

_LARGE_SIDE = 4096
"""A square image of this side gets as many tokens as the projector gives to any."""
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_Bitmap = tuple[int, int, bytes | None]
_BLANK: _Bitmap = (64, 64, None)
_COMPUTE_SIZE = re.compile(r"compute buffer size = +([\d.]+) MiB")
_WARM_UP_SIDE = re.compile(r"warmup with image size = (\d+) x")
_ANY_BATCH_SIZE = 1 << 20


@cache
def mtmd() -> Any:
    """libmtmd's C API. It is loaded only when wanted, so an install without it still serves text."""
    try:
        from llama_cpp import mtmd_cpp
    except (ImportError, OSError, RuntimeError, AttributeError) as error:
        raise ModelError(
            f"this build of llama.cpp has no usable libmtmd, which images need ({error})"
        ) from None
    mtmd_cpp.mtmd_log_set(start(), None)
    return mtmd_cpp


class _Chunks:
    """libmtmd's chunks for some images, with the pixels of each resized for the encoder.

    `all` has those of text too, in the order of the prompt. `tokens` are those of the text, with None in
    the place of each chunk of `of_image`. An image without pixels gives only its sizes.
    """

    def __init__(self, projector: Any, images: list[_Bitmap]) -> None:
        lib = mtmd()
        handle = lib.mtmd_input_chunks_init()
        weakref.finalize(self, lib.mtmd_input_chunks_free, handle)
        bitmaps = [
            lib.mtmd_bitmap_init(width, height, ctypes.cast(ctypes.c_char_p(rgb), _BYTES))
            for width, height, rgb in images
        ]
        markers = lib.mtmd_default_marker() * len(images)
        text = lib.mtmd_input_text(markers, len(markers), False, True)
        array = (ctypes.c_void_p * len(images))(*bitmaps)
        status = lib.mtmd_tokenize(projector, handle, text, array, len(images))
        for bitmap in bitmaps:
            lib.mtmd_bitmap_free(bitmap)
        if status:
            raise ImageError(f"is refused by the model's projector: {cause()}")
        count = lib.mtmd_input_chunks_size(handle)
        self.all = [lib.mtmd_input_chunks_get(handle, index) for index in range(count)]
        self.of_image = [chunk for chunk in self.all if not _is_text(chunk)]
        self.tokens: list[int | None] = []
        for chunk in self.all:
            if _is_text(chunk):
                size = lib.mtmd_input_chunk_get_n_tokens(chunk)
                self.tokens += lib.mtmd_input_chunk_get_tokens_text(chunk, ctypes.c_size_t())[:size]
            else:
                self.tokens.append(None)


class Projector:
    """The `ImageEncoder` of a real model: a context of libmtmd.

    It runs on the GPU with the index `gpu`, or else on the CPU. `batch_size` is that of the model's
    context.
    """

    def __init__(
        self, path: Path, model: Model, threads: int, batch_size: int, gpu: int | None = None
    ) -> None:
        self.path = path
        self._lib = lib = mtmd()
        self._threads = threads
        self._width: int = api.llama_model_n_embd_inp(model.handle)
        parameters = lib.mtmd_context_params_default()
        parameters.n_threads, parameters.print_timings = threads, False
        parameters.use_gpu = gpu is not None
        parameters.device = None if gpu is None else device_handle(gpu)
        self._handle = self._open(path, model, parameters)
        self.causal = not lib.mtmd_decode_use_non_causal(self._handle, None)
        self._batch_size = batch_size
        fault = self._fault_with_large_image()
        if fault and not self.causal:
            # Such a chunk must fit into one pass, so the projector is to scale images down further.
            self.close()
            parameters.image_max_tokens = batch_size
            self._handle = self._open(path, model, parameters)
            fault = self._fault_with_large_image()
        if fault:
            self.close()
            raise ModelError(f"cannot use the projector {path}: an image {fault}")
        self.max_tokens: int = parameters.image_max_tokens
        """The limit that was put on an image's tokens, or -1 if the projector keeps its own."""
        self.numbers_images = self._appearance(0) != self._appearance(1)

    def _open(self, path: Path, model: Model, parameters: Any) -> Any:
        handle = self._lib.mtmd_init_from_file(os.fsencode(path), model.handle, parameters)
        if not handle:
            raise failure(f"cannot load the projector {path}")
        if not self._lib.mtmd_support_vision(handle):
            self._lib.mtmd_free(handle)
            raise ModelError(f"cannot load the projector {path}: it has no encoder for images")
        return handle

    def _fault_with_large_image(self) -> str | None:
        try:
            self.layout(_LARGE_SIDE, _LARGE_SIDE)
        except ImageError as error:
            return str(error)
        return None

    def _appearance(self, number: int) -> object:
        """MiniCPM-V has an image's number in the text before it, and HunyuanVL in its positions."""
        chunks = self._chunks(_BLANK, number)
        return chunks.tokens, self._positions(chunks.of_image[0], 0).tolist()

    def _chunks(self, image: _Bitmap, number: int) -> _Chunks:
        """libmtmd numbers the images of one call. So blank ones go first, and are then left out."""
        chunks = _Chunks(self._handle, [*[_BLANK] * number, image])
        if number:
            blanks = _Chunks(self._handle, [_BLANK] * number)
            del chunks.tokens[: len(blanks.tokens)], chunks.of_image[: len(blanks.of_image)]
        return chunks

    def layout(self, width: int, height: int, number: int = 0) -> list[int | ChunkShape]:
        chunks = self._chunks((width, height, None), number)
        if any(token and token < 0 for token in chunks.tokens):
            raise ImageError("needs a token that the model does not have")
        shapes = map(self._shape, chunks.of_image)
        return [next(shapes) if token is None else token for token in chunks.tokens]

    def _shape(self, chunk: Any) -> ChunkShape:
        size = self._lib.mtmd_input_chunk_get_n_tokens(chunk)
        if size < 1 or (size > self._batch_size and not self.causal):
            raise ImageError(f"would take {size} tokens in one pass, which this model cannot run")
        return ChunkShape(size, self._lib.mtmd_input_chunk_get_n_pos(chunk))

    def prepare(self, pixels: Pixels, number: int = 0) -> _Chunks:
        return self._chunks(pixels, number)

    def encode(self, prepared: _Chunks, index: int) -> Chunk:
        lib, chunk = self._lib, prepared.of_image[index]
        core_share.begin_pass(self._threads)  # libmtmd's threads are fixed, but other models yield
        try:
            status = lib.mtmd_encode_chunk(self._handle, chunk)
        finally:
            core_share.end_pass()
        if status:
            raise failure("the projector failed to encode an image")
        shape = (lib.mtmd_input_chunk_get_n_tokens(chunk), self._width)
        embeddings = np.ctypeslib.as_array(lib.mtmd_get_output_embd(self._handle), shape).copy()
        # Some coordinates count from the chunk's own position and others from 0. Two starts tell which.
        at_one, at_two = (self._positions(chunk, start) for start in (1, 2))
        relative = at_two - at_one
        return Chunk(embeddings, at_one - relative, relative, self.causal)

    def _positions(self, chunk: Any, start: int) -> Any:
        lib = self._lib
        image = lib.mtmd_input_chunk_get_tokens_image(chunk)
        indexes = range(lib.mtmd_input_chunk_get_n_tokens(chunk))
        found = (lib.mtmd_image_tokens_get_decoder_pos(image, start, index) for index in indexes)
        return np.array([(each.t, each.y, each.x, each.z) for each in found], np.int32)

    def close(self) -> None:
        self._lib.mtmd_free(self._handle)
        self._handle = None


def _is_text(chunk: Any) -> bool:
    return bool(mtmd().mtmd_input_chunk_get_type(chunk) == mtmd().MTMD_INPUT_CHUNK_TYPE_TEXT)


def measure_projector(model_path: Path, path: Path) -> ProjectorShape:
    """Load the projector into RAM for a moment, beside a model without weights.

    libmtmd's C API cannot lay one out without loading it. The error says why the two do not work
    together. A damaged file can end the process.
    """
    with open_header(path) as header:
        weights = sum(header.tensor_sizes().values())
    if weights > path.stat().st_size:
        raise ModelError(f"cannot load the projector {path}: the file is cut short")
    log: list[str] = []
    with mute_log(), closing(Model(model_path, 0, Devices(), layout_only=True)) as model:
        with listen_to_log(log.append):
            projector = Projector(path, model, 1, _ANY_BATCH_SIZE)
        with closing(projector):
            text = "\n".join(log)
            side = int(found[1]) if (found := _WARM_UP_SIDE.search(text)) else _LARGE_SIDE
            try:
                tokens = [_largest_chunk(projector, each) for each in (side, _LARGE_SIDE)]
            except ImageError as error:
                raise ModelError(f"cannot use the projector {path}: an image {error}") from None
            compute = int(sum(map(float, _COMPUTE_SIZE.findall(text))) * MIB)
            return ProjectorShape(path, weights, compute, tokens[0], tokens[1], projector.causal)


def _largest_chunk(projector: Projector, side: int) -> int:
    parts = projector.layout(side, side)
    return max((part.size for part in parts if isinstance(part, ChunkShape)), default=1)
