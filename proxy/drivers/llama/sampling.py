"""From logits to one token: bias and penalties, then temperature, top-k, top-p and min-p."""

from collections import Counter, deque
from collections.abc import Sequence

import numpy as np

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.drivers import Mask
from proxy.drivers.llama.backend import Logits
from proxy.drivers.llama.rejection_sampling import masked, sample_token

DEFAULTS = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05, repeat_last_n=64)
"""llama.cpp's own, for what neither the request, the flags nor the model says."""

_GREEDY_BELOW = 1e-4
"""A lower temperature counts as 0."""


class Sampler:
    """Owns one generation's random generator, and the token history that its penalties need.

    The repeat penalty looks at the last `repeat_last_n` tokens, the prompt's included. The presence
    and frequency penalties count only what the turn has generated. `sample` changes neither, so a
    token can be sampled again under a mask; `accept` records the one that is kept. It is made with
    its `Generation`, and then only the engine thread uses it.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        banned: Sequence[int] = (),
        generated: Sequence[int] = (),
    ) -> None:
        self._settings = settings = sampling.with_defaults(DEFAULTS)
        self._random = np.random.default_rng(
            None if settings.seed is None else settings.seed % 2**64
        )
        window = settings.repeat_last_n or 0
        self._recent = deque(prompt, maxlen=window if window >= 0 else None)
        self._counts: Counter[int] = Counter(generated)
        bias = (settings.logit_bias or {}) | dict.fromkeys(banned, -np.inf)
        self._biased_tokens = np.fromiter(bias, np.int64)
        self._bias = np.fromiter(bias.values(), np.float32)
        self._repeat_penalty = settings.repeat_penalty or 1.0
        self._penalizes_counts = bool(settings.presence_penalty or settings.frequency_penalty)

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
        return sample_token(scores, scores[best], settings, self._random)

    def _adjusted(self, logits: Logits) -> Logits:
        """The logits after penalties and bias. The model's own row is left as it is."""
        repeat = self._repeat_penalty
        if not len(self._biased_tokens) and repeat == 1 and not self._penalizes_counts:
            return logits
        scores, settings = logits.copy(), self._settings
        if repeat != 1:
            seen = np.fromiter(set(self._recent), np.int64)
            scores[seen] *= np.where(scores[seen] > 0, 1 / repeat, repeat)
        if self._penalizes_counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            penalty = counts * (settings.frequency_penalty or 0) + (settings.presence_penalty or 0)
            scores[np.fromiter(self._counts, np.int64)] -= penalty
        scores[self._biased_tokens] += self._bias
        return scores


def logprobs(logits: Logits, token: int, count: int) -> tuple[float, tuple[tuple[int, float], ...]]:
    """The model's own log probability of `token`, and its `count` likeliest tokens."""
    shifted = logits - logits.max()
    # The floor keeps minus infinity, which JSON cannot hold, out of the answer.
    values = np.maximum(shifted - np.log(np.exp(shifted).sum()), -9999.0)
    top = np.argpartition(values, -count)[-count:] if count else np.array([], np.int64)
    ranked = top[np.argsort(-values[top], kind="stable")]
    return float(values[token]), tuple((int(other), float(values[other])) for other in ranked)
