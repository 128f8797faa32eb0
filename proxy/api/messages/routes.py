"""The Messages API: its routes and their handlers."""

from starlette.responses import Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.http.replies import json_response
from proxy.api.messages.reply import MessagesWriter, PingWriter
from proxy.api.messages.request import MessagesBody
from proxy.core.request import Request
from proxy.runtime.model import LoadedModel


def messages(responder: Responder, body: MessagesBody) -> Response:
    model = responder.model
    prepared = model.prepare(_translated(body, model))
    return responder.chat(MessagesWriter(model.info.name, prepared), prepared, body.stream)


def count_tokens(responder: Responder, body: MessagesBody) -> Response:
    model = responder.model
    _, size = model.preview(_translated(body, model, only_counting=True))
    return json_response({"input_tokens": size})


def _translated(body: MessagesBody, model: LoadedModel, *, only_counting: bool = False) -> Request:
    reader = model.image_reader(only_counting=only_counting)
    return body.translated(reader, thinks_by_default=bool(model.settings.thinking))


def _stream_writer(_: str, body: MessagesBody) -> PingWriter | None:
    return PingWriter() if body.stream else None


MESSAGES_ROUTES = (
    ModelRoute("/v1/messages", MessagesBody, messages, stream_writer=_stream_writer),
    ModelRoute("/v1/messages/count_tokens", MessagesBody, count_tokens),
)
