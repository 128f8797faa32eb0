"""Compares a model's memory plan with what the first NVIDIA card holds, as nvidia-smi reports it.

Run it as `python -m tests.gpu.memory FILE`, while nothing else uses the card.

llama.cpp's own log leaves out what the driver and cuBLAS allocate while a model runs.
"""

import argparse
import asyncio
import ctypes
import json
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import Job
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding.library import device_handle, ggml_function
from proxy.drivers.llama.fit.fitting import make_planner, this_machine
from proxy.drivers.llama.fit.shape import GIB, MIB
from proxy.drivers.llama.loading import load_engine


def used_mib():
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


def leave_free(size):
    """Allocates the rest of the card for as long as this process lives."""
    gpu, pointer = binding.find_gpus()[0], ctypes.c_void_p
    kind = ggml_function("ggml_backend_dev_buffer_type", pointer, pointer)(device_handle(gpu.index))
    allocate = ggml_function("ggml_backend_buft_alloc_buffer", pointer, pointer, ctypes.c_size_t)
    if gpu.free <= size or not allocate(kind, gpu.free - size):
        raise SystemExit(f"error: the card has only {gpu.free / GIB:.1f} GiB free")


async def work(engine, streams):
    """One prompt that nearly fills the context, and then several requests at once."""
    random = np.random.default_rng(0)

    async def ask(length):
        job = Job(random.integers(0, 256, length).tolist(), Sampling(temperature=0), 8)
        async for _ in engine.generate(job):
            pass

    await ask(engine.info.context_size - 256)
    await asyncio.gather(*(ask(100) for _ in range(streams)))


def measure(path, settings):
    """In MiB. `before` includes the driver's own context, which the plan sees as taken."""
    machine = this_machine(settings)
    with binding.measure_model(path, path.name) as shape:
        plan = make_planner(shape, machine, settings).best()
    before = used_mib()
    with closing(load_engine(path, path.name, settings)) as engine:
        loaded = used_mib() - before
        asyncio.run(work(engine, settings.parallel))
        return {
            "device": engine.info.device,
            "context": engine.info.context_size,
            "batch": plan.layout.batch_size,
            "free": machine.gpus[0].free // MIB,
            "before": before,
            "planned": plan.allocation.gpu_bytes // MIB,
            "loaded": loaded,
            "after_work": used_mib() - before,
        }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--free", type=float, help="leave only this many GiB of the card free")
    parser.add_argument("--cache-type", default="f16")
    arguments = parser.parse_args()
    if not binding.find_gpus():
        raise SystemExit("error: llama.cpp finds no GPU")
    if arguments.free:
        leave_free(int(arguments.free * GIB))
    settings = ModelSettings(cache_type=arguments.cache_type, cache_ram=0, cache_disk=0)
    print(json.dumps(measure(arguments.file, settings)))
