"""From the flags of `serve`, and its configuration file, to settings and models."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields

from proxy.cli.config import Config, Flags, ModelEntry
from proxy.cli.options import draft_model_name, placement
from proxy.core.errors import InputError, ProxyError
from proxy.core.request import Sampling
from proxy.core.settings import (
    NO_PROJECTOR,
    Access,
    ModelSettings,
    ServerSettings,
    Upstream,
)
from proxy.runtime.catalog import ANY, Aliases, is_pattern
from proxy.runtime.spec import ModelSpec, check_files, fetch_spec
from proxy.support.machine import is_loopback


class Lineup:
    """The models to serve with their settings, all checked. The first chat model is the default.

    Those of the command line come first, where the name of one of the file's tables means that table.
    """

    def __init__(self, models: list[str], config: Config, flags: Flags) -> None:
        """A model's own table overrides `flags`. A projector's file in those is the first model's."""
        # The variable is one model, whose path may have spaces in it.
        models = models or [*filter(None, [os.environ.get("TOOLCALL_PROXY_MODEL")])]
        tables = {entry.name: entry for entry in config.models}
        named = [tables.pop(model, ModelEntry(model)) for model in models]
        self._entries = [*named, *tables.values()] or [ModelEntry(None)]
        self._aliases = _aliases(self._entries)
        self._settings = []
        for entry in self._entries:
            with _naming(entry):
                self._settings.append(_model_settings(entry.model, flags | entry.flags))
                check_files(self._settings[-1])
            if flags["mmproj"] != NO_PROJECTOR:
                flags = flags | {"mmproj": None}

    def resolve(self) -> tuple[list[ModelSpec], Aliases]:
        """Each model with its files, which are downloaded now, and the name that each alias means."""
        specs: dict[str, ModelSpec] = {}
        typed: dict[str, str] = {}
        for entry, settings in zip(self._entries, self._settings, strict=True):
            with _naming(entry):
                spec = fetch_spec(entry.model, settings, entry.name)
            if spec.name in specs:
                raise InputError(
                    f"two models would have the name {spec.name}; give each its own in a --config file"
                )
            specs[spec.name] = spec
            if entry.model and not is_pattern(entry.model):  # as a URL with a query would be
                typed.setdefault(entry.model, spec.name)
        return list(specs.values()), [*typed.items(), *self._aliases]


def server_settings(flags: Flags) -> ServerSettings:
    host = flags["host"]
    access = Access(
        _api_key(flags["api_key"], host, no_auth=flags["no_auth"]),
        tuple(origin.rstrip("/") for origin in _split_at_commas(flags["allow_origin"])),
        (host, *_split_at_commas(flags["allow_host"])),
    )
    return ServerSettings(host, flags["port"], access, flags["max_queue"], flags["traces"])


def _model_settings(model: str | None, flags: Flags) -> ModelSettings:
    def named_alike(settings: type) -> Flags:
        return {each.name: flags[each.name] for each in fields(settings) if each.name in flags}

    derived = {
        "placement": placement(
            flags["split_mode"],
            flags["tensor_split"],
            flags["expert_cache"],
            cpu_moe=flags["cpu_moe"],
        ),
        "upstream": _upstream(model, flags),
        "cache_dir": flags["cache_dir"].expanduser(),
        "read_ahead": not flags["no_read_ahead"],
        "constrain": not flags["no_constrain"],
        "draft": not flags["no_draft"],
        "draft_model": draft_model_name(flags["draft_model"], no_draft=flags["no_draft"]),
        "sampling": Sampling(**named_alike(Sampling)),
    }
    return ModelSettings(**named_alike(ModelSettings) | derived)


def _upstream(model: str | None, flags: Flags) -> Upstream | None:
    kind, name = flags["upstream_kind"], flags["upstream_model"]
    if url := flags["upstream"]:
        if flags["mmproj"] not in (None, "", NO_PROJECTOR):
            raise InputError(
                "--mmproj FILE cannot be used with --upstream, which is sent only text"
            )
        return Upstream(url, kind, flags["upstream_key"], name or model, flags["upstream_timeout"])
    if kind or name:
        raise InputError("--upstream-kind and --upstream-model need --upstream URL")
    return None


def _aliases(entries: list[ModelEntry]) -> Aliases:
    names: dict[str, str] = {}
    for entry in entries:
        others = {other.name.lower() for other in entries if other.name and other is not entry}
        for alias in entry.aliases:
            if alias.lower() in others:
                raise InputError(f"{entry.where}.aliases: {alias} is the name of another model")
            other = names.setdefault(alias.lower(), entry.name or "")
            if other != entry.name and alias != ANY:
                raise InputError(f"{entry.where}.aliases: {alias} is also an alias of {other}")
    return [
        (alias, entry.name or "") for entry in entries for alias in dict.fromkeys(entry.aliases)
    ]


@contextmanager
def _naming(entry: ModelEntry) -> Iterator[None]:
    """An error about a model of the configuration file begins with its table."""
    try:
        yield
    except ProxyError as error:
        if not entry.where:
            raise
        raise InputError(f"{entry.where}: {error}") from None


def _api_key(given: str | None, host: str, *, no_auth: bool) -> str | None:
    """A server that other machines can reach gets a random key, unless the flags say otherwise."""
    if given and no_auth:
        raise InputError("--api-key and --no-auth contradict each other")
    if given and (given != given.strip() or not given.isascii() or not given.isprintable()):
        raise InputError("--api-key must be printable ASCII, with no space at its ends")
    return given or (None if no_auth or is_loopback(host) else f"sk-{secrets.token_urlsafe(24)}")


def _split_at_commas(values: list[str] | None) -> list[str]:
    """The values of a repeatable flag, each of which may be a list such as "a,b"."""
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]
