"""Embeddings: the route, and the body of its response."""

import base64

from starlette.responses import Response

from proxy.api.common.responder import PostRoute, Responder
from proxy.api.embeddings.request import EmbeddingsBody
from proxy.api.http.failures import Json
from proxy.drivers.embedding import Vectors
from proxy.runtime.interface import Embedded, EmbeddingTask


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
