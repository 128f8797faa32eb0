"""Experts in RAM: the plan for their cache and for pinning them, and the verdict of the cache's trial."""

import json
import math
from dataclasses import replace

import pytest

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings, Placement
from proxy.drivers import OutOfMemoryError
from proxy.drivers.llama.fit.planner import fits_gpus, plan_for
from proxy.drivers.llama.fit.shape import GIB, MIB
from proxy.drivers.llama.fit.trials import Trial, Verdict, judge
from tests.shapes import machine

MOE = "Qwen3-30B-A3B"


@pytest.fixture
def plan(shapes):
    return lambda memory, name=MOE, **flags: plan_for(shapes[name], memory, ModelSettings(**flags))


@pytest.mark.parametrize("cards", [[6], [8], [12], [16], [8, 8], [12, 4]], ids=str)
def test_the_cache_takes_the_place_of_whole_layers_of_experts(plan, cards):
    cached, layered = (plan(machine(32, *cards, cuda=cuda)) for cuda in (True, False))
    assert (cached.offload.cpu_moe_layers, layered.offload.expert_cache_bytes) == (48, 0)
    assert (cached.layout.size, cached.offload.gpu_layers) == (32768, 48)
    assert fits_gpus(cached.allocation)
    spare = sum(share.gpu.usable for share in cached.allocation.gpus) - cached.allocation.gpu_bytes
    assert spare < (300 * MIB if len(cards) > 1 else MIB)


def test_a_small_card_gets_what_the_tuned_flags_give(plan):
    chosen = plan(machine(32, 12, cuda=True))
    assert chosen.offload.expert_cache_bytes > 6000 * MIB
    assert chosen.layout.batch_size >= 2048
    assert chosen.pinned_bytes == chosen.allocation.ram.weights


@pytest.mark.parametrize(
    ("name", "cards", "placement"),
    [
        (MOE, [24], Placement()),
        ("Qwen3-8B", [6], Placement()),
        (MOE, [12], Placement(expert_cache=0)),
        (MOE, [8, 8], Placement(split_mode="tensor")),
    ],
)
def test_where_there_is_no_cache(plan, name, cards, placement):
    chosen = plan(machine(32, *cards, cuda=True), name, placement=placement)
    assert chosen.offload.expert_cache_bytes == 0


def test_experts_that_the_ram_cannot_take_stay_on_the_card_and_nothing_is_pinned(plan):
    chosen = plan(machine(14, 12, cuda=True))
    assert 30 < chosen.offload.cpu_moe_layers < 48
    assert (chosen.offload.expert_cache_bytes > GIB, chosen.pinned_bytes) == (True, 0)


def test_a_given_size_holds_on_any_card_and_whole_layers_take_the_rest(plan):
    chosen = plan(machine(32, 12), placement=Placement(expert_cache=2000))
    assert chosen.offload.expert_cache_bytes == 2000 * MIB
    assert plan(machine(32, 12)).offload.cpu_moe_layers < chosen.offload.cpu_moe_layers < 48


@pytest.mark.parametrize(
    ("ram", "flags", "pinned"),
    [
        (28, {}, True),
        (20, {}, False),
        (28, {"idle_unload": 300}, False),
        (28, {"idle_unload": 3600}, True),
        (28, {"takes_turns": True}, False),
    ],
)
def test_pinning_needs_spare_ram_and_a_model_that_stays(plan, ram, flags, pinned):
    assert bool(plan(machine(ram, 12, cuda=True), **flags).pinned_bytes) == pinned


def test_nothing_is_pinned_or_cached_without_a_link_to_cross(plan):
    memory = machine(64, 12, cuda=True)
    shared = replace(memory, gpus=(replace(memory.gpus[0], integrated=True),))
    for chosen in (plan(shared), plan(machine(64)), plan(machine(64, 24, cuda=True))):
        assert (chosen.pinned_bytes, chosen.offload.expert_cache_bytes) == (0, 0)


def test_fit_shows_both(command, files):
    card = ("fit", files[MOE], "--gpu-memory", 12, "--ram", 32)
    auto, off = (
        json.loads(command(*card, "--json", "--expert-cache", how)[1]) for how in ("auto", "off")
    )
    assert auto["gpu_bytes"] > auto["expert_cache_bytes"] > off["expert_cache_bytes"] == 0
    assert auto["pinned_bytes"] > off["pinned_bytes"] > 0
    said = command(*card)[1]
    assert ("a cache of 6." in said, "GiB in RAM are pinned" in said) == (True, True)


@pytest.mark.parametrize(
    "flags", [["6GB"], ["-1"], ["on"], ["20000"], ["100", "--split-mode", "tensor"]], ids=str
)
def test_a_cache_that_cannot_be_had_is_refused_by_name(command, files, flags):
    card = ("--gpu-memory", 12, "--ram", 32)
    status, said = command("fit", files[MOE], *card, "--expert-cache", *flags)
    assert (status, "--expert-cache" in said) == (1, True)


@pytest.mark.parametrize(
    ("seconds", "share"),
    [((10, 12, 5), 0), ((10, 9.9, 5), 0), ((10, 8, 9), 0.5), ((30, 20, 9), 0.95)],
)
def test_the_cpu_takes_a_larger_share_while_that_is_clearly_faster(seconds, share):
    times = dict(zip((0, 0.5, 0.95), seconds, strict=True))
    assert judge(lambda share: Trial(times[share], 3), Trial(15, 3.05)) == Verdict(share)


@pytest.mark.parametrize(
    ("trial", "rival", "fault"),
    [
        (Trial(0.05, 3), Trial(0.04, 3), "is slower here, at 20.0 tokens a second against 25.0"),
        (Trial(0.01, 9), Trial(0.04, 3), "changes the model's predictions"),
        (Trial(0.01, math.nan), None, "changes the model's predictions"),
        (Trial(9.0, 3), None, ""),
    ],
)
def test_a_cache_that_is_slower_or_wrong_is_refused(trial, rival, fault):
    assert judge(lambda _: trial, rival).fault == fault


def test_a_failure_refuses_the_cache_unless_it_is_a_want_of_memory():
    def failing(error):
        def trial(_share):
            raise error

        return trial

    assert judge(failing(ModelError("no kernel")), None).fault == "fails (no kernel)"
    with pytest.raises(OutOfMemoryError, match="allocate"):
        judge(failing(OutOfMemoryError("failed to allocate MoE cache")), None)
