"""Run in a process of its own, this prints llama.cpp's system line and whether it has a GPU."""

import ctypes
import sys
import typing
from unittest.mock import MagicMock

_GPU_TYPES = (1, 2)

# The package is tried before its dependencies are installed. Its C bindings use none of them.
sys.modules["typing_extensions"] = typing
for name in ("numpy", "numpy.typing", "diskcache", "jinja2", "jinja2.ext", "jinja2.sandbox"):
    sys.modules[name] = MagicMock()

from llama_cpp import _ggml, llama_cpp  # noqa: E402

llama_cpp.llama_backend_init()
print(llama_cpp.llama_print_system_info().decode())
by_type = _ggml.libggml.ggml_backend_dev_by_type
by_type.restype = ctypes.c_void_p
print(any(by_type(kind) for kind in _GPU_TYPES))
