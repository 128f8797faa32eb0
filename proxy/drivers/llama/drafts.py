"""Speculative decoding without a draft model, so that one pass can yield several tokens.

Draft tokens come from two sources: the guide's prediction of a call's framing, and prompt lookup,
which copies what followed the same text earlier. Each position is still sampled from the model's
own distribution; a draft only decides which positions get logits. Guesses are scored against what
is generated even when they are not put in a batch, so acceptance rates are learned for free.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from proxy.core.images import without_embeddings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import GRAMMAR, Guide
from proxy.drivers.llama.corpus import Corpus

MAX_DRAFT = 15
"""The most draft tokens of one request in one pass."""

_MAX_FRAMING = 7
"""How many tokens `framing` drafts. It has no costs to go by, and so short a pass is cheap."""
_LOOKUP_SIZES = (3, 6, 12, 32)
"""Prompt lookup searches for the text's last bytes, at each of these lengths."""
_LOOKUP_BYTES = 96
"""How much of what follows a match is copied."""
_LOOKUPS_PER_SKIP, _MAX_SKIP = 8, 3
"""After each eight lookups in a row that led nowhere, one more token is skipped between lookups."""
_MAX_DEPTH = 4
"""Tokens this far into a guess, or further, share one acceptance rate."""
_HISTORY, _REQUEST_HISTORY = 200, 32
"""An acceptance rate is a moving average over about this many tokens: of all requests, and of one."""
_PRIOR_TRIES = 4
"""The initial acceptance rate weighs as much as this many observed tokens."""
_MIN_CHANCE = 0.1
"""A draft is not extended once its chance of being accepted whole falls below this."""


@dataclass
class Guess:
    """Text that may come next. Guesses of one `kind` share their acceptance rates."""

    kind: str
    text: bytes
    depth: int = 0
    """How many tokens of it have been generated already, and are no longer in `text`."""


class AcceptanceRates:
    """How often a guess's next token is the one that is sampled, by the guess's kind and depth.

    It owns a decaying count of hits and tries for each. The scheduler has one for all requests. Each
    request has one too, which starts from the `shared` one and passes its counts on to it. That
    keeps a text which is hard to guess from paying for long for the success of those before it. Only
    the engine thread uses them.
    """

    def __init__(self, shared: "AcceptanceRates | None" = None) -> None:
        self._shared = shared
        self._decay = 1 - 1 / (_REQUEST_HISTORY if shared else _HISTORY)
        self._counts: dict[tuple[str, int], tuple[float, float]] = {}

    def rate(self, kind: str, depth: int) -> float:
        hits, tries = self._tally(kind, depth)
        return min(hits / tries, self._shared.rate(kind, depth)) if self._shared else hits / tries

    def record(self, guess: Guess, *, hit: bool) -> None:
        hits, tries = self._tally(guess.kind, guess.depth)
        key = guess.kind, min(guess.depth, _MAX_DEPTH)
        self._counts[key] = (hits * self._decay + hit, tries * self._decay + 1)
        if self._shared:
            self._shared.record(guess, hit=hit)

    def _tally(self, kind: str, depth: int) -> tuple[float, float]:
        if counts := self._counts.get((kind, min(depth, _MAX_DEPTH))):
            return counts
        if self._shared:
            return self._shared.rate(kind, depth) * _PRIOR_TRIES, _PRIOR_TRIES
        # Framing is nearly always right. Other guesses earn trust with each token that matches.
        prior = 0.85 if kind == GRAMMAR else 0.3 + 0.1 * min(depth, _MAX_DEPTH)
        return prior * _PRIOR_TRIES, _PRIOR_TRIES


class Drafter:
    """Proposes the draft tokens of one generation, on the engine thread.

    It owns the text so far, as bytes, and at most one guess from each source. Both guesses start
    where the text ends: `accept` shortens one that matches the new token, and drops one that does
    not.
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
        text = without_embeddings(prompt)
        self._text = bytearray().join(vocabulary.pieces[token] for token in text)
        self._corpus = Corpus(self._text)
        self._prompt_size = len(self._text)
        self._looked_up: Guess | None = None
        self._predicted: Guess | None = None
        self._chosen: Guess | None = None
        self._vain_lookups = self._skip = 0

    def accept(self, token: int, *, sampled: bool) -> None:
        piece = self._vocabulary.pieces[token]
        self._text += piece
        self._looked_up = self._advanced(self._looked_up, piece, sampled=sampled)
        self._predicted = self._advanced(self._predicted, piece, sampled=sampled)
        if not sampled or (self._looked_up and self._looked_up.depth > 1):
            self._vain_lookups = self._skip = 0  # a value is about to begin, or a copy has

    def guess(self, limit: int, *, stop_early: bool) -> list[float]:
        """Choose a guess. At index n, the expected number of accepted tokens in a draft of n."""
        guess = self._chosen = self._best_guess()
        gains, chance = [0.0], 1.0
        if guess is None:
            return gains
        for ahead in range(limit):
            chance *= self._rates.rate(guess.kind, guess.depth + ahead)
            gains.append(gains[-1] + chance)
            if stop_early and chance < _MIN_CHANCE:
                break
        return gains

    def tokens(self, limit: int) -> list[int]:
        """The first tokens of the chosen guess. Tokenizing is spared until a draft seems to pay."""
        if self._chosen is None:
            return []
        return self._vocabulary.tokenize(self._chosen.text.decode(errors="ignore"), True)[:limit]

    def framing(self, limit: int) -> list[int]:
        """The framing that the guide is sure of. Unlike a guess, it depends on the text alone."""
        kind, text = (self._guide and self._guide.expected()) or ("", b"")
        if kind != GRAMMAR or not text:
            return []
        return self._vocabulary.tokenize(text.decode(), True)[: min(limit, _MAX_FRAMING)]

    def _advanced(self, guess: Guess | None, piece: bytes, *, sampled: bool) -> Guess | None:
        """What is left of a guess after the token `piece`."""
        if guess is None:
            return None
        hit = bool(piece) and guess.text.startswith(piece)
        if sampled:  # a forced token says nothing about what the model would choose
            self._rates.record(guess, hit=hit)
        rest = guess.text[len(piece) :]
        return Guess(guess.kind, rest, guess.depth + 1) if hit and rest else None

    def _best_guess(self) -> Guess | None:
        expected = self._guide.expected() if self._guide else None
        if expected:
            kind, text = expected
            # A guess that still matches keeps its depth, unless the grammar now knows better.
            if text and (not self._predicted or kind == GRAMMAR):
                self._predicted = Guess(kind, text)
        if self._looked_up is None and self._is_lookup_due():
            self._looked_up = self._look_up(in_call=expected is not None)
        guesses = [guess for guess in (self._predicted, self._looked_up) if guess]
        return max(guesses, key=lambda g: self._rates.rate(g.kind, g.depth), default=None)

    def _is_lookup_due(self) -> bool:
        """In new text, a lookup for every token would be a fifth of Python's time for it."""
        if self._skip:
            self._skip -= 1
            return False
        self._vain_lookups += 1
        self._skip = min(self._vain_lookups // _LOOKUPS_PER_SKIP, _MAX_SKIP)
        return True

    @cached_property
    def _escaped_prompt(self) -> Corpus:
        """The prompt as it would stand inside a JSON string."""
        text = self._text[: self._prompt_size].decode(errors="ignore")
        return Corpus(bytearray(json.dumps(text, ensure_ascii=False).encode()))

    def _look_up(self, *, in_call: bool) -> Guess | None:
        """Prompt lookup: what followed the latest earlier occurrence of the text's longest suffix.

        In a call the escaped prompt is searched too, since an argument often quotes from a file.
        """
        best, matched = None, 0
        for corpus in (self._escaped_prompt, self._corpus) if in_call else (self._corpus,):
            end = len(corpus.text) - 1  # so that the suffix does not match itself
            for size in _LOOKUP_SIZES:
                at = corpus.rfind(self._text[-size:], end)
                if at < 0:
                    break
                end = at + size  # a longer suffix cannot end later than this one does
                if size > matched:
                    following = bytes(corpus.text[end : end + _LOOKUP_BYTES])
                    best, matched = Guess(f"copy {size} {in_call}", following), size
        return best
