"""The servers that a run is sent to: how each is asked, started and measured.

A request is sent in the API that it was recorded in. Its `model`, its token limit and `stream` are
replaced. Each server renders its own prompt, so their prompts may differ in size.
"""

import json
import resource
import shutil
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from proxy.bench.peer import running_peer, status_of
from proxy.bench.replay import dates
from proxy.bench.replay.recording import CHAT, MESSAGES, OLLAMA, RESPONSES, Recorded
from proxy.core.errors import InputError
from proxy.support.child import serving
from proxy.support.client import Answer, Client, Json, ServerError
from proxy.support.running import running_servers

_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict")
_TEXT_FIELDS = ("text", "thinking", "partial_json", "stop_reason")
"""Those of a Messages delta that show that the model has begun, or ended."""
_OLLAMA_OUTPUT = ("content", "response", "thinking", "tool_calls", "done")
"""The same for a line of Ollama's stream."""

_SAMPLE_SECONDS = 0.05
_BLOCK_BYTES = 512


@dataclass(frozen=True)
class Measured:
    prompt_tokens: int
    cached_tokens: int
    first_seconds: float


@dataclass(frozen=True)
class ReadAhead:
    """A server's prefill while it is idle: the tokens that are still to do, and all it has done."""

    pending: int = 0
    total: int = 0


class ReplayClient(Client):
    """A client that also speaks Messages, Responses and Ollama's API, as far as their usage goes."""

    def measure(self, recorded: Recorded, max_tokens: int) -> Measured:
        """The request is streamed, so that the time to its first token is known."""
        path = recorded.path
        if path in OLLAMA:
            return self._measure_ollama(recorded, max_tokens)
        body = {key: value for key, value in recorded.body.items() if key not in _LIMITS}
        body["max_output_tokens" if path == RESPONSES else "max_tokens"] = max_tokens
        body |= {"model": self.model_name, "stream": True}
        if path == CHAT:
            body["stream_options"] = {"include_usage": True}
        usage: Json = {}
        began, first_seconds = time.perf_counter(), 0.0
        with self._request("POST", path.removeprefix("/v1"), body) as response:
            for event in _events(response.iter_lines()):
                # The Responses API, and the first event of Messages, wrap their fields.
                inner = event.get("response") or event.get("message")
                fields = inner if isinstance(inner, dict) else event
                if fields.get("error") or event.get("type") == "error":
                    raise self._error_for(500, fields)
                if not first_seconds and _has_output(event):
                    first_seconds = time.perf_counter() - began
                for given in (event.get("timings"), fields.get("usage")):
                    usage |= {k: v for k, v in (given or {}).items() if v is not None}
            counts = _counts(path, usage)
        if counts is None:
            raise self._uncounted()
        return Measured(*counts, first_seconds or time.perf_counter() - began)

    def _measure_ollama(self, recorded: Recorded, max_tokens: int) -> Measured:
        """The recorded `keep_alive` is left out, since it could unload the model in mid-run."""
        body = {key: value for key, value in recorded.body.items() if key != "keep_alive"}
        options = (body.get("options") or {}) | {"num_predict": max_tokens}
        body |= {"model": self.model_name, "stream": True, "options": options}
        piece: Json = {}
        began, first_seconds = time.perf_counter(), 0.0
        with self._request("POST", self.url + recorded.path, body) as response:
            for piece in map(json.loads, response.iter_lines()):
                if piece.get("error"):
                    raise self._error_for(500, piece)
                said = piece | (piece.get("message") or {})
                if not first_seconds and any(said.get(name) for name in _OLLAMA_OUTPUT):
                    first_seconds = time.perf_counter() - began
            counts = [piece.get(f"prompt_eval_{name}") for name in ("count", "cached_count")]
            if counts[0] is None or counts[1] is None:
                raise self._uncounted()
            return Measured(int(counts[0]), int(counts[1]), first_seconds)

    def _uncounted(self) -> ServerError:
        return ServerError(f"{self.url} did not say how many prompt tokens it had cached", 200)

    def prefetch(self) -> ReadAhead:
        """A server without these metrics is taken not to read ahead."""
        try:
            with self._request("GET", f"{self.url}/metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
                values = {each.name: each.value for family in families for each in family.samples}
        except ServerError:
            return ReadAhead()
        names = ("pending_tokens", "tokens_total")
        return ReadAhead(*(int(values.get(f"toolcall_proxy_read_ahead_{n}", 0)) for n in names))

    def last_trace(self) -> Json:
        """What the inspector of our own server has on its latest request."""
        newest = self._get("/inspector/requests")["requests"][0]["id"]
        return self._get(f"/inspector/requests/{newest}")

    def _get(self, path: str) -> Json:
        with self._request("GET", self.url + path) as response:
            return dict(json.loads(response.read()))


def _events(lines: Iterator[str]) -> Iterator[Json]:
    for line in lines:
        if line.startswith("data:") and line[5:].strip() != "[DONE]":
            yield json.loads(line[5:])


def _has_output(event: Json) -> bool:
    """Whether the event carries generated text. Those that open or keep up a stream do not."""
    delta, chunk = event.get("delta"), Answer()
    if isinstance(delta, dict):
        return any(delta.get(name) for name in _TEXT_FIELDS)
    chunk.add(event)
    return bool(delta or chunk.text or chunk.reasoning or chunk.calls or chunk.finish)


def _counts(path: str, usage: Json) -> tuple[int, int] | None:
    """The prompt's tokens and its cached ones. `usage` also holds llama-server's `timings`."""
    name = "prompt_tokens" if path == CHAT else "input_tokens"
    details = usage.get(f"{name}_details") or {}
    cached = usage.get("cache_read_input_tokens", details.get("cached_tokens"))
    cached = usage.get("cache_n") if cached is None else cached
    if cached is None or name not in usage:
        return None
    # The Messages API alone leaves the tokens of the cache out of its count.
    apart = cached + usage.get("cache_creation_input_tokens", 0) if path == MESSAGES else 0
    return int(usage[name] + apart), int(cached)


@dataclass
class Footprint:
    """Over all of a server's starts. The fields are part of the JSON file's format."""

    written_bytes: int = 0
    """As the system counts them, which leaves out a file system in RAM."""
    peak_ram_bytes: int = 0

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Count the child processes that are started within the block, and have ended with it."""
        own, ended = psutil.Process(), threading.Event()
        earlier = set(own.children(recursive=True))

        def sample() -> None:
            while not ended.wait(_SAMPLE_SECONDS):
                with suppress(psutil.Error):
                    children = set(own.children(recursive=True)) - earlier
                    size = sum(child.memory_info().rss for child in children)
                    self.peak_ram_bytes = max(self.peak_ram_bytes, size)

        written, sampler = _written_by_children(), threading.Thread(target=sample)
        sampler.start()
        try:
            yield
        finally:
            ended.set()
            sampler.join()
            self.written_bytes += _written_by_children() - written


def _written_by_children() -> int:
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_oublock * _BLOCK_BYTES


class Server(ABC):
    """A server that a replay uses. Leaving `running` and entering it again is a restart."""

    can_restart = True
    footprint: Footprint | None = None
    """It is known only of a server that is started here."""

    @abstractmethod
    def running(self) -> AbstractContextManager[ReplayClient]:
        """The block begins once the server is ready."""

    @abstractmethod
    def set_date(self, *, next_day: bool) -> bool:
        """Give the running server the run's first day or the next one. False if that cannot be."""


class OwnServer(Server):
    """Our server in a child process. Each start uses the same `cache_dir`."""

    def __init__(self, model: Path, flags: Sequence[str], cache_dir: Path) -> None:
        # The last value of a flag counts, and the replay depends on these three.
        fixed = ("--cache-dir", cache_dir, "--traces", 1, "--host", "127.0.0.1")
        self._arguments = [model, *flags, *fixed]
        self._cache_dir = cache_dir
        self.footprint = Footprint()

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        with serving(*self._arguments, module=dates.__name__) as child:
            self._process = child.process
            (server,) = running_servers(self._cache_dir)
            yield ReplayClient(child.url, server.token)

    def set_date(self, *, next_day: bool) -> bool:
        self._process.send_signal(dates.NEXT_DAY_SIGNAL if next_day else dates.FIRST_DAY_SIGNAL)
        return True


class OtherServer(Server):
    """The server at a URL. With a `command`, this object starts and stops it, and else it must run."""

    def __init__(self, url: str, key: str | None, command: Sequence[str]) -> None:
        """Fails at once if it can, and not after our own server has had its turn."""
        self._client = ReplayClient(url, key)
        self._command = command
        self.url = self._client.url
        self.can_restart = bool(command)
        self.footprint = Footprint() if command else None
        if not command:
            self._client.model()
        elif not shutil.which(command[0]):
            raise InputError(f"--against-command: there is no program {command[0]!r}")
        elif status_of(self._client):
            raise InputError(f"a server already runs at {self.url}; --against-command starts one")

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        with running_peer(self._command, self._client) if self._command else nullcontext():
            yield self._client

    def set_date(self, *, next_day: bool) -> bool:
        return not next_day
