"""A vision projector's shape. libmtmd's C API cannot lay one out without loading it."""

import re
from contextlib import closing
from pathlib import Path

from proxy.core.errors import ImageError, ModelError
from proxy.drivers.llama.backend import ChunkShape
from proxy.drivers.llama.binding.header import open_header
from proxy.drivers.llama.binding.library import hushed, listening
from proxy.drivers.llama.binding.model import Devices, Model
from proxy.drivers.llama.binding.projector import LARGE_SIDE, Projector
from proxy.drivers.llama.fit.shape import MIB, ProjectorShape

_COMPUTE_SIZE = re.compile(r"compute buffer size = +([\d.]+) MiB")
_WARM_UP_SIDE = re.compile(r"warmup with image size = (\d+) x")
_ANY_BATCH_SIZE = 1 << 20


def measure_projector(model_path: Path, path: Path) -> ProjectorShape:
    """Load the projector into RAM for a moment, beside a model without weights.

    The error says why the two do not work together. A damaged file can end the process.
    """
    with open_header(path) as header:
        weights = sum(header.tensor_sizes().values())
    if weights > path.stat().st_size:
        raise ModelError(f"cannot load the projector {path}: the file is cut short")
    log: list[str] = []
    with hushed(), closing(Model(model_path, 0, Devices(), layout_only=True)) as model:
        with listening(log.append):
            projector = Projector(path, model, 1, _ANY_BATCH_SIZE)
        with closing(projector):
            text = "\n".join(log)
            side = int(found[1]) if (found := _WARM_UP_SIDE.search(text)) else LARGE_SIDE
            try:
                tokens = [_largest_chunk(projector, each) for each in (side, LARGE_SIDE)]
            except ImageError as error:
                raise ModelError(f"cannot use the projector {path}: an image {error}") from None
            compute = int(sum(map(float, _COMPUTE_SIZE.findall(text))) * MIB)
            return ProjectorShape(path, weights, compute, tokens[0], tokens[1], projector.causal)


def _largest_chunk(projector: Projector, side: int) -> int:
    parts = projector.layout(side, side)
    return max((part.size for part in parts if isinstance(part, ChunkShape)), default=1)
