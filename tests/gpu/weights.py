"""GGUF files with real models' shapes and random weights. They cost what those models cost to run.

`python -m tests.gpu.weights NAME FILE` writes one, for a machine that cannot download a model.

Such a model writes nonsense, so it says nothing about benchmarks that need calls or copied text.
"""

import argparse
import itertools
import math
from pathlib import Path
from string import ascii_lowercase

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from proxy.prompt.template.sandbox import CHATML
from tests.shapes import DESIGNS, THIN, described, lfm2
from tests.tiny import CONTROLS, byte_tokens

SHAPES = DESIGNS | {"LFM2-1.2B": lfm2(16, (2, 5, 8, 10, 12, 14), 65536, 2048, 8192)}
SHAPES |= {f"{name}-thin": design for name, design in THIN.items()}


def write_random(path, design, template=CHATML):
    writer, random = described(path, design), np.random.default_rng(0)
    _add_tokenizer(writer, design.vocabulary, template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, shape in design.tensors.items():
        kind = design.type_of(name, shape)
        data = _floats(random, name, shape) if kind == Type.F32 else _blocks(random, kind, shape)
        if name == "output.weight":  # llama-server fails an answer with half a UTF-8 character
            data.reshape(design.vocabulary, -1)[:256] = 0
        writer.write_tensor_data(data)
    writer.close()
    return path


def _add_tokenizer(writer, size, template):
    """After the bytes come all runs of letters, shortest first, with and without a leading space."""
    singles = byte_tokens()
    runs = (
        first + "".join(rest)
        for length in itertools.count(1)
        for first in singles[ord(" ")] + ascii_lowercase
        for rest in itertools.product(ascii_lowercase, repeat=length)
    )
    merged = list(itertools.islice(runs, size - len(singles) - len(CONTROLS)))
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*singles, *merged, *CONTROLS])
    normal = [gguf.TokenType.NORMAL] * (size - len(CONTROLS))
    writer.add_token_types(normal + [gguf.TokenType.CONTROL] * len(CONTROLS))
    writer.add_token_merges([f"{run[:-1]} {run[-1]}" for run in merged])
    writer.add_bos_token_id(size - 2)
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(template)


def _floats(random, name, shape):
    if "norm" in name or "rope_freqs" in name:
        return np.ones(shape, np.float32)
    values = random.standard_normal(shape, np.float32) / shape[-1] ** 0.5
    return -np.abs(values) if name.endswith("ssm_a") else values


def _blocks(random, kind, shape):
    """Quantising is slow, so these are random bytes, with scales that keep a product's variance."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    count = math.prod(shape) // length
    words = random.bit_generator.random_raw(count * size // 8 + 1)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    sample = blocks[:256].copy()
    _set_scale(sample, kind, 1)
    _set_scale(blocks, kind, 1 / gguf.dequantize(sample, kind).std() / shape[-1] ** 0.5)
    return blocks


def _set_scale(blocks, kind, scale):
    if kind == Type.MXFP4:
        blocks[:, 0] = 127 + round(math.log2(scale))
        return
    scales = blocks.view(np.uint16)[:, -1 if kind == Type.Q6_K else 0]
    # The sign stays random, since the quantised values alone have a mean below zero.
    scales[:] = scales & 0x8000 | np.float16(scale).view(np.uint16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("file", type=Path)
    arguments = parser.parse_args()
    write_random(arguments.file, SHAPES[arguments.name])
