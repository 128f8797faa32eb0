"""The response to a request for embeddings, in whichever protocol. A disconnect stops its work."""

import asyncio
import json
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from proxy.api.http.replies import Failure, Json, disconnected, json_response
from proxy.drivers.embedding import Tokens, Vectors
from proxy.runtime.embedding import EmbeddingModel, Inputs

Render = Callable[[Vectors, int], Json]
"""Makes a protocol's body from the vectors and the number of tokens read, on a worker thread.

It should put the array or its rows into the body as they are, without `tolist`; see `_listed`.
"""


def embedding_response(
    model: EmbeddingModel,
    inputs: Inputs,
    param: str,
    *,
    dimensions: int | None,
    truncate: bool = False,
    render: Render,
) -> Response:
    """Call this from a handler. It tokenizes there, and raises `RequestError` for a bad input.

    `param` is the field that held the inputs. The model runs once the response is called.
    """
    model.check_dimensions(dimensions)
    texts = model.prepare(inputs, param, truncate=truncate)
    return _EmbeddingReply(model, texts, dimensions, render)


class _EmbeddingReply(Response):
    """Owns one request's texts. It waits on the event loop for their vectors, or for a disconnect."""

    def __init__(
        self, model: EmbeddingModel, texts: list[Tokens], dimensions: int | None, render: Render
    ) -> None:
        super().__init__()
        self._model = model
        self._texts = texts
        self._dimensions = dimensions
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = asyncio.create_task(self._answer(scope))
        disconnect = asyncio.create_task(disconnected(receive))
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
        finally:
            answer.cancel()
            disconnect.cancel()
            await asyncio.gather(answer, disconnect, return_exceptions=True)
        if not answer.cancelled():
            await answer.result()(scope, receive, send)

    async def _answer(self, scope: Scope) -> Response:
        try:
            vectors = await self._model.embedder.embed(self._texts)
            return await asyncio.to_thread(self._encoded, vectors)
        except Exception as error:
            failure = Failure.of(error)
            failure.log(scope)
            return failure.response(scope)

    def _encoded(self, vectors: Vectors) -> Response:
        vectors = self._model.normalised(vectors, self._dimensions)
        body = self._render(vectors, sum(map(len, self._texts)))
        return json_response(json.dumps(body, separators=(",", ":"), default=_listed))


def _listed(array: Vectors) -> object:
    """The JSON encoder is in C, and would hold the GIL for the seconds that a large answer takes.

    It calls this for each row, and each call lets the event loop's thread run.
    """
    return list(array) if array.ndim > 1 else array.tolist()
