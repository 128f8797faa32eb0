"""Reads the `mcpServers` JSON file that MCP clients commonly use to list their servers."""

import os
import re
import sys
from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from proxy.core.errors import InputError
from proxy.support.files import read_json_values

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
"""`${NAME}`, `${env:NAME}` or `${NAME:-default}`."""


class ServerEntry(BaseModel):
    """A `command` to start, or a `url` to connect to. The aliases are other clients' spellings."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: (
        Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"]
        | None
    ) = Field(None, validation_alias=AliasChoices("type", "transport"))
    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = Field(None, validation_alias=AliasChoices("url", "serverUrl", "httpUrl"))
    headers: dict[str, str] | None = None


def read_config(path: Path) -> dict[str, ServerEntry]:
    values = [value for _, value in read_json_values(path)]
    top = values[0] if len(values) == 1 and isinstance(values[0], dict) else {}
    listed = top.get("mcpServers", top.get("servers"))
    if not isinstance(listed, dict):
        raise InputError(f'{path} must hold one JSON object with "mcpServers" in it')
    servers = {}
    for name, entry in listed.items():
        where = f"{path}: server {name!r}"
        if isinstance(entry, dict) and (
            entry.get("disabled") is True or entry.get("enabled") is False
        ):
            continue
        try:
            servers[name] = ServerEntry.model_validate(_expanded(entry, where))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                ": ".join([where, *map(str, problem["loc"][:1]), problem["msg"]])
            ) from None
        if bool(servers[name].command) == bool(servers[name].url):
            raise InputError(f'{where} needs either "command" or "url"')
    if not servers:
        raise InputError(f"{path} names no server that is enabled")
    return servers


def _expanded(value: Any, where: str) -> Any:
    """`value` with environment variables filled in. `${PYTHON}` defaults to this interpreter."""

    def variable(found: re.Match[str]) -> str:
        fallback = sys.executable if found[1] == "PYTHON" and found[2] is None else found[2]
        text = os.environ.get(found[1], fallback)
        if text is None:
            raise InputError(f"{where} uses the variable {found[1]}, which is not set")
        return text

    if isinstance(value, dict):
        return {key: _expanded(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, where) for item in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value
