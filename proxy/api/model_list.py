"""`GET /v1/models`, which belongs to no one protocol: the clients of all of them ask for it."""

from datetime import UTC, datetime

from fastapi import FastAPI

from proxy.api.http.failures import Json
from proxy.prompt.template.quirks import EFFORT_VARIABLE
from proxy.runtime.catalog import Catalog, ModelCard

_YES, _NO = {"supported": True}, {"supported": False}


def add_model_routes(app: FastAPI, catalog: Catalog) -> None:
    now = datetime.now(UTC).replace(microsecond=0)

    @app.get("/v1/models")
    async def models() -> Json:
        cards = [_listed(card, now) for card in catalog.cards.values()]
        page = {"first_id": cards[0]["id"], "last_id": cards[-1]["id"], "has_more": False}
        return {"object": "list", "data": cards} | page

    # A name has the card of the model which would answer to it.
    @app.get("/v1/models/{model:path}", name="model")
    async def model_by_name(model: str) -> Json:
        return _listed(catalog.choose(model), now)


def _listed(card: ModelCard, now: datetime) -> Json:
    """One object with OpenAI's fields and then Anthropic's."""
    return {
        "id": card.name,
        "object": "model",
        "created": int(now.timestamp()),
        "owned_by": "toolcall-proxy",
        # Clients look for the context size under OpenRouter's, vLLM's and llama-server's names.
        "context_length": card.context_size,
        "max_model_len": card.context_size,
        "meta": {"n_ctx": card.context_size, "size": card.file.size, "kind": card.kind},
        "architecture": {
            "input_modalities": ["text", "image"] if card.takes_images else ["text"],
            "output_modalities": ["text" if card.kind == "chat" else "embeddings"],
        },
        "type": "model",
        "display_name": card.name,
        "created_at": now.isoformat().replace("+00:00", "Z"),
        "lifecycle": "active",
        "max_input_tokens": card.context_size,
        "max_tokens": card.context_size,
        "allowed_fallback_models": None,
        "capabilities": _capabilities(card),
    }


def _capabilities(card: ModelCard) -> Json:
    """Every type of thinking is accepted, but only a template that can think makes use of it."""
    effort = _YES if EFFORT_VARIABLE.search(card.template) else _NO
    types = ("enabled", "adaptive", "disabled", "between_tools")
    efforts = ("low", "medium", "high", "xhigh", "max")
    edits = ("clear_thinking_20251015", "clear_tool_uses_20250919", "compact_20260112")
    return dict.fromkeys(("batch", "citations", "code_execution", "pdf_input"), _NO) | {
        "context_management": _NO | dict.fromkeys(edits, _NO),
        "image_input": {"supported": card.takes_images},
        "async_tools": _YES,
        "structured_outputs": _YES,
        "server_tools": _NO | {"code_execution": _NO, "web_search": _NO},
        "thinking": {"supported": card.thinks, "types": dict.fromkeys(types, _YES)},
        "effort": effort | dict.fromkeys(efforts, effort),
    }
