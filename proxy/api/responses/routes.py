"""The Responses API: its route and its handler."""

from starlette.responses import Response

from proxy.api.common.fields import Objects
from proxy.api.common.responder import Responder
from proxy.api.http.app import PostRoute
from proxy.api.responses.reply import ResponsesWriter
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.store import ResponseStore


def responses_routes(responder: Responder) -> list[PostRoute]:
    model, store = responder.model, ResponseStore()

    def responses(body: ResponsesBody) -> Response:
        earlier, added = body.items(store)
        request, toolset = body.translated(earlier, added)

        def save(id: str, output: Objects) -> None:
            store.save(id, [*earlier, *added, *output])

        prepared = model.prepare(request)
        writer = ResponsesWriter(model.info.name, body, toolset, save)
        uses_store = earlier or (isinstance(body.input, list) and added != body.input)
        whole = {"input": [*earlier, *added], "previous_response_id": None}
        return responder.chat(writer, prepared, body.stream, resolved=whole if uses_store else None)

    return [PostRoute("/v1/responses", ResponsesBody, responses)]
