"""The planner, on the shapes of real models and on machines that are only described."""

import math
from dataclasses import replace

import pytest

from proxy.core.settings import ModelSettings, Placement
from proxy.drivers.llama.fit.placement import Offload
from proxy.drivers.llama.fit.planner import plan_for
from proxy.drivers.llama.fit.shape import (
    GIB,
    MIB,
    ContextCost,
    ContextLayout,
    DraftShape,
    Gpu,
    Machine,
)
from tests.common import ROOT
from tests.shapes import DESIGNS, machine, table

MOE, DENSE, GEMMA = "Qwen3-30B-A3B", "Qwen3-8B", "Gemma 4 31B"


@pytest.fixture
def plan(shapes):
    return lambda name, memory, **flags: plan_for(shapes[name], memory, ModelSettings(**flags))


def used(plan):
    return [share.gpu.index for share in plan.allocation.gpus]


def test_the_shapes_have_the_published_numbers_of_parameters():
    counts = [sum(map(math.prod, design.tensors.values())) for design in DESIGNS.values()]
    assert [round(count / 1e9, 1) for count in counts] == [8.2, 9.0, 20.9, 26.9, 30.5, 30.7]


def test_window_and_recurrent_state_is_counted_for_each_sequence(shapes):
    def state(name, size, sequences):
        return sum(shapes[name].context_cost(ContextLayout(size, sequences, 512, "f16")).state)

    window = 1024 * 50 * 16 * 256 * 2 * 2  # tokens, layers, heads, head size, K and V, bytes
    assert state(GEMMA, 32768, 5) - state(GEMMA, 32768, 4) == pytest.approx(window, 1e-3)
    recurrent = 24 * (32 * 128 * 128 + 3 * 8192) * 4
    assert state("Qwen3.5-9B", 4096, 2) - state("Qwen3.5-9B", 4096, 1) == pytest.approx(
        recurrent, 1e-3
    )
    for size in (32768, 1 << 22):
        assert state(MOE, size, 8) == pytest.approx(size * 48 * 4 * 128 * 2 * 2, 1e-3)


@pytest.mark.parametrize("card", [8, 12])
def test_a_30b_mixture_gets_an_agents_context_on_a_small_card(plan, card):
    chosen = plan(MOE, machine(32, card))
    assert (chosen.layout.size, chosen.offload.gpu_layers) == (32768, 48)
    assert 0 < chosen.offload.cpu_moe_layers < 48
    assert 0.7 * card * GIB < chosen.allocation.gpu_bytes < 0.95 * card * GIB
    assert chosen.layout.batch_size >= 2048


def test_a_model_that_is_all_on_a_gpu_gets_a_larger_batch_from_what_is_left(plan):
    assert plan(DENSE, machine(32, 24)).layout.batch_size == 2048
    assert plan(DENSE, machine(32)).layout.batch_size == 512
    assert plan(GEMMA, machine(32, 24)).layout.batch_size == 512


def test_idle_sequences_give_way_before_any_layer(plan):
    chosen = plan(GEMMA, machine(32, 24))
    assert (chosen.layout.size, chosen.layout.sequences, chosen.offload) == (32768, 4, Offload(60))
    assert plan(GEMMA, machine(32, 32)).layout.sequences == 8


@pytest.mark.parametrize("name", DESIGNS)
def test_less_memory_gives_way_in_the_stated_order_and_loses_no_weight(shapes, files, plan, name):
    shape = shapes[name]
    plans = [plan(name, machine(40, card)) for card in (48, 24, 16, 12, 8, 6, 4, 2, 0.5)]
    for chosen in plans:
        offload, allocation = chosen.offload, chosen.allocation
        assert chosen.layout.size >= 32768
        assert all(share.footprint.total < share.gpu.free for share in allocation.gpus)
        if 0 < offload.gpu_layers < shape.layer_count:
            assert offload.cpu_moe_layers == len(shape.expert_layers)
        if offload != Offload(shape.layer_count):
            assert chosen.layout.size == 32768
        weights = allocation.ram.weights + sum(s.footprint.weights for s in allocation.gpus)
        assert (
            -MIB
            < weights - files[name].stat().st_size
            <= shape.embeddings * DESIGNS[name].tied + MIB
        )
    assert plans[0].offload == Offload(shape.layer_count)
    assert plans[-1].offload.gpu_layers < shape.layer_count


def test_the_context_gives_way_last_and_then_nothing_fits(plan):
    assert plan(DENSE, machine(32)).layout.size == 40960
    assert plan("Qwen3.5-9B", machine(32)).layout.size == 65536
    assert 8192 < plan(DENSE, machine(8)).layout.size < 32768
    assert plan(DENSE, machine(4)) is None
    assert plan(MOE, machine(6, 8)) is None


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "Qwen3.5-27B"])
def test_snapshots_and_a_head_take_only_what_is_left(shapes, name):
    cost = ContextCost((8 * MIB,), 20 * MIB, 30 * MIB)
    head = DraftShape(
        None, ContextLayout(2048, 1, 128, "f16", head=True), cost, 0, *[200 * MIB] * 2
    )
    shape, seen = replace(shapes[name], draft=head), set()
    for card in (4, 8, 12, 16, 24, 80):
        chosen, bare = (
            plan_for(shape, machine(32, card), ModelSettings(draft=draft))
            for draft in (True, False)
        )
        same = replace(chosen.layout, snapshots=0, draft_rows=16, batch_size=bare.layout.batch_size)
        assert (same, chosen.offload) == (bare.layout, bare.offload)
        assert (bare.layout.snapshots, bare.draft) == (0, None)
        (ours,), (theirs,) = chosen.allocation.gpus, bare.allocation.gpus
        assert ours.footprint.total <= ours.gpu.usable
        assert ours.footprint.weights - theirs.footprint.weights == 200 * MIB * bool(chosen.draft)
        added = ours.footprint.state - theirs.footprint.state
        added += chosen.allocation.ram.state - bare.allocation.ram.state
        assert chosen.layout.snapshots * 400 * MIB <= added < 0.3 * shape.weights
        seen.add((chosen.layout.snapshots, bool(chosen.draft)))
    assert {(0, False), (3, True)} <= seen


def test_only_a_model_that_is_wholly_on_a_gpu_gets_long_drafts_and_a_large_batch(plan):
    whole = plan(DENSE, machine(32, 12)).layout
    assert (whole.max_outputs > 256, whole.batch_size) == (True, 2048)
    for other in (
        plan(DENSE, machine(32)),
        plan(DENSE, machine(32, 6)),
        plan(MOE, machine(32, 12)),
    ):
        assert other.layout.max_outputs == 32


def test_a_flag_is_never_overridden(plan):
    small = machine(32, 8)
    assert plan(MOE, small, ctx_size=5000).layout.size == 5000
    assert plan(MOE, small, ctx_size=131072).layout.size == 131072
    assert plan(DENSE, machine(8), ctx_size=32768) is None
    assert plan(MOE, machine(32, 80), gpu_layers=10).offload == Offload(10)
    assert used(plan(MOE, machine(32, 80), gpu_layers=0)) == []
    assert plan(MOE, machine(32, 80), placement=Placement(cpu_moe=True)).offload == Offload(48, 48)
    for everything in (-1, 36, 99):
        chosen = plan(DENSE, small, gpu_layers=everything)
        assert chosen.offload == Offload(36)
        assert chosen.layout.size < 32768
    chosen = plan(GEMMA, machine(64, 24), parallel=16, cache_type="q8_0")
    assert chosen.layout.sequences >= 16
    assert chosen.layout.cache_type == "q8_0"


def test_only_the_gpus_that_are_used_count(plan):
    two = machine(32, 8, 24)
    alone = plan(GEMMA, machine(32, 8))
    for placement in (Placement("none"), Placement(tensor_split=(1, 0))):
        assert plan(GEMMA, two, placement=placement).offload == alone.offload
    assert used(plan(DENSE, two)) == [1]
    both = plan(GEMMA, machine(32, 12, 16))
    assert (used(both), both.offload) == ([1, 0], Offload(60))
    assert sum(share.share for share in both.allocation.gpus) == 61


def test_given_shares_are_kept_even_where_one_card_then_stays_half_empty(plan):
    chosen = plan(GEMMA, machine(32, 24, 8), placement=Placement(tensor_split=(1, 1)))
    first, second = (share.share for share in chosen.allocation.gpus)
    assert abs(first - second) <= 1
    assert first + second == chosen.offload.gpu_layers < 60


def test_split_tensors_are_on_every_card(plan):
    chosen = plan(DENSE, machine(32, 24, 24), placement=Placement("tensor"))
    first, second = (share.footprint for share in chosen.allocation.gpus)
    assert first == second


def test_an_integrated_gpu_and_the_ram_are_one_memory(plan):
    gpu = Gpu(0, "shared", 12 * GIB)
    assert plan(MOE, Machine(16 * GIB, (gpu,)))
    assert plan(MOE, Machine(16 * GIB, (replace(gpu, integrated=True),))) is None


def test_the_table_in_the_manual_is_what_the_planner_says(tmp_path):
    assert table(tmp_path) in (ROOT / "docs" / "models.md").read_text()
