"""From a GGUF file to a running embedder, which tokenizes texts as the model saw them in training."""

import unicodedata
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import regex

from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.drivers.embedding import Embedder, EmbeddingInfo, Tokens
from proxy.drivers.llama import binding
from proxy.drivers.llama.binding.header import embeds
from proxy.drivers.llama.embedding.engine import EmbeddingEngine, PassLimits
from proxy.drivers.llama.fit.fitting import (
    describe_device,
    load_weights,
    load_what_fits,
    this_machine,
    thread_count,
)
from proxy.drivers.llama.fit.planner import Plan, Planner, embedding_pass_size
from proxy.drivers.llama.fit.shape import Machine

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


def is_embedding_model(path: Path) -> bool:
    """Judged by the header alone. An unreadable file gives False, so that its load reports the cause.

    A reranker, or an encoder without pooling, gives True, and planning it says why it is refused.
    """
    try:
        with binding.open_header(path) as header:
            return embeds(header.metadata)
    except ModelError:
        return False


def load_embedder(
    path: Path, name: str, settings: ModelSettings, machine: Machine | None = None
) -> Embedder:
    with binding.measure_model(path, name, embedding=True) as shape:
        planner = Planner(shape, machine or this_machine(settings), settings)
        return load_what_fits(planner, partial(_load, path))


def embedding_info(model: binding.Model, planner: Planner, plan: Plan) -> EmbeddingInfo:
    """What an embedder says of itself under `plan`. The model needs no weights for this."""
    assert planner.shape.embedding
    return EmbeddingInfo(
        planner.shape.name,
        plan.gpu_names[0] if plan.gpu_names else describe_device(planner, plan),
        planner.context_size(plan),
        model.file(),
        plan.allocation.memory,
        planner.shape.embedding.pooling,
        model.tokens,
        model.special_tokens(),
    )


def _load(path: Path, planner: Planner, plan: Plan) -> Embedder:
    """Nothing here runs the model, so the calling thread gets no team of OpenMP workers."""
    with ExitStack() as stack:
        model = stack.enter_context(load_weights(path, planner, plan))
        tokenizer, info = EmbeddingTokenizer(model), embedding_info(model, planner, plan)
        if info.context_size <= tokenizer.special_count:
            raise ModelError(
                f"a context of {info.context_size} tokens leaves {info.name} no room for a text; "
                "raise --ctx-size"
            )
        context = binding.EmbeddingContext(model, plan.layout, thread_count(planner.settings))
        stack.callback(context.close)
        limits = PassLimits(embedding_pass_size(plan.offload), plan.layout.sequences)
        return EmbeddingEngine(context, tokenizer.tokenize, info, limits, stack.pop_all().close)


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

    def tokenize(self, text: str) -> Tokens:
        if self._unknown is None:
            tokens = self._model.raw_tokens(text)
        else:
            tokens = self._word_pieces(text, self._unknown)
        return np.array([*self._opening, *tokens, *self._closing], np.int32)

    def _word_pieces(self, text: str, unknown: int) -> list[int]:
        """BERT's tokens, where llama.cpp's would differ from them.

        Its own way to strip accents keeps only the first letter of a Korean syllable, and drops the
        vowel signs of Indic scripts. It also takes a form feed for a space, and spells out a word
        of over 100 characters, which BERT takes as one unknown token.

        About 500 of Unicode's characters still get other tokens: `▁` inside a word, and rare marks that
        the two sides' tables class differently.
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
