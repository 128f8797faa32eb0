"""`/api/embed` and the older `/api/embeddings`: their bodies and their handlers."""

from typing import Annotated, ClassVar

from pydantic import Field
from starlette.responses import Response

from proxy.api.common.embedding import embedding_response
from proxy.api.http.replies import Json, json_response
from proxy.api.ollama.durations import RequestTimer
from proxy.api.ollama.fields import OllamaBody
from proxy.api.ollama.reply import reports
from proxy.drivers.embedding import Vectors
from proxy.runtime.embedding import EmbeddingModel


class OllamaEmbedBody(OllamaBody):
    INPUT: ClassVar[str] = "input"

    input: str | Annotated[list[str], Field(fail_fast=True)] | None = None
    dimensions: int | None = None
    truncate: bool | None = None


class OllamaEmbeddingsBody(OllamaBody):
    INPUT: ClassVar[str] = "prompt"

    prompt: str | None = None


def embed(model: EmbeddingModel, body: OllamaEmbedBody) -> Response:
    """Ollama cuts a long text unless it is told not to. We cut one only when we are told to."""
    timer, name = RequestTimer(), model.card.name
    reported = reports(body.skips(model.card.context_size).repairs)
    if not body.input:
        return without_vectors("embeddings", name, "load", reported)

    def render(vectors: Vectors, tokens: int) -> Json:
        fields = {"model": name, "embeddings": vectors, "prompt_eval_count": tokens}
        return fields | timer.fields() | reported

    return embedding_response(
        model,
        body.input,
        "input",
        dimensions=body.dimensions or None,
        truncate=bool(body.truncate),
        render=render,
    )


def embeddings(model: EmbeddingModel, body: OllamaEmbeddingsBody) -> Response:
    name, reported = model.card.name, reports(body.skips(model.card.context_size).repairs)
    if not body.prompt:
        return without_vectors("embedding", name, "load", reported)

    def render(vectors: Vectors, _: int) -> Json:
        return {"model": name, "embedding": vectors[0]} | reported

    return embedding_response(model, body.prompt, "prompt", dimensions=None, render=render)


def without_vectors(field: str, model: str, reason: str, reported: Json | None = None) -> Response:
    """For a request that only loads or unloads. `field` is the one that would hold the vectors."""
    return json_response({"model": model, field: [], "done_reason": reason} | (reported or {}))
