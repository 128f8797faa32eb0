"""Sparse GGUF files with the tensor shapes of real models. They can be planned for, but not run.

`python -m tests.shapes` prints the table of cards and models in docs/models.md.
"""

import math
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from proxy.core.settings import ModelSettings
from proxy.drivers.llama.binding import measure_model
from proxy.drivers.llama.fit.planner import plan_for
from proxy.drivers.llama.fit.shape import GIB, Gpu, Machine


@dataclass
class Design:
    architecture: str
    vocabulary: int
    width: int
    trained: int
    layers: list[dict]
    metadata: dict
    tied: bool = False
    types: dict = field(default_factory=lambda: {"output.weight": Type.Q6_K, "": Type.Q4_0})
    """The type of a matrix is that of the first key which is a part of its name."""
    last_norm: str = "output_norm"

    @property
    def tensors(self):
        shapes = {"token_embd.weight": (self.vocabulary, self.width)}
        shapes[f"{self.last_norm}.weight"] = (self.width,)
        if not self.tied:
            shapes["output.weight"] = (self.vocabulary, self.width)
        for index, layer in enumerate(self.layers):
            for name, shape in layer.items():
                whole = name if name.endswith((".weight", ".bias", "ssm_a")) else f"{name}.weight"
                shapes[whole if name == "rope_freqs.weight" else f"blk.{index}.{whole}"] = shape
        return shapes

    def type_of(self, name, shape):
        if len(shape) == 1 or any(p in name for p in (".bias", "gate_inp", "conv1d", ".conv.")):
            return Type.F32
        return next(
            kind for part, kind in self.types.items() if not part or f".{part}" in f".{name}"
        )


def _attention(width, heads, kv_heads, head, *, gated=False):
    return {
        "attn_norm": (width,),
        "attn_q": (heads * head * (1 + gated), width),
        "attn_k": (kv_heads * head, width),
        "attn_v": (kv_heads * head, width),
        "attn_output": (width, heads * head),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
    }


def _dense(width, inner):
    return {"ffn_gate": (inner, width), "ffn_up": (inner, width), "ffn_down": (width, inner)}


def _experts(width, inner, count):
    matrices = {f"{name}_exps": (count, *shape) for name, shape in _dense(width, inner).items()}
    return matrices | {"ffn_gate_inp": (count, width)}


def _heads(heads, kv_heads, head):
    return {
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
    }


def _routing(inner, count, used):
    return {"expert_feed_forward_length": inner, "expert_count": count, "expert_used_count": used}


def _qwen3_30b():
    layer = _attention(2048, 32, 4, 128) | _experts(2048, 768, 128) | {"ffn_norm": (2048,)}
    metadata = _heads(32, 4, 128) | _routing(768, 128, 8) | {"feed_forward_length": 6144}
    return Design("qwen3moe", 151936, 2048, 40960, [layer] * 48, metadata)


def _gpt_oss(width, heads, experts):
    layer = _attention(width, heads, 8, 64) | _experts(width, width, experts)
    del layer["attn_q_norm"], layer["attn_k_norm"]
    layer |= {f"{name}.bias": shape[:-1] for name, shape in layer.items() if len(shape) > 1}
    layer |= {"post_attention_norm": (width,), "attn_sinks": (heads,)}
    metadata = _heads(heads, 8, 64) | _routing(width, experts, 4)
    metadata |= {"feed_forward_length": width, "attention.sliding_window": 128}
    types = dict.fromkeys(("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"), Type.MXFP4)
    types[""] = Type.Q8_0
    return Design("gpt-oss", 201088, width, 131072, [layer] * 24, metadata, types=types)


def _gemma4_31b():
    norms = dict.fromkeys(("ffn_norm", "post_attention_norm", "post_ffw_norm"), (5376,))
    local = _attention(5376, 32, 16, 256) | _dense(5376, 21504) | norms
    full = local | _attention(5376, 32, 4, 512) | {"rope_freqs.weight": (256,)}
    del full["attn_v"]
    windowed = [index % 6 != 5 for index in range(60)]
    metadata = _heads(32, [16 if each else 4 for each in windowed], 512) | {
        "feed_forward_length": 21504,
        "embedding_length_per_layer_input": 0,
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": windowed,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
    }
    layers = [local if each else full for each in windowed]
    types = {"token_embd": Type.Q6_K, "": Type.Q4_0}
    return Design("gemma4", 262144, 5376, 262144, layers, metadata, tied=True, types=types)


def _qwen35(count, width, inner, heads, value_heads):
    common = _dense(width, inner) | {"attn_norm": (width,), "post_attention_norm": (width,)}
    values = value_heads * 128
    mixed = 2 * 16 * 128 + values
    recurrent = common | {
        "attn_qkv": (mixed, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (mixed, 4),
        "ssm_dt.bias": (value_heads,),
        "ssm_a": (value_heads,),
        "ssm_beta": (value_heads, width),
        "ssm_alpha": (value_heads, width),
        "ssm_norm": (128,),
        "ssm_out": (width, values),
    }
    attention = common | _attention(width, heads, 4, 256, gated=True)
    metadata = _heads(heads, 4, 256) | {
        "feed_forward_length": inner,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": values,
        "ssm.state_size": 128,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": 16,
    }
    layers = [recurrent, recurrent, recurrent, attention] * (count // 4)
    return Design("qwen35", 248320, width, 262144, layers, metadata)


def qwen3(count, vocabulary, width, inner, heads, kv_heads):
    layer = _attention(width, heads, kv_heads, 128) | _dense(width, inner) | {"ffn_norm": (width,)}
    metadata = _heads(heads, kv_heads, 128) | {"feed_forward_length": inner}
    return Design("qwen3", vocabulary, width, 40960, [layer] * count, metadata)


def lfm2(count, attending, vocabulary, width, inner):
    """`attending` holds the numbers of the layers with attention. The others have a convolution."""
    heads = width // 64
    common = _dense(width, inner) | {"attn_norm": (width,), "ffn_norm": (width,)}
    attention = common | _attention(width, heads, heads // 4, 64)
    convolution = common | {
        "shortconv.conv": (width, 3),
        "shortconv.in_proj": (3 * width, width),
        "shortconv.out_proj": (width, width),
    }
    metadata = _heads(heads, [heads // 4 * (index in attending) for index in range(count)], 64)
    metadata |= {"feed_forward_length": inner, "shortconv.l_cache": 3}
    layers = [attention if index in attending else convolution for index in range(count)]
    return Design("lfm2", vocabulary, width, 128000, layers, metadata, last_norm="token_embd_norm")


DESIGNS = {
    "Qwen3-8B": qwen3(36, 151936, 4096, 12288, 32, 8),
    "Qwen3.5-9B": _qwen35(32, 4096, 12288, 16, 32),
    "gpt-oss-20b": _gpt_oss(2880, 64, 32),
    "Qwen3.5-27B": _qwen35(64, 5120, 17408, 24, 48),
    "Qwen3-30B-A3B": _qwen3_30b(),
    "Gemma 4 31B": _gemma4_31b(),
}
THIN = {
    "Qwen3-8B": qwen3(36, 151936, 256, 256, 8, 8),
    "Qwen3.5-9B": _qwen35(32, 256, 256, 4, 32),
    "gpt-oss-20b": _gpt_oss(256, 8, 4),
}
"""Each has the state of the model that it is named after, and few enough weights for two cores."""


def described(path, design):
    """A writer that knows the design's metadata and its tensors, but no tokenizer yet."""
    writer = gguf.GGUFWriter(path, design.architecture)
    writer.add_context_length(design.trained)
    writer.add_embedding_length(design.width)
    writer.add_block_count(len(design.layers))
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_vocab_size(design.vocabulary)
    for key, value in design.metadata.items():
        add = writer.add_array if isinstance(value, list) else writer.add_uint32
        add(f"{design.architecture}.{key}", value)
    for name, shape in design.tensors.items():
        kind = design.type_of(name, shape)
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.uint8, math.prod(stored), kind)
    return writer


def write_sparse(path, design):
    writer = described(path, design)
    writer.add_tokenizer_model("none")
    size = sum(writer.ggml_pad(t.nbytes, writer.data_alignment) for t in writer.tensors[0].values())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)
    return path


def machine(ram, *cards, cuda=False):
    """Sizes are in GiB."""
    gpus = (
        Gpu(n, f"card {n}", int(size * GIB), cuda=cuda, pins=cuda) for n, size in enumerate(cards)
    )
    return Machine(int(ram * GIB), tuple(gpus))


def table(folder):
    cards = (8, 12, 16, 24)
    rows = [["Model", "File", *(f"{size} GiB" for size in cards)], ["---"] * (len(cards) + 2)]
    for name, design in DESIGNS.items():
        path = write_sparse(folder / "model.gguf", design)
        with measure_model(path, name) as shape:
            plans = [
                plan_for(shape, machine(32, size, cuda=True), ModelSettings()) for size in cards
            ]
        cells = [_cell(shape, plan) for plan in plans]
        rows.append([name, f"{path.stat().st_size / GIB:.1f} GiB", *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _cell(shape, plan):
    moved, experts = shape.layer_count - plan.offload.gpu_layers, plan.offload.cpu_moe_layers
    in_ram = f"{moved} layers" if moved else f"experts of {experts}" if experts else ""
    if cache := plan.offload.expert_cache_bytes:
        in_ram += f", {cache / GIB:.1f} GiB cached"
    return f"{plan.layout.size:,}" + (in_ram and f"; {in_ram}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(table(Path(scratch)))
