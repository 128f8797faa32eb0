"""What a turn is given: its model and its prepared request."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from proxy.constraint.grammar.matcher import Tokens
from proxy.core.events import Repair
from proxy.core.request import Request, new_request_id
from proxy.core.settings import ModelSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Caching, Driver, Piece
from proxy.formats import Format
from proxy.prompt.encoder import EncodedPrompt, PromptEncoder


class TurnModel(Protocol):
    """What a turn needs of its model. `runtime.model.LoadedModel` is the object that holds it."""

    driver: Driver
    cache: Caching | None
    """The driver again, if its prompt cache is in this process."""
    vocabulary: Vocabulary
    format: Format
    settings: ModelSettings
    prompt_encoder: PromptEncoder
    checkpoint_tokens: frozenset[int]

    @property
    def grammar_tokens(self) -> Tokens: ...


@dataclass(frozen=True)
class Prepared:
    """A request that has passed every check, with its prompt tokenized."""

    request: Request
    prompt: EncodedPrompt
    max_tokens: int
    unchecked: tuple[Repair, ...] = ()
    """The rules of its schemas that cannot be checked, to be reported with the answer."""
    prefill: tuple[Piece, ...] = ()
    """The start of the answer, where the request supplies one."""
    id: str = field(default_factory=new_request_id)
    """The request's id, which goes into the ids of the answer's calls."""

    @property
    def size(self) -> int:
        return len(self.prompt.tokens) + len(self.prefill)


def pieces_of(text: str, tokens: Sequence[int]) -> list[Piece]:
    """Pieces for text that the server puts in the model's mouth. The last one carries all the text."""
    return [Piece(token, text if at == len(tokens) else "") for at, token in enumerate(tokens, 1)]
