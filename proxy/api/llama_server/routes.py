"""llama-server's `/props`, `/tokenize` and `/detokenize`."""

from dataclasses import asdict, replace
from importlib.metadata import version
from typing import Annotated

from pydantic import Field, StrictInt
from starlette.responses import Response

from proxy.api.common.responder import Responder
from proxy.api.common.routes import ModelRoute
from proxy.api.http.middleware import QueryRoute, Route
from proxy.api.http.bodies import LenientModel, refuse
from proxy.api.http.replies import EXTENSION, Json, json_response
from proxy.core.vocabulary import Markup, Plain, Prompt
from proxy.runtime.card import ModelCard
from proxy.runtime.catalog import Catalog


class TokenizeBody(LenientModel):
    content: str
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None


class DetokenizeBody(LenientModel):
    tokens: Annotated[list[StrictInt], Field(fail_fast=True)]


def llama_server_routes(catalog: Catalog) -> list[Route]:
    def props(model: str | None = None) -> Response:
        return json_response(_properties(catalog.choose(model)))

    return [QueryRoute("GET", "/props", props)]


def tokenize(responder: Responder, body: TokenizeBody) -> Response:
    vocabulary = responder.model.info.vocabulary
    if body.with_pieces and vocabulary.detokenize:
        refuse("with_pieces", "is not supported in front of an upstream server")
    segment: Markup | Plain = Markup(body.content)
    if body.parse_special is False:
        vocabulary, segment = vocabulary.with_controls_in(body.content), Plain(body.content)
    if not body.add_special:
        vocabulary = replace(vocabulary, adds_bos=False)
    tokens = vocabulary.encode(Prompt((segment,)))
    if not body.with_pieces:
        return json_response({"tokens": tokens})
    pieces = [{"id": token, "piece": _shown(vocabulary.pieces[token])} for token in tokens]
    return json_response({"tokens": pieces})


def detokenize(responder: Responder, body: DetokenizeBody) -> Response:
    model = responder.model
    model.check_tokens(body.tokens, "tokens")
    return json_response({"content": model.vocabulary.decode(body.tokens)})


TOKENIZER_ROUTES = (
    ModelRoute("/tokenize", TokenizeBody, tokenize),
    ModelRoute("/detokenize", DetokenizeBody, detokenize),
)


def _properties(card: ModelCard) -> Json:
    """Clients show `model_path` as the model's name, so that is what it holds."""
    params = {name: value for name, value in asdict(card.sampling).items() if value is not None}
    return {
        "default_generation_settings": {
            "n_ctx": card.context_size,
            "params": params | {"n_predict": card.max_tokens or -1},
        },
        "total_slots": card.parallel,
        "model_alias": card.name,
        "model_path": card.name,
        "modalities": {"vision": card.takes_images, "video": False, "audio": False},
        "chat_template": card.template,
        # The server makes up for whatever of these the template lacks.
        "chat_template_caps": {
            f"supports_{feature}": True
            for feature in ("tools", "tool_calls", "parallel_tool_calls", "system_role")
        },
        "bos_token": card.bos,
        "eos_token": card.eos,
        "build_info": f"toolcall-proxy {version('toolcall-proxy')}",
        EXTENSION: {"sampling_sources": dict(card.sampling_sources)},
    }


def _shown(piece: bytes) -> str | list[int]:
    """A token that holds only part of a character is shown as its bytes."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return list(piece)
