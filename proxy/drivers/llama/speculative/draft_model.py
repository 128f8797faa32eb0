"""When a draft model or an MTP head is worth running.

Unlike prompt lookup, such a model takes time even to guess. So it has a balance of seconds: all the
time that it takes is paid from it, and the time that its drafts save is paid in, as is a small
allowance for each pass of the main model. Where it never helps, the allowance is all it can lose.

It drafts only once it has proved itself in a probe, which is one pass in which it predicts tokens that
have been generated already. That measures its acceptance rate with no work for the main model.
"""

import logging
from itertools import accumulate
from time import perf_counter

from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.costs import Costs, blend
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.speculative.draft_context import LEAD_IN, MAX_DRAFT, DraftContext
from proxy.drivers.llama.speculative.proposer import Pricing, undo_time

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


class DraftModel:
    """Owns a `DraftContext`, with its balance and its acceptance rate, on the engine thread.

    It serves a request only while that is alone in its passes, and never before its first token.
    `draft` comes before such a pass, and `record` after it.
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

    def draft(
        self, generation: Generation, pricing: Pricing, limit: int, rival: float
    ) -> list[int]:
        """A draft that makes the pass faster than the speed `rival`, or else none."""
        self._drafted = None
        if self._failed or limit < 1 or not self._context.is_following(generation):
            return []
        start = perf_counter()
        try:
            draft = self._draft(generation, pricing, min(limit, MAX_DRAFT), rival)
        except Exception as error:
            self._give_up(error)
            return []
        self._balance -= perf_counter() - start
        self._drafted = pricing if draft else None
        return draft

    def record(self, generation: Generation, feed: Feed, accepted: int, seconds: float) -> None:
        """Take note of a pass over `feed` alone, which took `seconds` and has been sampled from."""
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
    ) -> list[int]:
        context, length = self._context, limit
        if pricing.costs:
            if not self._pass_seconds:
                return []
            backlog, cost = context.unread > _PROBE_SIZE, context.seconds_to_read(context.unread)
            credit = (_CREDIT if backlog else _OVERDRAFT) * self._pass_seconds
            if self._balance + credit < (cost if backlog else 0):
                return []
            length, speed = self._best(pricing, limit, self._hits / self._tries)
            saved = (1 / rival - 1 / speed) * self._pass_seconds  # on each token
            if saved * min(generation.tokens_left, _HORIZON) <= cost - context.pass_seconds:
                if backlog:
                    self._probe(generation, pricing, limit, rival)
                return []
        predicted = self._read(1, timed=pricing.costs is not None)
        return context.extend(predicted[0], length, generation.stops) if predicted else []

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
