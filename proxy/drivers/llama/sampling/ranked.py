"""Finding the few tokens that can be sampled at all, and sampling by ranking those.

After a forward pass the logits are not in the core's cache, so reading a large vocabulary's row once
costs more than all the rest of sampling. Under the usual settings it is read only once.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cache
from itertools import accumulate
from random import Random

import numpy as np
from numpy.typing import NDArray

from proxy.drivers.llama.backend import Logits

MAX_RANKED = 256
"""Beyond this many tokens, rejection sampling is faster than ranking them."""

_BLOCK = 4096
_LOWEST = np.finfo(np.float32).min


def near_best(scores: Logits, margin: float, limit: int) -> dict[int, float] | None:
    """The tokens within `margin` of the best, with their scores. Min-p leaves these.

    It is None if they are more than `limit`, or if no score is usable.
    """
    starts = _block_starts(len(scores))
    peaks: list[float] = np.maximum.reduceat(scores, starts).tolist()
    floor = max(peaks) - margin
    if not math.isfinite(floor) or math.isnan(sum(peaks)):
        return None
    found: dict[int, float] = {}
    for number, peak in enumerate(peaks):
        if peak >= floor:  # no other block is read again
            start = number * _BLOCK
            block = scores[start : start + _BLOCK]
            offsets = (block >= floor).nonzero()[0]
            if len(found) + len(offsets) > limit:
                return None
            for offset in offsets.tolist():
                found[start + offset] = block.item(offset)
    return found


@cache
def _block_starts(size: int) -> NDArray[np.intp]:
    return np.arange(0, size, _BLOCK)


def top_k_tokens(scores: Logits, count: int) -> NDArray[np.intp]:
    """The `count` best tokens and any that tie with them, but none that scores minus infinity."""
    whole = len(scores) // _BLOCK * _BLOCK
    if count > MAX_RANKED or not whole:
        return _best(scores, count)
    # A lane is the tokens at one offset of all blocks. Each lane's peak is a different token, so the
    # best tokens are all in the best lanes. Blocks would not do, since common tokens are neighbours.
    peaks, rest = scores[:whole].reshape(-1, _BLOCK).max(axis=0), scores[whole:]
    np.maximum(peaks[: len(rest)], rest, out=peaks[: len(rest)])
    tokens = (_block_starts(len(scores))[:, None] + _best(peaks, count)).ravel()
    tokens = tokens[tokens < len(scores)]
    return tokens[_best(scores[tokens], count)]


def _best(scores: Logits, count: int) -> NDArray[np.intp]:
    """A score that is not a number is kept, so that the caller notices it."""
    least = np.partition(scores, -count)[-count] if count < len(scores) else _LOWEST
    return (~(scores < max(least, _LOWEST))).nonzero()[0]


def sample_ranked(
    scores: dict[int, float],
    temperature: float,
    top_p: float,
    total_weight: Callable[[], float],
    random: Random,
) -> int:
    """One of the best few tokens, which `scores` holds, that passes top-p. Ties pass together.

    Top-p is a share of `total_weight`, which also counts the tokens that min-p has left out. That
    takes long to compute, and matters only if the draw falls beyond the same share of these tokens'
    own weight. The best token's weight is 1. All this is plain Python, since one call of numpy takes
    as long as a loop over so few tokens.
    """
    tokens = sorted(scores, key=scores.__getitem__, reverse=True)
    top = scores[tokens[0]]
    cumulative = list(accumulate([math.exp((scores[t] - top) / temperature) for t in tokens]))

    def draw(count: int) -> int:
        """A rank below `count`."""
        return bisect_right(cumulative, random.random() * cumulative[count - 1], hi=count - 1)

    rank = draw(len(tokens))
    if rank and cumulative[rank - 1] >= top_p * cumulative[-1]:
        last = bisect_left(cumulative, top_p * total_weight(), hi=len(tokens) - 1)
        in_nucleus = sum(score >= scores[tokens[last]] for score in scores.values())
        if rank >= in_nucleus:
            rank = draw(in_nucleus)
    return tokens[rank]
