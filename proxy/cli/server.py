"""Starting the server: what can fail quickly is tried first, and the model is loaded last."""

import contextlib
import gc
import json
import logging
import signal
import socket
from typing import Any

import uvicorn

from proxy.api.http.app import create_app
from proxy.api.http.shutdown import GracefulServer
from proxy.core.errors import InputError, ProxyError
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers import Driver, Interruptible
from proxy.formats import load_format
from proxy.models.hub import download, tokenizer_config
from proxy.models.ollama_checks import ollama_checks
from proxy.models.resolve import resolve
from proxy.prompt.template import Template
from proxy.runtime.model import LoadedModel
from proxy.support.files import read_text

_log = logging.getLogger("proxy")
_GRACE_SECONDS = 20


def run_server(
    model: str | None, server_settings: ServerSettings, settings: ModelSettings, *, made_key: bool
) -> None:
    if settings.format:
        load_format(settings.format)
    if settings.chat_template:
        Template(read_text(settings.chat_template), origin=str(settings.chat_template))
    host, port = server_settings.host, server_settings.port
    with _bound(host, port) as listener, contextlib.closing(_driver(model, settings)) as driver:
        loaded = LoadedModel(driver, settings)
        info, detection = loaded.info, loaded.detection
        _log.info("model    %s", info.name)
        _log.info("device   %s", info.device)
        _log.info("context  %d tokens", info.context_size)
        _log.info("format   %s (%s)", detection.format.name, detection.reason)
        if made_key:
            _log.info(
                "API key  %s (made now; see --api-key and --no-auth)", server_settings.access.key
            )
        config = uvicorn.Config(
            create_app(loaded, server_settings),
            log_level="warning",
            lifespan="off",
            timeout_keep_alive=75,
        )
        hang_up = driver.hang_up if isinstance(driver, Interruptible) else lambda: None
        server = GracefulServer(config, _GRACE_SECONDS, hang_up)
        # Uvicorn hears signals only while it runs, and the cache is saved after that.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        _listen(listener, host)
        gc.freeze()
        server.run([listener])


def _driver(model: str | None, settings: ModelSettings) -> Driver:
    if settings.upstream:
        from proxy.drivers.upstream.connecting import connect

        _warn_of_engine_flags(settings)
        return connect(settings.upstream, settings, _from_hub)
    from proxy.drivers.llama.loading import load_engine  # before gigabytes are fetched in vain

    local = resolve(model, settings.cache_dir)
    with ollama_checks(local, settings.chat_template):
        return load_engine(local.path, local.name, settings)


def _from_hub(repository: str, kind: str) -> dict[str, Any]:
    """A repository's "tokenizer" or "generation" configuration. Empty if the hub lacks it."""
    if kind == "tokenizer":
        return tokenizer_config(repository)
    with contextlib.suppress(ProxyError, ValueError, TypeError):
        return dict(json.loads(read_text(download(repository, ["generation_config.json"])[0])))
    return {}


def _warn_of_engine_flags(settings: ModelSettings) -> None:
    defaults = ModelSettings()
    given = {
        "--threads": settings.threads,
        "--gpu-layers": settings.gpu_layers is not None,
        "--split-mode": settings.placement.split_mode != defaults.placement.split_mode,
        "--tensor-split": settings.placement.tensor_split,
        "--cpu-moe": settings.placement.cpu_moe,
        "--cache-type": settings.cache_type != defaults.cache_type,
        "--cache-ram": settings.cache_ram != defaults.cache_ram,
        "--cache-disk": settings.cache_disk != defaults.cache_disk,
        "--no-draft": not settings.draft,
    }
    if flags := [flag for flag, is_given in given.items() if is_given]:
        _log.warning("no effect with --upstream, which runs the model: %s", ", ".join(flags))


def _bound(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
        family, kind, protocol, _, address = min(
            found, key=lambda entry: entry[0] != socket.AF_INET
        )
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(host, port, error) from None
    return listener


def _listen(listener: socket.socket, host: str) -> None:
    port = listener.getsockname()[1]
    try:
        listener.listen(2048)
    except OSError as error:
        raise _cannot_listen(host, port, error) from None
    _log.info("ready    http://%s:%d/v1", f"[{host}]" if ":" in host else host, port)


def _cannot_listen(host: str, port: int, error: Exception) -> InputError:
    cause = getattr(error, "strerror", None) or error
    return InputError(
        f"cannot listen on {host} port {port}: {cause}; choose another --port or --host"
    )
