"""A text's tokens as an embedding model saw them in training."""

import numpy as np

from proxy.drivers.embedding import Tokens
from proxy.drivers.llama import binding


class EmbeddingTokenizer:
    """Puts the model's special tokens around each text. It never changes, so any thread may use it.

    Text that spells a control token becomes that token, as it does in sentence-transformers. There
    are no messages here whose boundaries it could forge.
    """

    def __init__(self, model: binding.Model) -> None:
        self._model = model
        self._opening, self._closing = model.special_tokens()
        self.special_count = len(self._opening) + len(self._closing)

    def tokenize(self, text: str, limit: int | None = None) -> Tokens:
        tokens = self._model.raw_tokens(text)
        if limit is not None:
            del tokens[limit - self.special_count :]
        return np.array([*self._opening, *tokens, *self._closing], np.int32)
