"""What to tell the user when a file from Ollama's store works only in Ollama."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from proxy.core.errors import ModelError, TemplateError, is_out_of_memory
from proxy.models.resolve import LocalModel
from proxy.prompt.template import Template

_FROM_HUB = "serve the hub's GGUF of this model instead (owner/name)"


@contextmanager
def ollama_checks(model: LocalModel, chat_template: Path | None) -> Iterator[None]:
    """Surround the load of a model. One that is not Ollama's passes untouched.

    Ollama keeps its Go templates apart from the weights, so many of its files have no Jinja template,
    and ChatML in its place would spoil every answer. It also has tensor layouts of its own.
    """
    try:
        if model.from_ollama and not chat_template and not _has_template(model.path):
            raise ModelError(
                f"Ollama's {model.name} has no usable Jinja chat template, since Ollama keeps its "
                f"own apart; give one with --chat-template FILE, or {_FROM_HUB}"
            )
        yield
    except ModelError as error:
        cause = str(error)
        is_of_weights = cause.startswith("cannot load") and "the projector" not in cause
        if model.from_ollama and is_of_weights and not is_out_of_memory(error):
            raise ModelError(
                f"{cause}; some of Ollama's files load only in Ollama, so {_FROM_HUB}"
            ) from None
        raise


def _has_template(path: Path) -> bool:
    from proxy.drivers.llama.binding import Model

    with closing(Model(path, 0, vocabulary_only=True)) as model:
        source = model.template()
    try:
        return "messages" in Template(source or "").variables
    except TemplateError:
        return False
