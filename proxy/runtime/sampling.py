"""The sampling that a request gets where it sets none, and where each value comes from."""

import re
import tomllib
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import ModelInfo
from proxy.drivers.llama.sampling.sampler import DEFAULTS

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
