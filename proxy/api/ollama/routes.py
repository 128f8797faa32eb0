"""Ollama's API: its routes and their handlers."""

import json
import logging
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from importlib.metadata import version

from starlette.responses import Response

from proxy.api.common.responder import PostRoute, QueryRoute, Responder, Route
from proxy.api.http.bodies import LenientModel
from proxy.api.http.failures import Failure, Json, json_response
from proxy.api.http.replies import EXTENSION, Deferred
from proxy.api.ollama import cards
from proxy.api.ollama.fields import OllamaBody
from proxy.api.ollama.history import KeptImages
from proxy.api.ollama.reply import OllamaWriter, Shape, durations, reports
from proxy.api.ollama.request import (
    OllamaChatBody,
    OllamaEmbedBody,
    OllamaEmbeddingsBody,
    OllamaGenerateBody,
)
from proxy.core.errors import RequestError
from proxy.core.events import Repair
from proxy.core.request import Request
from proxy.runtime.catalog import Catalog, Kind, ModelCard, UnknownModelError
from proxy.runtime.interface import Embedded, EmbeddingTask

_log = logging.getLogger("proxy")
OLLAMA_VERSION = "0.14.0"
"""Clients compare it with Ollama's releases to turn features on, so it cannot be our own version.

It must be three plain numbers, since some clients parse each part.
"""
_SERVE = "and name it when you start the server: `toolcall-proxy serve MODEL ...`"
_OWN_FILE = f"make a GGUF file of the model, {_SERVE}; --config gives a model its own settings"
_ALIAS = "an alias in the file that `serve --config` reads"
_MANAGING = {
    ("POST", "/api/push"): "publish the model with Ollama's or the hub's own tools",
    ("POST", "/api/create"): _OWN_FILE,
    ("POST", "/api/blobs/{digest}"): _OWN_FILE,
    ("HEAD", "/api/blobs/{digest}"): _OWN_FILE,
    ("POST", "/api/copy"): f"give the model {_ALIAS}",
    ("DELETE", "/api/delete"): "run `toolcall-proxy models rm MODEL` on the server's machine",
}
"""The routes that manage models, each with what to do instead."""
_Answer = Callable[[str, str, Iterable[Repair]], Response]
"""Makes the response to a request without input, from the model's name, the reason and the reports."""


class OllamaShowBody(LenientModel):
    model: str | None = None
    name: str | None = None  # the older name of `model`


class OllamaPullBody(OllamaShowBody):
    stream: bool | None = None


def ollama_routes(catalog: Catalog) -> list[Route]:
    kept = KeptImages()

    def tags() -> Response:
        listed = [cards.listed(catalog.cards[meant], name) for name, meant in catalog.names.items()]
        return json_response({"models": listed})

    def ps() -> Response:
        loaded = catalog.loaded.copy().items()
        return json_response({"models": [cards.running(catalog.cards[n], at) for n, at in loaded]})

    def show(responder: Responder, body: OllamaShowBody) -> Response:
        return json_response(cards.shown(catalog.choose(body.model or body.name, exact=True)))

    def pull(responder: Responder, body: OllamaPullBody) -> Response:
        """Nothing is fetched. As in Ollama, a stream has its error in a line, which Codex shows."""
        line: Json = {"status": "success"}
        try:
            catalog.choose(body.model or body.name, exact=True)
        except UnknownModelError as error:
            advice = f"fetch it with `toolcall-proxy pull MODEL`, {_SERVE}, or make it {_ALIAS}"
            line = {"error": f"{error}; {advice}"}
            responder.report(Failure(error.status, line["error"], error.param, error.code))
        if body.stream is False:
            return json_response(line, UnknownModelError.status if "error" in line else 200)
        return Response(json.dumps(line) + "\n", media_type=OllamaWriter.media_type)

    def generate(responder: Responder, body: OllamaGenerateBody) -> Response:
        if body.only_loads:
            return _load_or_unload(responder, body, "chat", _without_answer("response"))
        model = responder.choose("chat", body.keep_alive_seconds)
        card = model.card
        request = body.translated(card.context_size, takes_images=card.may_take_images, kept=kept)
        request = _thinking_by_default(request, card)
        kept.keep(request.messages)
        writer = OllamaWriter(card.name, "response", request.messages)
        raw: list[str | list[int]] = [body.prompt or ""] if body.is_raw else []
        return responder.generate(model, request, writer, stream=body.streams, raw_prompts=raw)

    return [
        PostRoute("/api/chat", OllamaChatBody, chat),
        PostRoute("/api/generate", OllamaGenerateBody, generate),
        PostRoute("/api/embed", OllamaEmbedBody, embed),
        PostRoute("/api/embeddings", OllamaEmbeddingsBody, embeddings),
        PostRoute("/api/show", OllamaShowBody, show),
        PostRoute("/api/pull", OllamaPullBody, pull),
        QueryRoute("GET", "/api/ps", ps),
        *(QueryRoute(method, "/api/tags", tags) for method in ("GET", "HEAD")),
        *(QueryRoute(method, "/api/version", ollama_version) for method in ("GET", "HEAD")),
        *(QueryRoute(*route, _refusing(advice)) for route, advice in _MANAGING.items()),
    ]


def chat(responder: Responder, body: OllamaChatBody) -> Response:
    if body.only_loads:
        return _load_or_unload(responder, body, "chat", _without_answer("message"))
    model = responder.choose("chat", body.keep_alive_seconds)
    request = body.translated(model.card.context_size, takes_images=model.card.may_take_images)
    request = _thinking_by_default(request, model.card)
    writer = OllamaWriter(model.card.name, "message")
    return responder.generate(model, request, writer, stream=body.streams)


def _thinking_by_default(request: Request, card: ModelCard) -> Request:
    """In Ollama a model that can think does, even if its template would not by itself."""
    is_open = request.thinking is None and card.thinks_by_default is None
    return replace(request, thinking=True) if is_open and card.may_think else request


def embed(responder: Responder, body: OllamaEmbedBody) -> Response:
    if not body.input:
        return _load_or_unload(responder, body, "embedding", _without_vectors("embeddings"))
    began, model = time.perf_counter(), responder.choose("embedding", body.keep_alive_seconds)
    skipped = body.skips(model.card.context_size).repairs

    def render(embedded: Embedded) -> Json:
        reported = reports((*skipped, *embedded.notes))
        fields = {"model": model.card.name, "embeddings": embedded.vectors}
        counted = {"prompt_eval_count": embedded.tokens}
        return fields | counted | durations(began, embedded.load_seconds) | reported

    task = EmbeddingTask(body.input, "input", body.dimensions or None, body.truncate is not False)
    return responder.embed(model, task, render)


def embeddings(responder: Responder, body: OllamaEmbeddingsBody) -> Response:
    if not body.prompt:
        return _load_or_unload(responder, body, "embedding", _without_vectors("embedding"))
    model = responder.choose("embedding", body.keep_alive_seconds)
    reported = reports(body.skips(model.card.context_size).repairs)

    def render(embedded: Embedded) -> Json:
        return {"model": model.card.name, "embedding": embedded.vectors[0]} | reported

    return responder.embed(model, EmbeddingTask(body.prompt, "prompt"), render)


def ollama_version() -> Response:
    ours = {"version": version("toolcall-proxy")}
    return json_response({"version": OLLAMA_VERSION, EXTENSION: ours})


def _load_or_unload(
    responder: Responder, body: OllamaBody, kind: Kind, answer: _Answer
) -> Response:
    """A request without input loads its model, or unloads it if its `keep_alive` is 0."""
    models, seconds = responder.models, body.keep_alive_seconds

    async def unload() -> Response:
        # Any route can unload a model of either kind, so a typo may have meant either.
        catalog, exact = models.catalog, len(models.catalog.cards) > 1
        name = (catalog.named(body.model) or catalog.choose(body.model, kind, exact=exact)).name
        await models.unload(name)
        return answer(name, "unload", ())

    if seconds == 0 and models.can_unload:
        return Deferred(unload)
    model = responder.choose(kind, seconds)
    notes = body.reports_without_input(model.card.context_size)

    async def load() -> Response:
        for note in notes:  # `ollama stop` shows none of them
            _log.info("%s: %s", note.kind, note.detail.encode("unicode_escape").decode())
        await model.load()
        return answer(model.card.name, "load", notes)

    return Deferred(load)


def _without_answer(shape: Shape) -> _Answer:
    """It is one line, so it serves as a stream too."""
    return lambda name, reason, notes: json_response(
        OllamaWriter(name, shape).line({"done": True, "done_reason": reason} | reports(notes))
    )


def _without_vectors(field: str) -> _Answer:
    return lambda name, reason, notes: json_response(
        {"model": name, field: [], "done_reason": reason} | reports(notes)
    )


def _refusing(advice: str) -> Callable[[], Response]:
    def manage_models() -> Response:
        raise RequestError(f"a request cannot change this server's models; {advice}")

    return manage_models
