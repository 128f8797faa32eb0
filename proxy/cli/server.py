"""Starting the server: what can fail quickly is tried first, and the model is loaded last."""

import contextlib
import gc
import json
import logging
import signal
import socket
from typing import Any

import uvicorn

from proxy.api.app import create_app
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
"""How long running requests get to finish, once the server is told to stop."""


def run_server(
    model: str | None,
    server_settings: ServerSettings,
    settings: ModelSettings,
    *,
    key_is_generated: bool,
) -> None:
    """Serve until a signal stops it. The calling thread becomes the event loop's."""
    _check_files(settings)
    host, port = server_settings.host, server_settings.port
    # The port is bound before the load, so that a port in use fails at once. Listening begins only
    # after the load, so that a client is refused until then, and is not left waiting.
    with _bind(host, port) as listener, contextlib.closing(_driver(model, settings)) as driver:
        loaded = LoadedModel(driver, settings)
        _log_model(loaded)
        if key_is_generated:
            key = server_settings.access.key
            _log.info("API key  %s (made now; see --api-key and --no-auth)", key)
        config = uvicorn.Config(
            create_app(loaded, server_settings),
            log_level="warning",
            lifespan="off",
            timeout_keep_alive=75,
        )
        hang_up = driver.hang_up if isinstance(driver, Interruptible) else lambda: None
        server = GracefulServer(config, _GRACE_SECONDS, hang_up)
        # Uvicorn handles signals only while it runs, and the driver saves the cache after that.
        # With Python's own handlers back in place, a signal would end the process before the save.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        _listen(listener, host)
        gc.freeze()  # all that is loaded by now stays, so the collector need not scan it again
        server.run([listener])


def _check_files(settings: ModelSettings) -> None:
    """Report a faulty grammar file or template now, and not after minutes of loading."""
    if settings.format:
        load_format(settings.format)
    if settings.chat_template:
        Template(read_text(settings.chat_template), origin=str(settings.chat_template))


def _log_model(model: LoadedModel) -> None:
    info, detection = model.info, model.detection
    _log.info("model    %s", info.name)
    _log.info("device   %s", info.device)
    _log.info("context  %d tokens", info.context_size)
    _log.info("format   %s (%s)", detection.format.name, detection.reason)


def _driver(model: str | None, settings: ModelSettings) -> Driver:
    if settings.upstream:
        from proxy.drivers.upstream.connecting import connect

        _warn_of_engine_flags(settings)
        return connect(settings.upstream, settings, _from_hub)
    # This import fails if llama.cpp is unusable, so it comes before the model's download.
    from proxy.drivers.llama.loading import load_engine

    local = resolve(model, settings.cache_dir)
    draft = resolve(settings.draft_model, settings.cache_dir).path if settings.draft_model else None
    with ollama_checks(local, settings.chat_template):
        return load_engine(local.path, local.name, settings, draft)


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
        "--no-read-ahead": not settings.read_ahead,
        "--no-draft": not settings.draft,
        "--draft-model": settings.draft_model,
    }
    if flags := [flag for flag, is_given in given.items() if is_given]:
        _log.warning("no effect with --upstream, which runs the model: %s", ", ".join(flags))


def _bind(host: str, port: int) -> socket.socket:
    """Where the host has both kinds of address, as localhost may, the IPv4 one is taken."""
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
