"""From logits to one token: bias and penalties, then temperature, top-k, top-p and min-p."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from functools import partial
from random import Random

import numpy as np
from numpy.typing import NDArray

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Mask
from proxy.drivers.llama.backend import CANDIDATES, Candidates, Logits, Row
from proxy.drivers.llama.sampling.ranked import MAX_RANKED, near_best, sample_ranked, top_k_tokens
from proxy.drivers.llama.sampling.rejection import masked, sample_by_rejection

DEFAULTS = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05, repeat_last_n=64)
"""llama.cpp's own, for what neither the request, the flags nor the model says."""

_GREEDY_BELOW = 1e-4
"""A lower temperature counts as 0."""
_MAX_TEMPERATURE = 1e30
"""Beyond this, single precision would overflow, and all tokens are equally likely anyway."""
_NEGLIGIBLE = 30
"""A token may be left out if it is less than exp(-30) times as likely as the best."""
_SAMPLE_STRIDE = 257
"""One token in this many is looked at, to estimate how many are negligible."""


class Sampler:
    """Samples for one generation, with its random generator, and the history that penalties need.

    The repeat penalty looks at the last `repeat_last_n` tokens, the prompt's included. The presence
    and frequency penalties count only what the turn has generated. `sample` changes neither, so a
    token can be sampled again under a mask; `accept` records the one that is kept.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        banned: Sequence[int] = (),
        generated: Sequence[int] = (),
    ) -> None:
        self._settings = settings = sampling.with_defaults(DEFAULTS)
        self._random = Random(None if settings.seed is None else settings.seed % 2**64)
        self._temperature = min(settings.temperature or 0, _MAX_TEMPERATURE)
        self._top_k = max(settings.top_k or 0, 0)
        self._top_p = 1 if settings.top_p is None else settings.top_p
        min_p = min(settings.min_p or 0, 1)
        self._margin = -self._temperature * math.log(min_p) if min_p > 0 else None
        """How far below the best score min-p lets a token's be."""
        window = settings.repeat_last_n or 0
        self._recent = deque(prompt, maxlen=window if window >= 0 else None)
        self._counts: Counter[int] = Counter(generated)
        bias = (settings.logit_bias or {}) | dict.fromkeys(banned, -np.inf)
        self._biased_tokens = np.fromiter(bias, np.int64)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._repeat_penalty = settings.repeat_penalty or 1.0
        self._penalizes_counts = bool(settings.presence_penalty or settings.frequency_penalty)
        self._is_greedy = self._temperature < _GREEDY_BELOW or self._top_k == 1
        kept = 1 if self._is_greedy else self._top_k or CANDIDATES
        self.needs_whole_rows = bool(
            settings.logit_bias
            or self._repeat_penalty != 1
            or self._penalizes_counts
            or kept + len(banned) >= CANDIDATES
        )
        """If not, `Candidates` hold all that top-k keeps, even after a mask has refused one token."""

    @property
    def reproducible(self) -> bool:
        """Whether a seed promises the same random answer again."""
        return self._settings.seed is not None and bool(self._settings.temperature)

    def accept(self, token: int) -> None:
        self._recent.append(token)
        if self._penalizes_counts:
            self._counts[token] += 1

    def sample(self, logits: Row, mask: Mask | None = None) -> int:
        """Penalties and bias are applied to `logits` in place and undone, which saves a copy."""
        if isinstance(logits, Candidates):
            return self._sample_candidates(logits, mask)
        originals: list[tuple[NDArray[np.int64], Logits]] = []
        try:
            for tokens, adjusted in self._adjustments(logits):
                originals.append((tokens, logits[tokens]))
                logits[tokens] = adjusted
            return self._choose(logits if mask is None else masked(logits, mask))
        finally:
            for tokens, original in reversed(originals):
                logits[tokens] = original

    def _sample_candidates(self, row: Candidates, mask: Mask | None) -> int:
        """They are put in the vocabulary's order, so that a tie falls as it does in a whole row."""
        assert not self.needs_whole_rows
        order = row.tokens.argsort()
        tokens, scores = row.tokens[order], row.scores[order]
        if len(self._biased_tokens):  # only the banned ones can be among them
            scores[(tokens == self._biased_tokens[:, None]).any(axis=0)] = -np.inf
        return int(tokens[self._choose(scores if mask is None else masked(scores, mask[tokens]))])

    def _adjustments(self, scores: Logits) -> Iterator[tuple[NDArray[np.int64], Logits]]:
        """Tokens and their new scores. Each step must be applied before the next is asked for."""
        settings, repeat = self._settings, self._repeat_penalty
        if repeat != 1:
            seen = np.fromiter(set(self._recent), np.int64)
            yield seen, scores[seen] * np.where(scores[seen] > 0, 1 / repeat, repeat)
        if self._penalizes_counts:
            seen = np.fromiter(self._counts, np.int64)
            counts = np.fromiter(self._counts.values(), np.float32)
            penalty = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
            yield seen, scores[seen] - penalty
        if len(self._biased_tokens):
            yield self._biased_tokens, scores[self._biased_tokens] + self._bias

    def _choose(self, scores: Logits) -> int:
        temperature, top_p, random = self._temperature, self._top_p, self._random
        if self._is_greedy:
            best = int(scores.argmax())
            _check_usable(scores.item(best))
            return best
        if self._margin is not None:
            if few := near_best(scores, self._margin, min(self._top_k or MAX_RANKED, MAX_RANKED)):
                total = partial(self._total_weight, scores)
                return sample_ranked(few, temperature, top_p, total, random)
        tokens, pool, top = self._pool(scores)
        floor = None if self._margin is None else top - self._margin
        if len(pool) <= MAX_RANKED:
            few = {at: s for at, s in enumerate(pool.tolist()) if floor is None or s >= floor}
            total = partial(self._total_weight, pool)
            index = sample_ranked(few, temperature, top_p, total, random)
        else:
            index = sample_by_rejection(pool, top, temperature, top_p, floor, random)
        return index if tokens is None else int(tokens[index])

    def _pool(self, scores: Logits) -> tuple[NDArray[np.intp] | None, Logits, float]:
        """The tokens that pass top-k, their scores, and the best score. None stands for all tokens.

        Without top-k, leaving out the negligible ones is worth its time only if few remain.
        """
        tokens = top_k_tokens(scores, self._top_k) if 0 < self._top_k < len(scores) else None
        top = float((scores if tokens is None else scores[tokens]).max(initial=-np.inf))
        _check_usable(top)
        if tokens is None:
            floor, sample = top - _NEGLIGIBLE * self._temperature, scores[::_SAMPLE_STRIDE]
            if np.count_nonzero(sample >= floor) > len(sample) // 32:
                return None, scores, top
            tokens = (scores >= floor).nonzero()[0]
        return tokens, scores[tokens], top

    def _total_weight(self, scores: Logits) -> float:
        """What top-p is a share of."""
        _, pool, top = self._pool(scores)
        return float(np.exp((pool - top) / self._temperature).sum())


def _check_usable(best_score: float) -> None:
    if not math.isfinite(best_score):
        raise ModelError("the model gave no usable token; its file may be damaged")


def whole(row: Row) -> Logits:
    """For a caller that has seen to it that its passes give whole rows."""
    assert not isinstance(row, Candidates)
    return row


def logprobs(row: Row, token: int, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """The model's own log probability of `token`, and its `count` likeliest tokens."""
    shifted = (logits := whole(row)) - logits.max()
    # The floor keeps minus infinity, which JSON cannot hold, out of the answer.
    values = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    top = np.argpartition(values, -count)[-count:] if count else np.array([], np.int64)
    ranked = top[np.argsort(-values[top], kind="stable")]
    return float(values[token]), tuple((int(other), float(values[other])) for other in ranked)
