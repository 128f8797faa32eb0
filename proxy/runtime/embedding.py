"""A loaded embedding model: from a request's inputs to checked tokens, and from those to vectors."""

import asyncio
import logging
from collections.abc import Sequence

import numpy as np

from proxy.core.errors import ModelError, RequestError
from proxy.core.events import Repair, RepairKind
from proxy.drivers.embedding import Embedder, EmbeddingInfo, Tokens, Vectors
from proxy.runtime.catalog import ModelCard
from proxy.runtime.interface import Embedded, EmbeddingTask, Inputs

_log = logging.getLogger("proxy")
MAX_INPUTS = 2048
"""As in OpenAI's API. It bounds the size of an answer."""
SEND_TEXT = "send text (in LangChain, set check_embedding_ctx_length=False)"
_CHARACTERS_PER_TOKEN = 64
"""A text with more than this for each token of the context is too long to be worth tokenizing."""
_TOO_LONG = "context_length_exceeded"


def embedding_card(info: EmbeddingInfo) -> ModelCard:
    return ModelCard(
        info.name,
        "embedding",
        info.context_size,
        device=info.device,
        file=info.file,
        memory=info.memory,
    )


class EmbeddingModel:
    """Holds an embedder and its card, and lets through only the texts that the embedder can run.

    Whoever loaded the embedder closes it.
    """

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self.info = embedder.info
        self.card = embedding_card(embedder.info)

    async def embed(self, task: EmbeddingTask) -> Embedded:
        self._check_dimensions(task.dimensions)
        cuts: list[Repair] | None = [] if task.truncate else None
        texts = await asyncio.to_thread(self.prepare, task.inputs, task.param, cuts)
        if cuts:
            _log.info("%s: %d of %d texts were cut", cuts[0].kind, len(cuts), len(texts))
        vectors = await self.embedder.embed(texts)
        vectors = await asyncio.to_thread(self._normalised, vectors, task.dimensions)
        return Embedded(vectors, sum(map(len, texts)), tuple(cuts or ()))

    def prepare(self, inputs: Inputs, param: str, cuts: list[Repair] | None = None) -> list[Tokens]:
        """The tokens of each text. This blocks, so it is for a worker thread.

        `param` is the field that held the inputs. Given `cuts`, a string that is too long loses its
        end, keeps the closing special token, and is reported there. Token ids are never cut.
        """
        if isinstance(inputs, str):
            return [self._from_text(inputs, param, cuts)]
        if not (texts := [each for each in inputs if not isinstance(each, int)]):
            return [self._from_ids([each for each in inputs if isinstance(each, int)], param)]
        if len(texts) > MAX_INPUTS:
            message = f"{param} has {len(texts)} texts, and one request may have {MAX_INPUTS}"
            raise RequestError(f"{message}; send them in several requests", param)
        return [
            self._from_text(text, f"{param}[{index}]", cuts)
            if isinstance(text, str)
            else self._from_ids(text, f"{param}[{index}]")
            for index, text in enumerate(texts)
        ]

    def _check_dimensions(self, dimensions: int | None) -> None:
        width = self.info.file.width
        if dimensions is not None and not 1 <= dimensions <= width:
            message = (
                f"dimensions must be from 1 to {width}, the length of {self.info.name}'s vectors"
            )
            raise RequestError(message, "dimensions")

    def _normalised(self, vectors: Vectors, dimensions: int | None) -> Vectors:
        """The first `dimensions` numbers of each vector, scaled to unit length."""
        if not np.isfinite(vectors).all():
            raise ModelError(f"{self.info.name} gave numbers that are not finite; try another file")
        cut = vectors[:, :dimensions].astype(np.float64)
        lengths = np.linalg.norm(cut, axis=1, keepdims=True)
        return (cut / np.where(lengths, lengths, 1)).astype(np.float32)

    def _from_text(self, text: str, param: str, cuts: list[Repair] | None) -> Tokens:
        limit = self.info.context_size
        longest = limit * _CHARACTERS_PER_TOKEN
        if len(text) > longest and cuts is None:
            raise RequestError(
                f"{param} is too long: it has {len(text)} characters, and {self.info.name} takes "
                f"at most {limit} tokens in at most {longest} characters; split the text",
                param,
                _TOO_LONG,
            )
        tokens = self.embedder.tokenize(text[:longest])
        if cuts is not None and (len(tokens) > limit or len(text) > longest):
            end = len(tokens) - len(self.info.special_tokens[1])
            tokens = np.delete(tokens, slice(end - max(len(tokens) - limit, 0), end))
            detail = f"{param}: only its first {len(tokens)} tokens were embedded"
            cuts.append(Repair(RepairKind.TRUNCATED_INPUT, detail))
        self._check_length(len(tokens) if text else 0, param)
        return tokens

    def _from_ids(self, ids: Sequence[int], param: str) -> Tokens:
        self._check_length(len(ids), param)
        size = self.info.vocabulary_size
        for index, token in enumerate(ids):
            if not 0 <= token < size:
                raise RequestError(
                    f"{param}[{index}] is not a token of {self.info.name}, whose ids are 0 to "
                    f"{size - 1}; {SEND_TEXT}",
                    f"{param}[{index}]",
                )
        opening, closing = self.info.special_tokens
        if [*ids[: len(opening)], *ids[len(ids) - len(closing) :]] != [*opening, *closing]:
            form = ", ".join(map(str, [*opening, "...", *closing]))
            raise RequestError(
                f"{param} lacks the special tokens of {self.info.name}, as in [{form}], so its ids "
                f"may be another tokenizer's; {SEND_TEXT}",
                param,
            )
        return np.array(ids, np.int32)

    def _check_length(self, count: int, param: str) -> None:
        limit = self.info.context_size
        if not count:
            raise RequestError(f"{param} is empty, so there is nothing to embed", param)
        if count > limit:
            raise RequestError(
                f"{param} is too long: it has {count} tokens, and {self.info.name} takes at most "
                f"{limit}; split the text",
                param,
                _TOO_LONG,
            )
