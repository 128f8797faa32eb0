"""From logits to one token: bias and penalties, then temperature, top-k, top-p and min-p."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Mask
from proxy.drivers.llama.backend import Logits
from proxy.drivers.llama.rejection_sampling import draw, masked

DEFAULTS = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05, repeat_last_n=64)
"""llama.cpp's own, for what neither the request, the flags nor the model says."""

_GREEDY_BELOW = 1e-4


class Sampler:
    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        banned: Sequence[int] = (),
        generated: Sequence[int] = (),
    ) -> None:
        self._settings = settings = sampling.over(DEFAULTS)
        self._random = np.random.default_rng(
            None if settings.seed is None else settings.seed % 2**64
        )
        window = settings.repeat_last_n or 0
        self._recent = deque(prompt, maxlen=window if window >= 0 else None)
        self._counts: Counter[int] = Counter(generated)
        bias = (settings.logit_bias or {}) | dict.fromkeys(banned, -np.inf)
        self._biased = np.fromiter(bias, np.int64)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._repeat = settings.repeat_penalty or 1.0
        self._counted = bool(settings.presence_penalty or settings.frequency_penalty)

    @property
    def reproducible(self) -> bool:
        """Whether a seed promises the same random answer again."""
        return self._settings.seed is not None and bool(self._settings.temperature)

    def accept(self, token: int) -> None:
        self._recent.append(token)
        self._counts[token] += 1

    def sample(self, logits: Logits, mask: Mask | None = None) -> int:
        settings, scores = self._settings, self._adjusted(logits)
        if mask is not None:
            scores = masked(scores, mask)
        best = int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise ModelError("the model gave no usable token; its file may be damaged")
        if (settings.temperature or 0) < _GREEDY_BELOW or settings.top_k == 1:
            return best
        return draw(scores, scores[best], settings, self._random)

    def _adjusted(self, logits: Logits) -> Logits:
        if not len(self._biased) and self._repeat == 1 and not self._counted:
            return logits
        scores, settings = logits.copy(), self._settings
        if self._repeat != 1:
            seen = np.fromiter(set(self._recent), np.int64)
            scores[seen] *= np.where(scores[seen] > 0, 1 / self._repeat, self._repeat)
        if self._counted:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalty = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
            scores[np.fromiter(self._counts, np.int64)] -= penalty
        scores[self._biased] += self._bias
        return scores


def logprobs(logits: Logits, token: int, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """The model's own log probability of `token`, and its `count` likeliest tokens."""
    shifted = logits - logits.max()
    values = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    top = np.argpartition(values, -count)[-count:] if count else np.array([], np.int64)
    ranked = top[np.argsort(-values[top], kind="stable")]
    return float(values[token]), tuple((int(other), float(values[other])) for other in ranked)
