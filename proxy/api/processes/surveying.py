"""Learning at start what each model is and how much memory it takes, without loading any.

This runs in a process that then ends. The front must never open a model's file or touch a GPU: a bad
file could crash it, and a GPU's driver would keep memory for it for as long as it runs.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

from proxy.runtime.remote.process import Child, Launcher
from proxy.api.processes.messages import ToHost
from proxy.core.errors import InputError, ModelError
from proxy.runtime.budget import Survey, as_surveyed
from proxy.runtime.card import Kind, ModelCard
from proxy.runtime.spec import ModelSpec

_log = logging.getLogger("proxy")


async def survey_all(
    specs: list[ModelSpec], launcher: Launcher, start: Callable[[], Awaitable[Child]]
) -> dict[ModelSpec, Survey]:
    """Each model with its survey. A failure is fatal only for the default model."""
    surveys: dict[ModelSpec, Survey] = {}
    child, default = await start(), None
    try:
        launcher.machine = await child.ask(ToHost.free_memory, specs)
        for spec in specs:
            kind: Kind = "chat"
            try:
                kind = await child.ask(ToHost.kind_of, spec)
                surveyed = await child.ask(
                    ToHost.survey, spec, launcher.machine, None if specs[1:] else []
                )
            except ModelError as error:
                if kind == "chat" and not default:
                    raise ModelError(f"{spec.name} could not be loaded: {error}") from None
                _log.warning("%s cannot be loaded as it is: %s", spec.name, error)
                surveyed = Survey(ModelCard(spec.name, kind), has_failed=True)
                child = await start() if child.ended.done() else child
            spec = replace(spec, name=surveyed.card.name)  # an upstream may have named it
            surveys[spec] = surveyed
            default = default or (spec if kind == "chat" else None)
        if default and default.local and specs[1:] and not default.settings.ctx_size:
            others = [each.card.memory for spec, each in surveys.items() if spec is not default]
            settled = as_surveyed(default, surveys[default])
            surveys[default] = await child.ask(ToHost.survey, settled, launcher.machine, others)
    finally:
        await child.stop()
    if len({spec.name for spec in surveys}) < len(specs):
        raise InputError("an upstream's model has the name of another; name them apart in --config")
    return surveys
