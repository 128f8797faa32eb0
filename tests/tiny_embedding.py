"""Tiny GGUF embedding models with random weights: an encoder like BERT, and a decoder like Qwen3."""

import string

import gguf
import numpy as np

from tests.tiny import add_tokenizer, write_file

WIDTH, HEADS, LAYERS = 64, 2, 2
_LETTERS = [*string.ascii_lowercase, *string.digits, *"\u1112\u1161\u11ab\u0915\u093e"]
WORD_PIECES = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *(f"▁{character}" for character in [*_LETTERS, *string.punctuation]),
    *_LETTERS,
]
"""The encoder's tokens. Each character but a space is one, and "▁" marks the start of a word."""
UNK, CLS, SEP = 1, 2, 3


def _add_word_pieces(writer):
    kinds = gguf.TokenType
    writer.add_tokenizer_model("bert")
    writer.add_token_list(WORD_PIECES)
    writer.add_token_types([kinds.CONTROL if t[0] == "[" else kinds.NORMAL for t in WORD_PIECES])
    writer.add_token_type_count(2)
    writer.add_unk_token_id(UNK)
    writer.add_bos_token_id(CLS)
    writer.add_sep_token_id(SEP)
    writer.add_mask_token_id(4)


def _encoder(writer, context):
    _add_word_pieces(writer)
    writer.add_layer_norm_eps(1e-12)
    writer.add_causal_attention(False)
    shapes = {
        "token_embd.weight": (len(WORD_PIECES), WIDTH),
        "token_types.weight": (2, WIDTH),
        "position_embd.weight": (context, WIDTH),
    }
    norms = ["token_embd_norm"]
    for layer in (f"blk.{index}" for index in range(LAYERS)):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"):
            shapes[f"{layer}.{name}.weight"] = (WIDTH, WIDTH)
        norms += [f"{layer}.attn_output_norm", f"{layer}.layer_output_norm"]
    return shapes | {f"{norm}.{part}": (WIDTH,) for norm in norms for part in ("weight", "bias")}


def _decoder(writer):
    tokens = add_tokenizer(writer)
    writer.add_add_eos_token(True)
    writer.add_layer_norm_rms_eps(1e-5)
    shapes = {"token_embd.weight": (len(tokens), WIDTH), "output_norm.weight": (WIDTH,)}
    squares = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    parts = dict.fromkeys(squares, (WIDTH, WIDTH))
    parts |= dict.fromkeys(("attn_norm", "ffn_norm"), (WIDTH,))
    parts |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), (WIDTH // HEADS,))
    for index in range(LAYERS):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in parts.items()}
    return shapes


def write_embedding_model(path, kind="encoder", *, pooling="mean", context=128, classifier=False):
    """`kind` is "encoder" or "decoder", and `pooling` is "mean", "cls", "last", "rank" or None.

    The encoder puts [CLS] and [SEP] around a text. The decoder has a token for each byte, and adds
    EOS. Models of one kind and context have the same weights.
    """
    writer = gguf.GGUFWriter(path, {"encoder": "bert", "decoder": "qwen3"}[kind])
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_head_count(HEADS)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    shapes = _encoder(writer, context) if kind == "encoder" else _decoder(writer)
    if classifier:
        shapes["cls.output.weight"] = (1, WIDTH)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(size=shape) / shape[-1] ** 0.5
        if "norm" in name:
            values = np.full(shape, name.endswith("weight"))
        writer.add_tensor(name, values.astype(np.float32))
    write_file(writer)
    return path
