"""Choosing the context and the offload. A flag that the user gave is never changed.

The target is a context large enough for an agent, with the whole model on the GPU. Where that does not
fit, the planner first drops the idle sequences (which keep other conversations' prompts cached), then
moves experts to RAM layer by layer, then moves whole layers, and only then shortens the context.
The model's MTP head and its rollback snapshots get only the memory that is left after all else. Long
drafts and a larger batch, for a model that is wholly on the GPU, get what they leave.

Once any experts must be in RAM, a CUDA card keeps none for good, and caches those that are used most.

A vision projector goes on a GPU only where that costs no layer, expert or target context, since those
speed up every token and it speeds up only images. It does come before the idle sequences.

An embedding model has only two choices: all of it goes on the GPU with the most room, or none.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from proxy.core.settings import ModelSettings
from proxy.drivers.llama.fit.placement import (
    Allocation,
    Footprint,
    Offload,
    allocate,
    cacheable_experts,
    usable_gpus,
    with_projector,
)
from proxy.drivers.llama.fit.shape import MIB, ContextLayout, DraftShape, Machine, ModelShape

AGENT_CONTEXT = 32768

_IDLE_SEQUENCES = 4
_LARGEST_CONTEXT = 65536
_CONTEXT_STEP = 256
"""llama.cpp rounds the size of a context up to a multiple of this."""
_BATCH_SIZE = 512
_GPU_BATCH_SIZES = (1024, 2048)
_LARGE_BATCH_SIZES = (4096, 2048, 1024)
_LARGE_BATCH_SPILL = 1.15
"""A large batch speeds up prefill, but its buffers push weights into RAM, which slows decoding. It is
used only if the weights in RAM grow, or the expert cache shrinks, by no more than this factor."""
_DRAFT_ROWS = (32, 64, 128, 256)
_MAX_SNAPSHOTS = 15
_PINNED_SHARE = 0.7
"""Pinned memory can neither be swapped nor dropped, so it takes at most this share of the free RAM."""
_PINNING_PAYS_SECONDS = 600
"""On an H100, pinning 17 GiB added 8 seconds to a load, and saved a second in 10,000 tokens of prompt
or 1,300 of answer. An agent earns that back in minutes, but a model that is soon unloaded does not."""
_RAM_SHARE, _RAM_SHARE_BEYOND_TARGET = 0.8, 0.5
"""The share of the RAM left by the weights that the context may take, unless `--ctx-size` is given."""
_SNAPSHOT_SHARE = 0.25
"""Snapshots take about this share of the weights' bytes at most, since each prefill pass writes them."""
_GPU_SNAPSHOT_BYTES = 512 * MIB
"""A GPU writes so fast that a small model may have this much."""
_TEXT_SIZE = 2048
"""The attention mask of an embedded text grows with its length squared, so more must be asked for."""
_CPU_EMBEDDING_PASS, _GPU_EMBEDDING_PASS = 512, 2048
"""The tokens in a pass of several texts. A new request waits for the running pass, and the cost of
attention grows with the square of its size, so a CPU gets small ones."""
_TEXTS_IN_A_PASS = 64

ProjectorPlace = Literal["gpu", "ram"] | None


@dataclass(frozen=True)
class Plan:
    """How a model is to be loaded, and the memory that it will then take."""

    layout: ContextLayout
    offload: Offload
    allocation: Allocation
    draft: DraftShape | None = None
    pinned_bytes: int = 0
    """The weights in RAM, if they are read into pinned memory. Otherwise the file is mapped."""

    @property
    def gpu_names(self) -> tuple[str, ...]:
        """The GPUs that hold layers."""
        return tuple(share.gpu.name for share in self.allocation.layer_gpus)

    @property
    def is_on_gpu(self) -> bool:
        """Whether all of the layers and experts are."""
        return self.offload.gpu_layers > 0 and not self.allocation.streamed

    @property
    def projector_place(self) -> ProjectorPlace:
        if not self.allocation.projector:
            return None
        return "gpu" if self.allocation.projector_gpu else "ram"

    @property
    def projector_rank(self) -> int:
        """The higher it is, the better images are served."""
        return (None, "ram", "gpu").index(self.projector_place)


def plan_for(shape: ModelShape, machine: Machine, settings: ModelSettings) -> Plan | None:
    """The best plan that fits, if there is one."""
    return Planner(shape, machine, settings).best()


class Planner:
    """The search for a plan, for one model, one machine and one set of flags. It never changes.

    `target` is the context that it tries for, and `offloads` are the placements that it tries in turn.
    """

    def __init__(self, shape: ModelShape, machine: Machine, settings: ModelSettings) -> None:
        self.shape = shape
        self.machine = machine
        self.settings = settings
        self.gpus = usable_gpus(machine.gpus, settings.placement)
        if shape.embedding and self.gpus:
            self.gpus = {max(self.gpus, key=lambda gpu: gpu.usable): 1}
        self.offloads = self._offloads()
        """Ordered from the fastest to the one that takes the least GPU memory."""
        self._most = min(filter(None, (_LARGEST_CONTEXT, shape.trained_size, settings.ctx_limit)))
        size = settings.ctx_size or min(AGENT_CONTEXT, self._most)
        if shape.embedding:
            size = min(settings.ctx_size or _TEXT_SIZE, shape.trained_size)
        self.target = ContextLayout(size, settings.parallel, _BATCH_SIZE, settings.cache_type)
        self.idle_sequences = _IDLE_SEQUENCES - shape.recurrent
        """On a recurrent model, the context's scratch sequence takes the memory of one."""
        self._draft_model = shape.draft if shape.draft and shape.draft.name else None
        """The user asked for it, so it is in every plan."""

    def best(self) -> Plan | None:
        plan = self._first_fit(self.target)
        if self.shape.embedding:
            return plan
        if not plan and self.shape.projector and self.shape.projector.optional:
            return self.without_projector().best()
        if not plan and not self.settings.ctx_size:
            sizes = range(_CONTEXT_STEP, self.target.size, _CONTEXT_STEP)
            plan = _largest(sizes, lambda size: self._first_fit(replace(self.target, size=size)))
        if not plan:
            return None
        plan = self._with_image_batch(plan)
        plan = self._with_expert_cache(plan) or self._with_idle_sequences(
            self._with_large_batch(plan)
        )
        plan = self._with_more_context(plan)
        if self.settings.draft:
            plan = self._with_long_drafts(self._with_snapshots(self._with_head(plan)))
        return self._with_pinning(self._with_gpu_batch(plan))

    def nearest(self) -> Plan:
        """The target context with as much on the GPUs as they hold, even if the rest exceeds the RAM."""
        projector = self.shape.projector
        place: ProjectorPlace = "ram" if projector else None
        plans = [self._place(self.target, offload, None, place) for offload in self.offloads]
        plan = next((plan for plan in plans if fits_gpus(plan.allocation)), plans[-1])
        if projector and projector.optional and self.ram_needed(plan) > self.machine.usable_ram:
            return self.without_projector().nearest()
        return plan

    def without_projector(self) -> "Planner":
        return Planner(replace(self.shape, projector=None), self.machine, self.settings)

    def without_expert_cache(self) -> "Planner":
        placement = replace(self.settings.placement, expert_cache=0)
        return Planner(self.shape, self.machine, replace(self.settings, placement=placement))

    def context_size(self, plan: Plan) -> int:
        """The most tokens in one request. An embedding model's context holds several texts."""
        return self.target.size if self.shape.embedding else plan.layout.size

    def ram_needed(self, plan: Plan) -> int:
        """The RAM that the plan takes, plus the headroom kept where the user set no context size."""
        share = _RAM_SHARE if plan.layout.size <= self.target.size else _RAM_SHARE_BEYOND_TARGET
        used = plan.allocation.system
        if self.settings.ctx_size or self.shape.embedding:
            return used.total
        return used.weights + int((used.state + used.buffers) / share)

    def _offloads(self) -> list[Offload]:
        layers, given = self.shape.layer_count, self.settings.gpu_layers
        if not self.gpus or given == 0:
            return [Offload(0)]
        if self.shape.embedding:
            return [Offload(layers)] if given else [Offload(layers), Offload(0)]
        most = layers if given is None or given < 0 else min(given, layers)
        experts = len(self.shape.expert_layers)
        first = experts if self.settings.placement.cpu_moe else 0
        offloads = [Offload(most, count) for count in range(first, experts + 1)]
        if experts and (size := (self.settings.placement.expert_cache or 0) * MIB):
            return [self._cached(offload, size) for offload in offloads]
        if given is None:
            offloads += [*(Offload(n, experts) for n in range(layers - 1, 0, -1)), Offload(0)]
        return offloads

    def _cached(self, offload: Offload, size: int) -> Offload:
        """A cache gains nothing by being larger than the experts that it is for."""
        most = sum(cacheable_experts(self.shape, offload).values())
        return replace(offload, expert_cache_bytes=min(size, most))

    def _place(
        self,
        layout: ContextLayout,
        offload: Offload,
        draft: DraftShape | None,
        place: ProjectorPlace,
    ) -> Plan:
        if self.shape.embedding:
            layout = _embedding_layout(self.shape, layout.size, embedding_pass_size(offload))
        cost, mode = self.shape.context_cost(layout), self.settings.placement.split_mode
        draft = draft or self._draft_model
        allocation = allocate(self.shape, cost, offload, self.gpus, mode, draft)
        if place and (projector := self.shape.projector):
            size = Footprint(projector.weights, buffers=projector.compute(layout.batch_size))
            allocation = with_projector(allocation, size, list(self.gpus) if place == "gpu" else [])
        return Plan(layout, offload, allocation, draft)

    def _fit(
        self,
        layout: ContextLayout,
        offload: Offload,
        draft: DraftShape | None,
        place: ProjectorPlace,
    ) -> Plan | None:
        plan = self._place(layout, offload, draft, place)
        fits = fits_gpus(plan.allocation) and self.ram_needed(plan) <= self.machine.usable_ram
        return plan if fits else None

    def _first_fit(self, layout: ContextLayout) -> Plan | None:
        plans = (
            self._fit(layout, offload, None, place)
            for offload in self.offloads
            for place in self._projector_places(offload)
        )
        return next(filter(None, plans), None)

    def _projector_places(self, offload: Offload) -> list[ProjectorPlace]:
        if not self.shape.projector:
            return [None]
        return ["gpu", "ram"] if offload.gpu_layers else ["ram"]

    def _with_large_batch(self, plan: Plan) -> Plan:
        """Weights in RAM are copied to the GPU once for each prefill pass, however large it is."""
        if not plan.allocation.streamed:
            return plan
        whole = plan.offload.gpu_layers == self.shape.layer_count
        for layout in self._with_large_batches(plan.layout):
            larger = self._first_fit(layout)
            if (
                larger
                and 0 < larger.allocation.streamed <= plan.allocation.streamed * _LARGE_BATCH_SPILL
                and (larger.offload.gpu_layers == self.shape.layer_count or not whole)
            ):
                return larger
        return plan

    def _with_expert_cache(self, plan: Plan) -> Plan | None:
        """The plan with a cache in place of whole layers of experts, if the server is to choose one.

        It is experimental in llama.cpp, and has been measured only on CUDA.
        """
        placement, gpus = self.settings.placement, self.gpus
        if placement.expert_cache is not None or placement.split_mode == "tensor":
            return None
        if not all(gpu.cuda and not gpu.integrated for gpu in gpus):
            return None
        if not (least := self._largest_cache(plan, plan.layout)):
            return None
        wanted = least.offload.expert_cache_bytes / _LARGE_BATCH_SPILL
        for layout in self._with_large_batches(least.layout):
            larger = self._largest_cache(plan, layout)
            if larger and larger.offload.expert_cache_bytes >= wanted:
                return larger
        return least

    def _largest_cache(self, plan: Plan, layout: ContextLayout) -> Plan | None:
        """RAM takes all the experts that it can, and the cache what idle sequences leave of the GPUs.

        A cache smaller than one layer's experts would lose each of them before its next use.
        """
        if not (sizes := cacheable_experts(self.shape, plan.offload).values()):
            return None
        least, place = max(sizes), plan.projector_place
        counts = range(len(self.shape.expert_layers), plan.offload.cpu_moe_layers - 1, -1)
        offloads = (Offload(plan.offload.gpu_layers, count, least) for count in counts)
        fitting = (self._fit(layout, offload, None, place) for offload in offloads)
        if not (found := next(filter(None, fitting), None)):
            return None
        small = self._with_idle_sequences(found)
        most = sum(cacheable_experts(self.shape, small.offload).values())

        def fit(size: int) -> Plan | None:
            return self._fit(small.layout, self._cached(small.offload, size), None, place)

        return _largest(range(least - least % MIB + MIB, most + MIB, MIB), fit) or small

    def _with_pinning(self, plan: Plan) -> Plan:
        """A GPU copies weights from pinned RAM about twice as fast as from a mapped file."""
        settings, allocation = self.settings, plan.allocation
        if not allocation.streamed or allocation.gpus[0].gpu.integrated:
            return plan
        soon_unloaded = settings.takes_turns or 0 < settings.idle_unload < _PINNING_PAYS_SECONDS
        has_room = allocation.system.total <= self.machine.usable_ram * _PINNED_SHARE
        if soon_unloaded or not (has_room and allocation.gpus[0].gpu.pins):
            return plan
        return replace(plan, pinned_bytes=allocation.streamed + self.shape.embeddings)

    def _with_large_batches(self, layout: ContextLayout) -> list[ContextLayout]:
        sizes = sorted({*_LARGE_BATCH_SIZES, self._image_batch_size()}, reverse=True)
        return [replace(layout, batch_size=n) for n in sizes if layout.batch_size < n < layout.size]

    def _image_batch_size(self) -> int:
        """Where an image must fit into one pass, as Gemma's must, a smaller batch costs it detail."""
        projector = self.shape.projector
        tokens = projector.most_tokens if projector and not projector.causal else 0
        return tokens + -tokens % _CONTEXT_STEP

    def _with_image_batch(self, plan: Plan) -> Plan:
        layout = plan.layout
        most = min(self._image_batch_size(), layout.size)
        sizes = range(layout.batch_size + _CONTEXT_STEP, most + 1, _CONTEXT_STEP)
        return self._grown(plan, sizes, lambda size: replace(layout, batch_size=size))

    def _with_long_drafts(self, plan: Plan) -> Plan:
        """Only where all weights are on a GPU does a long draft cost little more than a short one."""
        if not plan.is_on_gpu:
            return plan
        return self._grown(plan, _DRAFT_ROWS, lambda rows: replace(plan.layout, draft_rows=rows))

    def _with_gpu_batch(self, plan: Plan) -> Plan:
        """A GPU that holds the whole model also prefills faster in larger batches."""
        if not plan.is_on_gpu:
            return plan
        layout = plan.layout
        sizes = [size for size in _GPU_BATCH_SIZES if layout.batch_size < size < layout.size]
        return self._grown(plan, sizes, lambda size: replace(layout, batch_size=size))

    def _with_idle_sequences(self, plan: Plan) -> Plan:
        """Add idle sequences from the memory that is left, so they never cost a layer or any context."""
        counts = range(plan.layout.sequences + 1, self.target.sequences + self.idle_sequences + 1)
        return self._grown(plan, counts, lambda count: replace(plan.layout, sequences=count))

    def _with_more_context(self, plan: Plan) -> Plan:
        wanted = (self.target.size, self.settings.parallel + self.idle_sequences, self.offloads[0])
        reached = (plan.layout.size, plan.layout.sequences, plan.offload)
        if self.settings.ctx_size or reached != wanted:
            return plan
        sizes = range(plan.layout.size + _CONTEXT_STEP, self._most + 1, _CONTEXT_STEP)
        return self._grown(plan, sizes, lambda size: replace(plan.layout, size=size))

    def _with_head(self, plan: Plan) -> Plan:
        """The head is planned beside the output layer, which holds only if no layer is divided."""
        by_tensor = self.settings.placement.split_mode == "tensor" and len(self.gpus) > 1
        if not self.shape.draft or plan.allocation.streamed or by_tensor:
            return plan
        return self._fit(plan.layout, plan.offload, self.shape.draft, plan.projector_place) or plan

    def _with_snapshots(self, plan: Plan) -> Plan:
        """Each is one more copy of the recurrent state of every sequence."""
        if not self.shape.recurrent:
            return plan

        def layout(count: int) -> ContextLayout:
            return replace(plan.layout, snapshots=count)

        bare, full = (sum(self.shape.context_cost(layout(n)).state) for n in (0, _MAX_SNAPSHOTS))
        if full == bare:
            return plan  # llama.cpp has none for this architecture
        allowed = self.shape.weights * _SNAPSHOT_SHARE
        if plan.allocation.gpus:
            allowed = max(allowed, _GPU_SNAPSHOT_BYTES)
        most = min(round(_MAX_SNAPSHOTS * allowed / (full - bare)), _MAX_SNAPSHOTS)
        return self._grown(plan, range(1, most + 1), layout)

    def _grown(
        self, plan: Plan, values: Sequence[int], layout: Callable[[int], ContextLayout]
    ) -> Plan:
        kept = (plan.offload, plan.draft, plan.projector_place)
        return _largest(values, lambda value: self._fit(layout(value), *kept)) or plan


def embedding_pass_size(offload: Offload) -> int:
    return _GPU_EMBEDDING_PASS if offload.gpu_layers else _CPU_EMBEDDING_PASS


def _embedding_layout(shape: ModelShape, text_size: int, pass_size: int) -> ContextLayout:
    """A text must fit into one batch, unless the model can read it in pieces."""
    assert shape.embedding
    size = -(-max(text_size, pass_size) // _CONTEXT_STEP) * _CONTEXT_STEP
    # A recurrent model keeps a large state for each sequence, and runs them one by one anyway.
    layout = ContextLayout(size, 1 if shape.recurrent else _TEXTS_IN_A_PASS, size, "f16")
    if shape.embedding.pooling == "last" and shape.embedding.causal:
        in_pieces = replace(layout, batch_size=pass_size)
        if any(shape.context_cost(in_pieces).state):  # it has a cache to hold the earlier pieces
            return in_pieces
    return layout


def fits_gpus(allocation: Allocation) -> bool:
    return all(share.footprint.total <= share.gpu.usable for share in allocation.gpus)


def _largest(values: Sequence[int], fit: Callable[[int], Plan | None]) -> Plan | None:
    """The plan of the largest value that has one, where all smaller values have one too."""
    if values and (plan := fit(values[-1])):
        return plan
    count = bisect_left(values, True, key=lambda value: fit(value) is None)
    return fit(values[count - 1]) if count else None
