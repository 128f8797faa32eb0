from contextlib import ExitStack

import pytest

from proxy.drivers.llama.binding import measure_model
from tests.shapes import DESIGNS, write_sparse


@pytest.fixture(scope="package")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    return {name: write_sparse(folder / f"{name}.gguf", d) for name, d in DESIGNS.items()}


@pytest.fixture(scope="package")
def shapes(files):
    with ExitStack() as stack:
        yield {name: stack.enter_context(measure_model(path, name)) for name, path in files.items()}
