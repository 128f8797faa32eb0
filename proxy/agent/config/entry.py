"""One MCP server's entry in a configuration, whichever client it was written for, and its secrets."""

import json
import re
from typing import Annotated, Any, Literal
from urllib.parse import unquote

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

_SECRETS_IN_TEXT = (
    re.compile(r"://[^/\s]*?:([^/\s]+)@"),
    re.compile(r"(?i)(?:key|token|secret|password|auth)\w*[=: ]+(?:bearer |basic )?([^&\s]+)"),
)
"""A URL's password, and the value of a flag or parameter that is named like a secret."""
_URL = re.compile(r"(?i)(https?://)(?:[^/\s]*@)?([^/?#\s'\"]*)[^\s'\"]*")
"""Only the scheme and the host are shown, since some services put a key in the path."""
_SHORTEST_SECRET = 4
"""Hiding a value such as `1` would only garble the error."""


def without_nulls(value: Any) -> Any:
    """A key that is null counts as one that is missing."""
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


def _as_text(value: Any) -> Any:
    """A number or a Boolean may have been written without its quotes."""
    return json.dumps(value) if isinstance(value, int | float) else value


_Text = Annotated[str, BeforeValidator(_as_text)]
_Texts = Annotated[dict[str, _Text], BeforeValidator(without_nulls)]


def _spelled(*names: str, default: Any = None) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


class ServerEntry(BaseModel):
    """A `command` to start, or a `url` to connect to. The aliases are other clients' spellings."""

    type: (
        Literal[
            "stdio",
            "local",
            "http",
            "remote",
            "streamable-http",
            "streamable_http",
            "streamableHttp",
            "sse",
        ]
        | None
    ) = _spelled("type", "transport")
    command: _Text = ""
    args: list[_Text] = []
    env: _Texts = _spelled("env", "environment", default={})
    env_file: str = _spelled("envFile", default="")
    cwd: _Text = ""
    url: str = _spelled("url", "serverUrl", "httpUrl", default="")
    headers: _Texts = {}
    included_tools: list[str] = _spelled(
        "includeTools", "enabledTools", "enabled_tools", "tools", default=["*"]
    )
    excluded_tools: list[str] = _spelled("excludeTools", default=[])
    disabled_tools: list[str] = _spelled("disabledTools", "disabled_tools", default=[])

    @classmethod
    def keys(cls) -> set[str]:
        """The keys that are read, in every spelling."""
        return {
            str(key)
            for name, field in cls.model_fields.items()
            for key in getattr(field.validation_alias, "choices", [name])
        }


class Secrets:
    """Keeps an entry's secrets out of errors, since servers and libraries quote what they got.

    `filled` has the values that came from outside the file, which are shown as their variables.
    """

    def __init__(self, entry: ServerEntry, filled: dict[str, str]) -> None:
        line = " ".join([entry.command, *entry.args, entry.url])
        values = [found for pattern in _SECRETS_IN_TEXT for found in pattern.findall(line)]
        values += [*entry.env.values(), *entry.headers.values()]
        values += [header.rpartition(" ")[2] for header in entry.headers.values()]
        self._labels = {
            spelling: label
            for value, label in (dict.fromkeys(values, "***") | filled).items()
            for spelling in (value.strip(), unquote(value), *value.splitlines())
            if len(spelling) >= _SHORTEST_SECRET
        }

    def redact(self, error: str) -> str:
        if self._labels:
            longest_first = "|".join(map(re.escape, sorted(self._labels, key=len, reverse=True)))
            error = re.sub(longest_first, lambda found: self._labels[found[0]], error)
        return _URL.sub(r"\1\2", error)
