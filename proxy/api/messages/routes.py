"""The Messages API: its routes and their handlers."""

from starlette.responses import Response

from proxy.api.common.responder import PostRoute, Responder
from proxy.api.messages.reply import MessagesWriter
from proxy.api.messages.request import MessagesBody
from proxy.core.request import Request
from proxy.runtime.catalog import ModelCard


def messages(responder: Responder, body: MessagesBody) -> Response:
    model = responder.choose()
    request = _translated(body, model.card)
    writer = MessagesWriter(model.card.name, request)
    return responder.generate(model, request, writer, stream=body.stream)


def count_tokens(responder: Responder, body: MessagesBody) -> Response:
    model = responder.choose()
    request = _translated(body, model.card)
    return responder.preview(
        model, request, lambda _, size: {"input_tokens": size, "context_management": None}
    )


def _translated(body: MessagesBody, card: ModelCard) -> Request:
    return body.translated(
        takes_images=card.may_take_images, thinks_by_default=bool(card.thinks_by_default)
    )


MESSAGES_ROUTES = (
    PostRoute("/v1/messages", MessagesBody, messages),
    PostRoute("/v1/messages/count_tokens", MessagesBody, count_tokens),
)
