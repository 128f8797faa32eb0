"""From a URL to a driver: the kind of server, its model, template and context size."""

import json
from collections.abc import Callable
from typing import Any

from proxy.core.errors import UpstreamError
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, Upstream
from proxy.drivers import Capabilities, ModelInfo
from proxy.drivers.upstream import server_info
from proxy.drivers.upstream.driver import UpstreamDriver
from proxy.drivers.upstream.kinds import KINDS, Json, Kind
from proxy.drivers.upstream.link import Link
from proxy.drivers.upstream.tokenizer import RemoteTokenizer
from proxy.formats import builtin_formats
from proxy.support.files import read_text


def connect(
    upstream: Upstream, settings: ModelSettings, from_hub: Callable[[str, str], Json]
) -> UpstreamDriver:
    """`from_hub` gives a repository's "tokenizer" or "generation" configuration, or nothing."""
    link = Link(upstream)
    cards = server_info.model_cards(link)
    kind = KINDS[upstream.kind] if upstream.kind else _recognised(link, cards)
    card = server_info.card_of(cards, upstream.model)
    if card is None and (cards or not upstream.model) and kind.name != "llama-server":
        raise server_info.no_such_model(cards)
    card = card or {}
    name = upstream.model or str(card.get("id") or "upstream")
    config = link.get_optional("/props" if kind.name == "llama-server" else "/tokenizer_info")
    if config.get("role") == "router":
        config = server_info.routed_props(link, name, cards)
        card = (
            server_info.card_of(server_info.model_cards(link), name) or {}
        )  # now with its vocabulary's size
    template = read_text(settings.chat_template) if settings.chat_template else _template(config)
    if not template or ("eos_token" in template and not config.get("eos_token")):
        path = link.get_optional("/model_info").get("tokenizer_path") or card.get("root") or name
        config |= from_hub(str(path), "tokenizer")
        template = template or _template(config)
    if not template:
        raise UpstreamError(
            f"neither the upstream nor the hub has a chat template for {name}; pass --chat-template"
        )
    flags = server_info.sglang_settings(link) if kind.name == "sglang" else {}
    sizes = (
        (config.get("default_generation_settings") or {}).get("n_ctx") or card.get("max_model_len"),
        # SGLang's longest prompt allows for its KV pool and for drafts, as its model list does not.
        flags.get("max_req_input_len"),
        settings.ctx_size,
    )
    if not any(sizes):
        raise UpstreamError("the upstream does not say its context size; pass --ctx-size")
    eos = config.get("eos_token") or ""
    tags = (tag for format in builtin_formats().values() for tag in format.tags)
    vocabulary = (
        RemoteTokenizer(link, kind, name)
        .vocabulary(
            eos.get("content", "") if isinstance(eos, dict) else eos,
            (card.get("meta") or {}).get("n_vocab"),
            template,
        )
        .knowing(json.dumps(sorted(tags), ensure_ascii=False))
    )
    sampling = Sampling()
    if kind.name == "sglang":
        sampling = server_info.sglang_sampling(flags, lambda path: from_hub(path, "generation"))
    defers = kind.name == "vllm" and server_info.defers_grammar(link, kind, name, vocabulary, template)
    capabilities = Capabilities(
        guides_tokens=False,
        takes_grammar=True,
        defers_grammar=defers,
        returns_tokens=False,
        gives_logprobs=False,
        may_refuse=True,
    )
    size, device = min(filter(None, sizes)), f"{kind.name} at {link.url}"
    info = ModelInfo(name, device, size, vocabulary, template, sampling, capabilities)
    return UpstreamDriver(link, kind, info)


def _recognised(link: Link, cards: list[Json]) -> Kind:
    for kind in KINDS.values():
        if any(card.get("owned_by") == kind.owner for card in cards):
            return kind
    if link.get_optional("/api/version").get("version"):
        raise UpstreamError(
            "the upstream is Ollama, whose raw mode drops control tokens; serve its GGUF file "
            "directly (`ollama show --modelfile NAME` gives the path after FROM)"
        )
    if "default_generation_settings" in link.get_optional("/props"):
        return KINDS["llama-server"]
    raise UpstreamError(f"{link.url} is not recognised; pass --upstream-kind {'|'.join(KINDS)}")


def _template(config: Json) -> str | None:
    template: Any = config.get("chat_template_tool_use") or config.get("chat_template")
    if isinstance(template, list):
        template = {entry.get("name"): entry.get("template") for entry in template}
    if isinstance(template, dict):
        template = template.get("tool_use") or template.get("default")
    return template if isinstance(template, str) else None
