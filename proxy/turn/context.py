"""What a running turn has at hand."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from proxy.constraint.decoding.plan import CompiledConstraint, GrammarBackend
from proxy.core.request import Request
from proxy.core.settings import Settings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Driver, Piece
from proxy.formats import Format
from proxy.turn.events import Finished, Scored
from proxy.turn.prompt_encoder import EncodedPrompt, PromptEncoder

_log = logging.getLogger("proxy.turn")


@dataclass(frozen=True)
class Shared:
    """The same for every turn of one model."""

    driver: Driver
    vocabulary: Vocabulary
    format: Format
    settings: Settings
    grammar_backend: GrammarBackend[Any]
    prompt_encoder: PromptEncoder

    @cached_property
    def checkpoint_tokens(self) -> frozenset[int]:
        """The tokens before which a note or a tool's definition may be brought in."""
        closers = [closer.strip() for closer in self.format.reasoning.closers]
        controls = self.vocabulary.controls.items()
        return self.vocabulary.stops | {
            token for text, token in controls if any(c.startswith(text) for c in closers)
        }

    def scored(self, piece: Piece) -> list[Scored]:
        if piece.logprob is None or piece.token in self.vocabulary.stops:
            return []
        pieces = self.vocabulary.pieces
        alternatives = tuple((pieces[token], logprob) for token, logprob in piece.alternatives)
        return [Scored(pieces[piece.token], piece.logprob, alternatives)]


@dataclass(frozen=True)
class Prepared:
    """A request that has been accepted."""

    request: Request
    prompt: EncodedPrompt
    max_tokens: int
    constraint: CompiledConstraint | None = None
    prefill: tuple[Piece, ...] = ()

    @property
    def size(self) -> int:
        return len(self.prompt.tokens) + len(self.prefill)


def pieces_of(text: str, tokens: list[int]) -> list[Piece]:
    """Text that the model did not write, as if it had."""
    return [Piece(token, text if at == len(tokens) else "") for at, token in enumerate(tokens, 1)]


def logged(finished: Finished) -> Finished:
    usage = finished.usage
    _log.info(
        "%s: prompt %d tokens, %d cached, %d evaluated (new from token %d); %d generated",
        finished.reason,
        usage.prompt_tokens,
        usage.cached_tokens,
        usage.prompt_tokens - usage.cached_tokens,
        usage.diverged_at,
        usage.completion_tokens,
    )
    return finished
