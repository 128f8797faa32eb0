"""`fit`: the memory plan that `serve` would follow, without loading the model."""

import json
from typing import Annotated, Any

import typer

from proxy.cli.options import Model, model_settings, numbers, with_flags
from proxy.core.errors import InputError
from proxy.support.files import printable
from proxy.support.machine import available_memory


@with_flags(
    *("ctx_size", "gpu_layers", "split_mode", "tensor_split", "cpu_moe", "expert_cache"),
    *("cache_type", "parallel", "no_draft", "draft_model", "mmproj", "cache_dir"),
)
def fit(
    model: Model = None,
    gpu_memory: Annotated[
        str | None,
        typer.Option(
            metavar="GIB[,GIB...]",
            help="Plan for CUDA cards with this much memory, such as 12 or 24,12; 0 is no GPU.",
        ),
    ] = None,
    ram: Annotated[
        str | None, typer.Option(metavar="GIB", help="Plan for this much free RAM.")
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the plan as one JSON object.")
    ] = False,
    **flags: Any,
) -> None:
    """Show how a model would fit in memory, without loading it.

    The plan is for this machine, or for the one that --gpu-memory and --ram describe.
    """
    from proxy.drivers.llama import binding
    from proxy.drivers.llama.embedding.loading import is_embedding_model
    from proxy.drivers.llama.fit import fitting, report
    from proxy.drivers.llama.fit.shape import GIB, Gpu, Machine
    from proxy.models.ollama.checks import check_layout
    from proxy.models.projectors import find_projectors
    from proxy.models.resolve import resolve
    from proxy.runtime.projector import choose_projector, refuse_for_embedding

    settings = model_settings(flags)
    cache_dir, draft_model = settings.cache_dir, settings.draft_model
    free_ram = available_memory() if ram is None else int(_ram_gib(ram) * GIB)
    if gpu_memory is None:
        gpus = fitting.this_machine(settings).gpus
    else:
        cards = enumerate(numbers(gpu_memory, "--gpu-memory takes GiB, such as 12 or 24,12"))
        gpus = tuple(
            Gpu(index, f"card {index}", int(size * GIB), cuda=True, pins=True)
            for index, size in cards
            if size
        )
    local = resolve(model, cache_dir)
    check_layout(local)
    settings = local.modelfile.fill(settings, local.path)
    candidates = find_projectors(local, settings.mmproj, cache_dir)
    draft = projector = None
    if embedding := is_embedding_model(local.path):
        refuse_for_embedding(local.name, candidates)
    else:
        draft = resolve(draft_model, cache_dir).path if draft_model else None
        projector = choose_projector(local.path, local.name, candidates)
    with binding.measure_model(
        local.path, local.name, draft, projector, head=settings.draft, embedding=embedding
    ) as shape:
        planner = fitting.make_planner(shape, Machine(free_ram, gpus), settings)
        if not (plan := planner.best()):
            raise report.refusal(planner)
        if as_json:
            print(json.dumps(report.as_json(planner, plan), indent=2))
        else:
            for heading, text in report.as_lines(planner, plan):
                print(printable(f"{heading:8} {text}"))


def _ram_gib(text: str) -> float:
    usage = "--ram takes GiB, such as 32"
    if len(sizes := numbers(text, usage)) != 1:
        raise InputError(f"{usage}, not {text!r}")
    return sizes[0]
