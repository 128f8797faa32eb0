"""llama.cpp's C API. This is the one package that touches ctypes.

No context is thread-safe, and each must be closed before its model. A call that fails raises
`ModelError`, or `OutOfMemoryError` if an allocation failed.
"""

from proxy.drivers.llama.binding.context import Context, ExpertCache
from proxy.drivers.llama.binding.embedding import EmbeddingContext
from proxy.drivers.llama.binding.header import open_header
from proxy.drivers.llama.binding.library import (
    VERSION,
    build_stamp,
    find_gpus,
    mute_log,
    quantize,
)
from proxy.drivers.llama.binding.measuring import measure_model, open_context
from proxy.drivers.llama.binding.model import Devices, Model
from proxy.drivers.llama.binding.projector import Projector, measure_projector
from proxy.drivers.llama.binding.projector import mtmd as require_mtmd

__all__ = [
    "VERSION",
    "Context",
    "Devices",
    "EmbeddingContext",
    "ExpertCache",
    "Model",
    "Projector",
    "build_stamp",
    "find_gpus",
    "measure_model",
    "measure_projector",
    "mute_log",
    "open_context",
    "open_header",
    "quantize",
    "require_mtmd",
]
