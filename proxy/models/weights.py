"""Tensors from safetensors files, read with numpy alone, which has no bfloat16 of its own."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.models.tokenizer import read_object, unsupported

_STORAGE = {"BF16": np.uint16, "F16": np.float16, "F32": np.float32}
_MAX_HEADER = 1 << 27


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    shape: tuple[int, ...]
    kind: str

    def stored(self) -> NDArray[Any]:
        count = math.prod(self.shape)
        return np.fromfile(self.path, _STORAGE[self.kind], count, offset=self.offset).reshape(
            self.shape
        )

    def widened(self) -> NDArray[np.float32]:
        if self.kind == "BF16":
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
    tensors = {}
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, _MAX_HEADER)))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if entry["dtype"] not in _STORAGE:
                raise unsupported(f"weights of type {entry['dtype']}")
            start, end = (8 + size + offset for offset in entry["data_offsets"])
            length = math.prod(entry["shape"]) * np.dtype(_STORAGE[entry["dtype"]]).itemsize
            if end > path.stat().st_size or end - start != length:
                raise ValueError(f"the tensor {name} is cut short")
            tensors[name] = Tensor(path, start, tuple(entry["shape"]), entry["dtype"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged: {error}") from None
    return tensors
