"""What each kind of server says of the model that it offers, and of how it will run it."""

import logging
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlencode

from proxy.core.errors import ProxyError, UpstreamError
from proxy.core.request import Sampling
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Job
from proxy.drivers.upstream.kinds import Json, Kind
from proxy.drivers.upstream.link import Link
from proxy.formats import builtin_formats

_log = logging.getLogger(__name__)
_RECOMMENDED = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repeat_penalty",
}
_UNLIKELY = "7319"


def model_cards(link: Link) -> list[Json]:
    """A router also lists downloads that have not finished, which are left out."""
    cards = link.get_optional("/v1/models").get("data") or []
    with link.translating_errors():
        return [card for card in cards if _status(card) not in ("downloading", "incomplete")]


def _status(card: Json) -> object:
    status = card.get("status")
    return status.get("value") if isinstance(status, dict) else None


def card_of(cards: list[Json], name: str | None) -> Json | None:
    """With no name, the first."""
    return next((c for c in cards if name in (None, c.get("id"), *(c.get("aliases") or ()))), None)


def no_such_model(cards: list[Json]) -> UpstreamError:
    names = ", ".join(str(card.get("id")) for card in cards) or "none"
    return UpstreamError(f"--upstream-model must be one of the upstream's models: {names}")


def routed_props(link: Link, name: str, cards: list[Json]) -> Json:
    """llama-server's router passes this on to the named model, which it first loads."""
    _log.info("the upstream is a router, and may first have to load %s", name)
    try:
        return link.get(f"/props?{urlencode({'model': name})}")
    except UpstreamError:
        if card_of(cards, name):
            raise
        raise no_such_model(cards) from None


def sglang_settings(link: Link) -> Json:
    """Its flags and limits. Earlier releases have only the second route."""
    return link.get_optional("/server_info") or link.get_optional("/get_server_info")


def sglang_sampling(settings: Json, from_hub: Callable[[str], Json]) -> Sampling:
    """SGLang's raw route has fixed defaults, so we send what the model and its operator recommend."""
    path, said = settings.get("model_path"), {}
    by_model = settings.get("sampling_defaults", "model") == "model"
    if path and by_model:
        said = from_hub(str(path))
    if isinstance(preferred := settings.get("preferred_sampling_params"), dict):
        said = said | preferred
    values = {
        ours: said[theirs]
        for theirs, ours in _RECOMMENDED.items()
        if type(said.get(theirs)) in (int, float)
    }
    if by_model and not said:
        _log.warning(
            "the hub has no recommended sampling for %s, so SGLang samples at temperature 1; "
            "see --temperature, --top-p and --top-k",
            path or "the model",
        )
    return Sampling(**values)


def defers_grammar(
    link: Link, kind: Kind, name: str, vocabulary: Vocabulary, template: str
) -> bool:
    """Whether vLLM runs with a reasoning parser. No route says so, but a short completion shows it.

    Its prompt opens the reasoning in each way that the model knows, and its grammar allows one text.
    """
    openers = {text for format in builtin_formats().values() for text in format.reasoning.openers}
    known = sorted(text for text in openers if text in template or text in vocabulary.controls)
    tokens = vocabulary.tokenize("".join(["Hello", *known]), False)
    job = Job(
        tokens, Sampling(temperature=0), 2 * len(_UNLIKELY), grammar=f'root ::= "{_UNLIKELY}"'
    )
    body = {"model": name, "prompt": tokens} | kind.completing(job, [])
    del body["stream_options"]
    with (
        suppress(ProxyError),
        link.translating_errors(),
    ):  # one that refuses grammars still serves the rest
        if link.post(kind.path, body, "choices")[0]["text"] != _UNLIKELY:
            _log.info(
                "the upstream applies a grammar only after reasoning, and turns adapt to that"
            )
            return True
    return False
