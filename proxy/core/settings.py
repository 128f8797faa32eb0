"""The settings of a server and of its models.

A field that is marked with a `Flag` is a flag of `serve`, and this is its only declaration. The field
`ctx_size` gives `--ctx-size`, the variable TOOLCALL_PROXY_CTX_SIZE and the key `ctx-size` of a
configuration file. Its docstring is the flag's help, and so its line in docs/cli.md. A field that is
True by default gives a flag such as `--no-draft`, which its docstring then describes.
"""

import secrets
from dataclasses import KW_ONLY, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from platformdirs import user_cache_path

from proxy.core.request import Message, Sampling

CACHE_DIR = user_cache_path("toolcall-proxy")
NO_PROJECTOR = "none"


class Group(StrEnum):
    """The headings of `serve --help`, in their order."""

    MODELS = "Several models"
    NETWORK = "Network"
    ENGINE = "Engine"
    CALLS = "Tool calls"
    UPSTREAM = "Upstream"
    CACHE = "Cache"
    DEFAULTS = "Defaults for requests"


@dataclass(frozen=True)
class Flag:
    """What the command line must know of a field, beyond its name, type, default and docstring."""

    group: Group
    _: KW_ONLY
    min: float | None = None
    max: float | None = None
    choices: tuple[str, ...] = ()
    metavar: str | None = None
    name: str | None = None
    """The flag's name without its dashes, where it is not the field's."""
    text: str | None = None
    """The default of a flag that takes text such as "3,1", from which the field's value is parsed."""
    local: bool = False
    """Whether the flag has no effect on a model that an upstream runs."""


@dataclass(frozen=True)
class Access:
    """Who may use the server."""

    key: Annotated[str | None, Flag(Group.NETWORK, name="api-key")] = field(
        default=None, repr=False
    )
    """The API key that clients must send. By default there is none on a loopback address, and on any
    other a random one is made and logged."""
    no_auth: Annotated[bool, Flag(Group.NETWORK)] = field(default=False, kw_only=True)
    """Ask for no API key, even on an address that others can reach."""
    origins: Annotated[tuple[str, ...], Flag(Group.NETWORK, name="allow-origin")] = ()
    """Accept requests from web pages of this origin (CORS), beside those of localhost and desktop apps.
    Repeat it, or separate several by commas."""
    hosts: Annotated[tuple[str, ...], Flag(Group.NETWORK, name="allow-host")] = ()
    """A name to accept in the Host header when there is no API key, beside local names and IP
    addresses. Repeat it, or separate several by commas."""
    token: str = field(default_factory=secrets.token_urlsafe, repr=False, compare=False)
    """The owner's token. Like the key, it opens the inspector's data, which is never open to all."""


@dataclass(frozen=True)
class ServerSettings:
    """What holds for the server as a whole, whichever model it serves."""

    host: Annotated[str, Flag(Group.NETWORK)] = "127.0.0.1"
    """The address to listen on."""
    port: Annotated[int, Flag(Group.NETWORK, min=0, max=65535)] = 8080
    """The port to listen on; 0 takes any free one."""
    access: Access = field(default_factory=Access)
    max_queue: Annotated[int, Flag(Group.NETWORK, min=0)] = 256
    """How many requests may wait in the queue, for all models together; any more get a 429."""
    traces: Annotated[int, Flag(Group.NETWORK, min=0)] = 100
    """How many recent requests the inspector page keeps; 0 keeps none."""
    verbose: Annotated[bool, Flag(Group.ENGINE)] = False
    """Log all that llama.cpp reports, and not only its warnings."""


@dataclass(frozen=True)
class Upstream:
    """Another server that runs the model."""

    url: Annotated[str, Flag(Group.UPSTREAM, name="upstream", metavar="URL")]
    """Load no model, and use the llama-server, vLLM or SGLang at this URL. It must be running."""
    kind: Annotated[
        str | None,
        Flag(Group.UPSTREAM, choices=("llama-server", "vllm", "sglang"), name="upstream-kind"),
    ] = None
    """The kind of the upstream server. By default, it is detected."""
    key: Annotated[str | None, Flag(Group.UPSTREAM, name="upstream-key")] = field(
        default=None, repr=False
    )
    """The upstream's API key."""
    model: Annotated[str | None, Flag(Group.UPSTREAM, name="upstream-model")] = None
    """The model's name at the upstream. By default, the model argument, or else the first model that
    the upstream lists."""
    timeout: Annotated[float, Flag(Group.UPSTREAM, name="upstream-timeout", min=0.01)] = 600
    """Answer with a 504 when the upstream has been silent for this many seconds."""


@dataclass(frozen=True)
class Placement:
    """Where a model's parts go, when there are GPUs."""

    split_mode: Annotated[
        str, Flag(Group.ENGINE, choices=("layer", "tensor", "none"), local=True)
    ] = "layer"
    """How the model is split over several GPUs: 'layer' gives each whole layers, 'tensor' splits each
    tensor, which many architectures refuse, and 'none' uses the first GPU alone."""
    tensor_split: Annotated[tuple[float, ...], Flag(Group.ENGINE, text="", local=True)] = ()
    """Each GPU's share of the model, such as 3,1. By default, the one with most free memory is filled
    first, and one that is not needed stays unused."""
    cpu_moe: Annotated[bool, Flag(Group.ENGINE, local=True)] = False
    """Keep all experts of a mixture-of-experts model in RAM."""
    expert_cache: Annotated[
        int | None, Flag(Group.ENGINE, text="auto", metavar="auto|off|MIB", local=True)
    ] = None
    """GPU memory for the most used of the experts that are in RAM. With auto, a CUDA card gives all
    that it can spare, unless that is measured to be slower. A number of MiB works on any GPU."""


class SamplingFlags:
    """The flags that set the fields of `Sampling` of the same names."""

    temperature: Annotated[float | None, Flag(Group.DEFAULTS, min=0, max=100)]
    """The sampling temperature; 0 is greedy. By default, this and the other sampling parameters come
    from Ollama's Modelfile, the GGUF header or the model's family."""
    top_p: Annotated[float | None, Flag(Group.DEFAULTS, min=0, max=1)]
    """Nucleus sampling; 1 turns it off."""
    top_k: Annotated[int | None, Flag(Group.DEFAULTS, min=0)]
    """Sample among this many best tokens; 0 turns it off."""
    min_p: Annotated[float | None, Flag(Group.DEFAULTS, min=0, max=1)]
    """The least probability, relative to the best token's; 0 turns it off."""
    repeat_penalty: Annotated[float | None, Flag(Group.DEFAULTS, min=0.01, max=100)]
    """Penalise recent tokens by a factor; 1 turns it off."""
    presence_penalty: Annotated[float | None, Flag(Group.DEFAULTS, min=-2, max=2)]
    """Penalise tokens that have appeared; 0 turns it off."""
    frequency_penalty: Annotated[float | None, Flag(Group.DEFAULTS, min=-2, max=2)]
    """Penalise tokens by how often they appeared; 0 turns it off."""
    seed: Annotated[int | None, Flag(Group.DEFAULTS)]
    """The seed for sampling. By default, it is random."""


@dataclass(frozen=True)
class ModelSettings:
    """Everything that can differ between two models. None leaves the choice to the server."""

    ctx_size: Annotated[int | None, Flag(Group.ENGINE, min=32, max=1 << 24)] = None
    """The context size in tokens, shared by all requests. By default, as much as the free memory and
    the model's trained size allow, and at most 65,536."""
    ctx_limit: int | None = None
    """The most context that the planner may choose by itself."""
    threads: Annotated[int | None, Flag(Group.ENGINE, min=1, max=512, local=True)] = None
    """CPU threads for inference. By default, one for each performance core."""
    gpu_layers: Annotated[int | None, Flag(Group.ENGINE, min=-1, max=1 << 20, local=True)] = None
    """Layers to offload to the GPU, with the output counting as one; -1 is all, and 0 is none. By
    default, as many as fit."""
    placement: Placement = field(default_factory=Placement)
    cache_type: Annotated[str, Flag(Group.ENGINE, choices=("f16", "q8_0", "q4_0"), local=True)] = (
        "f16"
    )
    """The data type of the KV cache. q8_0 halves its size, and q4_0 quarters it at some loss of
    quality."""
    upstream: Upstream | None = None
    parallel: Annotated[int, Flag(Group.ENGINE, min=1, max=128)] = 4
    """The most requests that are decoded at once. Any of them may use the whole context."""
    format: Annotated[str | None, Flag(Group.CALLS)] = None
    """The tool-call format: a name that the formats command lists, or a grammar file. By default, it is
    detected from the chat template."""
    chat_template: Annotated[Path | None, Flag(Group.CALLS)] = None
    """A Jinja file, or a tokenizer_config.json, that replaces the model's chat template."""
    cache_dir: Annotated[Path, Flag(Group.CACHE)] = CACHE_DIR
    """The folder for converted models and the prompt cache on disk. By default, the user's cache
    folder, such as ~/.cache/toolcall-proxy on Linux."""
    cache_ram: Annotated[int | None, Flag(Group.CACHE, min=0, local=True)] = None
    """MiB of RAM for cached prompts, for each model. By default, a quarter of what the model leaves
    free, up to 16 GiB, or half of it, up to 4 GiB, if that is more."""
    cache_disk: Annotated[int, Flag(Group.CACHE, min=0, local=True)] = 10240
    """MiB of disk for cached prompts, for all models together. They outlast a restart, and hold your
    conversations; 0 writes none."""
    read_ahead: Annotated[bool, Flag(Group.CACHE, local=True)] = True
    """Do not prefill the next prompt of a conversation while its user thinks."""
    keep_reasoning: Annotated[bool | None, Flag(Group.CACHE)] = None
    """Keep the reasoning of earlier tasks in the prompt. It takes context, but nothing has to be
    prefilled again. By default, it is kept if the chat template has a switch for it."""
    stable_prefix: Annotated[bool, Flag(Group.CACHE)] = False
    """Put the tools before the system text, so that they stay cached when that text changes. The model
    was not trained on this order."""
    stream_arguments: Annotated[bool, Flag(Group.CALLS)] = False
    """Stream a call's arguments as they are generated, so that a faulty call cannot be withdrawn. By
    default, and always for a strict tool, a call is sent when it is complete."""
    constrain: Annotated[bool, Flag(Group.CALLS)] = True
    """Have a faulty call written again only where a request demands a valid one, as with strict tools,
    tool_choice or response_format."""
    recover: Annotated[bool, Flag(Group.CALLS)] = True
    """Send a turn that has stalled as it is. By default, one that is empty, stops before an action,
    repeats itself or reasons up to its token limit gets one more try."""
    strict_tools: Annotated[bool, Flag(Group.CALLS)] = False
    """Treat every tool as strict, so that no call that breaks its schema is sent."""
    loop_limit: Annotated[int, Flag(Group.CALLS, min=0)] = 3072
    """End a turn after this many tokens of exact repetition in prose, or eight times as many in calls;
    0 turns it off."""
    draft: Annotated[bool, Flag(Group.ENGINE, local=True)] = True
    """Turn off speculative decoding, which also saves the memory that it takes."""
    draft_model: Annotated[str | None, Flag(Group.ENGINE, metavar="MODEL", local=True)] = None
    """A small model of the same vocabulary that drafts tokens, or a file with the model's MTP head,
    named like any model. It is used only while it is measured to save time."""
    mmproj: Annotated[str | None, Flag(Group.ENGINE, metavar="FILE")] = None
    """The vision projector's GGUF file, or 'none' to serve text only. By default, the one that comes
    with the model. Of several models, a file is the first one's."""
    tool_budget: Annotated[int | None, Flag(Group.CALLS, min=1)] = None
    """If the tools' definitions take more tokens than this, put a short index in the prompt, and add a
    definition when its tool is called."""
    sampling: Sampling = field(default_factory=Sampling)
    """What the `SamplingFlags` set."""
    stored_sampling: Sampling = field(default_factory=Sampling)
    """Ollama's parameters for the model, which `sampling` overrides."""
    system: Annotated[str | None, Flag(Group.DEFAULTS, metavar="TEXT")] = None
    """The system prompt of a request that has none. By default, that of Ollama's Modelfile, if any."""
    examples: tuple[Message, ...] = ()
    """The messages that begin every conversation, after its system prompt."""
    stop: tuple[str, ...] = ()
    """The stop strings of a request that has none."""
    max_tokens: Annotated[int | None, Flag(Group.DEFAULTS, min=1)] = None
    """The most tokens to generate. By default, until the context is full."""
    thinking: Annotated[bool | None, Flag(Group.DEFAULTS)] = None
    """Turn the model's reasoning on or off. By default, the chat template decides."""
    reasoning_budget: Annotated[int | None, Flag(Group.DEFAULTS, min=0)] = None
    """End the model's reasoning after this many tokens, and let it go on to its answer."""
    idle_unload: Annotated[float, Flag(Group.MODELS, min=0, max=1e9, metavar="SECONDS")] = 0
    """Free a model's memory when it has been unused for this long; 0 never does."""
    takes_turns: bool = False
    """Whether the model is unloaded whenever another of the server's models is used."""
