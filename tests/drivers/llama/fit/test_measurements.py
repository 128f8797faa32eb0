"""A second start measures nothing, unless something has changed."""

import os
from contextlib import closing

import pytest

from proxy.core.settings import ModelSettings
from proxy.drivers.llama import binding, loading
from proxy.drivers.llama.fit import fitting, measurements
from proxy.drivers.llama.fit.shape import GIB, MIB
from tests.tiny import write_model


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Gives what a start measured, and what the engine then says of itself."""
    model, measured = write_model(tmp_path / "m.gguf", "hybrid"), []
    monkeypatch.setattr(measurements, "_WORTH_KEEPING_SECONDS", 1e-9)

    def watch(module, name):
        measure = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: measured.append(name) or measure(*a, **k))

    watch(binding, "measure_model")
    watch(fitting, "time_snapshots")
    watch(loading, "time_passes")

    def started(**changes):
        measured.clear()
        settings = ModelSettings(cache_dir=tmp_path, **{"threads": 1, "gpu_layers": 0} | changes)
        with closing(loading.load_engine(model, "m", settings)) as engine:
            return measured.copy(), engine.info.context_size, engine.info.memory

    return started


ALL = ["measure_model", "time_snapshots", "time_passes"]


def test_a_second_start_has_the_same_plan_and_measures_only_what_has_changed(start, tmp_path):
    measured, *plan = start()
    assert (measured, start()) == (ALL, ([], *plan))
    assert start(threads=2)[0] == ["time_snapshots", "time_passes"]
    assert start(ctx_size=512)[0] == ["measure_model"]
    os.utime(tmp_path / "m.gguf", (1, 1))
    assert start()[0] == ALL


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: "[1]", None])
def test_a_damaged_or_old_file_is_measured_again(start, tmp_path, damage):
    start()
    (file,) = (tmp_path / "measurements").iterdir()
    if damage:
        file.write_text(damage(file.read_text()))
    else:
        os.utime(file, (1, 1))
    assert [start()[0], start()[0]] == [ALL, []]


@pytest.mark.parametrize(("left", "size"), [(-1, 0), (2, 1), (10, 4), (24, 6), (200, 16)])
def test_the_cache_in_ram_is_sized_from_the_machine_unless_it_is_given(left, size):
    assert loading._cache_bytes(ModelSettings(), left * GIB) == size * GIB
    assert loading._cache_bytes(ModelSettings(cache_ram=7), left * GIB) == 7 * MIB
