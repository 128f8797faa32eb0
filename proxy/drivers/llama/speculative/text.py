"""Drafts that need no model, since they come from a request's own text.

They have two sources: the guide's prediction of a call's framing, and prompt lookup, which copies what
followed the same text earlier. Guesses are scored against what is generated even when they are not put
in a batch, so acceptance rates are learned for free.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

from proxy.core.images import without_embeddings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import GRAMMAR, Guide
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.speculative.lookup import Lookup
from proxy.drivers.llama.speculative.proposer import Pricing, Proposal, ProposalError

_MAX_FRAMING = 7
"""How many tokens `framing` drafts. It has no costs to go by, and so short a pass is cheap."""
_TOKEN_BYTES = 4
"""About the length of a token, by which a match's bytes count as tokens."""
_COPIED_TOKENS = 512
_IN_CALL, _IN_PROSE = "copy in a call", "copy in prose"
"""The kinds of guess that prompt lookup makes."""
_LOOKUPS_PER_SKIP, _MAX_SKIP = 8, 3
"""After each eight lookups in a row that led nowhere, one more token is skipped between lookups."""
_DEEPEST = 64
"""Tokens this far into a guess, or further, share one acceptance rate."""
_HISTORY, _REQUEST_HISTORY = 200, 32
"""An acceptance rate is a moving average over about this many guesses: of all requests, and of one."""
_PRIOR_TRIES = 4
"""The initial acceptance rate weighs as much as this many observed guesses."""
_MIN_CHANCE = 0.1
"""A draft is not extended once its chance of being accepted whole falls below this."""


@dataclass
class Guess:
    """Text that may come next. Guesses of one `kind` share their acceptance rates."""

    kind: str
    text: bytes
    depth: int = 0
    """How many tokens before `text` have matched: those of a copy's match, and those generated since."""
    tokens: Sequence[int] = ()
    """Those of the start of `text`, if they are known yet."""


def _band(depth: int) -> range:
    """The depths that share a rate with this one: 0, 1, 2 to 3, 4 to 7, and so on.

    The longer a copy has gone on, the longer it is likely to last, and the more tokens it takes to
    tell how long.
    """
    start = 1 << min(depth, _DEEPEST).bit_length() >> 1
    return range(start, max(2 * start, 1))


class AcceptanceRates:
    """How often a guess's next token is the one that is sampled, by the guess's kind and depth.

    It keeps a decaying count of hits and tries for each. The proposer has one for all requests. Each
    request has one too, which starts from the `shared` one and passes its counts on to it. That
    keeps a text which is hard to guess from paying for long for the success of those before it.
    """

    def __init__(self, shared: "AcceptanceRates | None" = None) -> None:
        self._shared = shared
        self._history = _REQUEST_HISTORY if shared else _HISTORY
        self._counts: dict[tuple[str, range], tuple[float, float]] = {}

    def rate(self, kind: str, depth: int) -> float:
        hits, tries = self._tally(kind, _band(depth))
        return min(hits / tries, self._shared.rate(kind, depth)) if self._shared else hits / tries

    def record(self, guess: Guess, *, hit: bool) -> None:
        band = _band(guess.depth)
        hits, tries = self._tally(guess.kind, band)
        decay = 1 - 1 / (self._history * len(band))
        self._counts[guess.kind, band] = (hits * decay + hit, tries * decay + 1)
        if self._shared:
            self._shared.record(guess, hit=hit)

    def _tally(self, kind: str, band: range) -> tuple[float, float]:
        if counts := self._counts.get((kind, band)):
            return counts
        tries = _PRIOR_TRIES * len(band)
        if self._shared:
            return self._shared.rate(kind, band.start) * tries, tries
        # Framing is nearly always right. Other guesses earn trust with each token that matches.
        # A match in prose is more often a coincidence, so it earns that more slowly.
        earned = 1 - 1 / (1.15 + band.start / 4 if kind == _IN_PROSE else 1.4 + band.start / 2)
        return (max(earned, 0.85) if kind == GRAMMAR else earned) * tries, tries


class Drafter:
    """Guesses how one request's text goes on.

    It keeps the text so far, as bytes and as tokens, and at most one guess from each source. Both
    guesses start where the text ends: `accept` shortens one that matches the new token, and drops one
    that does not.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        rates: AcceptanceRates,
        prompt: Sequence[int],
        guide: Guide | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._rates = AcceptanceRates(rates)
        self._guide = guide
        self._tokens = list(without_embeddings(prompt))
        pieces = list(map(vocabulary.pieces.__getitem__, self._tokens))
        self._text = bytearray().join(pieces)
        self._starts = list(accumulate(map(len, pieces), initial=0))
        """Where each token starts in the text, and then where that ends."""
        self._lookup = Lookup(self._text)
        self._looked_up: Guess | None = None
        self._predicted: Guess | None = None
        self._chosen: Guess | None = None
        self._vain_lookups = self._skip = 0

    def accept(self, token: int, sampled: bool) -> None:
        self._text += self._vocabulary.pieces[token]
        self._tokens.append(token)
        self._starts.append(len(self._text))
        self._looked_up = self._advanced(self._looked_up, token, sampled=sampled)
        self._predicted = self._advanced(self._predicted, token, sampled=sampled)
        if not sampled or (self._looked_up and self._looked_up.depth > 3):
            self._vain_lookups = self._skip = 0  # a value is about to begin, or a copy has

    def guess(self, limit: int, *, stop_early: bool) -> list[float]:
        """Choose a guess. At index n, the expected number of accepted tokens in a draft of n."""
        guess = self._chosen = self._best_guess()
        gains, chance = [0.0], 1.0
        if guess is None:
            return gains
        rate = self._rates.rate(guess.kind, guess.depth)
        for depth in range(guess.depth, guess.depth + min(limit, len(guess.text))):
            if depth.bit_count() == 1:  # a band begins
                rate = self._rates.rate(guess.kind, depth)
            chance *= rate
            gains.append(gains[-1] + chance)
            if stop_early and chance < _MIN_CHANCE:
                break
        return gains

    def tokens(self, limit: int) -> list[int]:
        """The first tokens of the chosen guess. Tokenizing is spared until a draft seems to pay."""
        if (guess := self._chosen) is None:
            return []
        if len(guess.tokens) < limit:
            text = guess.text[: 2 * _TOKEN_BYTES * (limit + 4)].decode(errors="ignore")
            guess.tokens = self._vocabulary.tokenize(text, True)[:limit]
        return list(guess.tokens[:limit])

    def framing(self, limit: int) -> list[int]:
        """The framing that the guide is sure of. Unlike a guess, it depends on the text alone."""
        kind, text = (self._guide and self._guide.expected()) or ("", b"")
        if kind != GRAMMAR or not text:
            return []
        return self._vocabulary.tokenize(text.decode(), True)[: min(limit, _MAX_FRAMING)]

    def _advanced(self, guess: Guess | None, token: int, *, sampled: bool) -> Guess | None:
        """What is left of a guess after `token`.

        The right text in other tokens than the draft's, such as `a` `a` for `aa`, ends a draft all
        the same. So it counts as a miss, and the guess goes on with half of its trust.
        """
        if guess is None:
            return None
        piece = self._vocabulary.pieces[token]
        fits = bool(piece) and guess.text.startswith(piece)
        hit = fits and (not guess.tokens or guess.tokens[0] == token)
        if sampled:  # a forced token says nothing about what the model would choose
            self._rates.record(guess, hit=hit)
        if not (fits and (rest := guess.text[len(piece) :])):
            return None
        if hit:
            return Guess(guess.kind, rest, guess.depth + 1, guess.tokens[1:])
        return Guess(guess.kind, rest, min(guess.depth, _DEEPEST) // 2)

    def _best_guess(self) -> Guess | None:
        expected = self._guide.expected() if self._guide else None
        if expected:
            kind, text = expected
            # A guess that still matches keeps its depth, unless the grammar now knows better.
            if text and (not self._predicted or kind == GRAMMAR):
                self._predicted = Guess(kind, text)
        if self._looked_up is None and (expected or self._is_lookup_due()):
            self._looked_up = self._look_up(in_call=expected is not None)
        guesses = [guess for guess in (self._predicted, self._looked_up) if guess]
        return max(guesses, key=lambda g: self._rates.rate(g.kind, g.depth), default=None)

    def _is_lookup_due(self) -> bool:
        """In new prose, a lookup for every token would be a fifth of Python's time for it."""
        if self._skip:
            self._skip -= 1
            return False
        self._vain_lookups += 1
        self._skip = min(self._vain_lookups // _LOOKUPS_PER_SKIP, _MAX_SKIP)
        return True

    def _look_up(self, *, in_call: bool) -> Guess | None:
        if not (match := self._lookup.find(in_call=in_call)):
            return None
        kind = _IN_CALL if in_call else _IN_PROSE
        tokens, first = [], bisect_left(self._starts, match.start or 0)
        if self._starts[first] == match.start:
            # A model repeats the very tokens, which need not be those that the tokenizer would choose.
            tokens = self._tokens[first : first + _COPIED_TOKENS]
            tokens *= _COPIED_TOKENS // len(tokens)
        return Guess(kind, match.following, match.length // _TOKEN_BYTES, tokens)


class TextProposer:
    """The `Proposer` that gives each request a `Drafter`."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._rates = AcceptanceRates()
        self._drafters: WeakKeyDictionary[Generation, Drafter] = WeakKeyDictionary()

    def start(self, generation: Generation) -> None:
        job = generation.job
        drafter = Drafter(self._vocabulary, self._rates, job.tokens, job.guide)
        self._drafters[generation], generation.on_token = drafter, drafter.accept

    def propose(
        self,
        generations: Sequence[Generation],
        pricing: Pricing,
        limit: int,
        rival: Proposal | None,
    ) -> Proposal | None:
        gains, drafts = [], []
        if len(generations) > 1 and any(each.sampler.reproducible for each in generations):
            return None
        try:
            for generation in generations:
                drafter = self._drafters[generation]
                if generation.sampler.reproducible:
                    framing = drafter.framing(limit)
                    return Proposal([framing], 0.0, math.inf) if framing else None
                gains.append(drafter.guess(limit, stop_early=pricing.costs is not None))
            if not pricing.best(_sum_gains(gains))[0]:
                return None
            for generation, own in zip(generations, gains, strict=True):
                tokens = self._drafters[generation].tokens(len(own) - 1)
                drafts.append(generation.cut_at_checkpoint_token(tokens))
                del own[len(drafts[-1]) + 1 :]
        except Exception as error:
            raise ProposalError(generation, error) from error
        length, speed = pricing.best(total := _sum_gains(gains))
        if not length or (rival and rival.speed >= speed):
            return None
        return Proposal([draft[:length] for draft in drafts], total[length], speed)

    def record(self, generation: Generation, feed: Feed, accepted: int, seconds: float) -> None:
        """A drafter has already scored its guesses, token by token."""


def _sum_gains(gains: list[list[float]]) -> list[float]:
    """The gains of drafts that all have one length. Padding gains nothing."""
    if len(gains) == 1:
        return gains[0]
    lengths = range(max(map(len, gains)))
    return [sum(each[min(length, len(each) - 1)] for each in gains) for length in lengths]
