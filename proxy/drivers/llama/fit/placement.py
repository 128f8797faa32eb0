"""Where each part of a model goes under one choice of layers, and the bytes that this takes."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace
from itertools import accumulate, pairwise

from proxy.core.settings import Placement
from proxy.drivers import MemoryUse
from proxy.drivers.llama.fit.shape import ContextCost, DraftShape, Gpu, ModelShape


@dataclass(frozen=True)
class Offload:
    """How much of a model goes on the GPUs."""

    gpu_layers: int
    """As llama.cpp counts them: the output layer, then the others from the last one backwards. The
    model's layer count stands for all of them."""
    cpu_moe_layers: int = 0
    """The experts of this many layers, from the first on, stay in RAM."""
    expert_cache_bytes: int = 0
    """The GPU memory that holds copies of the most used of those. It counts among the buffers."""


@dataclass(frozen=True)
class Footprint:
    """The bytes taken in RAM, or on one GPU."""

    weights: int = 0
    state: int = 0
    buffers: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.state + self.buffers


def combined(parts: Iterable[Footprint]) -> Footprint:
    weights = state = buffers = 0
    for part in parts:
        weights, state, buffers = weights + part.weights, state + part.state, buffers + part.buffers
    return Footprint(weights, state, buffers)


@dataclass(frozen=True)
class GpuShare:
    """What one GPU holds. `share` is its entry in llama.cpp's tensor split.

    It is 0 for a GPU that holds only the projector.
    """

    gpu: Gpu
    share: float
    footprint: Footprint


@dataclass(frozen=True)
class Allocation:
    """The bytes in RAM and on each GPU that is used. The first GPU holds the first layers."""

    ram: Footprint
    gpus: tuple[GpuShare, ...]
    streamed: int
    """The layers' weights in RAM, which each prefill pass copies to the first GPU."""
    projector: Footprint | None = None
    """It is also counted in the footprint of `projector_gpu`, or else in that of the RAM."""
    projector_gpu: Gpu | None = None

    @property
    def layer_gpus(self) -> list[GpuShare]:
        return [share for share in self.gpus if share.share]

    @property
    def gpu_bytes(self) -> int:
        return sum(share.footprint.total for share in self.gpus)

    @property
    def memory(self) -> MemoryUse:
        return MemoryUse(self.ram.total, self.gpu_bytes)

    @property
    def system(self) -> Footprint:
        """All that comes out of the machine's RAM."""
        return combined([self.ram, *(s.footprint for s in self.gpus if s.gpu.integrated)])


def usable_gpus(gpus: Sequence[Gpu], placement: Placement) -> dict[Gpu, float]:
    """The GPUs that the flags allow, each with its share. Shares of 0 leave the split to `allocate`."""
    if placement.split_mode == "none":
        return dict.fromkeys(gpus[:1], 0)
    if placement.tensor_split:
        return {g: share for g, share in zip(gpus, placement.tensor_split, strict=False) if share}
    if placement.split_mode == "tensor":
        return {gpu: gpu.usable for gpu in gpus}
    return dict.fromkeys(sorted(gpus, key=lambda gpu: -gpu.free), 0)


def cacheable_experts(shape: ModelShape, offload: Offload) -> dict[int, int]:
    """The layers that run on a GPU and have their experts in RAM, each with the bytes of those."""
    first, kept = _first_on_gpu(shape, offload), shape.expert_layers[: offload.cpu_moe_layers]
    return {index: shape.layers[index].experts for index in kept if index >= first}


def _first_on_gpu(shape: ModelShape, offload: Offload) -> int:
    whole = offload.gpu_layers >= shape.layer_count
    return 0 if whole else len(shape.layers) + 1 - offload.gpu_layers


def allocate(
    shape: ModelShape,
    cost: ContextCost,
    offload: Offload,
    gpus: dict[Gpu, float],
    split_mode: str,
    draft: DraftShape | None = None,
) -> Allocation:
    """Work out where each part goes. Whether the result fits is for the caller to check."""
    first_on_gpu, kept = _first_on_gpu(shape, offload), cacheable_experts(shape, offload)
    in_ram, on_gpu, staging = [], [], 0
    for index, (layer, state) in enumerate(zip(shape.layers, cost.state, strict=True)):
        if index < first_on_gpu:
            in_ram.append(Footprint(layer.shared + layer.experts, state))
            staging = max(staging, layer.largest_tensor, state)
        elif index in kept:
            in_ram.append(Footprint(layer.experts))
            on_gpu.append(Footprint(layer.shared, state))
            staging = max(staging, layer.largest_tensor)
        else:
            on_gpu.append(Footprint(layer.shared + layer.experts, state))
    # Beside a GPU, only a part of the compute buffer is repeated in RAM; the whole is an upper bound.
    ram = combined([*in_ram, Footprint(shape.embeddings, 0, cost.compute + cost.output)])
    output = Footprint(shape.output if offload.gpu_layers else shape.output_in_ram)
    if draft:  # all of it goes where the output layer does
        state, compute = sum(draft.cost.state), draft.cost.compute
        ram = combined([ram, Footprint(draft.embeddings, 0, compute + draft.cost.output)])
        beside = Footprint(draft.weights, state, compute)
        output = combined(
            [output, beside if offload.gpu_layers else Footprint(draft.weights_in_ram, state)]
        )
    if not offload.gpu_layers:
        return Allocation(combined([ram, output]), (), 0)
    # With nothing in RAM the GPU may sample, which it does on a copy of the logits.
    on_gpu.append(combined([output, Footprint(buffers=0 if in_ram else cost.output)]))
    # In prefill the first GPU also does the work of what is in RAM, on a copy of one tensor at a time.
    buffers = [cost.compute] * len(gpus)  # an estimate: each is taken to be as large as the CPU's
    buffers[0] += staging
    if split_mode == "tensor":
        split = _split_tensors(combined(on_gpu), list(gpus.values()))
    elif any(gpus.values()):
        split = _split_layers(on_gpu, list(gpus.values()))
    else:
        rooms = [gpu.usable - size for gpu, size in zip(gpus, buffers, strict=True)]
        split = _fill(on_gpu, rooms, offload.expert_cache_bytes // len(on_gpu))
    if offload.expert_cache_bytes:
        cached = {index - first_on_gpu for index in kept}
        parts = _split_cache(offload.expert_cache_bytes, split, cached)
        buffers = [size + part for size, part in zip(buffers, parts, strict=True)]
    shares = tuple(
        GpuShare(gpu, share, combined([footprint, Footprint(buffers=size)]))
        for gpu, (share, footprint), size in zip(gpus, split, buffers, strict=True)
        if share
    )
    return Allocation(ram, shares, sum(part.weights for part in in_ram))


def with_projector(allocation: Allocation, size: Footprint, gpus: Sequence[Gpu]) -> Allocation:
    """Put a projector on the first of `gpus` that has room, or else in RAM.

    Those that hold layers are tried first. If none has room, the result does not fit.
    """
    if not gpus:
        return replace(allocation, ram=combined([allocation.ram, size]), projector=size)
    shares = {share.gpu: share for share in allocation.gpus}
    offers = [*allocation.gpus, *(GpuShare(g, 0, Footprint()) for g in gpus if g not in shares)]
    fitting = (each for each in offers if each.footprint.total + size.total <= each.gpu.usable)
    host = next(fitting, offers[0])
    shares[host.gpu] = replace(host, footprint=combined([host.footprint, size]))
    return replace(allocation, gpus=tuple(shares.values()), projector=size, projector_gpu=host.gpu)


_Split = list[tuple[float, Footprint]]


def _split_tensors(whole: Footprint, shares: list[float]) -> _Split:
    parts = (share / sum(shares) for share in shares)
    return [(p, Footprint(*(int(size * p) for size in astuple(whole)))) for p in parts]


def _split_layers(layers: list[Footprint], shares: list[float]) -> _Split:
    """Whole layers in these proportions, rounded as llama.cpp rounds them."""
    bounds = [bound / sum(shares) for bound in accumulate(shares)]
    groups: list[list[Footprint]] = [[] for _ in shares]
    for index, layer in enumerate(layers):
        groups[bisect_right(bounds, index / len(layers))].append(layer)
    return [(len(group), combined(group)) for group in groups]


def _fill(layers: list[Footprint], rooms: list[int], cache: int) -> _Split:
    """Each GPU in turn takes the layers that it has room for, and the last takes the rest.

    Each layer brings `cache` bytes of the expert cache with it.
    """
    groups: list[list[Footprint]] = [[] for _ in rooms]
    current = taken = 0
    for layer in layers:
        while taken + layer.total + cache > rooms[current] and current + 1 < len(rooms):
            current, taken = current + 1, 0
        groups[current].append(layer)
        taken += layer.total + cache
    return [(len(group), combined(group)) for group in groups]


def _split_cache(size: int, split: _Split, cached: set[int]) -> list[int]:
    """llama.cpp divides the cache like the layers, among the GPUs that have a `cached` one."""
    ends = accumulate((int(count) for count, _ in split), initial=0)
    shares = [
        (end - start) * (not cached.isdisjoint(range(start, end))) for start, end in pairwise(ends)
    ]
    return [size * share // sum(shares) for share in shares]
