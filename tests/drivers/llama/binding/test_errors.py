"""Which of llama.cpp's failures count as a want of memory."""

import subprocess
import sys

import pytest

from proxy.core.errors import ModelError
from proxy.drivers import OutOfMemoryError
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding import library
from tests.common import ROOT

ERROR = 4
WITH_LITTLE_MEMORY = """
import resource, sys, psutil
from pathlib import Path
from proxy.drivers.llama import binding

model = binding.Model(Path(sys.argv[1]))
limit = psutil.Process().memory_info().vms + (512 << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    binding.Context(model, 1 << 22, 1, 1)
except Exception as error:
    print(type(error).__name__)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_a_context_that_cannot_be_allocated_is_out_of_memory(tiny):
    command = [sys.executable, "-c", WITH_LITTLE_MEMORY, tiny]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.stdout == "OutOfMemoryError\n", done.stderr


@pytest.mark.parametrize("content", [None, b"GGUF, but damaged"])
def test_a_bad_file_is_not_out_of_memory_whatever_its_name(tmp_path, content):
    path = tmp_path / "failed to allocate.gguf"
    if content:
        path.write_bytes(content)
    with pytest.raises(ModelError, match="cannot load") as raised:
        binding.Model(path)
    assert raised.type is ModelError


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        (b"cuda: allocating 9 MiB on device 0: cudaMalloc failed: out of memory", OutOfMemoryError),
        (b"ggml_vulkan: Device memory allocation of size 9 failed.", OutOfMemoryError),
        (b"llama_init_from_model: failed to initialize: std::bad_alloc", OutOfMemoryError),
        (b"llama_model_load: error loading model: missing tensor 'alloc.weight'", ModelError),
        (b"llama_model_load: failed to load model from /tcmalloc/m.gguf", ModelError),
    ],
)
def test_the_cause_in_the_log_decides(line, kind):
    library.forget_errors()
    library._on_log(ERROR, line, None)
    assert type(library.failure("cannot load")) is kind
