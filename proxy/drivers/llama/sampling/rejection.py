"""Temperature, top-p and min-p over many tokens, by rejection sampling.

A token's weight is its probability divided by that of the best token. Sorting a large vocabulary,
or even computing every weight exactly, is slower than a model on a GPU. So a token is drawn from the
envelope, a cheap upper bound on the weights, and is kept with the probability weight / envelope if
it also passes top-p. That gives the same distribution as sorting would, and nine draws in ten are
kept under the usual settings.
"""

import math
import threading
from random import Random

import numpy as np
from numpy.typing import NDArray

from proxy.drivers import Mask
from proxy.drivers.llama.backend import Logits

ENVELOPE_SLACK = 1.07
"""A token's envelope is less than this many times its weight."""

_BLOCK = 512
"""The weights that are summed at a time, before a cumulative sum is taken."""
_EXPONENT_UNIT, _EXPONENT_BIAS = 1 << 23, 127
"""Of a single-precision float."""


class _ScratchRows(threading.local):
    """Three reusable arrays for each thread. Asking for one again overwrites what it held.

    A new array of a vocabulary's size costs more in page faults than the arithmetic that fills it.
    """

    def __init__(self) -> None:
        self._rows = np.empty((3, 0), np.float32)

    def __call__(self, number: int, size: int) -> Logits:
        if size > self._rows.shape[1]:
            self._rows = np.empty((3, size), np.float32)
        return self._rows[number, :size]


_scratch = _ScratchRows()
_SCORES, _POWERS, _ENVELOPE = range(3)


def masked(scores: Logits, mask: Mask) -> Logits:
    """The scores, with minus infinity where the mask forbids. They last until the next call."""
    # np.where branches on each token, and takes several times as long on an irregular mask.
    # So turn the mask into plus and minus infinity, and take the minimum.
    limits = _scratch(_SCORES, len(scores))
    limits[:] = mask
    limits -= 0.5
    limits *= np.inf
    return np.minimum(scores, limits, out=limits)


def sample_by_rejection(
    scores: Logits,
    top: float,
    temperature: float,
    top_p: float,
    floor: float | None,
    random: Random,
) -> int:
    """The index of a score that passes top-p and reaches `floor`. Ties pass together.

    `top` is the best score. It must reach `floor`, or the loop would not end.
    """
    weights = TokenWeights(scores, top, temperature)
    candidates = None if floor is None else scores >= floor
    while True:
        index = _index_at_quantile(weights.envelope, candidates, random.random())
        if random.random() * weights.envelope[index] >= weights.exact(index):
            continue
        if weights.in_nucleus(index, top_p):
            return index
        candidates = scores > scores[index]  # no lower token is in the nucleus either


class TokenWeights:
    """The weights of one row of scores: an upper bound for all, and the exact value on demand.

    `envelope` is a scratch row of the thread that made this, so it is valid only on that thread,
    and until the next `TokenWeights` is made there.
    """

    def __init__(self, scores: Logits, top: float, temperature: float) -> None:
        self._scores = scores
        self._temperature = temperature
        self._top = top
        # An integer that is read as a float's bits gives two to its power, with straight lines
        # between the whole powers (Schraudolph, 1999). Those lie just above the curve.
        powers = np.subtract(scores, self._top, out=_scratch(_POWERS, len(scores)))
        powers *= _EXPONENT_UNIT / (temperature * math.log(2))
        powers += _EXPONENT_UNIT * (_EXPONENT_BIAS + 1e-3)  # the extra outweighs rounding
        powers.clip(_EXPONENT_UNIT, np.inf, out=powers)  # four times as fast as np.maximum
        self.envelope = _scratch(_ENVELOPE, len(scores))
        """An upper bound on each token's weight."""
        self.envelope.view(np.int32)[:] = powers

    def exact(self, index: int) -> float:
        return math.exp((float(self._scores[index]) - self._top) / self._temperature)

    def in_nucleus(self, index: int, top_p: float) -> bool:
        """Whether the better tokens hold less than `top_p` of the probability."""
        if top_p >= 1 or self._scores[index] == self._top:
            return True
        better = self._scores > self._scores[index]

        def balance(weights: Logits) -> tuple[float, float]:
            """The two sides of `above < top_p * total`, arranged so that no token is in both."""
            above, total = _block_sums(weights, better).sum(), _block_sums(weights, None).sum()
            return above * (1 - top_p), (total - above) * top_p

        # The envelope usually settles it. Only a close call needs the exact weights.
        held, allowed = balance(self.envelope)
        if allowed / ENVELOPE_SLACK <= held <= allowed * ENVELOPE_SLACK:
            held, allowed = balance(np.exp((self._scores - self._top) / self._temperature))
        return held < allowed


def _block_sums(weights: Logits, kept: Mask | None) -> NDArray[np.float64]:
    """The sum of the kept weights in each block. The last block is the remainder, and may be empty."""
    whole = len(weights) // _BLOCK * _BLOCK
    blocks, rest = weights[:whole].reshape(-1, _BLOCK), weights[whole:]
    if kept is None:
        sums = np.einsum("ij->i", blocks)
    else:
        sums = np.einsum("ij,ij->i", blocks, kept[:whole].reshape(-1, _BLOCK))
        rest = rest[kept[whole:]]
    return np.append(sums, rest.sum(dtype=np.float64))


def _index_at_quantile(weights: Logits, kept: Mask | None, quantile: float) -> int:
    """Where the cumulative sum of the kept weights passes this share of their total.

    A cumulative sum is slow, so it is taken over blocks first, and then within one block.
    """
    cumulative = _block_sums(weights, kept).cumsum()
    mass = quantile * cumulative[-1]
    block = _first_past(cumulative, mass)
    span = slice(block * _BLOCK, (block + 1) * _BLOCK)
    within = (weights[span] * (True if kept is None else kept[span])).cumsum(dtype=np.float64)
    return block * _BLOCK + _first_past(within, mass - (cumulative[block - 1] if block else 0))


def _first_past(cumulative: NDArray[np.float64], mass: float) -> int:
    """The first index past `mass`. Even after rounding, it is never one that adds no weight."""
    return int(
        min(cumulative.searchsorted(mass, side="right"), cumulative.searchsorted(cumulative[-1]))
    )
