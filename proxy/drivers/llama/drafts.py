"""Guessing the next tokens, so that one pass can confirm several.

Each position is still sampled from the model's own distribution; a draft only decides which
positions get logits. Guesses are scored against what is generated even when they are not fed, so
acceptance rates are learned for free.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Guide
from proxy.drivers.llama.costs import Costs

MAX_DRAFT = 15

_SUFFIXES = (3, 6, 12, 32)
_CONTINUATION = 96
_DEPTHS = 4
_MARGIN = 1.06
_MEMORY = 200


@dataclass
class Guess:
    kind: str
    text: bytes
    depth: int = 0
    """How many tokens of it have come true."""


class AcceptanceRates:
    """How often each kind of guess comes true, over all requests."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, int], tuple[float, float]] = {}

    def chance(self, kind: str, depth: int) -> float:
        hits, tries = self._tally(kind, depth)
        return hits / tries

    def record(self, guess: Guess, *, hit: bool) -> None:
        hits, tries = self._tally(guess.kind, guess.depth)
        keep = 1 - 1 / _MEMORY
        self._counts[guess.kind, min(guess.depth, _DEPTHS)] = (hits * keep + hit, tries * keep + 1)

    def _tally(self, kind: str, depth: int) -> tuple[float, float]:
        prior = 0.85 if kind == "grammar" else 0.3 + 0.1 * min(depth, _DEPTHS)
        return self._counts.get((kind, min(depth, _DEPTHS)), (prior * 4, 4))


class Drafter:
    """The guesses of one generation: from the grammar, or copied from the context."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        odds: AcceptanceRates,
        prompt: Sequence[int],
        guide: Guide | None,
    ) -> None:
        self._vocabulary = vocabulary
        self._odds = odds
        self._guide = guide
        self._text = bytearray().join(vocabulary.pieces[token] for token in prompt)
        self._prompt_size = len(self._text)
        self._copied: Guess | None = None
        self._usual: Guess | None = None

    def accept(self, token: int, *, sampled: bool) -> None:
        piece = self._vocabulary.pieces[token]
        self._text += piece
        self._copied = self._advanced(self._copied, piece, sampled=sampled)
        self._usual = self._advanced(self._usual, piece, sampled=sampled)

    def draft(
        self, costs: Costs | None, batch: int, gained: float, longest: int
    ) -> tuple[list[int], float]:
        """The draft that makes the batch fastest, and the tokens that it is expected to add.

        The batch has `batch` tokens so far and is expected to give `gained`. Without `costs`, the
        draft is as long as it can be, up to `longest`.
        """
        guess = self._best_guess()
        if guess is None:
            return [], 0.0
        gains, chance = [0.0], 1.0
        for ahead in range(min(MAX_DRAFT, longest)):
            chance *= self._odds.chance(guess.kind, guess.depth + ahead)
            gains.append(gains[-1] + chance)
            if costs and chance < 0.1:
                break

        def best_length(most: int) -> int:
            if costs is None:
                return most
            rates = [(gained + gains[n]) / costs.ratio(batch + n) for n in range(most + 1)]
            rates[0] *= _MARGIN
            return rates.index(max(rates))

        if not best_length(len(gains) - 1):
            return [], 0.0
        tokens = self._vocabulary.tokenize(guess.text.decode(errors="ignore"), True)[
            : len(gains) - 1
        ]
        if self._guide:
            tokens = tokens[: self._guide.allowed(tokens)]
        length = best_length(len(tokens))
        return tokens[:length], gains[length]

    def _advanced(self, guess: Guess | None, piece: bytes, *, sampled: bool) -> Guess | None:
        if guess is None:
            return None
        hit = bool(piece) and guess.text.startswith(piece)
        if sampled:
            self._odds.record(guess, hit=hit)
        rest = guess.text[len(piece) :]
        return Guess(guess.kind, rest, guess.depth + 1) if hit and rest else None

    def _best_guess(self) -> Guess | None:
        expected = self._guide.expected() if self._guide else None
        if expected and expected[1] and (not self._usual or expected[0] == "grammar"):
            self._usual = Guess(*expected)
        if self._copied is None:
            self._copied = self._copy(in_call=expected is not None)
        guesses = [guess for guess in (self._usual, self._copied) if guess]
        return max(guesses, key=lambda g: self._odds.chance(g.kind, g.depth), default=None)

    @cached_property
    def _escaped(self) -> bytearray:
        """The prompt as it would stand inside a JSON string."""
        text = self._text[: self._prompt_size].decode(errors="ignore")
        return bytearray(json.dumps(text, ensure_ascii=False).encode())

    def _copy(self, *, in_call: bool) -> Guess | None:
        """What followed the longest earlier occurrence of the text's end."""
        best, matched = None, 0
        for corpus in (self._escaped, self._text) if in_call else (self._text,):
            end = len(corpus) - 1
            for size in _SUFFIXES:
                at = corpus.rfind(self._text[-size:], 0, end)
                if at < 0:
                    break
                end = at + size
                if size > matched:
                    following = bytes(corpus[end : end + _CONTINUATION])
                    best, matched = Guess(f"copy {size} {in_call}", following), size
        return best
