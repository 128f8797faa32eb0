"""Drafts from a second model, or from a model's own MTP head, and when those are worth running.

Unlike prompt lookup, such a model takes time even to guess. So it has a balance of seconds: all the
time that it takes is paid from it, and the time that its drafts save is paid in, as is a small
allowance for each pass of the main model. Where it never helps, the allowance is all it can lose.

It drafts only once it has proved itself in a probe, which is one pass in which it predicts tokens that
have been generated already. That measures its acceptance rate with no work for the main model.

Heads of several layers, and those that share the model's KV cache, are not supported.
"""

import logging
from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from time import perf_counter

from proxy.core.errors import ModelError
from proxy.core.images import without_embeddings
from proxy.drivers.llama.backend import Backend, Feed, HiddenState
from proxy.drivers.llama.costs import Costs, blend
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.sampling.sampler import whole
from proxy.drivers.llama.speculative.proposer import Pricing, Proposal, undo_time

_log = logging.getLogger(__name__)
_ALLOWANCE = 0.01
"""The share of the main model's decoding time that may be spent on finding out."""
_OVERDRAFT = 8
"""A run of rejected drafts may take the balance this many passes of the main model below 0."""
_CREDIT = 2
"""Catching up may take it this many passes below 0, so that a new server tries a short text at once."""
_PROBE_SIZE = 16
_HISTORY = 32
"""The acceptance rate is a moving average over about this many tokens."""
_PRIOR_MISSES = 2
_BEST_RATE = 0.9
"""A model that would not pay at this acceptance rate is not even probed."""
_HORIZON = 256
"""An answer is assumed to go on for this many tokens, in which a prefill has to pay for itself."""
_CHUNK_SIZES = (16, 96)
"""The least and the most tokens in a chunk of prefill, which should take no longer than a pass."""
LEAD_IN = 512
"""The most tokens that are read on joining a request, or on starting again in a full context."""
_MAX_DRAFT = 15
"""Each token of a draft takes a pass of the draft model, so a longer one never pays."""

_CALIBRATED_SIZE = 32
_MIN_TIMED_SIZE = 16
"""A smaller pass says too little about the time for each token."""


class DraftContext:
    """The one sequence of a draft model's context, and the measured time of its passes.

    A draft model reads only the end of a request's text. So its prefill and its KV cache stay small
    however long the prompt is, and it needs no prompt cache; prompt lookup covers what lies further
    back. An MTP head reads each token together with the hidden state from which the model sampled
    it. A cached prompt has no such states, so the head reads only the answer.

    The sequence holds `_length` tokens, none of them a draft. `_tokens` are the latest tokens of the
    request that is followed, of which the last `unread` are still to be read.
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
        """The index of the last token in the last pass."""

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
        if self.unread >= LEAD_IN or self._length + self.unread + _MAX_DRAFT > self._backend.size:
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


class DraftModel:
    """The `Proposer` that runs a `DraftContext`, and keeps its balance and its acceptance rate.

    It serves a request only while that is alone in its passes, and never before its first token.
    """

    def __init__(self, context: DraftContext, costs: Costs) -> None:
        self._context = context
        self._costs = costs
        self._balance = 0.0
        self._hits, self._tries = 0.0, float(_PRIOR_MISSES)
        self._pass_seconds = 0.0
        """What a pass of one token takes the main model."""
        self._drafted: Pricing | None = None
        """The pass that has a draft of this model, until it is recorded."""
        self._failed = False

    def start(self, generation: Generation) -> None:
        """The context joins a request only in `record`, once that has had a pass to itself."""

    def propose(
        self,
        generations: Sequence[Generation],
        pricing: Pricing,
        limit: int,
        rival: Proposal | None,
    ) -> Proposal | None:
        generation, self._drafted = generations[0], None
        if self._failed or limit < 1 or not pricing.alone or generation.sampler.reproducible:
            return None
        if not self._context.is_following(generation):
            return None
        start = perf_counter()
        to_beat = rival.speed if rival else pricing.best([0.0])[1]
        try:
            proposal = self._draft(generation, pricing, min(limit, _MAX_DRAFT), to_beat)
        except Exception as error:
            self._give_up(error)
            return None
        self._balance -= perf_counter() - start
        self._drafted = pricing if proposal else None
        return proposal

    def record(self, generation: Generation, feed: Feed, accepted: int, seconds: float) -> None:
        if self._failed:
            return
        try:
            self._context.follow(generation, feed, accepted)
        except Exception as error:
            self._give_up(error)
            return
        pricing, self._drafted = self._drafted, None
        if generation.passes == 1:
            return  # it was a prefill
        costs, length = self._costs, feed.outputs - 1
        unit = seconds / costs.ratio(len(feed.tokens))
        self._pass_seconds = blend(self._pass_seconds or unit, unit, 0.25)
        self._balance += seconds * _ALLOWANCE
        if pricing:
            self._count([True] * accepted + [False] * (accepted < length))
            count = len(feed.tokens) - length
            saved = costs.ratio(count) + accepted - costs.ratio(count + length)
            if length > pricing.free:
                saved -= costs.save_ratio
                saved -= undo_time(costs, count + accepted) if accepted < length else 0
            self._balance += saved * unit
        # Old savings must not pay for a long run of losses.
        most = 2 * self._context.seconds_to_read(LEAD_IN) + _OVERDRAFT * self._pass_seconds
        self._balance = min(self._balance, most)

    def _draft(
        self, generation: Generation, pricing: Pricing, limit: int, rival: float
    ) -> Proposal | None:
        context, length, speed = self._context, limit, rival
        if pricing.costs:
            if not self._pass_seconds:
                return None
            backlog, cost = context.unread > _PROBE_SIZE, context.seconds_to_read(context.unread)
            credit = (_CREDIT if backlog else _OVERDRAFT) * self._pass_seconds
            if self._balance + credit < (cost if backlog else 0):
                return None
            length, speed = self._best(pricing, limit, self._hits / self._tries)
            saved = (1 / rival - 1 / speed) * self._pass_seconds  # on each token
            if saved * min(generation.tokens_left, _HORIZON) <= cost - context.pass_seconds:
                if backlog:
                    self._probe(generation, pricing, limit, rival)
                return None
        predicted = self._read(1, timed=pricing.costs is not None)
        draft = context.extend(predicted[0], length, generation.stops) if predicted else []
        # The request is alone in its pass, so no other draft needs to know the gain.
        return Proposal([draft], 0.0, speed) if draft else None

    def _probe(self, generation: Generation, pricing: Pricing, limit: int, rival: float) -> None:
        generated = len(generation.tokens) - len(generation.job.tokens)
        if generated >= _PROBE_SIZE and self._best(pricing, limit, _BEST_RATE)[1] > rival:
            self._count(self._context.hits(self._read(_PROBE_SIZE + 1)))

    def _best(self, pricing: Pricing, limit: int, rate: float) -> tuple[int, float]:
        """Each draft token takes a pass of the draft model, and is read again if it is accepted."""
        context = self._context
        gains = list(accumulate((rate**n for n in range(1, limit + 1)), initial=0.0))
        seconds = context.pass_seconds + rate * context.token_seconds
        return pricing.best(gains, seconds / self._pass_seconds)

    def _read(self, outputs: int, *, timed: bool = True) -> list[int]:
        """Catch up with the request. A long backlog takes several steps, and predicts nothing yet."""
        context, (least, most) = self._context, _CHUNK_SIZES
        chunk = most
        if timed and context.token_seconds * most > self._pass_seconds:
            chunk = max(int(self._pass_seconds / context.token_seconds), least)
        if context.unread > chunk + _PROBE_SIZE + 1:
            return context.read(chunk, 0)
        return context.read(context.unread, outputs)

    def _count(self, hits: list[bool]) -> None:
        decay = 1 - 1 / _HISTORY
        for hit in hits:
            self._hits, self._tries = self._hits * decay + hit, self._tries * decay + 1

    def _give_up(self, error: Exception) -> None:
        """No request needs the draft model, so none fails with it."""
        self._failed = True
        _log.warning("the draft model failed, and is not used any more: %s", error)
