"""Planning for this machine, and trying the plans in turn until one loads."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from proxy.core.errors import InputError, ModelError, is_out_of_memory
from proxy.core.settings import ModelSettings
from proxy.drivers.llama import binding
from proxy.drivers.llama.fit import report
from proxy.drivers.llama.fit.measurements import Measurements, fingerprint
from proxy.drivers.llama.fit.placement import usable_gpus
from proxy.drivers.llama.fit.planner import Plan, Planner
from proxy.drivers.llama.fit.shape import (
    ContextCost,
    ContextLayout,
    Machine,
    ModelShape,
    ProjectorShape,
)
from proxy.drivers.llama.fit.trials import UselessCacheError
from proxy.drivers.llama.plan_loading import FittedModel, load_plan
from proxy.support.machine import available_memory

_log = logging.getLogger(__name__)
_RETRY_SHARES = (0.85, 0.7, 0.55, 0.4, 0.25)
"""After a failed allocation, the plan is made again for these shares of the memory."""


def this_machine(settings: ModelSettings) -> Machine:
    gpus = binding.find_gpus() if settings.gpu_layers != 0 else []
    return Machine(available_memory(), tuple(gpus))


def checked_planner(shape: ModelShape, machine: Machine, settings: ModelSettings) -> Planner:
    """Make a planner, after warning of any flag that cannot take effect on this machine."""
    placement, count = settings.placement, len(machine.gpus)
    if placement.split_mode == "row":
        _log.warning("llama.cpp no longer has --split-mode row; it acts as layer. See also tensor")
    if not count and settings.gpu_layers != 0:
        given = {
            "--gpu-layers": settings.gpu_layers,
            "--tensor-split": placement.tensor_split,
            "--expert-cache": placement.expert_cache,
            "--split-mode tensor": placement.split_mode == "tensor",
        }
        for flag in (flag for flag, value in given.items() if value):
            _log.warning("%s has no effect: this build of llama.cpp finds no GPU", flag)
    if 0 < count < len(placement.tensor_split):
        if not usable_gpus(machine.gpus, placement):
            raise InputError(f"--tensor-split gives no share to any of the {count} GPUs")
        _log.warning("--tensor-split has more shares than there are GPUs (%d)", count)
    if (settings.ctx_size or 0) > shape.trained_size > 0:
        _log.warning(
            "the model was trained on %d tokens; beyond that it degrades", shape.trained_size
        )
    return Planner(shape, machine, settings)


def load_fitted(
    path: Path,
    name: str,
    settings: ModelSettings,
    draft: Path | None = None,
    machine: Machine | None = None,
    projector: ProjectorShape | None = None,
    measurements: Measurements | None = None,
) -> FittedModel:
    """Plan, say what was chosen and why, and load. `draft` is the file of `--draft-model`.

    The plan is for `machine`, or else for all the memory that is free.
    """
    measurements = measurements or Measurements(path, None)
    with _recalled_shape(path, name, settings, draft, projector, measurements) as shape:
        planner = checked_planner(shape, machine or this_machine(settings), settings)
        try:
            return _load_what_fits(path, draft, planner, measurements)
        except UselessCacheError as error:
            _log.warning("the expert cache %s; loading the model without it", error)
        return _load_what_fits(path, draft, planner.without_expert_cache(), measurements)


def first_plan(planner: Planner) -> Plan:
    """The best plan. Where there is none, this raises an error that names what would fit."""
    if plan := planner.best():
        return plan
    # A user who gives both --ctx-size and --gpu-layers has tuned them, and may know that less
    # headroom will do. So those are tried, and not refused.
    if not (planner.gpus and planner.settings.ctx_size and planner.settings.gpu_layers):
        raise report.refusal(planner)
    _log.warning("%s. Trying the flags as they were given", report.refusal(planner))
    return planner.nearest()


def warn_if_projector_is_left_out(planner: Planner, plan: Plan) -> None:
    if (projector := planner.shape.projector) and not plan.projector_place:
        _log.warning(
            "%s takes only text: %s does not fit beside a context of %d tokens. Lower --ctx-size, "
            "or name it with --mmproj to have the context cut for it",
            planner.shape.name,
            projector.path.name,
            planner.target.size,
        )


@contextmanager
def _recalled_shape(
    path: Path,
    name: str,
    settings: ModelSettings,
    draft: Path | None,
    projector: ProjectorShape | None,
    measurements: Measurements,
) -> Iterator[ModelShape]:
    """Like `binding.measured`, but the model is laid out only for what has not been measured before."""
    with ExitStack() as stack:

        @cache
        def measure() -> ModelShape:
            return stack.enter_context(binding.measured(path, name, draft, head=settings.draft))

        @cache
        def cost(layout: ContextLayout) -> ContextCost:
            return measurements.recall(
                repr(layout), ContextCost, lambda: measure().context_cost(layout)
            )

        key = f"shape {settings.draft} {draft and fingerprint(draft, draft.name)}"
        shape = measurements.recall(key, ModelShape, measure, context_cost=cost)
        yield replace(shape, name=name, context_cost=cost, projector=projector)


def _load_what_fits(
    path: Path, draft: Path | None, first: Planner, measurements: Measurements
) -> FittedModel:
    failure = None
    for planner, plan in _attempts(first):
        if failure:
            _log.warning("%s; trying again with less", failure)
        _log_plan(planner, plan)
        try:
            return load_plan(path, draft, planner, plan, measurements)
        except ModelError as error:
            if not is_out_of_memory(error):
                raise
            failure = error
    raise ModelError(f"{failure}; free some memory, or lower --ctx-size or --gpu-layers")


def _attempts(planner: Planner) -> Iterator[tuple[Planner, Plan]]:
    """The best plan, then ever smaller ones, since a GPU driver may need more than was left for it."""
    machine, settings, plan = planner.machine, planner.settings, first_plan(planner)
    yield planner, plan
    for share in _RETRY_SHARES:
        smaller = replace(machine, ram=int(machine.ram * share))
        if plan.allocation.gpus:
            gpus = (replace(gpu, free=int(gpu.free * share)) for gpu in machine.gpus)
            smaller = replace(machine, gpus=tuple(gpus))
        planner = Planner(planner.shape, smaller, settings)
        other = planner.best()
        if other and _choices(other) != _choices(plan):
            plan = other
            yield planner, plan


def _choices(plan: Plan) -> object:
    return plan.layout, plan.offload, plan.draft, plan.projector_place


def _log_plan(planner: Planner, plan: Plan) -> None:
    for heading, text in report.summary(planner, plan):
        _log.info("%-8s %s", heading, text)
    warn_if_projector_is_left_out(planner, plan)
    if report.concessions(planner, plan):
        for flag, other in report.alternatives(planner, plan):
            if report.is_better(planner, other, plan):
                _log.info("%-8s %s", "option", report.gain(planner, plan, flag, other))
