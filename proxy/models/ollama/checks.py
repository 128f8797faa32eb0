"""Refusing a file that works only in Ollama, with the name of what to serve in its place."""

import tomllib
from contextlib import closing, suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from proxy.core.errors import ModelError, TemplateError
from proxy.drivers import OutOfMemoryError
from proxy.models.resolve import LocalModel
from proxy.prompt.template.sandbox import Template


def check_servable(model: LocalModel, chat_template: Path | None) -> None:
    """Call this before a model is loaded or planned.

    Ollama keeps its Go templates apart from the weights, so many of its files have no Jinja template,
    and ChatML in its place would spoil every answer. The layout is checked first, since to ask for
    a template helps nobody whose file cannot be loaded.
    """
    check_layout(model)
    if model.from_ollama and not chat_template and _lacks_template(model.path):
        raise ModelError(
            f"Ollama's {model.name} has no usable Jinja chat template, since Ollama keeps its "
            f"own apart; give one with --chat-template FILE, or {_advice(model)}"
        )


def check_layout(model: LocalModel) -> None:
    """Ollama patches some of its files as it loads them. llama.cpp alone refuses or misreads those."""
    if cause := _misread_key(model.path) or (model.from_ollama and _load_error(model.path)):
        raise ModelError(
            f"cannot serve {model.name}: {cause}; some of Ollama's files load only in Ollama, "
            f"so {_advice(model)}"
        )


def _misread_key(path: Path) -> str | None:
    """Any file is checked, since one of Ollama's may have been copied or named by its path."""
    from proxy.drivers.llama.binding import open_header

    with suppress(ModelError), open_header(path) as header:  # the load says what is wrong
        for marker in _known()["markers"].get(header.metadata("general.architecture"), ()):
            key, _, value = marker.partition("=")
            if header.metadata(key) == value if value else header.has(key):
                return f"its header has {marker}, so llama.cpp would compute it wrongly"
    return None


def _load_error(path: Path) -> str | None:
    """Lay the model out, which checks its keys and tensors and takes no memory."""
    from proxy.drivers.llama.binding import Devices, Model
    from proxy.drivers.llama.embedding.loading import is_embedding_model

    try:
        Model(path, 0, Devices(), layout_only=True, embedding=is_embedding_model(path)).close()
    except OutOfMemoryError:
        raise
    except ModelError as error:
        return str(error).removeprefix(f"cannot load {path}: ")
    return None


def _lacks_template(path: Path) -> bool:
    from proxy.drivers.llama.binding import Model
    from proxy.drivers.llama.embedding.loading import is_embedding_model

    if is_embedding_model(path):
        return False
    with closing(Model(path, 0, vocabulary_only=True)) as model:
        source = model.template()
    try:
        return "messages" not in Template(source or "").variables
    except TemplateError:
        return True


def _advice(model: LocalModel) -> str:
    name, _, tag = model.name.lower().removeprefix("library/").partition(":")
    tags = _known()["on_the_hub"].get(name, {})
    # A tag such as `4b-it-q8_0` begins with the size. The repositories hold no base models.
    size, _, variant = (tag or "latest").partition("-")
    if size in tags and not variant.startswith(("pt", "base", "text")):
        return f"serve the hub's GGUF of this model instead: {tags[size]}"
    return "serve the hub's GGUF of this model instead (owner/name)"


@cache
def _known() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("ollama.toml").read_text(encoding="utf-8"))
