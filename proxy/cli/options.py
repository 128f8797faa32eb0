"""Flags that are also environment variables."""

from pathlib import Path
from typing import Annotated, Any

import typer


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
        help="A GGUF file, a folder of safetensors, or owner/name on the hub, optionally with :Q4_K_M.",
    ),
]
CacheDir = Annotated[
    Path,
    flag(
        "--cache-dir", "Where converted models and saved prompts go.", "Cache", show_default=False
    ),
]
Threads = Annotated[
    int | None, flag("--threads", "By default, one for each core.", "Engine", min=1, max=512)
]
GpuLayers = Annotated[
    int | None,
    flag("--gpu-layers", "Layers on the GPU. By default, all.", "Engine", min=-1, max=1 << 20),
]
ServerUrl = Annotated[str | None, flag("--url", "The server. By default, http://127.0.0.1:8080.")]
ServerKey = Annotated[str | None, flag("--api-key", "The server's key, if it has one.")]
