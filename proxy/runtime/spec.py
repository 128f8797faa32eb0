"""A model that the server was given: its name, its files and its settings."""

from dataclasses import dataclass
from pathlib import Path

from proxy.core.settings import ModelSettings
from proxy.formats import load_format
from proxy.models.resolve import LocalModel, resolve
from proxy.prompt.template import Template
from proxy.support.files import read_text


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to load one model, with nothing left to download."""

    name: str
    """It is empty if the upstream is to say."""
    settings: ModelSettings
    local: LocalModel | None = None
    """It is None for a model that an upstream runs."""
    draft: Path | None = None
    projector: Path | None = None


def check_files(settings: ModelSettings) -> None:
    """Report a faulty grammar file or template now, and not after minutes of loading."""
    if settings.format:
        load_format(settings.format)
    if settings.chat_template:
        Template(read_text(settings.chat_template), origin=str(settings.chat_template))


def resolved(model: str | None, settings: ModelSettings, name: str | None = None) -> ModelSpec:
    """Find or download the files of `model`, as the user typed it. `name` replaces its own name."""
    if upstream := settings.upstream:
        return ModelSpec(name or upstream.model or "", settings)
    # This import fails if llama.cpp is unusable, so it comes before the model's download.
    import proxy.drivers.llama.binding  # noqa: F401

    local = resolve(model, settings.cache_dir)
    draft = resolve(settings.draft_model, settings.cache_dir).path if settings.draft_model else None
    return ModelSpec(name or local.name, settings, local, draft, _projector(local, settings.mmproj))


def _projector(local: LocalModel, mmproj: str | None) -> Path | None:
    if mmproj:
        return None if mmproj == "none" else Path(mmproj).expanduser().absolute()
    return next(iter(sorted(local.path.parent.glob("*mmproj*.gguf"))), None)
