"""What proposes drafts, and how long a draft should be by what it may gain and what it costs."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.generation import Generation

_MIN_SPEEDUP = 1.06
"""A draft is used only if it is expected to beat plain decoding by this factor."""
_CHECKPOINT_WEIGHT = 2
"""A checkpoint's time counts double, since a rate that is a little too high is costly there."""


@dataclass(slots=True)
class Pricing:
    """A decode pass that is being put together. Its times are ratios to a pass of one token.

    A list of `gains` has, at index n, the expected number of accepted tokens in a draft of n.
    """

    costs: Costs | None
    """Without them, a draft is as long as it can be."""
    size: int
    """The tokens in the pass so far."""
    expected: float
    """How many tokens it is expected to yield so far."""
    alone: bool = True
    """Whether it has only one request."""
    streams: int = 1
    """How many requests are about to get a draft, all of one length."""
    free: int = sys.maxsize
    """The longest draft that can be rolled back. A longer one needs a checkpoint."""
    interrupts: bool = False
    """Whether a draft would end a run of passes that all have one shape."""

    def best(self, gains: list[float], token_cost: float = 0.0) -> tuple[int, float]:
        """The draft length that makes the pass fastest, and the tokens it then yields in unit time.

        `token_cost` is the time that it takes to come up with each token of the draft.
        """
        costs = self.costs
        if costs is None:
            return len(gains) - 1, 0.0
        length, speed = 0, self.expected / costs.ratio(self.size) * _MIN_SPEEDUP
        settling, undoing = costs.settling_ratio * self.interrupts, 0.0
        reached, may_need_checkpoint = 1.0, len(gains) - 1 > self.free
        for n in range(1, len(gains)):
            time = costs.ratio(self.size + n * self.streams) + n * token_cost + settling
            if may_need_checkpoint:
                passed = gains[n] - gains[n - 1]
                undoing += (reached - passed) * undo_time(costs, self.size + n - 1)
                reached = passed
            if n > self.free:
                time += _CHECKPOINT_WEIGHT * (costs.save_ratio + undoing)
            if (faster := (self.expected + gains[n]) / time) > speed:
                length, speed = n, faster
        return length, speed


class Proposal(NamedTuple):
    drafts: list[list[int]]
    """One for each request. Some may be shorter than others, and the batcher then pads them."""
    gain: float
    """How many of all their tokens are expected to be accepted."""
    speed: float
    """The tokens that the pass then yields in unit time, which a rival has to beat."""


class ProposalError(Exception):
    """One request has made a proposer fail with `error`. The others in its pass can go on."""

    def __init__(self, generation: Generation, error: Exception) -> None:
        self.generation = generation
        self.error = error


class Proposer(Protocol):
    """A source of drafts for all of an engine's requests. The batcher asks each source in turn."""

    def start(self, generation: Generation) -> None:
        """Take note of a request that may get drafts. It has sampled nothing yet."""

    def propose(
        self,
        generations: Sequence[Generation],
        pricing: Pricing,
        limit: int,
        rival: Proposal | None,
    ) -> Proposal | None:
        """Give drafts of at most `limit` tokens, if they beat both `rival` and a plain pass.

        Several requests come at once only if their drafts must have one length. A request with a
        seed may get only a draft that depends on its text alone, since the shape of a batch changes
        the last digits of its logits. The only error that this may raise is `ProposalError`.
        """

    def record(self, generation: Generation, feed: Feed, accepted: int, seconds: float) -> None:
        """Take note of a pass over `feed` alone, which took `seconds` and has been sampled from."""


def undo_time(costs: Costs, kept: int) -> float:
    """Loading a checkpoint, and evaluating the `kept` tokens after it again in the next pass."""
    return costs.load_ratio + costs.ratio(1 + kept) - 1
