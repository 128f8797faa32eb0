"""Cut-offs and a random draw over a whole vocabulary, by rejection sampling.

Ranking a large vocabulary, or even taking the exponential of all of it, is slower than a model on a
GPU. So a token is drawn from a cheap upper bound on the odds, and is then checked exactly. That
gives the same distribution as the plain way, and nine draws in ten pass under the usual settings.
"""

import math
import threading

import numpy as np
from numpy.typing import NDArray

from proxy.core.request import Sampling
from proxy.drivers import Mask
from proxy.drivers.llama.backend import Logits

ENVELOPE_SLACK = 1.07
"""The upper bound is less than this many times the odds."""

_NEGLIGIBLE = 30
"""A token whose odds against the best are below e to the minus this may be left out."""
_HOTTEST = 1e30
"""Beyond this, single precision would overflow, and all odds are even anyway."""
_LANES = 512
_BLOCK = 512
_EXPONENT_UNIT, _EXPONENT_BIAS = 1 << 23, 127
"""Of a single-precision float."""


class _Rows(threading.local):
    """Rows to work in. A new one costs more in page faults than the arithmetic that fills it."""

    def __init__(self) -> None:
        self._rows = np.empty((3, 0), np.float32)

    def __call__(self, number: int, size: int) -> Logits:
        if size > self._rows.shape[1]:
            self._rows = np.empty((3, size), np.float32)
        return self._rows[number, :size]


_row = _Rows()
_SCORES, _POWERS, _ENVELOPE = range(3)


def masked(scores: Logits, mask: Mask) -> Logits:
    """The scores, with minus infinity where the mask forbids. They last until the next call."""
    # np.where branches on each token, and takes several times as long on an irregular mask.
    limits = _row(_SCORES, len(scores))
    limits[:] = mask
    limits -= 0.5
    limits *= np.inf
    return np.minimum(scores, limits, out=limits)


def draw(scores: Logits, top: np.float32, settings: Sampling, random: np.random.Generator) -> int:
    """A token that passes the three cut-offs, where `top` is the best score. Ties pass together."""
    temperature, top_k = min(settings.temperature or 1, _HOTTEST), settings.top_k or 0
    top_p = 1 if settings.top_p is None else settings.top_p
    floor = top - _NEGLIGIBLE * temperature
    limited = 0 < top_k < len(scores)
    kept, tokens = scores >= (_kth_best(scores, top_k, floor) if limited else floor), None
    if limited or np.count_nonzero(kept) <= len(scores) // 32:
        tokens = np.flatnonzero(kept)
        scores = scores.take(tokens)
    odds, candidates = TokenWeights(scores, top, temperature), None
    if settings.min_p:  # the best token always stays, or the loop would not end
        candidates = scores >= top + temperature * math.log(min(settings.min_p, 1))
    while True:
        place = _place(odds.envelope, candidates, random.random())
        if random.random() * odds.envelope[place] >= odds.exact(place):
            continue
        if odds.in_nucleus(place, top_p):
            return place if tokens is None else int(tokens[place])
        candidates = scores > scores[place]  # no lower token is in the nucleus either


class TokenWeights:
    """Each token's odds against the best. It lasts until the thread makes the next one."""

    def __init__(self, scores: Logits, top: np.float32, temperature: float) -> None:
        self._scores = scores
        self._temperature = temperature
        self._top = top
        # An integer that is read as a float's bits gives two to its power, with straight lines
        # between the whole powers (Schraudolph, 1999). Those lie just above the curve.
        powers = np.subtract(scores, self._top, out=_row(_POWERS, len(scores)))
        powers *= _EXPONENT_UNIT / (temperature * math.log(2))
        powers += _EXPONENT_UNIT * (_EXPONENT_BIAS + 1e-3)  # the extra outweighs rounding
        powers.clip(_EXPONENT_UNIT, np.inf, out=powers)  # four times as fast as np.maximum
        self.envelope = _row(_ENVELOPE, len(scores))
        """An upper bound on each token's odds."""
        self.envelope.view(np.int32)[:] = powers

    def exact(self, place: int) -> float:
        return math.exp((float(self._scores[place]) - float(self._top)) / self._temperature)

    def in_nucleus(self, place: int, top_p: float) -> bool:
        """Whether the better tokens hold less than `top_p` of the probability."""
        if top_p >= 1 or self._scores[place] == self._top:
            return True
        better = self._scores > self._scores[place]

        def balance(weights: Logits) -> tuple[float, float]:
            above, total = _block_sums(weights, better).sum(), _block_sums(weights, None).sum()
            return above * (1 - top_p), (total - above) * top_p

        held, allowed = balance(self.envelope)
        if allowed / ENVELOPE_SLACK <= held <= allowed * ENVELOPE_SLACK:  # too close to call
            held, allowed = balance(np.exp((self._scores - self._top) / self._temperature))
        return held < allowed


def _kth_best(scores: Logits, count: int, floor: np.float32) -> np.float32:
    """It is `floor` where fewer than `count` tokens reach that."""
    if count <= _LANES <= len(scores):
        # The peaks of a few lanes give a higher floor, which leaves few tokens to rank.
        peaks = scores[: len(scores) // _LANES * _LANES].reshape(-1, _LANES).max(axis=0)
        floor = max(floor, np.partition(peaks, -count)[-count])
    above = scores.take(np.flatnonzero(scores > floor))
    return np.partition(above, -count)[-count] if len(above) >= count else floor


def _block_sums(weights: Logits, kept: Mask | None) -> NDArray[np.float64]:
    """The last block is what is left over, which may be nothing."""
    whole = len(weights) // _BLOCK * _BLOCK
    blocks, rest = weights[:whole].reshape(-1, _BLOCK), weights[whole:]
    if kept is None:
        sums = np.einsum("ij->i", blocks)
    else:
        sums = np.einsum("ij,ij->i", blocks, kept[:whole].reshape(-1, _BLOCK))
        rest = rest[kept[whole:]]
    return np.append(sums, rest.sum(dtype=np.float64))


def _place(weights: Logits, kept: Mask | None, share: float) -> int:
    """Where the running sum passes `share`. That sum is slow, so it goes by blocks first."""
    reached = _block_sums(weights, kept).cumsum()
    mass = share * reached[-1]
    block = _passing(reached, mass)
    span = slice(block * _BLOCK, (block + 1) * _BLOCK)
    within = (weights[span] * (True if kept is None else kept[span])).cumsum(dtype=np.float64)
    return block * _BLOCK + _passing(within, mass - (reached[block - 1] if block else 0))


def _passing(reached: NDArray[np.float64], mass: float) -> int:
    """Even after rounding, this never gives a place that adds no weight."""
    return int(min(reached.searchsorted(mass, side="right"), reached.searchsorted(reached[-1])))
