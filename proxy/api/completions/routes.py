"""Completions: its route and its handler."""

from starlette.responses import Response

from proxy.api.common.responder import PostRoute, Responder
from proxy.api.completions.reply import CompletionsWriter
from proxy.api.completions.request import CompletionBody


def completions(responder: Responder, body: CompletionBody) -> Response:
    model = responder.choose()
    request, prompts = body.translated()
    writer = CompletionsWriter(model.card.name, body, prompts)
    return responder.generate(
        model, request, writer, stream=body.stream, choices=body.n or 1, raw_prompts=prompts
    )


COMPLETIONS_ROUTES = (PostRoute("/v1/completions", CompletionBody, completions),)
