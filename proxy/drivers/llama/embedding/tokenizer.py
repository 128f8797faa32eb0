"""A text's tokens as an embedding model saw them in training."""

import unicodedata

import numpy as np
import regex

from proxy.drivers.embedding import Tokens
from proxy.drivers.llama import binding

_INVISIBLE = regex.compile(r"(?V1)[[\p{Cc}\p{Cf}\p{Co}\ufffd]--[\t\n\r]]")
_ACCENTS = regex.compile(r"\p{Mn}")
_IDEOGRAPHS = (
    r"\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0002a6df\U0002a700-\U0002b81f"
    r"\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)
_LETTER = rf"[^\s\p{{P}}$+<=>^`|~{_IDEOGRAPHS}]"
"""To WordPiece, each punctuation mark, ASCII symbol and ideograph is a word by itself."""
_LONG_WORD = regex.compile(rf"(?<!{_LETTER}){_LETTER}{{101,}}")
_DECOMPOSED_AT_ONCE = 256
"""Python sorts a run of accents in quadratic time, and holds the GIL meanwhile."""


class EmbeddingTokenizer:
    """Puts the model's special tokens around each text. It never changes, so any thread may use it.

    Text that spells a control token becomes that token, as it does in sentence-transformers. There
    are no messages here whose boundaries it could forge.
    """

    def __init__(self, model: binding.Model) -> None:
        self._model = model
        self._opening, self._closing = model.special_tokens()
        self.special_count = len(self._opening) + len(self._closing)
        self._unknown = model.unknown_token() if model.has_word_pieces else None
        self._strips_accents = model.strips_accents()

    def tokenize(self, text: str, limit: int | None = None) -> Tokens:
        if self._unknown is None:
            tokens = self._model.raw_tokens(text)
        else:
            tokens = self._word_pieces(text, self._unknown)
        if limit is not None:
            del tokens[limit - self.special_count :]
        return np.array([*self._opening, *tokens, *self._closing], np.int32)

    def _word_pieces(self, text: str, unknown: int) -> list[int]:
        """BERT's tokens, where llama.cpp's would differ from them.

        Its own way to strip accents keeps only the first letter of a Korean syllable, and drops the
        vowel signs of Indic scripts. It also takes a form feed for a space, and spells out a word
        of over 100 characters, which BERT takes as one unknown token.
        """
        text = _INVISIBLE.sub("", text)
        if self._strips_accents:
            step = _DECOMPOSED_AT_ONCE
            slices = (text[start : start + step] for start in range(0, len(text), step))
            text = _ACCENTS.sub("", "".join(unicodedata.normalize("NFD", each) for each in slices))
        first, *others = _LONG_WORD.split(text)
        tokens = self._model.raw_tokens(first)
        for part in others:
            tokens += [unknown, *self._model.raw_tokens(part)]
        return tokens
