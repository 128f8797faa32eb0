"""The negative numbers that stand for a chunk's embeddings in a list of tokens.

Each holds 29 bits of the chunk's hash, and two flags. With the flags, the tokens alone say where a chunk
ends and which position comes next, so a cached prefix needs nothing else to be stored with it.

Under M-RoPE a chunk takes fewer positions than cells: a grid of 20 by 30 embeddings takes 30. Its
embeddings share their position, by which llama.cpp truncates, so a sequence is never cut within a chunk.
"""

import hashlib
from array import array
from collections.abc import Sequence

import numpy as np

_CONTINUED = 1
"""The next token belongs to the same chunk."""
_NO_POSITION = 2
"""It does not move the position on."""
_IMAGE_WORK = 256
"""Prefill with an image in it counts as this many tokens more, since the image must be encoded."""


def chunk_tokens(key: str, size: int, positions: int) -> list[int]:
    """The tokens of a chunk of `size` embeddings. `key` must name all that they depend on."""
    hashes = np.frombuffer(hashlib.shake_256(key.encode()).digest(4 * size), "<i4")
    tokens = (hashes | np.int32(-(2**31))) & ~(_CONTINUED | _NO_POSITION)
    tokens[:-1] |= _CONTINUED
    tokens[positions:] |= _NO_POSITION
    return [int(token) for token in tokens]


def chunks_in(tokens: Sequence[int]) -> list[range]:
    """The indexes of each chunk, in order."""
    values = np.asarray(tokens, np.int32)
    continued = (values < 0) & (values & _CONTINUED > 0)
    starts = np.flatnonzero((values < 0) & ~np.append(False, continued[:-1]))
    ends = np.flatnonzero((values < 0) & ~continued) + 1
    return [range(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]


def before_chunk(tokens: Sequence[int], length: int) -> int:
    """`length`, or the start of the chunk within which that many tokens would end."""
    while length > 0 and tokens[length - 1] < 0 and tokens[length - 1] & _CONTINUED:
        length -= 1
    return length


def after_chunk(tokens: Sequence[int], length: int) -> int:
    """`length`, or the end of the chunk within which that many tokens would end."""
    while length < len(tokens) and tokens[length - 1] < 0 and tokens[length - 1] & _CONTINUED:
        length += 1
    return length


def position_at(tokens: "array[int]", length: int) -> int:
    """The position that follows the first `length` tokens."""
    return length - count_without_position(tokens[:length])


def count_without_position(tokens: "array[int]") -> int:
    """How far the positions lag behind the tokens. That is 0 except after an image under M-RoPE."""
    values = np.asarray(tokens, np.int32)
    return int(np.count_nonzero(values[values < 0] & _NO_POSITION))


def prefill_work(tokens: "array[int]") -> int:
    """What it takes to prefill these tokens, in tokens of text."""
    has_image = np.asarray(tokens, np.int32).min(initial=0) < 0
    return len(tokens) + _IMAGE_WORK * bool(has_image)
