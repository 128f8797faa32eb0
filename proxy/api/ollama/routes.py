"""Ollama's API: its routes and their handlers."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from starlette.responses import Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import KeepAlive, ModelRoute
from proxy.api.http.middleware import PostRoute, QueryRoute, Route
from proxy.api.http.bodies import LenientModel
from proxy.api.http.replies import EXTENSION, Json, json_response
from proxy.api.ollama import cards, embedding
from proxy.api.ollama.context import keep_images
from proxy.api.ollama.fields import OllamaBody
from proxy.api.ollama.keep_alive import keep_alive_seconds
from proxy.api.ollama.reply import LineWriter, OllamaWriter, Shape, without_answer
from proxy.api.ollama.request import AnswerBody, OllamaChatBody, OllamaGenerateBody
from proxy.core.errors import RequestError
from proxy.runtime.catalog import Catalog

OLLAMA_VERSION = "0.14.0"
"""Clients compare it with Ollama's releases to turn features on, so it cannot be our own version.

It must be three plain numbers, since some clients parse each part.
"""
_SERVE = "and name it when you start the server: `toolcall-proxy serve MODEL ...`"
_OWN_FILE = f"make a GGUF file of the model, {_SERVE}; --config gives a model its own settings"
_MANAGING = {
    ("POST", "/api/pull"): f"fetch the model with `toolcall-proxy pull MODEL`, {_SERVE}",
    ("POST", "/api/push"): "publish the model with Ollama's or the hub's own tools",
    ("POST", "/api/create"): _OWN_FILE,
    ("POST", "/api/blobs/{digest}"): _OWN_FILE,
    ("HEAD", "/api/blobs/{digest}"): _OWN_FILE,
    ("POST", "/api/copy"): "give the model an alias in the file that `serve --config` reads",
    ("DELETE", "/api/delete"): "run `toolcall-proxy models rm MODEL` on the server's machine",
}
"""The routes that manage models, each with what to do instead."""


class OllamaShowBody(LenientModel):
    model: str | None = None
    name: str | None = None  # the older name of `model`


def ollama_routes(catalog: Catalog) -> list[ModelRoute | Route]:
    def tags() -> Response:
        return json_response({"models": [cards.listed(card) for card in catalog.cards.values()]})

    def ps() -> Response:
        loaded = catalog.loaded.copy().items()
        return json_response({"models": [cards.running(catalog.cards[n], at) for n, at in loaded]})

    def show(body: OllamaShowBody) -> Response:
        return json_response(cards.shown(catalog.choose(body.model or body.name)))

    return [
        _answering("/api/chat", OllamaChatBody, chat, "message"),
        _answering("/api/generate", OllamaGenerateBody, generate, "response"),
        _embedding("/api/embed", embedding.OllamaEmbedBody, embedding.embed, "embeddings"),
        _embedding(
            "/api/embeddings", embedding.OllamaEmbeddingsBody, embedding.embeddings, "embedding"
        ),
        PostRoute("/api/show", OllamaShowBody, show),
        QueryRoute("GET", "/api/ps", ps),
        *(QueryRoute(method, "/api/tags", tags) for method in ("GET", "HEAD")),
        *(QueryRoute(method, "/api/version", ollama_version) for method in ("GET", "HEAD")),
        *(QueryRoute(*route, _refusing(advice)) for route, advice in _MANAGING.items()),
    ]


def chat(responder: Responder, body: OllamaChatBody) -> Response:
    model = responder.model
    request = body.translated(model.card.context_size, model.image_reader())
    if body.only_loads:
        return without_answer(model.card.name, "message", "load", request.notes)
    writer = OllamaWriter(model.card.name, "message")
    return responder.chat(writer, model.prepare(request), body.streams)


def generate(responder: Responder, body: OllamaGenerateBody) -> Response:
    model, reader = responder.model, responder.model.image_reader()
    request = body.translated(model.card.context_size, reader)
    if body.only_loads:
        return without_answer(model.card.name, "response", "load", request.notes)
    if reader:
        keep_images(request.messages, reader)
    writer = OllamaWriter(model.card.name, "response", request.messages)
    if body.raw:
        prepared = model.prepare_raw(body.prompt or "", request)
        return responder.reply(writer, [model.complete(prepared)], body.streams)
    return responder.chat(writer, model.prepare(request), body.streams)


def ollama_version() -> Response:
    ours = {"version": version("toolcall-proxy")}
    return json_response({"version": OLLAMA_VERSION, EXTENSION: ours})


def _answering(
    path: str, body: type[AnswerBody], handler: Callable[..., Response], shape: Shape
) -> ModelRoute:
    def stream_writer(name: str, sent: AnswerBody) -> LineWriter | None:
        return LineWriter(name, shape) if sent.streams and not sent.only_loads else None

    keep_alive = partial(_keep_alive, body, lambda name: without_answer(name, shape, "unload"))
    return ModelRoute(path, body, handler, stream_writer=stream_writer, keep_alive=keep_alive)


def _embedding(
    path: str, body: type[OllamaBody], handler: Callable[..., Response], field: str
) -> ModelRoute:
    unloaded = partial(embedding.without_vectors, field, reason="unload")
    keep_alive = partial(_keep_alive, body, unloaded)
    return ModelRoute(path, body, handler, "embedding", keep_alive=keep_alive)


def _keep_alive(
    body: type[OllamaBody], unloaded: Callable[[str], Response], data: Json
) -> KeepAlive | None:
    if (seconds := keep_alive_seconds(data.get("keep_alive"))) is None:
        return None
    only_unloads = seconds == 0 and data.get(body.INPUT) in (None, "", [])
    return KeepAlive(seconds, unloaded if only_unloads else None)


def _refusing(advice: str) -> Callable[[], Response]:
    def manage_models() -> Response:
        raise RequestError(f"a request cannot change this server's models; {advice}")

    return manage_models
