"""Experts in RAM beside a device: llama.cpp's cache of them, and pinned memory."""

import logging
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from proxy.core.settings import Placement
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.binding.library import listen_to_log
from proxy.drivers.llama.fit import fitting
from proxy.drivers.llama.fit.trials import Trial
from tests.gpu.engines import TOLERANCE, assert_greedy_as_on_cpu, message, on_gpu
from tests.tiny import LAYERS, write_model

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "experts.gguf", experts=16)


@pytest.mark.parametrize("cpu_share", [0, 0.5, 0.95])
def test_a_cache_that_must_evict_gives_the_same_logits(path, cpu_share):
    gpu, tokens, log = binding.find_gpus()[0], message(1, 120), []
    devices = binding.Devices({gpu.index: 1}, cpu_expert_layers=range(LAYERS), pinned=True)
    starts = [*range(40), 40, 44, 84, 87, *range(100, 121)]
    feeds = [Feed(0, a, tokens[a:b], 1) for a, b in pairwise(starts)]

    def logits(cache):
        with closing(binding.Context(model, 256, 1, 1, experts=cache)) as context:
            return np.array([context.decode([feed])[0][0].copy() for feed in feeds])

    with closing(binding.Model(path, -1, devices)) as model, listen_to_log(log.append):
        cached, plain = (
            logits(binding.ExpertCache(path.stat().st_size // 3, cpu_share)),
            logits(None),
        )
    # A close call between two experts may spoil a few steps.
    assert (np.abs(cached - plain).max(axis=1) < TOLERANCE).mean() > 0.9
    counts = next(line for line in log if "hits =" in line)
    assert "hits = 0," not in counts
    assert ("(0 on the CPU)" in counts) == (not cpu_share)


def test_a_given_cache_serves_from_pinned_weights(path):
    log = []
    with (
        listen_to_log(log.append),
        on_gpu(path, placement=Placement(cpu_moe=True, expert_cache=1)) as gpu,
    ):
        assert_greedy_as_on_cpu(gpu, path, message(1, 100))
        in_ram = {place for place, use, _ in gpu.buffers if use == "model"} - set(
            gpu.on_device("model")
        )
    assert any("hits =" in line for line in log)
    assert all(place.endswith("_Host") for place in in_ram) == binding.find_gpus()[0].pins


@pytest.mark.parametrize(("seconds", "kept"), [(0.1, True), (0.3, False)])
def test_the_servers_own_cache_must_win_its_trial_once(
    path, tmp_path, monkeypatch, caplog, seconds, kept
):
    gpus, trials = [replace(binding.find_gpus()[0], cuda=True)], []
    run_trial = fitting.run_trial

    def timed(model, threads, cache):
        trials.append(cache)
        return Trial(seconds if cache else 0.2, run_trial(model, threads, cache).surprise)

    monkeypatch.setattr(binding, "find_gpus", lambda: gpus)
    monkeypatch.setattr(fitting, "run_trial", timed)
    monkeypatch.setattr("proxy.drivers.llama.fit.measurements._WORTH_KEEPING_SECONDS", 0)
    for _ in range(2):
        log = []
        with (
            caplog.at_level(logging.INFO, "proxy"),
            listen_to_log(log.append),
            on_gpu(path, placement=Placement(cpu_moe=True), cache_dir=tmp_path) as gpu,
        ):
            assert len(gpu.answer(message(1, 20), 4)[1]) == 4
        assert len(trials) == 3
    assert any("MoE cache size" in line for line in log) == kept
    assert ("the expert cache is slower here, at 3.3 tokens a second" in caplog.text) != kept
