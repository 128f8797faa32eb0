"""The one module that knows every protocol. A new protocol goes here."""

from proxy.api.chat.routes import CHAT_ROUTES
from proxy.api.common.routes import ModelRoute
from proxy.api.completions.routes import COMPLETIONS_ROUTES
from proxy.api.embeddings.routes import EMBEDDINGS_ROUTES
from proxy.api.http.middleware import Route
from proxy.api.llama_server.routes import TOKENIZER_ROUTES, llama_server_routes
from proxy.api.messages.routes import MESSAGES_ROUTES
from proxy.api.ollama.routes import ollama_routes
from proxy.api.responses.routes import OnDelete, responses_routes
from proxy.api.responses.store import ResponseStore
from proxy.runtime.catalog import Catalog


def protocol_routes(
    catalog: Catalog, store: ResponseStore, on_delete: OnDelete
) -> list[ModelRoute | Route]:
    return [
        *CHAT_ROUTES,
        *COMPLETIONS_ROUTES,
        *responses_routes(store, on_delete),
        *MESSAGES_ROUTES,
        *EMBEDDINGS_ROUTES,
        *ollama_routes(catalog),
        *llama_server_routes(catalog),
        *TOKENIZER_ROUTES,
    ]
