"""A tiny hybrid GGUF model with gated delta-net layers and an MTP head, on the tokens of `tiny`."""

import gguf
import numpy as np

from tests.tiny import add_tokenizer, write_file

HEADS = ["delta-net", "head-reads-state", "head-reads-token"]
"""The first has random weights. The others recite the alphabet, and their heads foresee it: one from
the hidden state alone and one from the token alone, so each is right only if that input is."""
WIDTH, LAYERS, FIRST_LETTER = 64, 4, 97

_SQUARE = (WIDTH, WIDTH)
_COMMON = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), _SQUARE) | dict.fromkeys(
    ("attn_norm", "post_attention_norm"), (WIDTH,)
)
_RECURRENT = _COMMON | {
    "attn_qkv": (3 * WIDTH, WIDTH),
    "attn_gate": _SQUARE,
    "ssm_conv1d": (3 * WIDTH, 4),
    "ssm_dt.bias": (2,),
    "ssm_a": (2,),
    "ssm_beta": (2, WIDTH),
    "ssm_alpha": (2, WIDTH),
    "ssm_norm": (32,),
    "ssm_out": _SQUARE,
}
_ATTENTION = (
    _COMMON
    | dict.fromkeys(("attn_k", "attn_v", "attn_output"), _SQUARE)
    | {"attn_q": (2 * WIDTH, WIDTH), "attn_q_norm": (32,), "attn_k_norm": (32,)}
)
_HEAD = _ATTENTION | {
    "nextn.eh_proj": (WIDTH, 2 * WIDTH),
    "nextn.enorm": (WIDTH,),
    "nextn.hnorm": (WIDTH,),
}


def _tensors(kind, tokens, *, trunk, head):
    shapes = {"token_embd": (tokens, WIDTH), "output": (tokens, WIDTH), "output_norm": (WIDTH,)}
    layers = dict(enumerate([_RECURRENT, _ATTENTION] * (LAYERS // 2))) if trunk else {}
    for index, layer in (layers | ({LAYERS: _HEAD} if head else {})).items():
        shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = np.ones(shape) if "norm" in name else random.normal(size=shape) / shape[-1] ** 0.5
        if kind != "delta-net" and name.endswith(("ffn_down", "attn_output", "ssm_out")):
            values /= 100
        tensors[name] = -np.abs(values) / 10 if name.endswith("ssm_a") else values
    if kind != "delta-net":
        letters, step = slice(FIRST_LETTER, FIRST_LETTER + 26), np.zeros(_SQUARE)
        step[:26, :26] = np.roll(np.eye(26), 1, axis=0)
        tensors["token_embd"][letters] = np.eye(26, WIDTH)
        tensors["output"][letters] = step[:26]
        halves = [np.eye(WIDTH), 0 * step] if kind == "head-reads-token" else [0 * step, step]
        tensors |= {f"blk.{LAYERS}.nextn.eh_proj": np.hstack(halves)} if head else {}
    return tensors


def write_headed(path, kind="delta-net", *, trunk=True, head=True):
    """The header announces the head even if its tensors are left out, as in some published files."""
    writer = gguf.GGUFWriter(path, "qwen35")
    numbers = {
        "context_length": 8192,
        "embedding_length": WIDTH,
        "feed_forward_length": WIDTH,
        "block_count": LAYERS + 1,
        "nextn_predict_layers": 1,
        "full_attention_interval": 2,
        "attention.head_count": 2,
        "rope.dimension_count": 32,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": WIDTH,
        "ssm.state_size": 32,
        "ssm.time_step_rank": 2,
        "ssm.group_count": 2,
    }
    for key, value in numbers.items():
        writer.add_uint32(f"qwen35.{key}", value)
    writer.add_array("qwen35.rope.dimension_sections", [6, 5, 5, 0])
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = add_tokenizer(writer)
    for name, values in _tensors(kind, len(tokens), trunk=trunk, head=head).items():
        whole = name if name.endswith((".bias", "ssm_a")) else f"{name}.weight"
        writer.add_tensor(whole, values.astype(np.float32))
    write_file(writer)
    return path
