"""`connect`: a client's configuration, from its template in `clients/`."""

import json
import shlex
from dataclasses import dataclass
from importlib.resources import files
from typing import Annotated, Any

import typer

from proxy.cli.options import ServerKey, ServerUrl
from proxy.core.errors import InputError

_FOLDER = files("proxy.cli") / "clients"
CLIENTS = sorted(entry.name.removesuffix(".jinja") for entry in _FOLDER.iterdir())
_ALIASES = {
    "claude": "claude-code",
    "qwen": "qwen-code",
    "vercel": "ai-sdk",
    "vercel-ai-sdk": "ai-sdk",
    "hermes": "hermes-agent",
    "langchain-openai": "langchain",
    "langchain-ollama": "ollama",
    "python": "openai",
}
_LONG_PROMPTS = ("opencode", "codex", "claude-code", "qwen-code")
_SMALL_CONTEXT = 16_000
"""The system prompt and tools of the clients in `_LONG_PROMPTS` can fill a context this small."""
_LEAST_CONTEXT = {"hermes-agent": 64_000}
"""The clients that refuse to start with a context of fewer tokens."""


@dataclass(frozen=True)
class _Model:
    """One model that the server lists. `kind` and `size` are empty if the server is not ours."""

    name: str
    context: int
    kind: str
    size: int
    takes_images: bool

    @staticmethod
    def of(card: dict[str, Any]) -> "_Model":
        meta = card.get("meta") or {}
        kind, size = meta.get("kind", ""), meta.get("size", 0)
        inputs = (card.get("architecture") or {}).get("input_modalities") or ()
        return _Model(card["id"], card["context_length"], kind, size, "image" in inputs)

    @property
    def output(self) -> int:
        """The limit on output tokens, for the clients that want one."""
        return min(self.context // 4, 16384)


def connect(
    client: Annotated[
        str,
        typer.Argument(
            help=f"The client to configure: {', '.join(CLIENTS)}.", autocompletion=lambda: CLIENTS
        ),
    ],
    url: ServerUrl = None,
    api_key: ServerKey = None,
) -> None:
    """Print a client's configuration for the running server. No file is changed."""
    import jinja2

    from proxy.support.client import Client

    name = "-".join(client.lower().replace("_", " ").split())
    name = _ALIASES.get(name, name)
    if name not in CLIENTS:
        raise InputError(f"unknown client {client!r}; choose from {', '.join(CLIENTS)}")
    running = Client(url, api_key)
    default, *rest = map(_Model.of, running.models())
    # Agents adapt to a name that they know, so they get "local" if that means the default model.
    is_taken = default.kind and rest and running.name_of("local") != default.name
    variables = _variables(running.url, api_key, default, rest)
    variables["alias"] = default.name if is_taken else "local"
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    environment.filters.update(q=lambda text: json.dumps(text, ensure_ascii=False), sh=shlex.quote)
    template = environment.from_string((_FOLDER / f"{name}.jinja").read_text())
    print(template.render(variables), end="")
    if advice := _context_advice(name, variables["context"]):
        typer.echo(advice, err=True)


def _variables(url: str, key: str | None, default: _Model, rest: list[_Model]) -> dict[str, Any]:
    """What the templates are told. Those from `model` to `takes_images` are the default model's."""
    if default.kind == "embedding":
        raise InputError(
            f"{url} serves no chat model, only embeddings ({default.name}); name a chat model too, "
            "as in `toolcall-proxy serve CHAT_MODEL EMBEDDING_MODEL`"
        )
    others = [model for model in rest if model.kind == "chat"]
    smaller = [model for model in others if 0 < model.size < default.size]
    return {
        "url": url,
        "v1": f"{url}/v1",
        "key": key or "none",
        "has_key": bool(key),
        "model": default.name,
        "context": default.context,
        "output": default.output,
        "takes_images": default.takes_images,
        "others": others,
        "small": min(smaller, key=lambda model: model.size, default=None),
        "embedding": next((model for model in rest if model.kind == "embedding"), None),
    }


def _context_advice(client: str, context: int) -> str | None:
    if least := _LEAST_CONTEXT.get(client):
        needs = f"this client refuses to start with a context of fewer than {least:,} tokens"
        if context >= least:
            return f"note: {needs}; the server has {context:,}"
        return (
            f"warning: {needs}, and the server has only {context:,}. Serve a model that was trained "
            f"on that many with --ctx-size {least} (with --upstream, raise the upstream's context), "
            "and then run this command again."
        )
    if context <= _SMALL_CONTEXT and client in _LONG_PROMPTS:
        return f"note: this client's first prompt can fill a context of {context} tokens"
    return None
