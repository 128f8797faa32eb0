"""Tiny GGUF models with random weights, one for each kind of state that llama.cpp keeps."""

import gguf
import numpy as np

from proxy.prompt.template.sandbox import CHATML

KINDS = {"attention": "llama", "sliding-window": "gemma3", "recurrent": "mamba", "hybrid": "lfm2"}
WIDTH, HEADS, LAYERS = 64, 2, 6
CONTROLS = ["<|im_start|>", "<|im_end|>"]


def byte_tokens():
    """Each byte as byte-level BPE spells it."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 256 + hidden.index(byte)) for byte in range(256)]


def add_tokenizer(writer, controls=CONTROLS, template=CHATML):
    """Returns the tokens: the bytes, one merge, and `controls`, which end with BOS and EOS."""
    tokens = [*byte_tokens(), "ab", *controls]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if t in controls else gguf.TokenType.NORMAL for t in tokens]
    )
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(len(tokens) - 2)
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_chat_template(template)
    return tokens


def write_file(writer):
    """Writes all that the writer was given, and closes it."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _layer(kind, index, experts, heads):
    square, wide, head = (WIDTH, WIDTH), 2 * WIDTH, (WIDTH // heads,)
    shapes = {"attn_norm.weight": (WIDTH,)}
    if kind == "recurrent":
        return shapes | {
            "ssm_in.weight": (2 * wide, WIDTH),
            "ssm_conv1d.weight": (wide, 4),
            "ssm_conv1d.bias": (wide,),
            "ssm_x.weight": (4 + 2 * 16, wide),
            "ssm_dt.weight": (wide, 4),
            "ssm_dt.bias": (wide,),
            "ssm_a": (wide, 16),
            "ssm_d": (wide,),
            "ssm_out.weight": (WIDTH, wide),
        }
    parts = dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), square) | {"ffn_norm": (WIDTH,)}
    if kind == "hybrid" and index % 2 == 0:
        parts |= {
            "shortconv.conv": (WIDTH, 3),
            "shortconv.in_proj": (3 * WIDTH, WIDTH),
            "shortconv.out_proj": square,
        }
    else:
        parts |= dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), square)
        parts |= dict.fromkeys(("attn_q_norm", "attn_k_norm") if kind != "attention" else (), head)
    if experts:
        for name in ("ffn_gate", "ffn_up", "ffn_down"):
            parts[f"{name}_exps"] = (experts, *parts.pop(name))
        parts["ffn_gate_inp"] = (experts, WIDTH)
    if kind == "sliding-window":
        parts |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (WIDTH,))
    return shapes | {f"{name}.weight": shape for name, shape in parts.items()}


def write_model(
    path,
    kind="attention",
    *,
    split=0,
    temperature=None,
    window=32,
    experts=0,
    layers=LAYERS,
    heads=HEADS,
    context=8192,
    template=CHATML,
    controls=CONTROLS,
    says=None,
    m_rope=False,
):
    """`experts` makes an attention model a mixture of that many experts, and `m_rope` gives it the
    positions of Qwen's vision models.

    Each byte is one token, and so is each of `controls`, whose last two are BOS and EOS. With a
    sliding window, the last of the `layers` attends to the whole context. A model that `says` a
    token prefers it after any text.
    """
    writer = gguf.GGUFWriter(path, "qwen2vl" if m_rope else KINDS[kind], split_max_tensors=split)
    if m_rope:
        writer.add_rope_dimension_sections([6, 5, 5, 0])
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(layers)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_feed_forward_length(0 if kind == "recurrent" else WIDTH)
    writer.add_head_count(0 if kind == "recurrent" else heads)
    if kind == "recurrent":
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(2 * WIDTH)
        writer.add_ssm_state_size(16)
        writer.add_ssm_time_step_rank(4)
    elif kind == "hybrid":
        writer.add_head_count_kv([heads * (index % 2) for index in range(layers)])
        writer.add_shortconv_l_cache(3)
    elif kind == "sliding-window":
        writer.add_sliding_window(window)
        writer.add_sliding_window_pattern(layers)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if temperature is not None:
        writer.add_float32("general.sampling.temp", temperature)
    tokens = add_tokenizer(writer, controls, template)
    last_norm = "token_embd_norm.weight" if kind == "hybrid" else "output_norm.weight"
    shapes = {"token_embd.weight": (len(tokens), WIDTH), last_norm: (WIDTH,)}
    for index in range(layers):
        shapes |= {
            f"blk.{index}.{name}": shape
            for name, shape in _layer(kind, index, experts, heads).items()
        }
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = np.ones(shape) if "norm" in name else random.normal(size=shape) / shape[-1] ** 0.5
        if says and name == "token_embd.weight":  # which is also the output layer
            values[:, 0] = [16 if token == says else 8 for token in tokens]
        writer.add_tensor(
            name, (-np.abs(values) if name.endswith("ssm_a") else values).astype(np.float32)
        )
    write_file(writer)
    return path
