"""The size of prefill chunks, on simulated machines. Nothing here is timed."""

import random

import pytest

from proxy.drivers.llama.costs import Costs, time_passes
from tests.drivers.llama.fake import FakeBackend

CPU_PASSES = {1: 0.137, 2: 0.210, 4: 0.410, 8: 0.858, 16: 1.219, 32: 2.430}
"""Recorded with SmolLM2-1.7B on two cores."""

both = pytest.mark.parametrize("alone", [True, False], ids=["alone", "beside-a-stream"])


def cpu(size):
    return CPU_PASSES.get(size, 0.05 + 0.075 * size)


def fixed_cost(size):
    return 1.0 + size / 1000


def experts_in_ram(size, used=8 / 128):
    """Small batches stay on the CPU. Larger ones copy the experts that they use to the GPU."""
    return 0.02 * size if size < 32 else 1 - (1 - used) ** size + size / 1000


def many_experts_in_ram(size):
    return experts_in_ram(size, 10 / 512)


def chunks(costs, machine, alone, count=80, noise=0.05, batch_size=4096):
    """The chunks in which an endless prompt is prefilled."""
    rng, sizes = random.Random(0), []
    for _ in range(count):
        sizes.append(min(costs.prefill.chunk_size(10**6, alone=alone), batch_size - (not alone)))
        size = sizes[-1] + (not alone)
        costs.record(size, machine(size) * (1 + rng.random() * noise), has_prefill=True)
    return sizes


def calibrated(machine, monkeypatch, on_cpu=False, **shape):
    backend, costs, now = FakeBackend(**shape), Costs(), [0.0]

    def decode(feeds):
        assert feeds[0].outputs <= backend.max_outputs
        now[0] += machine(len(feeds[0].tokens))

    backend.decode = decode
    monkeypatch.setattr("proxy.drivers.llama.costs.perf_counter", lambda: now[0])
    costs.calibrate(time_passes(backend, 0), backend.batch_size, on_cpu=on_cpu)
    return costs


@both
@pytest.mark.parametrize("machine", [fixed_cost, experts_in_ram])
def test_a_large_fixed_cost_is_found_and_makes_chunks_large(machine, alone):
    sizes = chunks(Costs(), machine, alone)
    assert min(sizes[9:30]) >= 1024
    assert sum(sizes) / sum(map(machine, sizes)) > 550  # of 1,000 a second with no fixed cost


@both
@pytest.mark.parametrize("machine", [fixed_cost, experts_in_ram, many_experts_in_ram])
def test_with_a_large_batch_the_first_prompt_is_already_fast(machine, alone, monkeypatch):
    costs = calibrated(machine, monkeypatch, batch_size=4096, max_outputs=5)
    sizes = chunks(costs, machine, alone, count=8)
    assert sizes[0] == 512
    assert sum(sizes) > 6000


def test_streams_wait_less_for_a_chunk_than_a_lone_prompt_does():
    alone, beside = (chunks(Costs(), fixed_cost, alone)[20] for alone in (True, False))
    assert fixed_cost(beside) < 3.5 < fixed_cost(alone) < 6


@pytest.mark.parametrize(("alone", "usual"), [(True, 64), (False, 16)])
def test_on_a_slow_cpu_chunks_stay_small(alone, usual, monkeypatch):
    sizes = chunks(calibrated(cpu, monkeypatch), cpu, alone, noise=0.3)
    assert max(sizes) == 64
    assert sizes.count(usual) >= len(sizes) - 4


def test_deep_in_a_context_a_cpu_gets_no_chunk_smaller_than_a_tile(monkeypatch):
    def deep(size):
        """Recorded 15,000 tokens into a context: 30 tokens took 3.7 s, and 301 took 6.6 s."""
        return size * (0.12 if size < 64 else 0.022)

    costs = calibrated(cpu, monkeypatch, on_cpu=True)
    for short_prompt in (30, 46):
        costs.record(short_prompt, deep(short_prompt), has_prefill=True)
        assert set(chunks(costs, deep, alone=True, count=40)) == {64}


def test_a_fixed_cost_on_a_cpu_shows_in_the_last_chunk_of_a_prompt(monkeypatch):
    costs = calibrated(fixed_cost, monkeypatch, on_cpu=True)
    for size in (64, 100):
        costs.record(size, fixed_cost(size), has_prefill=True)
    assert min(chunks(costs, fixed_cost, alone=True)[9:30]) >= 1024


@pytest.mark.parametrize(("alone", "seconds"), [(True, 1.0), (False, 0.25)])
def test_on_a_fast_machine_a_chunk_takes_a_set_time(alone, seconds):
    def machine(size):
        return 0.01 + size / 2000

    sizes = chunks(Costs(), machine, alone)
    assert 0.8 * seconds < machine(sorted(sizes)[40]) <= machine(max(sizes)) < 1.1 * seconds


@pytest.mark.parametrize("disturbed", range(4))
def test_one_disturbed_pass_on_a_cpu_is_not_taken_for_a_fixed_cost(disturbed, monkeypatch):
    slowness = iter([1] * disturbed + [4] + [1] * 99)
    costs = calibrated(cpu, monkeypatch)
    sizes = chunks(costs, lambda size: cpu(size) * next(slowness), alone=True)
    assert max(sizes) <= 128
    assert max(sizes[6:]) == 64


def test_a_fixed_cost_that_has_gone_is_forgotten():
    costs = Costs()
    chunks(costs, fixed_cost, alone=True)
    assert max(chunks(costs, lambda size: size / 100, alone=True)[-30:]) == 64


def test_a_pass_that_many_streams_fill_does_not_keep_chunks_small():
    costs = Costs()
    for _ in range(12):
        size = 120 + costs.prefill.chunk_size(10**6, alone=False)
        costs.record(size, fixed_cost(size), has_prefill=True)
    assert size > 1024


def gpu(size):
    return 0.005 + size / 10_000


@pytest.mark.parametrize(("machine", "least"), [(gpu, 400), (experts_in_ram, 2)])
def test_a_pass_in_the_background_is_short_but_not_needlessly(machine, least, monkeypatch):
    costs, last = calibrated(machine, monkeypatch, batch_size=4096), None
    chunks(costs, machine, alone=True)
    for _ in range(10):
        size = costs.background_chunk_size(last)
        last = (size, machine(size))
        assert last[1] < 0.1 or size < 32
    assert size >= least and last[1] < 0.07


def test_a_checkpoint_must_save_more_tokens_where_a_pass_costs_more_of_them(monkeypatch):
    gains = []
    for machine in (lambda size: size / 10_000, cpu, gpu):
        chunks(costs := calibrated(machine, monkeypatch), machine, alone=True)
        gains.append(costs.min_checkpoint_gain())
    assert gains[0] == 0 < gains[1] < 16 and gains[2] > 100


def test_on_a_gpu_long_passes_are_timed_and_so_is_a_change_of_shape(monkeypatch):
    backend, costs, now, sizes = FakeBackend(max_outputs=128), Costs(), [0.0], []

    def decode(feeds):
        sizes.append(size := len(feeds[0].tokens))
        now[0] += 0.004 + size / 8000 + 0.001 * (sizes[-3:] != [size] * 3)

    backend.decode = decode
    monkeypatch.setattr("proxy.drivers.llama.costs.perf_counter", lambda: now[0])
    costs.calibrate(time_passes(backend, 0, on_gpu=True), backend.batch_size)
    assert max(sizes) == 128
    assert costs.settling_ratio == pytest.approx(0.002 / 0.004125)
    assert costs.ratio(128) == pytest.approx(0.021 / 0.004125)


def test_a_long_pass_teaches_the_cost_of_its_neighbours():
    costs = Costs()
    costs.set_ratios({1: 1, 16: 2, 32: 2.5, 64: 3, 128: 5})
    for size in range(50, 80):
        costs.record(1, 0.01, has_prefill=False)
        costs.record(size, 0.06, has_prefill=False)
    assert min(map(costs.ratio, range(60, 90))) > 5.5
