"""`serve` and `pull`. `settings.py` reads the flags, and `server.py` starts the server."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from proxy.cli.completion import complete_format, complete_model
from proxy.cli.options import (
    MODEL_HELP,
    CacheDir,
    CacheType,
    CpuMoe,
    CtxSize,
    DraftModel,
    ExpertCache,
    GpuLayers,
    Mmproj,
    NoDraft,
    Parallel,
    SplitMode,
    TensorSplit,
    Threads,
    flag,
)
from proxy.core.settings import (
    CACHE_DIR,
    ModelSettings,
    ServerSettings,
    Upstream,
)

_NET, _ENGINE, _CALLS, _CACHE = "Network", "Engine", "Tool calls", "Cache"
_MODELS, _UPSTREAM, _DEFAULTS = "Several models", "Upstream", "Defaults for requests"


def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help=f"{MODEL_HELP} Of several, the first is the default.",
            autocompletion=complete_model,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        flag(
            "--config",
            "A TOML file of these flags, which can give each model its own, and aliases.",
            _MODELS,
        ),
    ] = None,
    idle_unload: Annotated[
        float,
        flag(
            "--idle-unload",
            "Free a model's memory when it has been unused for this long; 0 never does.",
            _MODELS,
            min=0,
            max=1e9,
            metavar="SECONDS",
        ),
    ] = ModelSettings.idle_unload,
    host: Annotated[str, flag("--host", "The address to listen on.", _NET)] = ServerSettings.host,
    port: Annotated[
        int, flag("--port", "The port to listen on; 0 takes any free one.", _NET, min=0, max=65535)
    ] = ServerSettings.port,
    api_key: Annotated[
        str | None,
        flag(
            "--api-key",
            "The API key that clients must send. By default there is none on a loopback address, "
            "and on any other a random one is made and logged.",
            _NET,
        ),
    ] = None,
    no_auth: Annotated[
        bool,
        flag("--no-auth", "Ask for no API key, even on an address that others can reach.", _NET),
    ] = False,
    allow_origin: Annotated[
        list[str] | None,
        flag(
            "--allow-origin",
            "Accept requests from web pages of this origin (CORS). Repeatable.",
            _NET,
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        flag(
            "--allow-host",
            "A further name to accept in the Host header, when there is no API key. Repeatable.",
            _NET,
        ),
    ] = None,
    max_queue: Annotated[
        int,
        flag(
            "--max-queue",
            "How many requests may wait in the queue; any more get a 429.",
            _NET,
            min=0,
        ),
    ] = ServerSettings.max_queue,
    traces: Annotated[
        int,
        flag(
            "--traces",
            "How many recent requests the inspector page keeps; 0 keeps none.",
            _NET,
            min=0,
        ),
    ] = ServerSettings.traces,
    verbose: Annotated[
        bool,
        flag("--verbose", "Log all that llama.cpp reports, and not only its warnings.", _ENGINE),
    ] = False,
    ctx_size: CtxSize = None,
    threads: Threads = None,
    gpu_layers: GpuLayers = None,
    split_mode: SplitMode = "layer",
    tensor_split: TensorSplit = "",
    cpu_moe: CpuMoe = False,
    expert_cache: ExpertCache = "auto",
    cache_type: CacheType = "f16",
    parallel: Parallel = ModelSettings.parallel,
    no_draft: NoDraft = False,
    draft_model: DraftModel = None,
    mmproj: Mmproj = None,
    format: Annotated[
        str | None,
        flag(
            "--format",
            "The tool-call format: a name that the formats command lists, or a grammar file. By "
            "default, it is detected from the chat template.",
            _CALLS,
            autocompletion=complete_format,
        ),
    ] = None,
    chat_template: Annotated[
        Path | None,
        flag(
            "--chat-template",
            "A Jinja file, or a tokenizer_config.json, that replaces the model's chat template.",
            _CALLS,
        ),
    ] = None,
    stream_arguments: Annotated[
        bool,
        flag(
            "--stream-arguments",
            "Stream a call's arguments as they are generated. By default, a call is sent when it "
            "is complete.",
            _CALLS,
        ),
    ] = False,
    no_constrain: Annotated[
        bool,
        flag(
            "--no-constrain",
            "Have a faulty call written again only where a request demands a valid one, as with "
            "strict tools, tool_choice or response_format.",
            _CALLS,
        ),
    ] = False,
    strict_tools: Annotated[
        bool,
        flag(
            "--strict-tools",
            "Treat every tool as strict, so that no call that breaks its schema is sent.",
            _CALLS,
        ),
    ] = False,
    loop_limit: Annotated[
        int,
        flag(
            "--loop-limit",
            "End a turn after this many tokens of exact repetition in prose, or eight times as many "
            "in calls; 0 turns it off.",
            _CALLS,
            min=0,
        ),
    ] = ModelSettings.loop_limit,
    tool_budget: Annotated[
        int | None,
        flag(
            "--tool-budget",
            "If the tools' definitions take more tokens than this, put a short index in the "
            "prompt, and add a definition when its tool is called.",
            _CALLS,
            min=1,
        ),
    ] = None,
    upstream: Annotated[
        str | None,
        flag(
            "--upstream",
            "Load no model, and use the llama-server, vLLM or SGLang at this URL.",
            _UPSTREAM,
        ),
    ] = None,
    upstream_kind: Annotated[
        Literal["llama-server", "vllm", "sglang"] | None,
        flag(
            "--upstream-kind",
            "The kind of the upstream server. By default, it is detected.",
            _UPSTREAM,
        ),
    ] = None,
    upstream_key: Annotated[
        str | None, flag("--upstream-key", "The upstream's API key.", _UPSTREAM)
    ] = None,
    upstream_model: Annotated[
        str | None,
        flag(
            "--upstream-model",
            "The model's name at the upstream. By default, the model argument, or else the first "
            "model that it lists.",
            _UPSTREAM,
        ),
    ] = None,
    upstream_timeout: Annotated[
        float,
        flag(
            "--upstream-timeout",
            "Answer with a 504 when the upstream has been silent for this many seconds.",
            _UPSTREAM,
            min=0.01,
        ),
    ] = Upstream.timeout,
    cache_dir: CacheDir = CACHE_DIR,
    cache_ram: Annotated[
        int | None,
        flag(
            "--cache-ram",
            "MiB of RAM for cached prompts. By default, a share of what the model leaves.",
            _CACHE,
            min=0,
        ),
    ] = ModelSettings.cache_ram,
    cache_disk: Annotated[
        int,
        flag(
            "--cache-disk",
            "MiB of disk for cached prompts, which outlast a restart; 0 writes none.",
            _CACHE,
            min=0,
        ),
    ] = ModelSettings.cache_disk,
    no_read_ahead: Annotated[
        bool,
        flag(
            "--no-read-ahead",
            "Do not prefill the next prompt of a conversation while its user thinks.",
            _CACHE,
        ),
    ] = False,
    keep_reasoning: Annotated[
        bool | None,
        flag(
            "--keep-reasoning/--no-keep-reasoning",
            "Keep the reasoning of earlier tasks in the prompt. It takes context, but nothing has "
            "to be prefilled again. By default, it is kept if the chat template has a switch for it.",
            _CACHE,
        ),
    ] = None,
    stable_prefix: Annotated[
        bool,
        flag(
            "--stable-prefix",
            "Put the tools before the system text, so that they stay cached when that text "
            "changes. The model was not trained on this order.",
            _CACHE,
        ),
    ] = False,
    temperature: Annotated[
        float | None,
        flag("--temperature", "The sampling temperature; 0 is greedy.", _DEFAULTS, min=0, max=100),
    ] = None,
    top_p: Annotated[
        float | None, flag("--top-p", "Nucleus sampling; 1 turns it off.", _DEFAULTS, min=0, max=1)
    ] = None,
    top_k: Annotated[
        int | None,
        flag("--top-k", "Sample among this many best tokens; 0 turns it off.", _DEFAULTS, min=0),
    ] = None,
    min_p: Annotated[
        float | None,
        flag(
            "--min-p",
            "The least probability, relative to the best token's; 0 turns it off.",
            _DEFAULTS,
            min=0,
            max=1,
        ),
    ] = None,
    repeat_penalty: Annotated[
        float | None,
        flag(
            "--repeat-penalty",
            "Penalise recent tokens by a factor; 1 turns it off.",
            _DEFAULTS,
            min=0.01,
            max=100,
        ),
    ] = None,
    presence_penalty: Annotated[
        float | None,
        flag(
            "--presence-penalty",
            "Penalise tokens that have appeared; 0 turns it off.",
            _DEFAULTS,
            min=-2,
            max=2,
        ),
    ] = None,
    frequency_penalty: Annotated[
        float | None,
        flag(
            "--frequency-penalty",
            "Penalise tokens by how often they appeared; 0 turns it off.",
            _DEFAULTS,
            min=-2,
            max=2,
        ),
    ] = None,
    seed: Annotated[
        int | None, flag("--seed", "The seed for sampling. By default, it is random.", _DEFAULTS)
    ] = None,
    max_tokens: Annotated[
        int | None,
        flag(
            "--max-tokens",
            "The most tokens to generate. By default, until the context is full.",
            _DEFAULTS,
            min=1,
        ),
    ] = None,
    thinking: Annotated[
        bool | None,
        flag(
            "--thinking/--no-thinking",
            "Turn the model's reasoning on or off. By default, the chat template decides.",
            _DEFAULTS,
        ),
    ] = None,
    reasoning_budget: Annotated[
        int | None,
        flag(
            "--reasoning-budget",
            "End the model's reasoning after this many tokens.",
            _DEFAULTS,
            min=0,
        ),
    ] = None,
) -> None:
    """Serve models behind the OpenAI, Anthropic and Ollama APIs.

    Every flag is also an environment variable: --ctx-size is TOOLCALL_PROXY_CTX_SIZE.
    """
    flags = dict(locals())
    from proxy.cli.config import Config, read_config
    from proxy.cli.server import run_server
    from proxy.cli.settings import Lineup, server_settings

    file = read_config(config, serve) if config else Config()
    for name, value in file.flags.items():
        source = context.get_parameter_source(name)
        if source and source.name == "DEFAULT":
            flags[name] = value
    if flags["verbose"]:
        logging.getLogger("proxy").setLevel(logging.DEBUG)
    settings = server_settings(flags)
    key_is_generated = settings.access.key != (flags["api_key"] or None)
    run_server(Lineup(models or [], file, flags), settings, key_is_generated=key_is_generated)
