"""llama-server's `/props`, `/tokenize` and `/detokenize`."""

import asyncio
from dataclasses import asdict
from importlib.metadata import version
from typing import Annotated

from pydantic import Field, StrictInt
from starlette.responses import Response

from proxy.api.common.responder import PostRoute, QueryRoute, Responder, Route
from proxy.api.http.bodies import LenientModel
from proxy.api.http.failures import Json, json_response
from proxy.api.http.replies import EXTENSION, Deferred
from proxy.runtime.catalog import Catalog, ModelCard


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

    return [
        QueryRoute("GET", "/props", props),
        PostRoute("/tokenize", TokenizeBody, tokenize),
        PostRoute("/detokenize", DetokenizeBody, detokenize),
    ]


def tokenize(responder: Responder, body: TokenizeBody) -> Response:
    model = responder.choose()

    def listed(tokens: list[tuple[int, bytes]]) -> Response:
        if not body.with_pieces:
            return json_response({"tokens": [token for token, _ in tokens]})
        return json_response({"tokens": [{"id": id, "piece": _shown(text)} for id, text in tokens]})

    async def work() -> Response:
        tokens = await model.tokenize(
            body.content,
            add_bos=bool(body.add_special),
            parse_controls=body.parse_special is not False,
            with_pieces=bool(body.with_pieces),
        )
        return await asyncio.to_thread(listed, tokens)

    return Deferred(work)


def detokenize(responder: Responder, body: DetokenizeBody) -> Response:
    model = responder.choose()

    async def work() -> Response:
        return json_response({"content": await model.detokenize(body.tokens)})

    return Deferred(work)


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
