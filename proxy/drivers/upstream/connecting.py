"""From a URL to a driver, by asking the upstream for its kind, model, template and context size."""

import json
import logging
from collections.abc import Callable
from urllib.parse import urlencode

from proxy.core.errors import UpstreamError
from proxy.core.recommendations import from_generation_config
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, Upstream
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Capabilities, ModelInfo
from proxy.drivers.upstream.client import UpstreamClient
from proxy.drivers.upstream.driver import UpstreamDriver
from proxy.drivers.upstream.kinds import KINDS, Json, ServerKind
from proxy.drivers.upstream.tokenizer import RemoteTokenizer
from proxy.formats import builtin_formats
from proxy.support.chat_templates import read_chat_template, template_in

FromHub = Callable[[str, str], Json]
"""Gives a repository's "tokenizer" or "generation" configuration, or an empty one."""
_log = logging.getLogger(__name__)


def connect(upstream: Upstream, settings: ModelSettings, from_hub: FromHub) -> UpstreamDriver:
    """Asks the upstream all that a driver must know. This blocks, and runs once at start."""
    client = UpstreamClient(upstream)
    cards = _model_cards(client)
    kind = KINDS[upstream.kind] if upstream.kind else _detect_kind(client, cards)
    name, card, config = _choose_model(client, kind, cards, upstream.model)
    given = settings.chat_template
    template = read_chat_template(given) if given else template_in(config)
    if not template or ("eos_token" in template and not config.get("eos_token")):
        path = client.get_optional("/model_info").get("tokenizer_path") or card.get("root") or name
        config |= from_hub(str(path), "tokenizer")
        template = template or template_in(config)
    if not template:
        raise UpstreamError(
            f"neither the upstream nor the hub has a chat template for {name}; pass --chat-template"
        )
    flags = _sglang_settings(client) if kind.name == "sglang" else {}
    context_size = _context_size(card, config, flags, settings.ctx_size)
    vocabulary = _vocabulary(RemoteTokenizer(client, kind, name), card, config, template)
    sampling = Sampling()
    if kind.name == "sglang":
        sampling = _sglang_sampling(flags, lambda path: from_hub(path, "generation"))
    # No grammar is sent either. An upstream does not say which tokens its grammar refused, so
    # `25 * 100` could become `25` unseen.
    capabilities = Capabilities(
        guides_tokens=False,
        returns_tokens=False,
        gives_logprobs=False,
        may_refuse=True,
        reports_progress=False,
    )
    device = f"{kind.name} at {client.url}"
    info = ModelInfo(name, device, context_size, vocabulary, template, sampling, capabilities)
    return UpstreamDriver(client, kind, info)


def _choose_model(
    client: UpstreamClient, kind: ServerKind, cards: list[Json], wanted: str | None
) -> tuple[str, Json, Json]:
    """The model's name, its entry in the model list, and the configuration with its template."""
    card = _card_of(cards, wanted)
    # A llama-server with one model answers to any name, and a router is checked when it is asked.
    if card is None and (cards or not wanted) and kind.name != "llama-server":
        raise _no_such_model(cards)
    card = card or {}
    name = wanted or str(card.get("id") or "upstream")
    config = client.get_optional("/props" if kind.name == "llama-server" else "/tokenizer_info")
    if config.get("role") == "router":
        config = _routed_props(client, name, cards)
        # That loaded the model, and only a loaded model's entry has the size of its vocabulary.
        card = _card_of(_model_cards(client), name) or {}
    return name, card, config


def _context_size(card: Json, config: Json, sglang_flags: Json, given: int | None) -> int:
    """The lowest of the limits that the upstream and `--ctx-size` set."""
    sizes = (
        (config.get("default_generation_settings") or {}).get("n_ctx") or card.get("max_model_len"),
        # Unlike SGLang's model list, this allows for the size of its KV cache and for draft tokens.
        sglang_flags.get("max_req_input_len"),
        given,
    )
    if not any(sizes):
        raise UpstreamError("the upstream does not say its context size; pass --ctx-size")
    return min(filter(None, sizes))


def _vocabulary(tokenizer: RemoteTokenizer, card: Json, config: Json, template: str) -> Vocabulary:
    """It knows the control tokens of the template, and those of every built-in format."""
    eos = config.get("eos_token") or ""
    eos_text = eos.get("content", "") if isinstance(eos, dict) else eos
    vocabulary = tokenizer.vocabulary(eos_text, (card.get("meta") or {}).get("n_vocab"), template)
    tags = sorted(tag for format in builtin_formats().values() for tag in format.tags)
    return vocabulary.with_controls_in(json.dumps(tags, ensure_ascii=False))


def _detect_kind(client: UpstreamClient, cards: list[Json]) -> ServerKind:
    for kind in KINDS.values():
        if any(card.get("owned_by") == kind.owner for card in cards):
            return kind
    # Our own server answers some of the routes below, but lacks the raw completions that we need.
    if any(card.get("owned_by") == "toolcall-proxy" for card in cards):
        raise UpstreamError(f"{client.url} is a toolcall-proxy itself; point the client at it")
    if client.get_optional("/api/version").get("version"):
        raise UpstreamError(
            "the upstream is Ollama, whose raw mode drops control tokens; serve its GGUF file "
            "directly (`ollama show --modelfile NAME` gives the path after FROM)"
        )
    if "default_generation_settings" in client.get_optional("/props"):
        return KINDS["llama-server"]
    raise UpstreamError(f"{client.url} is not recognised; pass --upstream-kind {'|'.join(KINDS)}")


def _model_cards(client: UpstreamClient) -> list[Json]:
    """The entries of `/v1/models`, without the unfinished downloads that a router also lists."""
    cards = client.get_optional("/v1/models").get("data") or []
    with client.translating_errors():
        return [card for card in cards if _status(card) not in ("downloading", "incomplete")]


def _status(card: Json) -> object:
    status = card.get("status")
    return status.get("value") if isinstance(status, dict) else None


def _card_of(cards: list[Json], name: str | None) -> Json | None:
    """The entry with this id or alias. With no name, the first entry."""
    return next((c for c in cards if name in (None, c.get("id"), *(c.get("aliases") or ()))), None)


def _no_such_model(cards: list[Json]) -> UpstreamError:
    names = ", ".join(str(card.get("id")) for card in cards) or "none"
    return UpstreamError(f"--upstream-model must be one of the upstream's models: {names}")


def _routed_props(client: UpstreamClient, name: str, cards: list[Json]) -> Json:
    """One model's `/props` behind llama-server's router, which loads the model to answer."""
    _log.info("the upstream is a router, and may first have to load %s", name)
    try:
        return client.get(f"/props?{urlencode({'model': name})}")
    except UpstreamError:
        if _card_of(cards, name):
            raise
        raise _no_such_model(cards) from None


def _sglang_settings(client: UpstreamClient) -> Json:
    """SGLang's flags and limits. Earlier releases have only the second route."""
    return client.get_optional("/server_info") or client.get_optional("/get_server_info")


def _sglang_sampling(settings: Json, from_hub: Callable[[str], Json]) -> Sampling:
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
