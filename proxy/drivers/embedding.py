"""The interface to an embedding model, which turns each text into one vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from proxy.drivers import MemoryUse, ModelFile

Tokens = NDArray[np.int32]
"""The tokens of one text."""
Vectors = NDArray[np.float32]
"""One row for each text."""


@dataclass(frozen=True)
class EmbeddingInfo:
    """What is known of an embedding model before its weights are loaded."""

    name: str
    device: str
    context_size: int
    """The most tokens that one text may have, with the special tokens around it."""
    file: ModelFile
    memory: MemoryUse
    pooling: str
    vocabulary_size: int
    special_tokens: tuple[Sequence[int], Sequence[int]] = ((), ())
    """The tokens that go before each text, and those that go after it."""


class Embedder(Protocol):
    @property
    def info(self) -> EmbeddingInfo: ...

    def tokenize(self, text: str) -> Tokens:
        """The text between the model's own special tokens. Any thread may call this, and it blocks."""

    async def embed(self, texts: Sequence[Tokens]) -> Vectors:
        """The pooled vectors, not yet normalised. Cancelling the call stops the work."""

    def close(self) -> None: ...
