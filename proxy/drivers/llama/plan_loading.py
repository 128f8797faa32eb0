"""Loading a model as one plan says, after the trials that decide what the plan leaves open."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.drivers import MemoryUse
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit import report
from proxy.drivers.llama.fit.measurements import Measurements
from proxy.drivers.llama.fit.placement import cacheable_experts
from proxy.drivers.llama.fit.planner import Plan, Planner
from proxy.drivers.llama.fit.shape import ContextLayout, ModelShape
from proxy.drivers.llama.fit.trials import UselessCacheError, Verdict, judge, run_trial
from proxy.drivers.llama.speculative.draft_context import DraftContext
from proxy.drivers.llama.speculative.snapshot_cost import MAX_SLOWDOWN, slowdown
from proxy.support.machine import usable_cores

_log = logging.getLogger(__name__)
_TRIAL_SIZE = 64


@dataclass(frozen=True)
class FittedModel:
    """Owns a loaded model and its contexts, which the engine takes over and closes when it stops."""

    model: binding.Model
    context: binding.Context
    device: str
    gpu_names: tuple[str, ...]
    memory: MemoryUse
    setup: str
    """All that the time of a pass depends on, apart from the model and the machine."""
    draft: DraftContext | None
    resources: ExitStack
    projector: binding.Projector | None
    is_on_gpu: bool
    """Whether all of its layers and experts are."""

    def close(self) -> None:
        self.resources.close()


def device_of(planner: Planner, plan: Plan) -> str:
    if names := _gpu_names(plan):
        return ", ".join([*names, report.layers_on_gpu(planner, plan)])
    return report.on_cpu(_threads(planner))


def load_plan(
    path: Path, draft_path: Path | None, planner: Planner, plan: Plan, measurements: Measurements
) -> FittedModel:
    shape, threads = planner.shape, _threads(planner)
    with ExitStack() as stack:

        @cache
        def load_weights() -> binding.Model:
            own_head = bool(plan.draft) and not draft_path
            return stack.enter_context(_weights(path, planner, plan, with_head=own_head))

        experts = _expert_cache(path, planner, plan, load_weights, measurements)
        model, layout, setup = load_weights(), plan.layout, _setup(planner, plan)
        if layout.snapshots and not _snapshots_are_cheap(
            model, layout, threads, measurements, setup
        ):
            layout = replace(layout, snapshots=0)
        context = binding.open_context(model, layout, threads, experts)
        stack.callback(context.close)
        draft = None
        if plan.draft:
            layout, source = plan.draft.layout, model
            if draft_path:
                source = _load_draft_model(
                    draft_path, _devices(planner, plan), with_head=layout.head
                )
                stack.callback(source.close)
            backend = stack.enter_context(closing(binding.open_context(source, layout, threads)))
            if layout.head:
                context.keep_hidden_states()
            tokens = min(model.tokens, source.tokens)
            draft = DraftContext(backend, tokens, context if layout.head else None)
        if projector := _load_projector(shape, model, threads, plan):
            stack.callback(projector.close)
        device, memory = device_of(planner, plan), plan.allocation.memory
        setup += repr((layout.cache_type, context.snapshots, context.max_outputs))
        return FittedModel(
            model,
            context,
            device,
            _gpu_names(plan),
            memory,
            setup,
            draft,
            stack.pop_all(),
            projector,
            plan.is_on_gpu,
        )


def _threads(planner: Planner) -> int:
    return planner.settings.threads or usable_cores()


def _gpu_names(plan: Plan) -> tuple[str, ...]:
    return tuple(share.gpu.name for share in plan.allocation.layer_gpus)


def _devices(planner: Planner, plan: Plan) -> binding.Devices:
    shares = plan.allocation.layer_gpus
    return binding.Devices(
        {share.gpu.index: share.share for share in shares},
        planner.settings.placement.split_mode == "tensor" and len(shares) > 1,
        planner.shape.expert_layers[: plan.offload.cpu_moe_layers],
        pinned=plan.pinned_bytes > 0,
    )


def _weights(
    path: Path, planner: Planner, plan: Plan, *, with_head: bool = False
) -> "closing[binding.Model]":
    layers = -1 if plan.offload.gpu_layers == planner.shape.layer_count else plan.offload.gpu_layers
    return closing(binding.Model(path, layers, _devices(planner, plan), with_head=with_head))


def _setup(planner: Planner, plan: Plan) -> str:
    """An expert cache follows the free memory, so only its tenths of the experts count."""
    offload = plan.offload
    experts = sum(cacheable_experts(planner.shape, offload).values())
    tenths = experts and math.ceil(10 * offload.expert_cache_bytes / experts)
    placed = (offload.gpu_layers, offload.cpu_moe_layers, tenths, plan.pinned_bytes > 0)
    return repr((_gpu_names(plan), placed, _threads(planner), planner.settings.placement))


def _expert_cache(
    path: Path,
    planner: Planner,
    plan: Plan,
    load_weights: Callable[[], binding.Model],
    measurements: Measurements,
) -> binding.ExpertCache | None:
    """The plan's cache, once a trial has shown its worth. A known verdict needs no weights."""
    if not (size := plan.offload.expert_cache_bytes):
        return None
    threads = _threads(planner)

    def measure() -> Verdict:
        _log.info("%-8s %s", "experts", "timing the cache, which later starts need not do")
        rival, other = None, planner.without_expert_cache()
        if planner.settings.placement.expert_cache is None and (uncached := other.best()):
            with _weights(path, other, replace(uncached, pinned_bytes=0)) as model:
                rival = run_trial(model, threads, None)
        model = load_weights()
        return judge(
            lambda share: run_trial(model, threads, binding.ExpertCache(size, share)), rival
        )

    verdict = measurements.recall(f"expert cache {_setup(planner, plan)}", Verdict, measure)
    if verdict.fault:
        raise UselessCacheError(verdict.fault)
    _log.info("%-8s the CPU computes %.0f%% of the misses", "experts", 100 * verdict.cpu_share)
    return binding.ExpertCache(size, verdict.cpu_share)


def _load_projector(
    shape: ModelShape, model: binding.Model, threads: int, plan: Plan
) -> binding.Projector | None:
    size, gpu = plan.allocation.projector, plan.allocation.projector_gpu
    if not (shape.projector and size):
        return None
    # libmtmd ends the process where an allocation fails, so the room is checked first.
    if gpu and any(now.index == gpu.index and now.free < size.total for now in binding.find_gpus()):
        raise ModelError(f"cannot allocate the projector on {gpu.name}")
    try:
        index = gpu.index if gpu else None
        return binding.Projector(
            shape.projector.path, model, threads, plan.layout.batch_size, index
        )
    except ModelError as error:
        if not shape.projector.optional:
            raise
        _log.warning("%s takes only text: %s", shape.name, error)
        return None


def _snapshots_are_cheap(
    model: binding.Model,
    layout: ContextLayout,
    threads: int,
    measurements: Measurements,
    setup: str,
) -> bool:
    def measure() -> float:
        """Time two small contexts, while the memory of the real one is still free."""
        small = replace(layout, size=_TRIAL_SIZE, sequences=1, batch_size=_TRIAL_SIZE)
        with (
            closing(binding.open_context(model, small, threads)) as with_snapshots,
            closing(binding.open_context(model, replace(small, snapshots=0), threads)) as without,
        ):
            return slowdown(with_snapshots, without)

    ratio = measurements.recall(f"{layout.snapshots} snapshots {setup}", float, measure)
    if ratio > MAX_SLOWDOWN:
        text = f"snapshots slow each pass by {ratio - 1:.0%} here, so checkpoints take their place"
        _log.info("%-8s %s", "drafts", text)
    return ratio <= MAX_SLOWDOWN


def _load_draft_model(path: Path, devices: binding.Devices, *, with_head: bool) -> binding.Model:
    """It goes where the model's output layer is: on the last GPU, on all by tensor, or in RAM."""
    shares = list(devices.shares.items())
    beside = binding.Devices(
        dict(shares if devices.split_tensors else shares[-1:]), devices.split_tensors
    )
    return binding.Model(path, -1 if shares else 0, beside, with_head=with_head)
