"""Chat Completions: its routes and their handlers."""

from starlette.responses import Response

from proxy.api.chat.reply import ChatWriter
from proxy.api.chat.request import ChatBody
from proxy.api.common.responder import PostRoute, Responder


def chat_completions(responder: Responder, body: ChatBody) -> Response:
    model, choices = responder.choose(), body.n or 1
    request, toolset = body.translated(takes_images=model.card.may_take_images)
    writer = ChatWriter(
        model.card.name,
        choices,
        toolset,
        include_usage=body.include_usage,
        logprobs=bool(body.logprobs),
        echoed=request.prefill if body.echo else "",
    )
    return responder.generate(model, request, writer, stream=body.stream, choices=choices)


def apply_template(responder: Responder, body: ChatBody) -> Response:
    model = responder.choose()
    request, _ = body.translated(takes_images=model.card.may_take_images)
    return responder.preview(model, request, lambda text, _: {"prompt": text})


CHAT_ROUTES = (
    PostRoute("/v1/chat/completions", ChatBody, chat_completions),
    PostRoute("/apply-template", ChatBody, apply_template),
)
