"""From a GGUF file to a running engine, sized to this machine."""

import hashlib
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import Memory, ModelInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.cache.disk import DiskStore
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.draft_model import DraftModel
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.drivers.llama.fit.planner import Plan, Planner
from proxy.drivers.llama.fit.shape import MIB, Machine, ProjectorShape
from proxy.drivers.llama.fitting import FittedModel, device_of, load_fitted
from proxy.drivers.llama.scheduler import Drafting
from proxy.drivers.llama.vision import Vision

_T = TypeVar("_T")
_ENCODED_IMAGES_SHARE = 8
"""Encoded images are kept in as much RAM as `--cache-ram` divided by this."""

# Our sampling fields, each with its key under `general.sampling` in a GGUF file, and its type.
_RECOMMENDATIONS = {
    "temperature": ("temp", float),
    "top_p": ("top_p", float),
    "top_k": ("top_k", int),
    "min_p": ("min_p", float),
    "repeat_penalty": ("penalty_repeat", float),
    "repeat_last_n": ("penalty_last_n", int),
}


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
        fitted = load_fitted(path, name, settings, draft, machine, projector)
        return _started(fitted, path, name, settings)

    return on_temporary_thread(load)


@contextmanager
def planned_info(path: Path, planner: Planner, plan: Plan) -> Iterator[ModelInfo]:
    """What the engine would say of itself under `plan`. No weight is read."""
    with closing(binding.Model(path, 0, binding.Devices(), layout_only=True)) as model:
        device, memory = device_of(planner, plan), plan.allocation.memory
        info = _info(model, planner.shape.name, device, plan.layout.size, memory)
        projector = planner.shape.projector if plan.projector_place else None
        yield replace(info, projector=projector.path.name) if projector else info


def _info(model: binding.Model, name: str, device: str, size: int, memory: Memory) -> ModelInfo:
    facts = (model.vocabulary(), model.template(), _recommended(model))
    return ModelInfo(name, device, size, *facts, file=model.file(), memory=memory)


def _started(fitted: FittedModel, path: Path, name: str, settings: ModelSettings) -> Engine:
    model, context = fitted.model, fitted.context
    info = _info(model, name, fitted.device, context.size, fitted.memory)
    vocabulary = info.vocabulary
    costs = Costs()
    costs.calibrate(context, vocabulary.bos or 0)
    draft_model = None
    if fitted.draft:
        fitted.draft.calibrate(vocabulary.bos or 0)
        draft_model = DraftModel(fitted.draft, costs)
    disk = None
    if settings.cache_disk:
        # The number of layers on the GPU is left out of the key. It changes with the free memory,
        # and a saved state does not depend on it.
        key = _fingerprint(path, f"{settings.cache_type} {', '.join(fitted.gpu_names) or None}")
        disk = DiskStore(settings.cache_dir / "prompts", key, settings.cache_disk * MIB)
    vision = None
    if projector := fitted.projector:
        key = _fingerprint(projector.path, str(projector.max_tokens))
        vision = Vision(projector, key, settings.cache_ram * MIB // _ENCODED_IMAGES_SHARE)
        info = replace(info, projector=projector.path.name)
    drafting: Drafting = "measured" if settings.draft else "off"
    options = EngineOptions(
        settings.parallel, drafting, settings.cache_ram * MIB, disk, model.suppressed(), vision
    )
    engine = Engine(context, info, costs, options, fitted.close)
    engine.scheduler.draft_model = draft_model
    return engine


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
    """A key for these weights on this llama.cpp. It hashes 64 samples, as the file may be huge."""
    status = path.stat()
    digest = hashlib.sha256(
        repr((binding.VERSION, layout, status.st_size, status.st_mtime_ns)).encode()
    )
    with path.open("rb") as file:
        for part in range(64):
            file.seek(status.st_size * part // 64)
            digest.update(file.read(1 << 16))
    return digest.hexdigest()[:24]
