"""A chat model's template, format, default sampling and card. None of them needs its weights."""

import re
import tomllib
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import ModelInfo
from proxy.drivers.llama.sampling.sampler import DEFAULTS
from proxy.formats import Format, builtin_formats, load_format
from proxy.prompt.template.detection import Detection, detect
from proxy.prompt.template.sandbox import CHATML, Template
from proxy.runtime.catalog import ModelCard
from proxy.support.chat_templates import read_chat_template
from proxy.support.files import read_text

_UNFILTERED = Sampling(temperature=1.0, top_p=1.0, min_p=0.0)
"""A publisher who names a part of the sampling expects the rest to change nothing."""
_WIDE_TOP_K = Sampling(top_k=100)
"""It cuts only the far tail. With none, every token would take a pass over the whole vocabulary."""
_OLLAMAS = Sampling(temperature=0.8, top_p=0.9, top_k=40, min_p=0.0)
"""A Modelfile's author expects Ollama's own values for the rest."""


@dataclass(frozen=True)
class _Family:
    """One entry of `sampling.toml`, which explains the fields."""

    title: str
    architectures: list[str]
    sampling: dict[str, Any]
    name: str = ""
    without_thinking: dict[str, Any] | None = None


def sampling_defaults(
    info: ModelInfo, settings: ModelSettings, thinking: bool | None
) -> tuple[Sampling, dict[str, str]]:
    """Give the values, and the source of each by its name. The first source that has a value wins."""
    layers = {"flags": settings.sampling}
    if info.file.architecture:
        layers |= _of_file(info, settings.stored_sampling, thinking)
    else:  # it has its own defaults for whatever we do not send
        layers["the upstream"] = info.sampling
    values: dict[str, Any] = {}
    sources = {}
    for source, sampling in layers.items():
        for name, value in _given(sampling).items():
            if name not in values:
                values[name], sources[name] = value, source
    return Sampling(**values), sources


def _of_file(info: ModelInfo, stored: Sampling, thinking: bool | None) -> dict[str, Sampling]:
    layers = {"Ollama's parameters": stored, "the model's file": info.sampling}
    published = info.sampling
    if family := _family_of(info):
        source = f"recommended for {family.title}"
        layers[source] = Sampling(**family.sampling)
        published = published.with_defaults(layers[source])
        # A file holds only the values for thinking. If they are not the family's, someone chose them.
        is_stock = family.sampling.items() <= _given(stored.with_defaults(published)).items()
        if thinking is False and family.without_thinking and is_stock:
            layers = {f"{source} without thinking": Sampling(**family.without_thinking)} | layers
    if _filters(published):
        layers["left off by the publisher"] = _UNFILTERED
        return layers | {"our defaults": _WIDE_TOP_K.with_defaults(DEFAULTS)}
    if stored != Sampling():
        layers["Ollama's defaults"] = _OLLAMAS
    return layers | {"our defaults": DEFAULTS}


def _filters(sampling: Sampling) -> bool:
    return not _given(sampling).keys().isdisjoint({"top_k", *_given(_UNFILTERED)})


def _given(sampling: Sampling) -> dict[str, Any]:
    return {name: value for name, value in asdict(sampling).items() if value is not None}


def _family_of(info: ModelInfo) -> _Family | None:
    name = re.sub(r"[^a-z0-9.]+", " ", info.own_name.lower()).strip()
    alike = (each for each in _families() if info.file.architecture in each.architectures)
    return next((each for each in alike if re.match(each.name, name)), None)


@cache
def _families() -> list[_Family]:
    text = files("proxy.runtime").joinpath("sampling.toml").read_text(encoding="utf-8")
    return [_Family(title, **entry) for title, entry in tomllib.loads(text).items()]


class Description(NamedTuple):
    card: ModelCard
    detection: Detection
    template: Template
    vocabulary: Vocabulary
    """It knows the control tokens of the template."""


def describe(info: ModelInfo, settings: ModelSettings, format: Format | None = None) -> Description:
    """A `format` overrides both `--format` and detection."""
    source, origin = info.template or CHATML, f"the chat template of {info.name}"
    if settings.chat_template:
        source, origin = read_chat_template(settings.chat_template), str(settings.chat_template)
    vocabulary = info.vocabulary.with_controls_in(source)
    bos, eos = vocabulary.token_text(vocabulary.bos), vocabulary.token_text(vocabulary.eos)
    template = Template(source, bos, eos, origin)
    if given := format or (settings.format and load_format(settings.format)):
        is_file = not format and builtin_formats().get(given.name) is not given
        grammar = read_text(Path(settings.format or "")) if is_file else None
        detection = Detection(given, "given by --format")
    else:
        detection = detect(template, vocabulary.controls | vocabulary.added)
        grammar = detection.source or None
    sampling, sources = sampling_defaults(info, settings, settings.thinking)
    card = ModelCard(
        info.name,
        "chat",
        info.context_size,
        settings.parallel,
        info.device,
        info.file,
        info.memory,
        format=detection.format.name,
        grammar=grammar,
        template=source,
        thinks=any(closer.strip() in source for closer in detection.format.reasoning.closers),
        thinks_by_default=settings.thinking,
        takes_images=bool(info.projector),
        takes_suffix=bool(vocabulary.infill),
        system=settings.system or "",
        bos=bos,
        eos=eos,
        sampling=sampling,
        max_tokens=settings.max_tokens,
        sampling_sources=tuple(sources.items()),
    )
    return Description(card, detection, template, vocabulary)
