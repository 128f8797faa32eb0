"""From a URL to a driver: the kind of server, its model, template and context size."""

import json
from collections.abc import Callable

from proxy.core.errors import UpstreamError
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, Upstream
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Capabilities, ModelInfo
from proxy.drivers.upstream import server_info
from proxy.drivers.upstream.client import Link
from proxy.drivers.upstream.driver import UpstreamDriver
from proxy.drivers.upstream.kinds import KINDS, Json, Kind
from proxy.drivers.upstream.tokenizer import RemoteTokenizer
from proxy.formats import builtin_formats
from proxy.support.chat_templates import read_chat_template, template_in

FromHub = Callable[[str, str], Json]
"""Gives a repository's "tokenizer" or "generation" configuration, or an empty one."""


def connect(upstream: Upstream, settings: ModelSettings, from_hub: FromHub) -> UpstreamDriver:
    """Asks the upstream all that a driver must know. This blocks, and runs once at start."""
    link = Link(upstream)
    cards = server_info.model_cards(link)
    kind = KINDS[upstream.kind] if upstream.kind else _detect_kind(link, cards)
    name, card, config = _choose_model(link, kind, cards, upstream.model)
    given = settings.chat_template
    template = read_chat_template(given) if given else template_in(config)
    if not template or ("eos_token" in template and not config.get("eos_token")):
        path = link.get_optional("/model_info").get("tokenizer_path") or card.get("root") or name
        config |= from_hub(str(path), "tokenizer")
        template = template or template_in(config)
    if not template:
        raise UpstreamError(
            f"neither the upstream nor the hub has a chat template for {name}; pass --chat-template"
        )
    flags = server_info.sglang_settings(link) if kind.name == "sglang" else {}
    context_size = _context_size(card, config, flags, settings.ctx_size)
    vocabulary = _vocabulary(RemoteTokenizer(link, kind, name), card, config, template)
    sampling = Sampling()
    if kind.name == "sglang":
        sampling = server_info.sglang_sampling(flags, lambda path: from_hub(path, "generation"))
    capabilities = Capabilities(
        guides_tokens=False,
        returns_tokens=False,
        gives_logprobs=False,
        may_refuse=True,
        reports_progress=False,
    )
    device = f"{kind.name} at {link.url}"
    info = ModelInfo(name, device, context_size, vocabulary, template, sampling, capabilities)
    return UpstreamDriver(link, kind, info)


def _choose_model(
    link: Link, kind: Kind, cards: list[Json], wanted: str | None
) -> tuple[str, Json, Json]:
    """The model's name, its entry in the model list, and the configuration with its template."""
    card = server_info.card_of(cards, wanted)
    # A llama-server with one model answers to any name, and a router is checked when it is asked.
    if card is None and (cards or not wanted) and kind.name != "llama-server":
        raise server_info.no_such_model(cards)
    card = card or {}
    name = wanted or str(card.get("id") or "upstream")
    config = link.get_optional("/props" if kind.name == "llama-server" else "/tokenizer_info")
    if config.get("role") == "router":
        config = server_info.routed_props(link, name, cards)
        # That loaded the model, and only a loaded model's entry has the size of its vocabulary.
        card = server_info.card_of(server_info.model_cards(link), name) or {}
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


def _detect_kind(link: Link, cards: list[Json]) -> Kind:
    for kind in KINDS.values():
        if any(card.get("owned_by") == kind.owner for card in cards):
            return kind
    # Our own server answers some of the routes below, but lacks the raw completions that we need.
    if any(card.get("owned_by") == "toolcall-proxy" for card in cards):
        raise UpstreamError(f"{link.url} is a toolcall-proxy itself; point the client at it")
    if link.get_optional("/api/version").get("version"):
        raise UpstreamError(
            "the upstream is Ollama, whose raw mode drops control tokens; serve its GGUF file "
            "directly (`ollama show --modelfile NAME` gives the path after FROM)"
        )
    if "default_generation_settings" in link.get_optional("/props"):
        return KINDS["llama-server"]
    raise UpstreamError(f"{link.url} is not recognised; pass --upstream-kind {'|'.join(KINDS)}")
