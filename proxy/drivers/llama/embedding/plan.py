"""How long an embedding model's texts may be, and on which device it goes."""

from dataclasses import dataclass, replace
from pathlib import Path

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers.embedding import EmbeddingInfo
from proxy.drivers.llama import binding
from proxy.drivers.llama.embedding.pooling import is_causal, pooling
from proxy.drivers.llama.fit.placement import Allocation, Offload, allocate, usable_gpus
from proxy.drivers.llama.fit.report import on_cpu
from proxy.drivers.llama.fit.shape import ContextLayout, Gpu, Machine, ModelShape
from proxy.support.machine import usable_cores

DEFAULT_CONTEXT = 2048
"""The attention mask of a whole text grows with the square of its length, so more must be asked for."""
_CPU_PASS, _GPU_PASS = 512, 2048
"""The tokens in a pass of several texts. A new request waits for the running pass, and the cost of
attention grows with the square of its size, so a CPU gets small ones."""
_TEXTS_IN_A_PASS = 64
_PADDING = 256
"""llama.cpp rounds the size of a context up to a multiple of this."""


@dataclass(frozen=True)
class EmbeddingPlan:
    """A model on one device: wholly on `gpu`, or on the CPU if that is None."""

    info: EmbeddingInfo
    trained_size: int
    layers: int
    layout: ContextLayout
    pass_tokens: int
    threads: int
    gpu: Gpu | None
    allocation: Allocation

    def fits(self, machine: Machine) -> bool:
        on_gpu = not self.gpu or self.allocation.gpu_bytes <= self.gpu.usable
        return on_gpu and self.allocation.system.total <= machine.usable_ram


def candidate_plans(
    path: Path, name: str, settings: ModelSettings, machine: Machine
) -> list[EmbeddingPlan]:
    """The plans that the flags allow, whether they fit or not, with the best first."""
    method = _checked_pooling(path, name)
    gpus = usable_gpus(machine.gpus, settings.placement) if settings.gpu_layers != 0 else {}
    devices: list[Gpu | None] = [max(gpus, key=lambda gpu: gpu.usable)] if gpus else []
    if not (devices and settings.gpu_layers):
        devices.append(None)
    with binding.measured_for_embedding(path, name) as (model, shape):
        if shape.trained_size < 1:
            raise ModelError(f"{name} does not say how many tokens it was trained on")
        return [_plan(model, shape, method, settings, gpu) for gpu in devices]


def _checked_pooling(path: Path, name: str) -> str:
    with binding.open_header(path) as header:
        method = pooling(header.metadata)
        classifies = any(tensor.startswith("cls.") for tensor in header.tensor_sizes())
    if method == "rank" or (classifies and not method):
        raise ModelError(
            f"{name} is a reranker or a classifier, which gives scores and not vectors; "
            "only chat models and embedding models can be served"
        )
    if not method:
        raise ModelError(
            f"{name} does not say how to pool its tokens into one vector (its file has no "
            "pooling_type); use a GGUF file that was converted from a sentence-transformers model"
        )
    return method


def _plan(
    model: binding.Model, shape: ModelShape, method: str, settings: ModelSettings, gpu: Gpu | None
) -> EmbeddingPlan:
    limit = min(settings.ctx_size or DEFAULT_CONTEXT, shape.trained_size)
    pass_tokens = _GPU_PASS if gpu else _CPU_PASS
    size = -(-max(limit, pass_tokens) // _PADDING) * _PADDING
    # A recurrent model keeps a large state for each sequence, and runs them one by one anyway.
    layout = ContextLayout(size, 1 if shape.recurrent else _TEXTS_IN_A_PASS, size, "f16")
    if method == "last" and is_causal(model.metadata):
        in_pieces = replace(layout, batch_size=pass_tokens)
        if any(shape.context_cost(in_pieces).state):  # it has a cache to hold the earlier pieces
            layout = in_pieces
    offload = Offload(shape.layer_count if gpu else 0)
    cost = shape.context_cost(layout)
    allocation = allocate(shape, cost, offload, {gpu: 0} if gpu else {}, "none")
    threads = settings.threads or usable_cores()
    device, memory = gpu.name if gpu else on_cpu(threads), allocation.memory
    info = EmbeddingInfo(
        shape.name,
        device,
        limit,
        model.file(),
        memory,
        method,
        model.tokens,
        model.special_tokens(),
    )
    return EmbeddingPlan(
        info, shape.trained_size, shape.layer_count, layout, pass_tokens, threads, gpu, allocation
    )
