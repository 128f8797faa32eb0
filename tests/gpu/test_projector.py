"""A vision projector on a GPU gives the CPU's embeddings, and stays off a card that has filled up."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from proxy.core.settings import ModelSettings
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding.library import listen_to_log
from proxy.drivers.llama.fit.fitting import load_fitted
from proxy.drivers.llama.fit.shape import GIB, Machine
from proxy.support.images import decode
from tests.tiny_vision import noise, write_seeing_model

pytestmark = pytest.mark.gpu
SETTINGS = ModelSettings(ctx_size=512, threads=1)


def encoded(model, shape, settings, machine=None):
    """An image's first chunk, and whether libmtmd made it on the CPU."""
    log = []
    with (
        listen_to_log(log.append),
        closing(load_fitted(model, "model", settings, None, machine, shape)) as fitted,
    ):
        chunk = fitted.projector.encode(fitted.projector.prepare(decode(noise(1))), 0)
    return chunk.embeddings, any("using CPU backend" in line for line in log)


@pytest.mark.parametrize("kind", ["attention", "sliding-window", "m-rope"])
def test_it_encodes_as_the_cpu_does(tmp_path, kind):
    model, path = write_seeing_model(tmp_path, kind)
    shape = binding.measure_projector(model, path)
    expected, on_cpu = encoded(model, shape, replace(SETTINGS, gpu_layers=0))
    embeddings, stayed = encoded(model, shape, SETTINGS)
    assert (on_cpu, stayed) == (True, False)
    np.testing.assert_allclose(embeddings, expected, atol=0.05)


def test_it_moves_to_ram_if_the_card_has_less_room_than_was_planned(tmp_path, caplog):
    model, path = write_seeing_model(tmp_path)
    gpu = binding.find_gpus()[0]
    shape = replace(binding.measure_projector(model, path), weights=gpu.free)
    believed = Machine(4 * gpu.free, (replace(gpu, free=gpu.free + 2 * GIB),))
    assert encoded(model, shape, SETTINGS, believed)[1]
    assert "cannot allocate the projector" in caplog.text
