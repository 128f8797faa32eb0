"""`/v1/embeddings`: its body and its response."""

import base64
from typing import Annotated, Literal, TypeVar

from pydantic import Field, StrictInt
from starlette.responses import Response

from proxy.api.common.responder import PostRoute, Responder
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.http.failures import Json
from proxy.drivers.embedding import Vectors
from proxy.runtime.catalog import is_stock_embedder
from proxy.runtime.embedding import SEND_TEXT
from proxy.runtime.interface import Embedded, EmbeddingTask

_T = TypeVar("_T")
_FailFastList = Annotated[list[_T], Field(fail_fast=True)]
"""Pydantic tries each member of a union, and would otherwise make an error for every item."""


class EmbeddingsBody(LenientModel):
    model: str | None = None
    input: (
        str
        | _FailFastList[str]
        | _FailFastList[StrictInt]
        | _FailFastList[_FailFastList[StrictInt]]
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = None

    def check(self) -> None:
        """Refuse what would give other vectors than the client expects."""
        prefix = "put the model's prefix or instruction at the start of each text"
        self.refuse_fields(
            dict.fromkeys(("input_type", "prompt_name", "instruction", "task"), prefix)
            | dict.fromkeys(("truncate", "truncate_prompt_tokens"), "split long texts")
            | {"output_dimension": "use dimensions"}
        )
        if is_stock_embedder(self.model or "") and not all(isinstance(x, str) for x in self.input):
            whose = f"has token ids of OpenAI's {self.model}, which mean nothing to this model"
            refuse("input", f"{whose}; {SEND_TEXT}")


def embeddings(responder: Responder, body: EmbeddingsBody) -> Response:
    model = responder.choose("embedding")

    def written(vector: Vectors) -> Vectors | str:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector

    def render(embedded: Embedded) -> Json:
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": written(vector)}
                for index, vector in enumerate(embedded.vectors)
            ],
            "model": model.card.name,
            "usage": {"prompt_tokens": embedded.tokens, "total_tokens": embedded.tokens},
        }

    body.check()
    return responder.embed(model, EmbeddingTask(body.input, "input", body.dimensions), render)


EMBEDDINGS_ROUTES = (PostRoute("/v1/embeddings", EmbeddingsBody, embeddings),)
