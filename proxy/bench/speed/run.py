"""The sections of `bench speed`, and the servers that they send their requests to."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

import psutil

from proxy.bench.speed import workloads
from proxy.bench.speed.figures import (
    BARE,
    NO_DRAFT,
    OTHER,
    OURS,
    Figure,
    Rates,
    added_milliseconds,
    rate_and_ratios,
    shared_flags,
    speculative_gain,
)
from proxy.bench.speed.in_process import InProcessModel
from proxy.bench.speed.python_time import python_time_figures, sampling_figures
from proxy.bench.speed.workloads import ask
from proxy.core.errors import ModelError
from proxy.core.settings import NO_PROJECTOR, ModelSettings
from proxy.support.child import ServerProcess, serving
from proxy.support.client import Client, Json

SECTIONS = (
    "plain",
    "streams",
    "calls",
    "drafts",
    "turn",
    "restart",
    "constraint",
    "sampling",
    "python",
    "memory",
    "hop",
)
"""The values of `--only`. Each is the name of a method of `SpeedBenchmark`."""

_Measure = Callable[[Client, int], float]
"""Takes one measurement of a server, given the number of the round."""

_MIB = 1 << 20
_CONTEXT_TOKENS = 4096
_MEMORY_CACHE_MIB = 32
"""The `--cache-ram` of the memory section. It is small, so that the cache fills up early."""
_MEMORY_REQUESTS = 1000
_IN_PROCESS = "the server's process"
_HOP_ROUNDS, _HOP_TOKENS = 20, 24
"""The hop costs less than a machine's speed drifts in a second. So each repeat has many short rounds."""


class SpeedBenchmark(ExitStack):
    """One run of `bench speed`, as a context manager.

    It keeps a copy of the model in this process, a temporary cache folder, and two servers in child
    processes: one with speculative decoding and one without. Each server starts when a section first
    needs it, and runs until the exit. All copies of the model must be placed alike on the devices.
    """

    def __init__(
        self, model: Path, settings: ModelSettings, against: Client | None, repeats: int
    ) -> None:
        super().__init__()
        self._model = model
        self._settings = settings
        self._against = against
        self._repeats = repeats
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self.in_process = self.enter_context(InProcessModel(model, settings, _CONTEXT_TOKENS))
        self._decode_tokens = workloads.decode_tokens(self.in_process.bare_decode_rate(8))
        self._prefill_tokens = min(max(self._decode_tokens * 4, 128), 1024)

    def plain(self) -> Iterator[Figure]:
        """Decode and prefill of one request, against a bare loop and the other server."""
        model, decoded, prefilled = self.in_process, self._decode_tokens, self._prefill_tokens
        rates = _run_rounds(
            partial(workloads.decode_rate, tokens=decoded),
            self._servers_without_drafts,
            self._repeats,
            bare=partial(model.bare_decode_rate, decoded),
        )
        yield from rate_and_ratios("Decode", rates, least=0.95)
        rates = _run_rounds(
            lambda client, _: workloads.prefill_rate(client, model.filler(prefilled)),
            self._servers,
            self._repeats,
            bare=partial(model.bare_prefill_rate, prefilled),
        )
        yield from rate_and_ratios("Prefill", rates, least=0.95)

    def streams(self) -> Iterator[Figure]:
        """The throughput of four requests at once."""
        rate = partial(workloads.streams_rate, tokens=self._decode_tokens)
        rates = _run_rounds(rate, self._servers_without_drafts, self._repeats)
        yield from rate_and_ratios("Four concurrent streams", rates, least=0.95)

    def calls(self) -> Iterator[Figure]:
        """Short tool calls, another one in each round, with one round more than the other sections."""
        bodies = workloads.short_calls()[: self._repeats + 1]
        servers = self._servers | {NO_DRAFT: self._ours_without_drafts}
        rates = _run_rounds(lambda client, n: _cached_rate(client, bodies[n]), servers, len(bodies))
        yield from rate_and_ratios("Short tool calls", rates, least=1.15)
        per_pass = self.in_process.tokens_per_pass(bodies)
        name = "Short tool calls, speculative decoding with full-length drafts"
        yield Figure(name, per_pass, "tokens per forward pass", least=2.5)

    def drafts(self) -> Iterator[Figure]:
        """Speculative decoding on and off: on prose, where drafts often miss, and on copied code."""
        servers = {OURS: self._servers[OURS], NO_DRAFT: self._ours_without_drafts}
        measures: dict[str, _Measure] = {
            # The offset chooses other stories than the section `plain` has sent.
            "Prose": lambda client, n: workloads.decode_rate(client, 50 + n, self._decode_tokens),
            "Copying code into a call": lambda client, _: _cached_rate(client, workloads.copying()),
        }
        for name, measure in measures.items():
            yield speculative_gain(name, _run_rounds(measure, servers, self._repeats))

    def turn(self) -> Iterator[Figure]:
        """Whether a conversation stays in the prefix cache while unrelated requests come between."""
        for server, client in self._servers.items():
            body = workloads.short_calls()[0]
            first = ask(client, body)
            for _ in range(10):
                ask(client, workloads.chat("Give this a title.", 2, self.in_process.filler(10)))
            second = ask(client, workloads.next_turn(body, first))
            prefilled_again = max(0, first.usage["total_tokens"] - second.cached)
            name = f"Next turn after ten side requests, {server}"
            most = 8 if server == OURS else None
            yield Figure(name, prefilled_again, "old tokens prefilled again", most=most)

    def restart(self) -> Iterator[Figure]:
        """Time to first token when a long system prompt comes from the cache on disk."""
        system = self.in_process.filler(2000)

        def on_a_new_server(question: str) -> float:
            with self._serving() as child:
                return ask(Client(child.url), workloads.chat(question, 1, system)).seconds

        cold = on_a_new_server("Say hello.")  # this server writes its cache as it stops
        warm = on_a_new_server("Name a bird.")
        name = "Time to first token after a restart, 2,000-token system prompt"
        yield Figure(name, warm, "s")
        yield Figure(f"{name}, against our own first run", cold / warm, "×", least=10)
        if self._against:
            theirs = ask(self._against, workloads.chat("Name a bird.", 1, system)).seconds
            yield Figure(f"{name}, against {OTHER}", theirs / warm, "×", least=10)

    def constraint(self) -> Iterator[Figure]:
        """What the guide costs, and whether strict calls are valid."""
        overhead, valid = self.in_process.masking(workloads.short_calls(), 4 * self._repeats)
        name = "The guide and any mask, strict calls required, temperature 1"
        yield Figure(name, 100 * overhead, "% added", most=3)
        name = f"Valid among {len(valid)} finished calls of those requests"
        yield Figure(name, 100 * sum(valid) / max(len(valid), 1), "%", least=100)

    def sampling(self) -> Iterator[Figure]:
        return sampling_figures(self._repeats)

    def python(self) -> Iterator[Figure]:
        return python_time_figures(self._repeats)

    def memory(self) -> Iterator[Figure]:
        """The server's resident memory over many requests. Each tenth one has a new prompt."""
        with self._serving("--cache-ram", _MEMORY_CACHE_MIB, "--cache-disk", 0) as child:
            client, process, sizes = Client(child.url), psutil.Process(child.process.pid), []
            repeated = workloads.short_calls()[0] | {"max_tokens": 1}
            for number in range(_MEMORY_REQUESTS):
                new = workloads.chat(self.in_process.filler(40), 1)
                ask(client, new if number % 10 == 0 else repeated)
                sizes.append(process.memory_info().rss / _MIB)
        weights_and_kv = self._model.stat().st_size + self.in_process.kv_cache_bytes
        overhead = max(sizes) - (weights_and_kv / _MIB + _MEMORY_CACHE_MIB)
        yield Figure("Memory beyond weights, KV cache and --cache-ram", overhead, "MiB", most=190)
        growth = sizes[-1] - sizes[len(sizes) // 2]
        yield Figure("Memory growth from request 500 to 1,000", growth, "MiB", most=5)

    def hop(self) -> Iterator[Figure]:
        """What it costs that a model runs in a process of its own, as each of several models does."""
        with self._serving("--cache-disk", 0, "--no-draft", "--idle-unload", 86400) as child:
            servers = {OURS: Client(child.url), _IN_PROCESS: self._ours_without_drafts}
            rounds = _HOP_ROUNDS * self._repeats
            for name, body in workloads.cached_first_tokens().items():
                seconds = _run_rounds(partial(_first_token_seconds, body), servers, rounds)
                name = f"First token from a model's own process, {name}"
                yield added_milliseconds(name, seconds, _IN_PROCESS, most=3)
            for name, rate in (
                ("Decode", workloads.decode_rate),
                ("Four concurrent streams", workloads.streams_rate),
            ):
                rates = _run_rounds(partial(rate, tokens=_HOP_TOKENS), servers, rounds)
                yield from rate_and_ratios(f"{name} in a model's own process", rates, least=0.97)

    @cached_property
    def _servers(self) -> dict[str, Client]:
        """Our server, and the other one if there is one."""
        ours = Client(self.enter_context(self._serving("--cache-disk", 0)).url)
        return {OURS: ours} | ({OTHER: self._against} if self._against else {})

    @cached_property
    def _ours_without_drafts(self) -> Client:
        return Client(self.enter_context(self._serving("--cache-disk", 0, "--no-draft")).url)

    @property
    def _servers_without_drafts(self) -> dict[str, Client]:
        """A small model repeats itself, so drafts would make our plain decode look faster."""
        return self._servers | {OURS: self._ours_without_drafts}

    @contextmanager
    def _serving(self, *flags: object) -> Iterator[ServerProcess]:
        """Our server in a child process, with this run's settings and these further flags."""
        # A server that reads ahead would take the cores from the side that is measured next.
        common: list[object] = ["--no-read-ahead", *shared_flags(self._settings)]
        common += ["--ctx-size", _CONTEXT_TOKENS, "--cache-dir", self._folder]
        common += ["--mmproj", NO_PROJECTOR]  # it would count as memory beyond the weights
        with serving(self._model, *common, *flags) as child:
            # The log's `device` line says where the model went, with its layers on the GPU.
            if f" {self.in_process.device}\n" not in child.log.read_text(errors="replace"):
                raise ModelError(
                    "the GPU cannot hold this model once for each side of the comparison, "
                    "so the sides would differ; choose a smaller model, or lower --gpu-layers"
                )
            yield child


def _run_rounds(
    measure: _Measure,
    servers: dict[str, Client],
    rounds: int,
    bare: Callable[[], float] | None = None,
) -> Rates:
    """The order rotates from round to round, so that going first or last favours nobody."""
    names = [*servers, BARE] if bare else [*servers]
    rates: Rates = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            rates[name].append(bare() if bare and name == BARE else measure(servers[name], number))
    return rates


def _first_token_seconds(body: Json, client: Client, _number: int) -> float:
    return ask(client, body).first_seconds


def _cached_rate(client: Client, body: Json) -> float:
    return workloads.rate_of(workloads.cached_answer(client, body))
