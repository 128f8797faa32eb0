"""Completions: its route and its handler."""

from starlette.responses import Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.completions.reply import CompletionsWriter
from proxy.api.completions.request import CompletionBody


def completions(responder: Responder, body: CompletionBody) -> Response:
    model = responder.model
    request, prompts = body.translated()
    prepared = [model.prepare_raw(prompt, request) for prompt in prompts]
    choices = [model.complete(each, index) for each in prepared for index in range(body.n or 1)]
    return responder.reply(CompletionsWriter(model.info.name, body, prompts), choices, body.stream)


def _stream_writer(name: str, body: CompletionBody) -> CompletionsWriter | None:
    return CompletionsWriter(name, body, []) if body.stream else None


COMPLETIONS_ROUTES = (
    ModelRoute("/v1/completions", CompletionBody, completions, stream_writer=_stream_writer),
)
