"""The flags that several commands share. Each can also be set by an environment variable."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from proxy.cli.completion import complete_model
from proxy.core.errors import InputError
from proxy.core.settings import Placement


def flag(name: str, help: str, panel: str | None = None, **limits: Any) -> Any:
    """An option with its variable: `--ctx-size` is also TOOLCALL_PROXY_CTX_SIZE."""
    bare = name.partition("/")[0].removeprefix("--")
    variable = f"TOOLCALL_PROXY_{bare.upper().replace('-', '_')}"
    return typer.Option(
        name, envvar=variable, show_envvar=False, help=help, rich_help_panel=panel, **limits
    )


MODEL_HELP = (
    "A GGUF file, a folder, a Hugging Face repository (owner/name) or URL, or a model that "
    "Ollama has stored. A suffix such as :Q4_K_M chooses the quantisation."
)
Model = Annotated[
    str | None,
    typer.Argument(
        envvar="TOOLCALL_PROXY_MODEL",
        show_envvar=False,
        help=MODEL_HELP,
        autocompletion=complete_model,
    ),
]
CacheDir = Annotated[
    Path,
    flag(
        "--cache-dir",
        "The folder for converted models and the prompt cache on disk.",
        "Cache",
        show_default=False,
    ),
]
Threads = Annotated[
    int | None,
    flag(
        "--threads",
        "CPU threads for inference. By default, one for each performance core.",
        "Engine",
        min=1,
        max=512,
    ),
]
GpuLayers = Annotated[
    int | None,
    flag(
        "--gpu-layers",
        "Layers to offload to the GPU; -1 is all, and 0 is none. By default, as many as fit.",
        "Engine",
        min=-1,
        max=1 << 20,
    ),
]
CtxSize = Annotated[
    int | None,
    flag(
        "--ctx-size",
        "The context size in tokens, shared by all requests. By default, it is chosen to suit "
        "the model and the free memory.",
        "Engine",
        min=32,
        max=1 << 24,
    ),
]
SplitMode = Annotated[
    Literal["layer", "tensor", "none", "row"],
    flag(
        "--split-mode",
        "How the model is split over several GPUs. 'row' is treated as 'layer'.",
        "Engine",
    ),
]
TensorSplit = Annotated[
    str, flag("--tensor-split", "Each GPU's share of the model, such as 3,1.", "Engine")
]
CpuMoe = Annotated[
    bool, flag("--cpu-moe", "Keep all experts of a mixture-of-experts model in RAM.", "Engine")
]
ExpertCache = Annotated[
    str,
    flag(
        "--expert-cache",
        "GPU memory for the most used of the experts that are in RAM. With auto, a CUDA card "
        "gives all that it can spare, unless that is measured to be slower.",
        "Engine",
        metavar="auto|off|MIB",
    ),
]
CacheType = Annotated[
    Literal["f16", "q8_0", "q4_0"], flag("--cache-type", "The data type of the KV cache.", "Engine")
]
Parallel = Annotated[
    int, flag("--parallel", "The most requests that are decoded at once.", "Engine", min=1, max=128)
]
NoDraft = Annotated[bool, flag("--no-draft", "Turn off speculative decoding.", "Engine")]
DraftModel = Annotated[
    str | None,
    flag(
        "--draft-model",
        "A small model of the same vocabulary that drafts tokens, named like any model. It is "
        "used only while it is measured to save time.",
        "Engine",
        metavar="MODEL",
        autocompletion=complete_model,
    ),
]
Mmproj = Annotated[
    str | None,
    flag(
        "--mmproj",
        "The vision projector's GGUF file, or 'none' to serve text only. By default, the one that "
        "comes with the model.",
        "Engine",
        metavar="FILE",
    ),
]
ServerUrl = Annotated[
    str | None, flag("--url", "The running server's URL. By default, http://127.0.0.1:8080.")
]
ServerKey = Annotated[str | None, flag("--api-key", "The server's API key, if it has one.")]


def draft_model_name(name: str | None, *, no_draft: bool) -> str | None:
    if name and no_draft:
        raise InputError("--draft-model and --no-draft contradict each other")
    return name or None


def placement(split_mode: str, tensor_split: str, expert_cache: str, *, cpu_moe: bool) -> Placement:
    shares = numbers(tensor_split, "--tensor-split takes shares such as 3,1")
    if shares and not any(shares):
        raise InputError(f"--tensor-split takes shares such as 3,1, not {tensor_split!r}")
    if not re.fullmatch(r"auto|off|[0-9]{1,9}", word := expert_cache.strip().lower()):
        raise InputError(
            f"--expert-cache takes auto, off or MiB such as 6000, not {expert_cache!r}"
        )
    mib = int(word) if word.isdigit() else {"auto": None, "off": 0}[word]
    if mib and split_mode == "tensor":
        raise InputError("--expert-cache MIB cannot be used with --split-mode tensor")
    return Placement(split_mode, shares, cpu_moe, mib)


def numbers(text: str, usage: str) -> tuple[float, ...]:
    """The numbers in a text such as "24,12". `usage` begins the error for any other text."""
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(re.fullmatch(r"\d{1,12}(\.\d+)?", part) for part in parts):
        raise InputError(f"{usage}, not {text!r}")
    return tuple(map(float, parts))
