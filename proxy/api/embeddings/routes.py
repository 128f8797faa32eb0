"""Embeddings: the route, and the body of its response."""

import base64

from starlette.responses import Response

from proxy.api.common.embedding import embedding_response
from proxy.api.common.routes import ModelRoute
from proxy.api.embeddings.request import EmbeddingsBody
from proxy.api.http.replies import Json
from proxy.drivers.embedding import Vectors
from proxy.runtime.embedding import EmbeddingModel


def embeddings(model: EmbeddingModel, body: EmbeddingsBody) -> Response:
    def written(vector: Vectors) -> Vectors | str:
        if body.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector

    def render(vectors: Vectors, tokens: int) -> Json:
        return {
            "object": "list",
            "data": [
                {"object": "embedding", "index": index, "embedding": written(vector)}
                for index, vector in enumerate(vectors)
            ],
            "model": model.card.name,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }

    body.check()
    return embedding_response(model, body.input, "input", dimensions=body.dimensions, render=render)


EMBEDDINGS_ROUTES = (ModelRoute("/v1/embeddings", EmbeddingsBody, embeddings, kind="embedding"),)
