"""Tensors from safetensors files, read without torch. numpy has no bfloat16, so its bits are kept."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.models.convert.tokenizer import read_object, unsupported

_STORAGE = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_MAX_HEADER = 1 << 27


@dataclass(frozen=True)
class Tensor:
    """Where a tensor lies in its file. Its data is read only when it is asked for."""

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: str

    def stored(self) -> NDArray[Any]:
        count = math.prod(self.shape)
        return np.fromfile(self.path, _STORAGE[self.dtype], count, offset=self.offset).reshape(
            self.shape
        )

    def as_float32(self) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return (self.stored().astype(np.uint32) << 16).view(np.float32)
        return self.stored().astype(np.float32)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    listed = read_object(folder / "model.safetensors.index.json").get("weight_map", {}).values()
    paths = sorted({folder / Path(name).name for name in listed}) or sorted(
        folder.glob("model*.safetensors")
        if any(folder.glob("model*.safetensors"))
        else folder.glob("*.safetensors")
    )
    return {name: tensor for path in paths for name, tensor in _read_header(path).items()}


def _read_header(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            # The reader would load a header of any length, even one that is the whole file.
            if int.from_bytes(file.read(8), "little") > _MAX_HEADER:
                raise ValueError("its header is too long")
        listed = SafetensorsLocal(path).tensors
        return {name: _checked(name, tensor) for name, tensor in listed.items()}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged: {error}") from None


def _checked(name: str, tensor: LocalTensor) -> Tensor:
    """The reader trusts the header, so check that the tensor's bytes are really in the file."""
    if tensor.dtype not in _STORAGE:
        raise unsupported(f"weights of type {tensor.dtype}")
    data = tensor.data_range
    length = math.prod(tensor.shape) * np.dtype(_STORAGE[tensor.dtype]).itemsize
    if data.offset + data.size > data.filename.stat().st_size or data.size != length:
        raise ValueError(f"the tensor {name} is cut short")
    return Tensor(data.filename, data.offset, tensor.shape, tensor.dtype)
