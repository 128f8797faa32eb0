"""A model's card in the shapes of `/api/tags`, `/api/show` and `/api/ps`."""

import hashlib
import time
from dataclasses import asdict

from proxy.api.http.failures import Json
from proxy.api.ollama.fields import FOR_EVER
from proxy.api.ollama.reply import timestamp
from proxy.runtime.catalog import ModelCard

_SCALES = ((10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"))


def listed(card: ModelCard, name: str) -> Json:
    """Under an alias it has the same digest, as a model's copy has in Ollama."""
    return _identity(card) | {
        "name": name,
        "model": name,
        "modified_at": timestamp(card.file.modified),
        "size": card.file.size,
        "capabilities": _capabilities(card),
    }


def running(card: ModelCard, unloads_at: float | None) -> Json:
    """`unloads_at` is in seconds since the epoch. Ollama too writes "never" as a distant date."""
    never = time.time() + FOR_EVER
    return _identity(card) | {
        "size": card.memory.ram + card.memory.gpu,
        "size_vram": card.memory.gpu,
        "expires_at": timestamp(never if unloads_at is None else min(unloads_at, never)),
        "context_length": card.context_size,
    }


def shown(card: ModelCard) -> Json:
    """Clients read the context size from `parameters` or from `model_info`. Both give the served one."""
    family = _family(card)
    defaults = {"num_ctx": card.context_size, "num_predict": card.max_tokens} | asdict(
        card.sampling
    )
    numbers = {name: value for name, value in defaults.items() if isinstance(value, int | float)}
    return {
        "modelfile": "",
        "parameters": "\n".join(f"{name:<30} {round(v, 6)}" for name, v in numbers.items()),
        "template": card.template,
        **({"system": card.system} if card.system else {}),
        "details": _details(card),
        "model_info": {
            "general.architecture": family,
            "general.basename": card.name,
            "general.parameter_count": card.file.parameters,
            f"{family}.context_length": card.context_size,
            f"{family}.embedding_length": card.file.width,
        },
        "capabilities": _capabilities(card),
        "modified_at": timestamp(card.file.modified),
    }


def _identity(card: ModelCard) -> Json:
    """Clients use the digest to tell models apart. To hash the weights for that would take long."""
    digest = hashlib.sha256(repr((card.name, card.file)).encode()).hexdigest()
    return {"name": card.name, "model": card.name, "digest": digest, "details": _details(card)}


def _details(card: ModelCard) -> Json:
    return {
        "parent_model": "",
        "format": "gguf" if card.file.size else "",
        "family": _family(card),
        "families": [_family(card)],
        "parameter_size": _short_count(card.file.parameters),
        "quantization_level": card.file.quantisation,
        "context_length": card.context_size,
        "embedding_length": card.file.width,
    }


def _capabilities(card: ModelCard) -> list[str]:
    """Every chat model can call tools here, whether or not its template knows of them."""
    if card.kind == "embedding":
        return ["embedding"]
    optional = {"insert": card.takes_suffix, "vision": card.takes_images, "thinking": card.thinks}
    return ["completion", "tools", *(name for name, has in optional.items() if has)]


def _family(card: ModelCard) -> str:
    """That of an upstream's model is not known, but clients need one to look its context size up."""
    return card.file.architecture or "unknown"


def _short_count(count: int) -> str:
    """Such as "1.7B"."""
    sizes = (f"{count / scale:.1f}{letter}" for scale, letter in _SCALES if count >= scale)
    return next(sizes, str(count or ""))
