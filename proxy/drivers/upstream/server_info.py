"""Asking an upstream at start which models it serves, and how it will run them."""

import logging
from collections.abc import Callable
from urllib.parse import urlencode

from proxy.core.errors import UpstreamError
from proxy.core.recommendations import from_generation_config
from proxy.core.request import Sampling
from proxy.drivers.upstream.client import Link
from proxy.drivers.upstream.kinds import Json

_log = logging.getLogger(__name__)
_PROBE_TEXT = "7319"
"""No model would answer "Hello" with this, unless a grammar forced it to."""


def model_cards(link: Link) -> list[Json]:
    """The entries of `/v1/models`, without the unfinished downloads that a router also lists."""
    cards = link.get_optional("/v1/models").get("data") or []
    with link.translating_errors():
        return [card for card in cards if _status(card) not in ("downloading", "incomplete")]


def _status(card: Json) -> object:
    status = card.get("status")
    return status.get("value") if isinstance(status, dict) else None


def card_of(cards: list[Json], name: str | None) -> Json | None:
    """The entry with this id or alias. With no name, the first entry."""
    return next((c for c in cards if name in (None, c.get("id"), *(c.get("aliases") or ()))), None)


def no_such_model(cards: list[Json]) -> UpstreamError:
    names = ", ".join(str(card.get("id")) for card in cards) or "none"
    return UpstreamError(f"--upstream-model must be one of the upstream's models: {names}")


def routed_props(link: Link, name: str, cards: list[Json]) -> Json:
    """One model's `/props` behind llama-server's router, which loads the model to answer."""
    _log.info("the upstream is a router, and may first have to load %s", name)
    try:
        return link.get(f"/props?{urlencode({'model': name})}")
    except UpstreamError:
        if card_of(cards, name):
            raise
        raise no_such_model(cards) from None


def sglang_settings(link: Link) -> Json:
    """SGLang's flags and limits. Earlier releases have only the second route."""
    return link.get_optional("/server_info") or link.get_optional("/get_server_info")


def sglang_sampling(settings: Json, from_hub: Callable[[str], Json]) -> Sampling:
    """SGLang's raw route has fixed defaults, so we send what the model and its operator recommend."""
    path, recommended = settings.get("model_path"), {}
    uses_model_defaults = settings.get("sampling_defaults", "model") == "model"
    if path and uses_model_defaults:
        recommended = from_hub(str(path))
    if isinstance(preferred := settings.get("preferred_sampling_params"), dict):
        recommended = recommended | preferred
    if uses_model_defaults and not recommended:
        _log.warning(
            "the hub has no recommended sampling for %s, so SGLang samples at temperature 1; "
            "see --temperature, --top-p and --top-k",
            path or "the model",
        )
    return from_generation_config(recommended)
