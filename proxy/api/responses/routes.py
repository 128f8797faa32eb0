"""The Responses API: its routes and their handlers."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from proxy.api.common.responder import PostRoute, QueryRoute, Responder, Route
from proxy.api.http.bodies import refuse, validated
from proxy.api.http.failures import Json, json_response
from proxy.api.responses.compaction import LEAD_IN, CompactBody, CompactionWriter, kept_items
from proxy.api.responses.reply import ResponsesWriter
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import Order, ResponseStore, Stored, listed_items, page


def responses_routes(on_delete: Callable[[str], None]) -> list[Route]:
    """`on_delete` is given the id of a response of which no other copy may stay."""
    store = ResponseStore()

    def responses(responder: Responder, body: ResponsesBody) -> Response:
        model = responder.choose()
        earlier, added = body.items(store)

        def save(response: Json) -> None:
            store.save(Stored(response, [*earlier, *added]))

        request, toolset = body.translated(earlier, added, takes_images=model.card.may_take_images)
        writer = ResponsesWriter(model.card, body, request, toolset, save)
        uses_store = earlier or (isinstance(body.input, list) and added != body.input)
        whole = {"input": [*earlier, *added], "previous_response_id": None} if uses_store else None
        return responder.generate(model, request, writer, stream=body.stream, resolved=whole)

    def input_tokens(responder: Responder, body: ResponsesBody) -> Response:
        model = responder.choose()
        request, _ = body.translated(*body.items(store), takes_images=model.card.may_take_images)
        return responder.preview(
            model,
            request,
            lambda _, size: {"object": "response.input_tokens", "input_tokens": size},
        )

    def compact(responder: Responder, body: CompactBody) -> Response:
        model = responder.choose()
        earlier, added = body.items(store)
        items, card = [*earlier, *added], model.card
        inherited = body.inherited(store.latest(body.previous_response_id, added))
        fields = inherited | body.asking_for_summary(items)
        asked = validated(body.model_dump(exclude_unset=True) | fields, ResponsesBody)
        request, _ = asked.translated(
            earlier, [*added, fields["input"][-1]], takes_images=card.may_take_images
        )
        request = replace(request, prefill=LEAD_IN, answer_schema=None, is_digression=True)
        writer = CompactionWriter(kept_items(items, card.context_size), card.context_size)
        return responder.generate(
            model, request, writer, stream=False, resolved=fields, path="/v1/responses"
        )

    def retrieve(response_id: str, stream: bool = False) -> Response:
        if stream:
            refuse("stream", "is only for background responses, which are not supported")
        return json_response(store.get(response_id).response)

    async def delete(response_id: str) -> Response:
        on_delete(response_id)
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
        PostRoute("/v1/responses", ResponsesBody, responses),
        PostRoute("/v1/responses/input_tokens", ResponsesBody, input_tokens),
        PostRoute("/v1/responses/compact", CompactBody, compact),
        QueryRoute("GET", "/v1/responses/{response_id}", retrieve),
        QueryRoute("DELETE", "/v1/responses/{response_id}", delete),
        QueryRoute("GET", "/v1/responses/{response_id}/input_items", input_items),
    ]
