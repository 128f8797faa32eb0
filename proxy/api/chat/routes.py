"""Chat Completions: its routes and their handlers."""

from starlette.responses import Response

from proxy.api.chat.reply import ChatWriter
from proxy.api.chat.request import ChatBody
from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.common.skips import Skips
from proxy.api.common.toolset import Toolset
from proxy.api.http.replies import json_response


def chat_completions(responder: Responder, body: ChatBody) -> Response:
    model = responder.model
    request, toolset = body.translated(model.image_reader())
    prepared, count = model.prepare(request), body.n or 1
    writer = ChatWriter(
        model.info.name,
        count,
        toolset,
        include_usage=body.include_usage,
        logprobs=bool(body.logprobs),
        echoed=request.prefill if body.echo else "",
    )
    return responder.chat(writer, prepared, body.stream, count=count)


def apply_template(responder: Responder, body: ChatBody) -> Response:
    model = responder.model
    request, _ = body.translated(model.image_reader(only_counting=True))
    text, _ = model.preview(request)
    return json_response({"prompt": text})


def _stream_writer(name: str, body: ChatBody) -> ChatWriter | None:
    if not body.stream:
        return None
    return ChatWriter(name, body.n or 1, Toolset(Skips()), include_usage=False, logprobs=False)


CHAT_ROUTES = (
    ModelRoute("/v1/chat/completions", ChatBody, chat_completions, stream_writer=_stream_writer),
    ModelRoute("/apply-template", ChatBody, apply_template),
)
