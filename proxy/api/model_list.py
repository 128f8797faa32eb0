"""`GET /v1/models`, which belongs to no one protocol: the clients of all of them ask for it."""

import time

from fastapi import FastAPI

from proxy.api.http.replies import Json
from proxy.drivers import ModelInfo


def add_model_routes(app: FastAPI, info: ModelInfo) -> None:
    card = {
        "id": info.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "toolcall-proxy",
        # Clients look for the context size under OpenRouter's, vLLM's and llama-server's names.
        "context_length": info.context_size,
        "max_model_len": info.context_size,
        "meta": {"n_ctx": info.context_size},
    }

    @app.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    # A request may name any model and gets the served one, so every name has the same card.
    @app.get("/v1/models/{model:path}", name="model")
    async def model_by_name(model: str) -> Json:
        return card
