"""The engine on a device, compared with what it gives on the CPU. `make test-gpu` runs these."""

import asyncio

import pytest

from proxy.core.request import Sampling
from proxy.core.settings import Placement
from proxy.drivers import Job, Piece
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Candidates
from proxy.drivers.llama.sampling.device import SamplingTimes
from tests.gpu.engines import TOLERANCE, assert_greedy_as_on_cpu, distance, message, on_cpu, on_gpu
from tests.gpu.weights import write_random
from tests.shapes import lfm2, qwen3
from tests.tiny import KINDS, LAYERS, write_model

pytestmark = pytest.mark.gpu

SYSTEM = message(0, 900)
QUANTISED_TOLERANCE = 0.3
"""Activations are rounded to 8 bits too. The stand-in differs by up to 0.13, a wrong state by 3.6."""


def checked(gpu, path, prompt, tolerance=TOLERANCE):
    """The cached count and the answer, once its logits are seen to be those of a cold CPU run.

    What follows the cached part must be short, since a window or a recurrent state soon forgets.
    """
    cached, tokens, rows = gpu.answer(prompt, 3)
    with on_cpu(path) as cpu:
        (first,) = cpu.answer(prompt, 1)[2]
        (last,) = cpu.answer(prompt + tokens[:-1], 1)[2]
        if cached:
            (other,) = cpu.answer(message(99, cached) + prompt[cached:], 1)[2]
            assert distance(other, first) > tolerance, "the check would miss a wrong state"
    assert max(distance(rows[0], first), distance(rows[-1], last)) < tolerance
    return cached, tokens


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", request.param)


@pytest.fixture(params=[{}, {"gpu_layers": LAYERS // 2}], ids=["all layers", "half"])
def offload(request):
    return request.param


def test_greedy_output_is_the_cpus(model, offload):
    with on_gpu(model, **offload) as gpu:
        assert_greedy_as_on_cpu(gpu, model, message(1, 600))


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
def test_greedy_output_of_trained_quantised_weights_is_the_cpus(small, cache_type):
    with on_gpu(small, cache_type=cache_type) as gpu:
        text = "The river rose all night, and by morning the bridge was gone. " * 3 + "So we"
        prompt = gpu.engine.info.vocabulary.tokenize(text, False)
        assert_greedy_as_on_cpu(gpu, small, prompt, tolerance=1.0)


@pytest.mark.parametrize("cache_type", ["f16", "q8_0"])
@pytest.mark.parametrize(
    "design",
    [qwen3(2, 259, 512, 512, 4, 1), lfm2(4, (1, 3), 259, 256, 512)],
    ids=["attention", "hybrid"],
)
def test_quantised_weights_with_heads_of_a_real_size(tmp_path, design, cache_type):
    """CUDA's kernels for quantised weights and for flash attention do not run on the tiny models."""
    path = write_random(tmp_path / "model.gguf", design)
    with on_gpu(path, cache_type=cache_type) as gpu:
        assert_greedy_as_on_cpu(gpu, path, message(1, 300), QUANTISED_TOLERANCE)
        assert checked(gpu, path, [*message(1, 300), 44], QUANTISED_TOLERANCE)[0] >= 296


def test_partial_offload_leaves_weights_and_state_in_ram(model):
    with on_gpu(model) as whole, on_gpu(model, gpu_layers=LAYERS // 2) as half:
        for uses in (["model"], ["KV", "RS"]):
            assert half.on_device(*uses).total() < 0.8 * whole.on_device(*uses).total()


@pytest.mark.parametrize("length", [8, 600], ids=["experts stay", "experts are copied over"])
def test_experts_in_ram(tmp_path, length):
    path = write_model(tmp_path / "experts.gguf", experts=4)
    with on_gpu(path) as whole, on_gpu(path, placement=Placement(cpu_moe=True)) as dense:
        assert dense.on_device("model").total() < 0.5 * whole.on_device("model").total()
        for gpu in (whole, dense):
            assert_greedy_as_on_cpu(gpu, path, message(1, length))


def test_layers_over_two_devices(model):
    if len(binding.find_gpus()) < 2:
        pytest.skip("there is only one device")
    with on_gpu(model, placement=Placement(tensor_split=(1, 1))) as gpu:
        assert len(gpu.on_device("model")) == len(gpu.on_device("KV", "RS")) == 2
        checked(gpu, model, SYSTEM + message(1, 100))
        assert checked(gpu, model, [*SYSTEM, 44])[0] >= 900


def test_checkpoints_serve_a_branch_and_an_edit(model, offload):
    with on_gpu(model, **offload) as gpu:
        first = SYSTEM + message(1, 100)
        _, answer = checked(gpu, model, first)
        assert checked(gpu, model, first + answer)[0] == 1002
        assert checked(gpu, model, [*SYSTEM, 44])[0] >= 900
        assert checked(gpu, model, [*first, 4])[0] >= 1000


def test_a_state_is_saved_to_ram_and_restored(model, offload):
    with on_gpu(model, ctx_size=1280, parallel=1, **offload) as gpu:
        _, answer = checked(gpu, model, SYSTEM)
        for seed in range(1, 7):
            gpu.answer(message(seed, 1000), 1)
        assert checked(gpu, model, SYSTEM + answer)[0] == 902


def test_a_state_is_saved_to_disk_and_restored_under_another_offload(model, tmp_path):
    runs = [(message(1, 80), 0, None), ([2], 900, None), ([3], 900, LAYERS // 2)]
    for question, cached, layers in runs:
        with on_gpu(model, cache_dir=tmp_path, cache_disk=100, gpu_layers=layers) as gpu:
            assert checked(gpu, model, SYSTEM + question)[0] == cached


def test_streams_at_once_do_not_mix(model):
    prompts = [SYSTEM[:200] + message(seed, 30 * seed) for seed in range(1, 7)]

    async def together(gpu):
        return await asyncio.gather(*(gpu.generate(prompt, 12) for prompt in prompts))

    with on_gpu(model) as gpu, on_cpu(model) as cpu:
        gpu.engine.scheduler.drafting = "full"
        for prompt, (_, tokens, rows) in zip(prompts, asyncio.run(together(gpu)), strict=True):
            assert distance(rows[-1], cpu.answer(prompt + tokens[:-1], 1)[2][0]) < TOLERANCE


def test_sampling_on_the_device_draws_the_tokens_of_whole_rows(model, tmp_path, monkeypatch):
    async def answers(gpu):
        async def one(seed):
            sampling = Sampling(seed=seed, temperature=1.5)
            job = Job(message(seed, 40), sampling, 20)
            return [o async for outputs in gpu.engine.generate(job) for o in outputs]

        return [[o.token for o in await one(seed) if isinstance(o, Piece)] for seed in range(6)]

    found = []
    for row_seconds in (1, -1):
        times = SamplingTimes(row_seconds, 1)
        monkeypatch.setattr("proxy.drivers.llama.loading.time_sampling", lambda *_, t=times: t)
        with on_gpu(model, cache_dir=tmp_path / str(row_seconds)) as gpu:
            found.append(asyncio.run(answers(gpu)))
            rows = [slot.logits[1] for slot in gpu.engine.cache.slots if slot.logits]
            assert {isinstance(row, Candidates) for row in rows} == {row_seconds > 0}
    assert found[0] == found[1]
