"""`serve`. `settings.py` finds the models that it names, and `server.py` starts the server."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from proxy.cli.completion import complete_model
from proxy.cli.options import (
    MODEL_HELP,
    MODEL_VARIABLE,
    SETTINGS,
    option,
    server_settings,
    with_flags,
)
from proxy.core.settings import Group


@with_flags(*SETTINGS)
def serve(
    context: typer.Context,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL]...",
            help=f"{MODEL_HELP} Of several, the first is the default. {MODEL_VARIABLE} can name one.",
            autocompletion=complete_model,
        ),
    ] = None,
    config: Annotated[
        Path | None,
        option(
            "config",
            "A TOML file of these flags, which can give each model its own, and aliases.",
            rich_help_panel=Group.MODELS.value,
        ),
    ] = None,
    **flags: Any,
) -> None:
    """Serve models behind the OpenAI, Anthropic and Ollama APIs.

    Every flag is also an environment variable: --ctx-size is TOOLCALL_PROXY_CTX_SIZE.
    """
    from proxy.cli.config import read_config
    from proxy.cli.server import run_server
    from proxy.cli.settings import Lineup

    top, tables = read_config(config) if config else ({}, [])
    for key, value in top.items():
        source = context.get_parameter_source(key)
        if source and source.name == "DEFAULT":
            flags[key] = value
    settings = server_settings(flags)
    if settings.verbose:
        logging.getLogger("proxy").setLevel(logging.DEBUG)
    key_is_generated = settings.access.key != (flags["api_key"] or None)
    run_server(Lineup(models or [], tables, flags), settings, key_is_generated=key_is_generated)
