"""From a GGUF file to a running engine, sized to this machine."""

import hashlib
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from proxy.drivers import ModelInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.disk import DiskStore
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.drivers.llama.scheduler import Drafting
from proxy.errors import ModelError
from proxy.machine import available_memory, usable_cores
from proxy.request import Sampling
from proxy.settings import Settings

_T = TypeVar("_T")

_log = logging.getLogger(__name__)
_MIB = 1 << 20
_LARGEST_DEFAULT = 65536
_AGENT_CONTEXT = 32768
_SMALLEST_CONTEXT = 256
_RESERVE = 512 * _MIB
_IDLE_SEQUENCES = 4
_RECOMMENDATIONS = {
    "temperature": ("temp", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
}


def on_passing_thread(work: Callable[[], _T]) -> _T:
    """For passes of a model outside its engine.

    OpenMP keeps a team of workers for as long as the thread lives that asked for one. With a second
    team it counts more threads than cores, and sleeps at each barrier, which costs a tenth.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def load_engine(path: Path, name: str, settings: Settings) -> Engine:
    return on_passing_thread(lambda: _load(path, name, settings))


def _load(path: Path, name: str, settings: Settings) -> Engine:
    gpus = binding.gpus() if settings.gpu_layers != 0 else []
    if not gpus and settings.gpu_layers:
        _log.warning("--gpu-layers has no effect: this build of llama.cpp finds no GPU")
    memory = available_memory()
    if not gpus and path.stat().st_size > memory:
        raise ModelError(
            f"too little memory: {path.name} takes {_gib(path.stat().st_size)} and {_gib(memory)} "
            "is available; choose a smaller model or quantisation"
        )
    layers = -1 if settings.gpu_layers is None else settings.gpu_layers
    try:
        model = binding.Model(path, layers if gpus else 0, settings.placement)
    except ModelError as error:
        if gpus and "alloc" in str(error):
            raise ModelError(f"{error}; keep part of it on the CPU with --gpu-layers") from None
        raise
    on_gpu = 0 if not gpus else model.layers if layers < 0 else min(layers, model.layers)
    threads = settings.threads or usable_cores()
    context = _context(model, settings, threads, on_gpu / max(model.layers, 1), memory)
    device = f"CPU, {threads} threads"
    if gpus:
        device = f"{', '.join(name for name, _ in gpus)}, {on_gpu} of {model.layers} layers"
    vocabulary = model.vocabulary()
    info = ModelInfo(name, device, context.size, vocabulary, model.template(), _recommended(model))
    costs = Costs()
    costs.calibrate(context, vocabulary.bos or 0)
    disk = None
    if settings.cache_disk:
        key = _fingerprint(path, f"{settings.cache_type} {device if gpus else None}")
        disk = DiskStore(settings.cache_dir / "prompts", key, settings.cache_disk * _MIB, context)
    drafting: Drafting = "measured" if settings.draft else "off"
    options = EngineOptions(
        settings.parallel, drafting, settings.cache_ram * _MIB, disk, model.suppressed()
    )

    def close() -> None:
        context.close()
        model.close()

    return Engine(context, info, costs, options, close)


def _context(
    model: binding.Model, settings: Settings, threads: int, gpu_share: float, memory: int
) -> binding.Context:
    per_token = _bytes_per_token(model, threads, settings.cache_type)
    free_ram = memory - model.bytes * (1 - gpu_share) - _RESERVE
    free_gpu = sum(free for _, free in binding.gpus()) - 2 * _RESERVE if gpu_share else 0
    places = ((free_ram, 1 - gpu_share), (free_gpu, gpu_share))
    fits = int(min(max(free, 0) / (per_token * share) for free, share in places if share))
    size = settings.ctx_size
    if size is None:
        # Up to what an agent needs, take most of the memory; beyond that, no more than half.
        size = max(min(_AGENT_CONTEXT, int(fits * 0.8)), min(_LARGEST_DEFAULT, fits // 2))
        size = min(size // _SMALLEST_CONTEXT * _SMALLEST_CONTEXT, model.trained_size or size)
        if not size:
            raise ModelError(
                "too little memory for a context beside this model; choose a smaller one"
            )
    elif size > fits and not gpu_share:
        raise ModelError(
            f"too little memory: a context of {size} tokens takes {_gib(size * per_token)}, "
            f"and about {fits} would fit; lower --ctx-size"
        )
    if size > model.trained_size:
        _log.warning(
            "the model was trained on %d tokens; beyond that it degrades", model.trained_size
        )
    while True:
        try:
            return binding.Context(
                model, size, settings.parallel + _IDLE_SEQUENCES, threads, settings.cache_type
            )
        except ModelError as error:
            if settings.ctx_size or size <= 4096:
                raise ModelError(f"{error}; lower --ctx-size or --parallel") from None
            size //= 2


def _bytes_per_token(model: binding.Model, threads: int, cache_type: str) -> int:
    """How the state grows, measured, since each architecture keeps its own kind."""
    context = binding.Context(model, _SMALLEST_CONTEXT, 1, threads, cache_type)
    sizes = []
    for position in range(2):
        context.decode([Feed(0, position, [0], 1)])
        bounded = 0 if context.rewinds else context.state_size(0, partial=True)
        sizes.append(context.state_size(0) - bounded)
    context.close()
    return max(sizes[1] - sizes[0], 1)


def _recommended(model: binding.Model) -> Sampling:
    values: dict[str, Any] = {}
    for field, (key, kind) in _RECOMMENDATIONS.items():
        try:
            value = float(model.metadata(f"general.sampling.{key}") or "nan")
        except ValueError:
            continue
        if math.isfinite(value) and value >= 0 and (value <= 1 or not field.endswith("_p")):
            values[field] = kind(value)
    return Sampling(**values)


def _fingerprint(path: Path, layout: str) -> str:
    """Stands for these weights on this engine, without reading all of them."""
    status = path.stat()
    digest = hashlib.sha256(
        repr((binding.VERSION, layout, status.st_size, status.st_mtime_ns)).encode()
    )
    with path.open("rb") as file:
        for part in range(64):
            file.seek(status.st_size * part // 64)
            digest.update(file.read(1 << 16))
    return digest.hexdigest()[:24]


def _gib(size: float) -> str:
    return f"{size / (1 << 30):.1f} GiB"
