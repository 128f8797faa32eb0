"""`serve` and `pull`."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

from proxy.cli.options import (
    CacheDir,
    CacheType,
    CpuMoe,
    CtxSize,
    GpuLayers,
    Model,
    Parallel,
    SplitMode,
    TensorSplit,
    Threads,
    flag,
    tensor_shares,
)
from proxy.core.errors import InputError
from proxy.core.request import Sampling
from proxy.core.settings import (
    CACHE_DIR,
    Access,
    ModelSettings,
    Placement,
    ServerSettings,
    Upstream,
)
from proxy.support.machine import is_loopback

_NET, _ENGINE, _CALLS, _CACHE = "Network", "Engine", "Tool calls", "Cache"
_UPSTREAM, _DEFAULTS = "Upstream", "Defaults for requests"


def pull(model: Model = None, cache_dir: CacheDir = CACHE_DIR) -> None:
    """Download or convert a model, and print its GGUF file's path."""
    from proxy.models.resolve import resolve

    print(resolve(model, cache_dir).path)


def serve(
    model: Model = None,
    host: Annotated[str, flag("--host", "The address to listen on.", _NET)] = ServerSettings.host,
    port: Annotated[
        int, flag("--port", "0 takes any free port.", _NET, min=0, max=65535)
    ] = ServerSettings.port,
    api_key: Annotated[
        str | None, flag("--api-key", "The key that clients must send.", _NET)
    ] = None,
    no_auth: Annotated[bool, flag("--no-auth", "Ask for no key, on any address.", _NET)] = False,
    allow_origin: Annotated[
        list[str] | None,
        flag("--allow-origin", "A web page's origin that may call. Repeatable.", _NET),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        flag("--allow-host", "A name for a server without a key. Repeatable.", _NET),
    ] = None,
    max_queue: Annotated[
        int, flag("--max-queue", "Requests that may wait.", _NET, min=0)
    ] = ServerSettings.max_queue,
    traces: Annotated[
        int, flag("--traces", "Requests that the inspector keeps; 0 keeps none.", _NET, min=0)
    ] = ServerSettings.traces,
    ctx_size: CtxSize = None,
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    split_mode: SplitMode = "layer",
    tensor_split: TensorSplit = "",
    cpu_moe: CpuMoe = False,
    cache_type: CacheType = "f16",
    parallel: Parallel = ModelSettings.parallel,
    no_draft: Annotated[bool, flag("--no-draft", "Never feed guessed tokens.", _ENGINE)] = False,
    format: Annotated[
        str | None,
        flag("--format", "A format's name or a grammar file. By default, detected.", _CALLS),
    ] = None,
    chat_template: Annotated[
        Path | None,
        flag("--chat-template", "A Jinja file that replaces the model's template.", _CALLS),
    ] = None,
    stream_arguments: Annotated[
        bool, flag("--stream-arguments", "Send a call as it grows, not when it is whole.", _CALLS)
    ] = False,
    no_constrain: Annotated[
        bool, flag("--no-constrain", "Constrain decoding only where a request demands it.", _CALLS)
    ] = False,
    strict_tools: Annotated[
        bool,
        flag("--strict-tools", "Treat every tool as strict: no invalid call is sent.", _CALLS),
    ] = False,
    loop_limit: Annotated[
        int,
        flag(
            "--loop-limit",
            "Tokens of exact repetition after which a turn is ended; 0 ends none.",
            _CALLS,
            min=0,
        ),
    ] = ModelSettings.loop_limit,
    tool_budget: Annotated[
        int | None,
        flag(
            "--tool-budget",
            "Tokens of definitions above which the prompt has an index.",
            _CALLS,
            min=1,
        ),
    ] = None,
    upstream: Annotated[
        str | None, flag("--upstream", "The URL of a server that runs the model.", _UPSTREAM)
    ] = None,
    upstream_kind: Annotated[
        Literal["llama-server", "vllm", "sglang"] | None,
        flag("--upstream-kind", "By default, recognised.", _UPSTREAM),
    ] = None,
    upstream_key: Annotated[str | None, flag("--upstream-key", "Its API key.", _UPSTREAM)] = None,
    upstream_model: Annotated[
        str | None, flag("--upstream-model", "By default, its first model.", _UPSTREAM)
    ] = None,
    upstream_timeout: Annotated[
        float, flag("--upstream-timeout", "Seconds of silence before a 504.", _UPSTREAM, min=0.01)
    ] = Upstream.timeout,
    cache_dir: CacheDir = CACHE_DIR,
    cache_ram: Annotated[
        int, flag("--cache-ram", "MiB for prompts that left the context.", _CACHE, min=0)
    ] = ModelSettings.cache_ram,
    cache_disk: Annotated[
        int, flag("--cache-disk", "MiB for prompts on disk; 0 writes none.", _CACHE, min=0)
    ] = ModelSettings.cache_disk,
    temperature: Annotated[
        float | None, flag("--temperature", "0 is greedy.", _DEFAULTS, min=0, max=100)
    ] = None,
    top_p: Annotated[
        float | None, flag("--top-p", "1 turns it off.", _DEFAULTS, min=0, max=1)
    ] = None,
    top_k: Annotated[int | None, flag("--top-k", "0 turns it off.", _DEFAULTS, min=0)] = None,
    min_p: Annotated[
        float | None, flag("--min-p", "0 turns it off.", _DEFAULTS, min=0, max=1)
    ] = None,
    repeat_penalty: Annotated[
        float | None, flag("--repeat-penalty", "1 turns it off.", _DEFAULTS, min=0.01, max=100)
    ] = None,
    presence_penalty: Annotated[
        float | None, flag("--presence-penalty", "0 turns it off.", _DEFAULTS, min=-2, max=2)
    ] = None,
    frequency_penalty: Annotated[
        float | None, flag("--frequency-penalty", "0 turns it off.", _DEFAULTS, min=-2, max=2)
    ] = None,
    seed: Annotated[int | None, flag("--seed", "By default, random.", _DEFAULTS)] = None,
    max_tokens: Annotated[
        int | None, flag("--max-tokens", "By default, up to the context's end.", _DEFAULTS, min=1)
    ] = None,
    thinking: Annotated[
        bool | None,
        flag("--thinking/--no-thinking", "By default, as the template has it.", _DEFAULTS),
    ] = None,
    reasoning_budget: Annotated[
        int | None,
        flag("--reasoning-budget", "Tokens after which reasoning is closed.", _DEFAULTS, min=0),
    ] = None,
) -> None:
    """Serve a model. Every flag is also a variable: --ctx-size is TOOLCALL_PROXY_CTX_SIZE."""
    from proxy.cli.server import run_server

    sampling = Sampling(
        temperature=temperature,
        top_p=top_p,
        top_k=top_k,
        min_p=min_p,
        repeat_penalty=repeat_penalty,
        presence_penalty=presence_penalty,
        frequency_penalty=frequency_penalty,
        seed=seed,
    )
    access = Access(
        _key(api_key, host, no_auth=no_auth),
        tuple(origin.rstrip("/") for origin in _listed(allow_origin)),
        (host, *_listed(allow_host)),
    )
    remote = (
        Upstream(upstream, upstream_kind, upstream_key, upstream_model or model, upstream_timeout)
        if upstream
        else None
    )
    if not upstream and (upstream_kind or upstream_model):
        raise InputError("--upstream-kind and --upstream-model need --upstream URL")
    server_settings = ServerSettings(host, port, access, max_queue, traces)
    settings = ModelSettings(
        placement=Placement(split_mode, tensor_shares(tensor_split), cpu_moe),
        cache_type=cache_type,
        upstream=remote,
        tool_budget=tool_budget,
        ctx_size=ctx_size,
        threads=threads,
        gpu_layers=gpu_layers,
        parallel=parallel,
        format=format,
        chat_template=chat_template,
        cache_dir=cache_dir.expanduser(),
        cache_ram=cache_ram,
        cache_disk=cache_disk,
        stream_arguments=stream_arguments,
        constrain=not no_constrain,
        strict_tools=strict_tools,
        loop_limit=loop_limit,
        draft=not no_draft,
        sampling=sampling,
        max_tokens=max_tokens,
        thinking=thinking,
        reasoning_budget=reasoning_budget,
    )
    run_server(model, server_settings, settings, made_key=access.key != (api_key or None))


def _key(given: str | None, host: str, *, no_auth: bool) -> str | None:
    if given and no_auth:
        raise InputError("--api-key and --no-auth contradict each other")
    if given and (given != given.strip() or not given.isascii() or not given.isprintable()):
        raise InputError("--api-key must be printable ASCII, with no space at its ends")
    return given or (None if no_auth or is_loopback(host) else f"sk-{secrets.token_urlsafe(24)}")


def _listed(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]
