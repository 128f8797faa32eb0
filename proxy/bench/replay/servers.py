"""The servers that a run is sent to: how each is asked, started and measured.

A request is sent in the API that it was recorded in. Its `model`, its token limit and `stream` are
replaced. Each server renders its own prompt, so their prompts may differ in size.
"""

import json
import resource
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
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

_PENDING_METRIC = "toolcall_proxy_read_ahead_pending_tokens"
_PREFETCHED_METRIC = "toolcall_proxy_read_ahead_tokens_total"
_SAMPLE_SECONDS = 0.05
_BLOCK_BYTES = 512


class ReplayClient(Client):
    """A client that also speaks Messages, Responses and Ollama's API, as far as their usage goes."""

    def measure(self, recorded: Recorded, max_tokens: int) -> tuple[int, int, float]:
        """The prompt's tokens, its cached ones, and the seconds to the first token of the stream."""
        body = _limited(recorded, max_tokens) | {"model": self.model_name, "stream": True}
        usage: Json = {}
        began, first_seconds = time.perf_counter(), 0.0
        with self._request("POST", self.url + recorded.path, body) as response:
            for event in _events(response.iter_lines()):
                # The Responses API, the first event of Messages, and Ollama's chat wrap their fields.
                inner = event.get("response") or event.get("message")
                fields = event | inner if isinstance(inner, dict) else event
                if fields.get("error") or event.get("type") == "error":
                    raise self._error_for(500, fields)
                if not first_seconds and _has_output(recorded.path, fields):
                    first_seconds = time.perf_counter() - began
                given = (event if recorded.path in OLLAMA else fields.get("usage")) or {}
                for counts in (event.get("timings") or {}, given):
                    usage |= {key: value for key, value in counts.items() if value is not None}
            if not (tokens := _prompt_tokens(recorded.path, usage)):
                cause = "did not say how many prompt tokens it had cached"
                raise ServerError(f"{self.url} {cause}", 200)
        return *tokens, first_seconds or time.perf_counter() - began

    def prefetch_tokens(self) -> tuple[int, int]:
        """Those that are still to do, and all that are done. A server without the metrics has none."""
        try:
            with self._request("GET", f"{self.url}/metrics") as response:
                families = text_string_to_metric_families(response.read().decode())
                values = {each.name: each.value for family in families for each in family.samples}
        except ServerError:
            return 0, 0
        return int(values.get(_PENDING_METRIC, 0)), int(values.get(_PREFETCHED_METRIC, 0))

    def last_trace(self) -> Json:
        """What the inspector of our own server has on its latest request."""
        newest = self._get("/inspector/requests")["requests"][0]["id"]
        return self._get(f"/inspector/requests/{newest}")

    def _get(self, path: str) -> Json:
        with self._request("GET", self.url + path) as response:
            return dict(json.loads(response.read()))


def _limited(recorded: Recorded, max_tokens: int) -> Json:
    """The body with this limit. Ollama's `keep_alive` is left out, since it could unload the model."""
    if recorded.path in OLLAMA:
        body = {key: value for key, value in recorded.body.items() if key != "keep_alive"}
        return body | {"options": (body.get("options") or {}) | {"num_predict": max_tokens}}
    body = {key: value for key, value in recorded.body.items() if key not in _LIMITS}
    body["max_output_tokens" if recorded.path == RESPONSES else "max_tokens"] = max_tokens
    return body | ({"stream_options": {"include_usage": True}} if recorded.path == CHAT else {})


def _events(lines: Iterator[str]) -> Iterator[Json]:
    """The objects of a stream of server-sent events, or of Ollama's JSON Lines."""
    texts = (line.removeprefix("data:").strip() for line in lines)
    return (json.loads(text) for text in texts if text.startswith("{"))


def _has_output(path: str, event: Json) -> bool:
    """Whether the event carries generated text. Those that open or keep up a stream do not."""
    if path in OLLAMA:
        return any(event.get(name) for name in _OLLAMA_OUTPUT)
    delta, chunk = event.get("delta"), Answer()
    if isinstance(delta, dict):
        return any(delta.get(name) for name in _TEXT_FIELDS)
    chunk.add(event)
    return bool(delta or chunk.text or chunk.reasoning or chunk.calls or chunk.finish)


def _prompt_tokens(path: str, usage: Json) -> tuple[int, int] | None:
    """All of them, and the cached ones. `usage` also holds llama-server's `timings`."""
    if path in OLLAMA:
        name, cached = "prompt_eval_count", usage.get("prompt_eval_cached_count")
    else:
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
    """What a server takes of the machine over all its starts. The JSON file holds these fields."""

    written_bytes: int = 0
    """The system counts them, and leaves out a file system in RAM."""
    peak_ram_bytes: int = 0
    """A thread samples the resident size of the server's processes."""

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


class OwnServer:
    """Our server in a child process. Each start uses the same `cache_dir`."""

    def __init__(self, model: Path, flags: Sequence[str], cache_dir: Path) -> None:
        # The last value of a flag counts, and the replay depends on these three.
        fixed = ("--cache-dir", cache_dir, "--traces", 1, "--host", "127.0.0.1")
        self._arguments = [model, *flags, *fixed]
        self._cache_dir = cache_dir
        self.footprint = Footprint()

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        with self.footprint.measuring(), serving(*self._arguments, module=dates.__name__) as child:
            self._process = child.process
            (server,) = running_servers(self._cache_dir)
            yield ReplayClient(child.url, server.token)

    def set_date(self, *, next_day: bool) -> bool:
        self._process.send_signal(dates.NEXT_DAY_SIGNAL if next_day else dates.FIRST_DAY_SIGNAL)
        return True


class OtherServer:
    """The server at a URL. With a `command`, this object starts and stops it, and else it must run."""

    def __init__(self, url: str, key: str | None, command: Sequence[str]) -> None:
        """Fails at once if it can, and not after our own server has had its turn."""
        self._client = ReplayClient(url, key)
        self._command = command
        self.url = self._client.url
        self.footprint = Footprint() if command else None
        """Only a server that is started here has one, and only such a server can be restarted."""
        if not command:
            self._client.model()
        elif not shutil.which(command[0]):
            raise InputError(f"--against-command: there is no program {command[0]!r}")
        elif status_of(self._client):
            raise InputError(f"a server already runs at {self.url}; --against-command starts one")

    @contextmanager
    def running(self) -> Iterator[ReplayClient]:
        with ExitStack() as stack:
            if self.footprint:
                stack.enter_context(self.footprint.measuring())
                stack.enter_context(running_peer(self._command, self._client))
            yield self._client

    def set_date(self, *, next_day: bool) -> bool:
        return not next_day


Server = OwnServer | OtherServer
"""The block of `running` begins once the server is ready, and entering it again is a restart.

`set_date` gives the running server the run's first day or the next one, and says whether it could.
"""
