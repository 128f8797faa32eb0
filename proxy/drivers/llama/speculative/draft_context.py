"""Running a draft model, or a model's own MTP head, beside one request.

A draft model reads only the end of the request's text. So its prefill and its KV cache stay small
however long the prompt is, and it needs no prompt cache; prompt lookup covers what lies further back.
An MTP head reads each token together with the hidden state from which the model sampled it. A cached
prompt has no such states, so the head reads only the answer.
"""

from collections import deque
from collections.abc import Sequence
from time import perf_counter

from proxy.core.errors import ModelError
from proxy.core.images import without_embeddings
from proxy.drivers.llama.backend import Backend, Feed, HiddenState
from proxy.drivers.llama.costs import blend
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.sampler import whole

LEAD_IN = 512
"""The most tokens that are read on joining a request, or on starting again in a full context."""

MAX_DRAFT = 15
"""Each token of a draft takes a pass of the draft model, so a longer one never pays."""

_CALIBRATED_SIZE = 32
_MIN_TIMED_SIZE = 16
"""A smaller pass says too little about the time for each token."""


class DraftContext:
    """Owns the one sequence of a draft model's context, and the measured time of its passes.

    The sequence holds `_length` tokens, none of them a draft. `_tokens` are the latest tokens of the
    request that is followed, of which the last `unread` are still to be read. The loading thread
    calibrates it, and after that only the engine thread uses it.
    """

    def __init__(self, backend: Backend, shared_tokens: int, target: Backend | None = None) -> None:
        """The two vocabularies agree on `shared_tokens`. A head needs the `target` it drafts for."""
        self.unread = 0
        self.pass_seconds = self.token_seconds = 0.0
        """The time of a pass of one token, and what each further token adds."""
        self._backend = backend
        self._shared_tokens = shared_tokens
        self._target = target
        self._generation: Generation | None = None
        self._seen = self._length = 0
        self._tokens: deque[int] = deque(maxlen=LEAD_IN)
        self._states: deque[HiddenState] = deque(maxlen=LEAD_IN)
        self._last_index = 0
        """That of the last token in the last pass."""

    def calibrate(self, token: int) -> None:
        """Time small passes, which also brings the weights into memory."""
        states = []
        if self._target:
            self._target.decode([Feed(0, 0, [token], 1)])
            states = [self._target.hidden_state(0)]
            self._target.truncate(0, 0)
        best = dict.fromkeys((1, _CALIBRATED_SIZE), float("inf"))
        for size in [*best] * 3:
            start = perf_counter()
            self._backend.decode([Feed(0, 0, [token] * size, 1, states * size)])
            best[size] = min(best[size], perf_counter() - start)
            self._backend.truncate(0, 0)
        self.pass_seconds, self.token_seconds = best[1], best[_CALIBRATED_SIZE] / _CALIBRATED_SIZE

    def seconds_to_read(self, count: int) -> float:
        return self.pass_seconds + (count - 1) * self.token_seconds

    def follow(self, generation: Generation, feed: Feed, accepted: int) -> None:
        """Note the tokens that a pass over `feed` alone has added. This runs no model."""
        tokens = generation.tokens
        if generation is not self._generation:
            self._generation, self._seen, self.unread = generation, 0, 0
            self._tokens.clear()
            self._states.clear()
            self._clear()
        if self._target:
            row = len(feed.tokens) - feed.outputs
            start = feed.position + row + 1
            new = tokens[start : start + accepted + 1]  # a forced token after them has no state
            self._states.extend(map(self._target.hidden_state, range(row, row + len(new))))
        else:
            start = max(self._seen, len(tokens) - LEAD_IN)
            new = tokens[start:]
        text = without_embeddings(new)  # a draft model has no projector
        self._tokens.extend(token if token < self._shared_tokens else 0 for token in text)
        self._seen, self.unread = start + len(new), self.unread + len(text)
        if self.unread >= LEAD_IN or self._length + self.unread + MAX_DRAFT > self._backend.size:
            self._clear()

    def is_following(self, generation: Generation) -> bool:
        """Whether the request's last token is ready to be read, so that the next can be predicted."""
        is_current = generation is self._generation and self._seen == len(generation.tokens)
        return is_current and self.unread > 0

    def read(self, count: int, outputs: int) -> list[int]:
        """Read `count` unread tokens. Returns the token that it expects after each of the last few."""
        assert self._generation
        if self._target and 0 < outputs < count:
            # A head's hidden states come out right only from a pass in which every token has logits.
            self.read(count - outputs, 0)
            count = outputs
        first = len(self._tokens) - self.unread
        indices = range(first, first + count)
        tokens = [self._tokens[index] for index in indices]
        states = [self._states[index] for index in indices] if self._target else []
        if not (self._length or self._target):
            # Many models go astray in a text that does not begin with their first token.
            tokens[0] = min(max(self._generation.job.tokens[0], 0), self._shared_tokens - 1)
        predicted = self._predict(self._length, tokens, outputs, states)
        self._length, self.unread = self._length + count, self.unread - count
        return predicted

    def extend(self, first: int, length: int, stops: frozenset[int]) -> list[int]:
        """A greedy draft of up to `length` tokens. `first` is the last one that `read` returned."""
        backend, draft, checkpoint = self._backend, [first], None
        if length > 1 and not backend.can_roll_back:
            checkpoint = backend.save_checkpoint(0, for_undo=True)
        while len(draft) < length and draft[-1] not in stops:
            states = [backend.hidden_state(self._last_index)] if self._target else []
            draft += self._predict(self._length + len(draft) - 1, draft[-1:], 1, states)
        if checkpoint is not None and not backend.load_checkpoint(0, checkpoint, for_undo=True):
            self._clear()
        backend.truncate(0, self._length)
        return draft[:-1] if draft[-1] in stops else draft

    def hits(self, predicted: list[int]) -> list[bool]:
        """Which of the last `read`'s predictions came true. The last is of a token still to come."""
        known = range(1 - len(predicted), 0)
        return [self._tokens[at] == token for at, token in zip(known, predicted, strict=False)]

    def _clear(self) -> None:
        if self._length:
            self._backend.truncate(0, 0)
        self._length, self.unread = 0, len(self._tokens)

    def _predict(
        self, position: int, tokens: list[int], outputs: int, states: Sequence[HiddenState]
    ) -> list[int]:
        start = perf_counter()
        results = self._backend.decode([Feed(0, position, tokens, outputs, states)])
        if results is None:
            raise ModelError("the draft model's context has no room")
        predicted = [int(whole(row)[: self._shared_tokens].argmax()) for row in results[0]]
        seconds, self._last_index = perf_counter() - start, len(tokens) - 1
        if len(tokens) >= _MIN_TIMED_SIZE:
            self.token_seconds = blend(self.token_seconds, seconds / len(tokens), 0.25)
        elif len(tokens) == 1:
            self.pass_seconds = blend(self.pass_seconds, seconds, 0.25)
        return predicted
