"""Flags that are also environment variables."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from proxy.core.errors import InputError


def flag(name: str, help: str, panel: str | None = None, **limits: Any) -> Any:
    bare = name.partition("/")[0].removeprefix("--")
    variable = f"TOOLCALL_PROXY_{bare.upper().replace('-', '_')}"
    return typer.Option(
        name, envvar=variable, show_envvar=False, help=help, rich_help_panel=panel, **limits
    )


Model = Annotated[
    str | None,
    typer.Argument(
        envvar="TOOLCALL_PROXY_MODEL",
        show_envvar=False,
        help="A GGUF file, a folder, owner/name or a URL on the hub (:Q4_K_M chooses), "
        "or a model that Ollama has stored.",
    ),
]
CacheDir = Annotated[
    Path,
    flag(
        "--cache-dir", "Where converted models and saved prompts go.", "Cache", show_default=False
    ),
]
Threads = Annotated[
    int | None,
    flag("--threads", "By default, one for each performance core.", "Engine", min=1, max=512),
]
GpuLayers = Annotated[
    int | None,
    flag(
        "--gpu-layers",
        "Layers on the GPU. By default, all that fit.",
        "Engine",
        min=-1,
        max=1 << 20,
    ),
]
CtxSize = Annotated[
    int | None,
    flag(
        "--ctx-size",
        "Tokens of context. By default, what model and memory allow.",
        "Engine",
        min=32,
        max=1 << 24,
    ),
]
SplitMode = Annotated[
    Literal["layer", "tensor", "none", "row"],
    flag("--split-mode", "How several GPUs share the model. row acts as layer.", "Engine"),
]
TensorSplit = Annotated[str, flag("--tensor-split", "Each GPU's share, such as 3,1.", "Engine")]
CpuMoe = Annotated[bool, flag("--cpu-moe", "Keep all of a model's experts in RAM.", "Engine")]
CacheType = Annotated[
    Literal["f16", "q8_0", "q4_0"], flag("--cache-type", "The precision of the context.", "Engine")
]
Parallel = Annotated[
    int, flag("--parallel", "Answers generated at once.", "Engine", min=1, max=128)
]
ServerUrl = Annotated[str | None, flag("--url", "The server. By default, http://127.0.0.1:8080.")]
ServerKey = Annotated[str | None, flag("--api-key", "The server's key, if it has one.")]


def tensor_shares(text: str) -> tuple[float, ...]:
    shares = numbers(text, "--tensor-split takes shares such as 3,1")
    if shares and not any(shares):
        raise InputError(f"--tensor-split takes shares such as 3,1, not {text!r}")
    return shares


def numbers(text: str, rule: str) -> tuple[float, ...]:
    """The numbers in a list with commas. `rule` begins the error for any other text."""
    parts = [part.strip() for part in text.split(",")] if text else []
    if not all(re.fullmatch(r"\d{1,12}(\.\d+)?", part) for part in parts):
        raise InputError(f"{rule}, not {text!r}")
    return tuple(map(float, parts))
