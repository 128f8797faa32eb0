"""A model's shape, from llama.cpp itself, which can lay out a model and allocate nothing.

Each architecture keeps its own kinds of state, and only llama.cpp knows them all. Its C API does not
give the sizes, so they are read from its log. The tests compare them with a real load.
"""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from proxy.core.errors import InputError, ModelError
from proxy.drivers.llama.binding.context import Context, ExpertCache
from proxy.drivers.llama.binding.embedding import EmbeddingContext
from proxy.drivers.llama.binding.header import is_causal, open_header, pooling
from proxy.drivers.llama.binding.library import listen_to_log, mute_log
from proxy.drivers.llama.binding.model import EXPERTS, Devices, Model
from proxy.drivers.llama.fit.shape import (
    MIB,
    ContextCost,
    ContextLayout,
    DraftShape,
    EmbeddingShape,
    Layer,
    ModelShape,
    ProjectorShape,
)

_PLACED_LAYER = re.compile(r"load_tensors: layer +\d+ assigned to ")
_PLACED_TENSOR = re.compile(r"tensor (\S+) \(.*\) buffer type overridden to (\S+)")
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.")
_EMBEDDINGS = re.compile(r"\w*(_embd|token_types)\.")
_STATE_LAYER = re.compile(r"llama_\w+[:,] layer +(\d+): dev = ")
_STATE_SIZE = re.compile(r"llama_\w+: (?:.*, )?size = +([\d.]+) MiB")
_COMPRESSOR = re.compile(
    r".*state = (\d+) x (\d+), streams = (\d+), rs_seq = (\d+), layers = (\d+)"
)
"""DeepSeek V4's compressor logs a size of 0 unless it is allocated, so its shape is read."""
_COMPUTE_SIZE = re.compile(r"sched_reserve: .* compute buffer size = +([\d.]+) MiB")
_FLOAT_BYTES = 4
_LARGEST_MEASURED = 1 << 20
"""Measuring itself takes some bytes for each token, so a larger context's cost is extrapolated."""
_DRAFT_LAYOUT = ContextLayout(size=2048, sequences=1, batch_size=128, cache_type="f16")
"""A draft model follows one request at a time, and reads only the end of its text."""
_MAX_PADDING = 128
"""Models of one family pad their vocabulary to sizes that differ by up to this many tokens."""


@contextmanager
def measure_model(
    path: Path,
    name: str,
    draft: Path | None = None,
    projector: ProjectorShape | None = None,
    *,
    head: bool = True,
    embedding: bool = False,
) -> Iterator[ModelShape]:
    """The model's shape. Its `context_cost` needs the model open, so it works only in this block.

    The shape includes the file `draft`, or else with `head` the model's own MTP head if it has one.
    The file must hold a model that generates text, unless `embedding`.
    """
    method = _check_pooling(path, name) if embedding else None
    with _lay_out(path, name, embedding=embedding) as (model, shape):
        if method:
            if shape.trained_size < 1:
                raise ModelError(f"{name} does not say how many tokens it was trained on")
            pooled = EmbeddingShape(model.width, method, is_causal(model.metadata))
            shape = replace(shape, embedding=pooled)
        elif draft:
            shape = replace(shape, draft=_draft_model(draft, model))
        elif head:
            shape = replace(shape, draft=_own_head(path, model, shape))
        yield replace(shape, projector=projector)


def _check_pooling(path: Path, name: str) -> str:
    with open_header(path) as header:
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


@contextmanager
def _lay_out(
    path: Path, name: str, *, with_head: bool = False, embedding: bool = False
) -> Iterator[tuple[Model, ModelShape]]:
    log: list[str] = []
    with listen_to_log(log.append):
        model = Model(
            path, 0, Devices(), layout_only=True, with_head=with_head, embedding=embedding
        )
    with closing(model):
        sizes = _tensor_sizes(path, int(model.metadata("split.count") or 1))
        yield model, _shape(model, name, log, sizes)


def _own_head(path: Path, model: Model, bare: ModelShape) -> DraftShape | None:
    """None for a head of several layers, which are run in turn, or one that llama.cpp cannot run."""
    if model.head_layers != 1:
        return None
    layout = replace(_DRAFT_LAYOUT, head=True)
    with suppress(ModelError), _lay_out(path, bare.name, with_head=True) as (_, shape):
        # A file may announce a head and lack its tensors, and some architectures never load them.
        if shape.layers[-1].shared > bare.layers[-1].shared:
            weights = shape.weights - bare.weights
            return DraftShape(None, layout, shape.context_cost(layout), 0, weights, weights)
    return None


def _draft_model(path: Path, target: Model) -> DraftShape:
    """The file holds a whole model, or else only an MTP head."""
    with _lay_out(path, path.name) as (model, shape):
        _check_vocabulary(path.name, model.pieces(), target.pieces())
        if shape.layers[0].shared:
            return _whole_file(shape, _DRAFT_LAYOUT)
    with _lay_out(path, path.name, with_head=True) as (model, shape):
        if model.head_layers != 1 or model.width != target.width or not shape.layers[-1].shared:
            raise InputError(
                f"--draft-model {path.name} is neither a whole model nor an MTP head of one layer "
                "for this model"
            )
        return _whole_file(shape, replace(_DRAFT_LAYOUT, head=True))


def _whole_file(shape: ModelShape, layout: ContextLayout) -> DraftShape:
    cost, in_ram = shape.context_cost(layout), shape.weights - shape.output + shape.output_in_ram
    return DraftShape(shape.name, layout, cost, shape.embeddings, shape.weights, in_ram)


def _check_vocabulary(name: str, draft: list[bytes], target: list[bytes]) -> None:
    pairs = enumerate(zip(draft, target, strict=False))
    token = next((token for token, (ours, theirs) in pairs if ours != theirs), None)
    if abs(len(draft) - len(target)) > _MAX_PADDING:
        difference = f"it has {len(draft)} tokens, and the model has {len(target)}"
    elif token is not None:
        ours, theirs = (pieces[token].decode(errors="replace") for pieces in (draft, target))
        difference = f"its token {token} is {ours[:40]!r}, and the model's is {theirs[:40]!r}"
    else:
        return
    raise InputError(
        f"--draft-model {name} has another vocabulary than the model: {difference}; "
        "choose a smaller model of the same family"
    )


def _shape(model: Model, name: str, log: list[str], sizes: dict[str, int]) -> ModelShape:
    places = sum(1 for line in log if _PLACED_LAYER.match(line)) - 1  # the last is the output's
    shared, experts, largest = [0] * places, [0] * places, [0] * places
    embeddings = output = tied = 0
    seen: dict[str, str] = {}
    for found in filter(None, map(_PLACED_TENSOR.match, log)):
        tensor, buffer = found.groups()
        size, layer = sizes[tensor], _LAYER_TENSOR.match(tensor)
        if layer:
            index = int(layer[1])
            (experts if re.search(EXPERTS, tensor) else shared)[index] += size
            largest[index] = max(largest[index], size)
        elif _EMBEDDINGS.match(tensor) and tensor not in seen:
            embeddings += size
        else:
            output += size
            tied += size if seen.get(tensor) == buffer else 0
        seen[tensor] = buffer
    layers = tuple(map(Layer, shared, experts, largest))
    cost = cache(partial(_context_cost, model, places))
    return ModelShape(
        name,
        model.trained_size,
        model.layers,
        layers,
        embeddings,
        output,
        output - tied,
        cost,
        model.recurrent,
    )


def _context_cost(model: Model, layers: int, layout: ContextLayout) -> ContextCost:
    if layout.size > _LARGEST_MEASURED:
        return _extrapolated(model, layers, layout)
    log: list[str] = []
    with mute_log(), listen_to_log(log.append):
        (EmbeddingContext if model.embedding else open_context)(model, layout, 1).close()
    state, compute = [0] * layers, 0
    cache_layers: list[int] = []
    for line in log:
        if found := _STATE_LAYER.match(line):
            cache_layers.append(int(found[1]))
        elif found := _STATE_SIZE.match(line):  # it ends the list of one cache's layers
            size = float(found[1]) * MIB
            if compressor := _COMPRESSOR.match(line):
                rows, width, streams, snapshots, count = map(int, compressor.groups())
                size = 2 * _FLOAT_BYTES * rows * width * streams * (1 + snapshots) * count
            for layer in (among := cache_layers or range(layers)):
                state[layer] += int(size / len(among))
            cache_layers = []
        elif found := _COMPUTE_SIZE.match(line):
            compute += int(float(found[1]) * MIB)
    outputs = layout.size * model.width if model.embedding else layout.max_outputs * model.tokens
    return ContextCost(tuple(state), compute, outputs * _FLOAT_BYTES)


def _extrapolated(model: Model, layers: int, layout: ContextLayout) -> ContextCost:
    step = _LARGEST_MEASURED // 2
    low, high = (_context_cost(model, layers, replace(layout, size=n * step)) for n in (1, 2))

    def extend(first: int, second: int) -> int:
        return first + (second - first) * (layout.size - step) // step

    state = tuple(map(extend, low.state, high.state))
    return ContextCost(state, extend(low.compute, high.compute), low.output)


def open_context(
    model: Model, layout: ContextLayout, threads: int, experts: ExpertCache | None = None
) -> Context:
    """Both measuring and loading make their context here, so that the two cannot differ."""
    return Context(
        model,
        layout.size,
        layout.sequences,
        threads,
        layout.cache_type,
        batch_size=layout.batch_size,
        max_outputs=layout.max_outputs,
        snapshots=layout.snapshots,
        head=layout.head,
        experts=experts,
    )


def _tensor_sizes(first: Path, parts: int) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for part in range(1, max(parts, 1) + 1):
        path = first.with_name(first.name.replace("-00001-of-", f"-{part:05}-of-"))
        with open_header(path) as header:
            sizes |= header.tensor_sizes()
    return sizes
