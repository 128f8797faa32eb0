"""From a `ModelSpec` to a model that is loaded in this process."""

import json
import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any

from proxy.core.errors import ProxyError
from proxy.core.settings import Upstream
from proxy.drivers import Driver
from proxy.drivers.llama.fit.shape import Machine
from proxy.models.hub.client import download, tokenizer_config
from proxy.models.ollama.checks import check_servable
from proxy.runtime.catalog import ModelCard
from proxy.runtime.embedding import EmbeddingModel
from proxy.runtime.model import LoadedModel
from proxy.runtime.projector import choose_projector, refuse_for_embedding
from proxy.runtime.spec import ModelSpec
from proxy.support.files import read_text

_log = logging.getLogger("proxy")

ServedModel = LoadedModel | EmbeddingModel


@contextmanager
def load_model(spec: ModelSpec, machine: Machine | None = None) -> Iterator[ServedModel]:
    """The model, until the block ends. It is fitted to `machine`, or else to what is free now."""
    spec = spec.with_modelfile()
    if local := spec.local:
        from proxy.drivers.llama.embedding.loading import is_embedding_model, load_embedder

        check_servable(local, spec.settings.chat_template)
        if is_embedding_model(local.path):
            refuse_for_embedding(spec.name, spec.candidates)
            with closing(load_embedder(local.path, spec.name, spec.settings, machine)) as embedder:
                yield _logged(EmbeddingModel(embedder))
            return
    with closing(_driver(spec, machine)) as driver:
        yield _logged(LoadedModel(driver, spec.settings))


def connect_upstream(spec: ModelSpec, upstream: Upstream) -> Driver:
    from proxy.drivers.upstream.connecting import connect

    driver = connect(upstream, spec.settings, _from_hub)
    driver.info = replace(driver.info, name=spec.name or driver.info.name)
    return driver


def _driver(spec: ModelSpec, machine: Machine | None) -> Driver:
    settings, local = spec.settings, spec.local
    if settings.upstream:
        return connect_upstream(spec, settings.upstream)
    from proxy.drivers.llama.loading import load_engine

    assert local, "a model without an upstream has a file"
    projector = spec.projector or choose_projector(local.path, spec.name, spec.candidates)
    return load_engine(local.path, spec.name, settings, spec.draft, machine, projector)


def _logged(model: ServedModel) -> ServedModel:
    card = model.card
    _log.info("model    %s%s", card.name, " (embeddings)" * (card.kind == "embedding"))
    _log.info("device   %s", card.device)
    _log.info("context  %d tokens", card.context_size)
    if card.takes_images:
        _log.info("input    text and images")
    if isinstance(model, LoadedModel):
        _log.info("format   %s (%s)", card.format, model.detection.reason)
        if card.sampling_sources:
            _log.info("sampling %s", _sampling_by_source(card))
    return model


def _sampling_by_source(card: ModelCard) -> str:
    """Such as "temperature 0.2 (flags); top_p 0.9, top_k 20 (the model's file)"."""
    values: dict[str, list[str]] = {}
    for name, source in card.sampling_sources:
        values.setdefault(source, []).append(f"{name} {getattr(card.sampling, name)}")
    return "; ".join(f"{', '.join(each)} ({source})" for source, each in values.items())


def _from_hub(repository: str, kind: str) -> dict[str, Any]:
    """A repository's "tokenizer" or "generation" configuration. Empty if the hub lacks it."""
    if kind == "tokenizer":
        return tokenizer_config(repository)
    with suppress(ProxyError, ValueError, TypeError):
        return dict(json.loads(read_text(download(repository, ["generation_config.json"])[0])))
    return {}
