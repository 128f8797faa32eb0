"""Where a vision projector goes, and whether the plan counts what it really takes."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from proxy.core.settings import ModelSettings
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit import report
from proxy.drivers.llama.fit.planner import Planner
from proxy.drivers.llama.fit.shape import MIB, ProjectorShape
from proxy.drivers.llama.vision import projector_trial
from tests.drivers.llama.fit.allocated import planned_and_allocated
from tests.shapes import machine
from tests.tiny_vision import write_projector, write_seeing_model

FOUND = ProjectorShape(Path("mmproj.gguf"), 900 * MIB, 250 * MIB, 2000, 4000, optional=True)
NAMED = replace(FOUND, optional=False)


@pytest.fixture
def planner(shapes):
    def make(name, memory, projector, **flags):
        return Planner(replace(shapes[name], projector=projector), memory, ModelSettings(**flags))

    return make


@pytest.mark.parametrize(
    ("name", "cards", "gpu"),
    [
        ("Qwen3-8B", [16], 0),
        ("Qwen3-8B", [16, 8], 0),
        ("Qwen3-8B", [10.5, 4], 1),
        ("Qwen3-8B", [10.5], None),
        ("Qwen3-8B", [8], None),
        ("Qwen3-30B-A3B", [8], None),
    ],
)
def test_it_never_costs_a_layer_or_an_expert(planner, name, cards, gpu):
    text, seeing = (planner(name, machine(32, *cards), each).best() for each in (None, NAMED))
    allocation = seeing.allocation
    assert (seeing.offload, seeing.layout.size >= 32768) == (text.offload, True)
    assert (allocation.projector_gpu and allocation.projector_gpu.index) == gpu
    assert allocation.projector.total == 1400 * MIB
    assert len(allocation.layer_gpus) == len(text.allocation.gpus)
    assert all(share.footprint.total <= share.gpu.usable for share in allocation.gpus)


@pytest.mark.parametrize("cards", [[], [8], [12], [24]], ids=str)
def test_an_image_that_must_fit_one_pass_gets_a_batch_of_its_size(planner, cards):
    gemmas = replace(NAMED, warm_up_tokens=280, most_tokens=1120, causal=False)
    plan = planner("Qwen3-8B", machine(32, *cards), gemmas).best()
    assert (plan.layout.batch_size >= 1120, plan.layout.size >= 32768) == (True, True)


def test_no_gpu_layers_keep_it_in_ram(planner):
    assert planner("Qwen3-8B", machine(32, 24), NAMED, gpu_layers=0).best().projector_place == "ram"


def test_only_a_named_one_costs_context(planner):
    text, found, named = (planner("Qwen3-8B", machine(11), p).best() for p in (None, FOUND, NAMED))
    assert (found, text.layout.size) == (text, 32768)
    assert (named.projector_place, named.layout.size < 32768) == ("ram", True)


def test_a_refusal_offers_none_only_for_a_named_one(planner):
    for projector, ram, is_offered in [(NAMED, 6, True), (FOUND, 4, False)]:
        short = planner("Qwen3-8B", machine(ram), projector)
        assert short.best() is None
        assert ("--mmproj none" in str(report.refusal(short))) == is_offered


def test_the_buffer_is_planned_for_the_largest_chunk(tmp_path):
    shapes = {}
    for kind in ("attention", "m-rope", "sliding-window"):
        (tmp_path / kind).mkdir()
        shapes[kind] = binding.measure_projector(*write_seeing_model(tmp_path / kind, kind))
    tiled, growing, in_one_pass = shapes.values()
    assert tiled.compute(512) == tiled.warm_up_compute > 0
    assert growing.compute(512) == pytest.approx(growing.warm_up_compute * 4096 / 46**2, 0.01)
    assert in_one_pass.compute(512) == 2 * in_one_pass.warm_up_compute < in_one_pass.compute(2048)


def test_the_plan_has_the_buffer_that_is_allocated(tmp_path):
    model, path = write_seeing_model(tmp_path, "m-rope")
    shape = binding.measure_projector(model, path)
    settings = ModelSettings(ctx_size=512, gpu_layers=0, threads=1)
    plan, allocated = planned_and_allocated(model, settings, projector=shape)
    unlogged = shape.weights + shape.compute(512) - shape.warm_up_compute
    assert shape.weights == pytest.approx(path.stat().st_size, 0.02)
    assert plan.allocation.ram.total - unlogged == pytest.approx(allocated["RAM"], 0.05)


def test_fit_prints_it(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(projector_trial, "try_projector", binding.measure_projector)
    path = write_projector(tmp_path / "eyes.gguf")
    machine = (tiny, "--ram", 8, "--gpu-memory", 4, "--mmproj")
    plan, text = (json.loads(command("fit", *machine, m, "--json")[1]) for m in (path, "none"))
    projector = plan["projector"]
    assert (projector["file"], projector["gpu"], text["projector"]) == (str(path), "card 0", None)
    assert plan["gpu_bytes"] - text["gpu_bytes"] == projector["weights"] + projector["buffers"]
    assert plan["alternatives"]["--mmproj none"]["gpu_bytes"] == text["gpu_bytes"]
    assert "vision   eyes.gguf takes " in command("fit", *machine, path)[1]
