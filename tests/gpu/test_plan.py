"""A model that is too large for its card is placed as planned, and stays within the card."""

from dataclasses import replace

import pytest
from gguf import GGMLQuantizationType

from proxy.core.settings import ModelSettings
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit.shape import MIB
from tests.drivers.llama.fit.allocated import planned_and_allocated
from tests.shapes import DESIGNS, write_sparse

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "cards", "whole"),
    [
        ("Qwen3-30B-A3B", [2400], True),
        ("gpt-oss-20b", [3200], True),
        ("Qwen3.5-9B", [2200], False),
        ("Qwen3-8B", [1000, 1700], True),
    ],
)
def test_the_plan_is_what_the_card_holds(tmp_path, monkeypatch, name, cards, whole):
    # On CUDA the plan would have an expert cache, whose trial needs real weights and a tokenizer.
    gpus = [
        replace(g, free=size * MIB, cuda=False)
        for g, size in zip(binding.find_gpus(), cards, strict=False)
    ]
    if len(gpus) < len(cards):
        pytest.skip("it needs two devices")
    monkeypatch.setattr(binding, "find_gpus", lambda: gpus)
    design = DESIGNS[name]
    design = replace(design, layers=design.layers[:4], types={"": GGMLQuantizationType.Q8_0})
    plan, allocated = planned_and_allocated(
        write_sparse(tmp_path / "m.gguf", design), ModelSettings()
    )
    assert plan.layout.size >= 32768
    assert (plan.offload.gpu_layers == 4) == whole
    assert bool(plan.offload.cpu_moe_layers) == ("expert_count" in design.metadata)
    del allocated["RAM"]
    planned = sorted(share.footprint.total for share in plan.allocation.gpus)
    assert len(planned) == len(cards)
    # Each card is planned a whole compute buffer, though one that holds only the output needs less.
    for real, estimate in zip(sorted(allocated.values()), planned, strict=True):
        assert 0.8 * estimate < real < 1.05 * estimate
