"""An embedding model's plan in words and as JSON, or why it has none."""

from dataclasses import asdict
from typing import Any

from proxy.core.errors import ModelError
from proxy.drivers.llama.embedding.plan import EmbeddingPlan
from proxy.drivers.llama.fit.placement import Footprint
from proxy.drivers.llama.fit.shape import Machine, format_bytes


def summary(plan: EmbeddingPlan, machine: Machine) -> list[tuple[str, str]]:
    """Lines with a heading each."""
    info, allocation = plan.info, plan.allocation
    lines = [
        ("model", info.name),
        ("kind", f"embedding, {info.file.width} dimensions, {info.pooling} pooling"),
        ("device", "GPU" if plan.gpu else "CPU"),
        ("context", f"{info.context_size} tokens in each text"),
    ]
    for share in allocation.gpus:
        lines.append(("GPU", f"{share.gpu.name}: {_footprint(share.footprint, share.gpu.free)}"))
    lines.append(("RAM", _footprint(allocation.ram, machine.ram)))
    if info.context_size < plan.trained_size:
        lines.append(("option", f"--ctx-size allows texts of up to {plan.trained_size} tokens"))
    return lines


def as_json(plan: EmbeddingPlan, machine: Machine) -> dict[str, Any]:
    """The keys that it shares with a chat model's plan mean the same."""
    info, allocation = plan.info, plan.allocation
    return {
        "model": info.name,
        "kind": "embedding",
        "dimensions": info.file.width,
        "pooling": info.pooling,
        "context": info.context_size,
        "layers": plan.layers,
        "gpu_layers": plan.layers if plan.gpu else 0,
        "cpu_moe_layers": 0,
        "expert_cache_bytes": 0,
        "pinned_bytes": 0,
        "gpu_bytes": info.memory.gpu,
        "ram_bytes": info.memory.ram,
        "gpus": [
            {"name": share.gpu.name, "free": share.gpu.free, **asdict(share.footprint)}
            for share in allocation.gpus
        ],
        "ram": {"free": machine.ram, **asdict(allocation.ram)},
    }


def refusal(plan: EmbeddingPlan, machine: Machine) -> ModelError:
    """The error for a model whose last resort, `plan`, does not fit."""
    remedy = "free some memory, or lower --ctx-size"
    where, needed, usable = "RAM", plan.allocation.system.total, machine.usable_ram
    if plan.gpu and plan.allocation.gpu_bytes > plan.gpu.usable:
        where, needed, usable = plan.gpu.name, plan.allocation.gpu_bytes, plan.gpu.usable
        remedy += ", or leave out --gpu-layers so that it may run on the CPU"
    return ModelError(
        f"too little memory for {plan.info.name}: with texts of {plan.info.context_size} tokens it "
        f"needs {format_bytes(needed)} of {where}, and {format_bytes(usable)} can be used; {remedy}"
    )


def _footprint(footprint: Footprint, free: int) -> str:
    parts = ", ".join(f"{name} {format_bytes(size)}" for name, size in asdict(footprint).items())
    return f"{format_bytes(footprint.total)} of {format_bytes(free)} ({parts})"
