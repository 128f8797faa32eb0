"""From a GGUF file to a running engine, sized to this machine."""

import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from proxy.core.recommendations import from_header
from proxy.core.settings import ModelSettings
from proxy.drivers import MemoryUse, ModelInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.cache.disk import FOLDER, DiskStore
from proxy.drivers.llama.costs import Costs, Timings, time_passes
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.drivers.llama.fit.fitting import load_fitted, this_machine
from proxy.drivers.llama.fit.measurements import Measurements, fingerprint
from proxy.drivers.llama.fit.planner import Plan, Planner
from proxy.drivers.llama.fit.shape import GIB, MIB, Machine, ProjectorShape, format_bytes
from proxy.drivers.llama.plan_loading import FittedModel, device_of
from proxy.drivers.llama.sampling.device import DeviceSampling, SamplingTimes, time_sampling
from proxy.drivers.llama.scheduler import Drafting
from proxy.drivers.llama.speculative.draft_model import DraftModel
from proxy.drivers.llama.vision.encoding import Vision

_T = TypeVar("_T")
_log = logging.getLogger(__name__)
_USUAL_CACHE_BYTES, _MOST_CACHE_BYTES = 4 * GIB, 16 * GIB
"""The first holds 29,000 tokens of an 8B model. A machine gets less only if it has little to spare."""
_ENCODED_IMAGES_SHARE = 8
"""Encoded images are kept in as much RAM as `--cache-ram` divided by this."""


def on_temporary_thread(work: Callable[[], _T]) -> _T:
    """Run `work` on a thread that ends with it. Use this to run a model outside its engine.

    OpenMP keeps a team of workers for as long as the thread that asked for them lives. If a second
    team stays beside the engine's, OpenMP counts more threads than cores and sleeps at each barrier
    where it would have spun, which slows the engine by about a tenth.
    """
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def load_engine(
    path: Path,
    name: str,
    settings: ModelSettings,
    draft: Path | None = None,
    machine: Machine | None = None,
    projector: ProjectorShape | None = None,
) -> Engine:
    """`draft` is the file of `--draft-model`. `machine` is the memory that it may use, if not all."""

    def load() -> Engine:
        measurements = Measurements(path, settings.cache_dir / "measurements")
        free = machine or this_machine(settings)
        fitted = load_fitted(path, name, settings, draft, free, projector, measurements)
        cache_bytes = _cache_bytes(settings, free.usable_ram - fitted.memory.ram)
        engine = _started(fitted, path, name, settings, cache_bytes, measurements)
        measurements.save()
        return engine

    return on_temporary_thread(load)


@contextmanager
def planned_info(path: Path, planner: Planner, plan: Plan) -> Iterator[ModelInfo]:
    """What the engine would say of itself under `plan`. No weight is read."""
    with closing(binding.Model(path, 0, binding.Devices(), layout_only=True)) as model:
        device, memory = device_of(planner, plan), plan.allocation.memory
        info = _info(model, planner.shape.name, device, plan.layout.size, memory)
        projector = planner.shape.projector if plan.projector_place else None
        yield replace(info, projector=projector.path.name) if projector else info


def _info(model: binding.Model, name: str, device: str, size: int, memory: MemoryUse) -> ModelInfo:
    facts = (model.vocabulary(), model.template(), from_header(model.metadata))
    own_name = model.metadata("general.name") or ""
    return ModelInfo(
        name, device, size, *facts, file=model.file(), memory=memory, own_name=own_name
    )


def _cache_bytes(settings: ModelSettings, left: int) -> int:
    """`--cache-ram`, or else a share of the RAM that is `left` beside the model."""
    if settings.cache_ram is not None:
        return settings.cache_ram * MIB
    size = max(min(left // 4, _MOST_CACHE_BYTES), min(left // 2, _USUAL_CACHE_BYTES), 0)
    _log.info("%-8s up to %s of RAM for prompts", "cache", format_bytes(size))
    return size


def _started(
    fitted: FittedModel,
    path: Path,
    name: str,
    settings: ModelSettings,
    cache_bytes: int,
    measurements: Measurements,
) -> Engine:
    model, context = fitted.model, fitted.context
    info = _info(model, name, fitted.device, context.size, fitted.memory)
    vocabulary = info.vocabulary
    costs = Costs()
    measure = partial(time_passes, context, vocabulary.bos or 0, on_gpu=bool(fitted.gpu_names))
    timings = measurements.recall(f"passes {fitted.setup}", Timings, measure)
    costs.calibrate(timings, context.batch_size, on_cpu=not fitted.gpu_names)
    device_sampling = _device_sampling(fitted, settings, vocabulary.bos or 0, measurements)
    draft_model = None
    if fitted.draft:
        fitted.draft.calibrate(vocabulary.bos or 0)
        draft_model = DraftModel(fitted.draft, costs)
    disk = None
    if settings.cache_disk:
        # The number of layers on the GPU is left out of the key. It changes with the free memory,
        # and a saved state does not depend on it.
        key = fingerprint(path, f"{settings.cache_type} {', '.join(fitted.gpu_names) or None}")
        disk = DiskStore(settings.cache_dir / FOLDER, key, settings.cache_disk * MIB)
    vision = None
    if projector := fitted.projector:
        key = fingerprint(projector.path, str(projector.max_tokens))
        vision = Vision(projector, key, cache_bytes // _ENCODED_IMAGES_SHARE)
        info = replace(info, projector=projector.path.name)
    drafting: Drafting = "measured" if settings.draft else "off"
    options = EngineOptions(
        settings.parallel, drafting, cache_bytes, disk, model.suppressed(), vision
    )
    engine = Engine(context, info, costs, options, fitted.close)
    engine.scheduler.draft_model, engine.scheduler.device_sampling = draft_model, device_sampling
    return engine


def _device_sampling(
    fitted: FittedModel, settings: ModelSettings, token: int, measurements: Measurements
) -> DeviceSampling | None:
    """None where it saves no time. Beside weights in RAM, what it might save is lost in a pass."""
    if not fitted.is_on_gpu or settings.placement.split_mode == "tensor":
        return None
    context, streams = fitted.context, settings.parallel
    switch = context.outputs.pick_on_device
    measure = partial(time_sampling, context, switch, token, min(streams, context.max_outputs))
    times = measurements.recall(f"sampling {streams} {fitted.setup}", SamplingTimes, measure)
    if times.row <= 0:
        _log.info("%-8s on the host, which is measured to be faster here", "sampling")
        return None
    _log.info("%-8s on the GPU, which saves %.2f ms a token", "sampling", 1000 * times.row)
    return DeviceSampling(switch, times)
