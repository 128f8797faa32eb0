"""The Responses API: its routes and their handlers."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.common.skips import Skips
from proxy.api.common.toolset import Toolset
from proxy.api.http.middleware import PostRoute, QueryRoute, Route
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.http.replies import Json, json_response
from proxy.api.responses.input_items import Order, listed_items, page
from proxy.api.responses.reply import ResponsesWriter
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import ResponseStore, Stored
from proxy.core.errors import ContextOverflowError, RequestError

OnDelete = Callable[[str], Awaitable[None]]
"""It is given the id of a response of which no other copy may stay."""


def responses_routes(store: ResponseStore, on_delete: OnDelete) -> list[ModelRoute | Route]:
    def responses(responder: Responder, body: ResponsesBody) -> Response:
        model = responder.model
        earlier, added = body.items(store)

        def save(response: Json) -> None:
            store.save(Stored(response, [*earlier, *added]))

        try:
            request, toolset = body.translated(earlier, added, model.image_reader())
            prepared = model.prepare(request)
        except ContextOverflowError as error:
            if body.truncation == "auto":
                advice = "truncation is not supported, so shorten the input"
                raise RequestError(f"{error}; {advice}", error.param, error.code) from None
            raise
        writer = ResponsesWriter(model.info.name, body, toolset, save)
        uses_store = earlier or (isinstance(body.input, list) and added != body.input)
        whole = {"input": [*earlier, *added], "previous_response_id": None}
        return responder.chat(writer, prepared, body.stream, resolved=whole if uses_store else None)

    def input_tokens(responder: Responder, body: ResponsesBody) -> Response:
        model = responder.model
        request, _ = body.translated(*body.items(store), model.image_reader(only_counting=True))
        _, size = model.preview(request)
        return json_response({"object": "response.input_tokens", "input_tokens": size})

    def compact(_: LenientModel) -> Response:
        raise RequestError("/v1/responses/compact is not supported; compact in the client")

    def retrieve(response_id: str, stream: bool = False) -> Response:
        if stream:
            refuse("stream", "is only for background responses, which are not supported")
        return json_response(store.get(response_id).response)

    async def delete(response_id: str) -> Response:
        await on_delete(response_id)
        store.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    def input_items(
        response_id: str,
        order: Order = "desc",
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> Response:
        items = listed_items(store.get(response_id).input, response_id.removeprefix("resp_"))
        return json_response(page(items, order, after, limit))

    return [
        ModelRoute("/v1/responses", ResponsesBody, responses, stream_writer=_stream_writer),
        ModelRoute("/v1/responses/input_tokens", ResponsesBody, input_tokens),
        PostRoute("/v1/responses/compact", LenientModel, compact),
        QueryRoute("GET", "/v1/responses/{response_id}", retrieve),
        QueryRoute("DELETE", "/v1/responses/{response_id}", delete),
        QueryRoute("GET", "/v1/responses/{response_id}/input_items", input_items),
    ]


def _stream_writer(name: str, body: ResponsesBody) -> ResponsesWriter | None:
    return ResponsesWriter(name, body, Toolset(Skips()), lambda _: None) if body.stream else None
