"""`bench speed`: the engine through HTTP, beside a bare loop and another server, taking turns."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from time import perf_counter

import psutil

from proxy.bench.speed import workloads
from proxy.bench.speed.figures import Figure
from proxy.bench.speed.in_process import Inside
from proxy.bench.speed.sampling import sampling_figures
from proxy.core.errors import ModelError
from proxy.core.settings import ModelSettings
from proxy.support.child import Child, serving
from proxy.support.client import Answer, Client, Json

OURS, OTHER, BARE, NO_DRAFT = "toolcall-proxy", "the other server", "a bare loop", "--no-draft"
SECTIONS = (
    "plain",
    "streams",
    "calls",
    "drafts",
    "turn",
    "restart",
    "constraint",
    "sampling",
    "memory",
)

_MIB = 1 << 20
_CONTEXT = 4096
_MEMORY_CACHE = 32
_MEMORY_REQUESTS = 1000


class Speed(ExitStack):
    def __init__(
        self, model: Path, settings: ModelSettings, against: Client | None, repeats: int
    ) -> None:
        super().__init__()
        self._model = model
        self._settings = settings
        self._against = against
        self._repeats = repeats
        self._folder = self.enter_context(tempfile.TemporaryDirectory())
        self.inside = self.enter_context(Inside(model, settings, _CONTEXT))
        self._tokens = min(max(int(2.5 * self.inside.decoding(8)), 24), 256)

    @contextmanager
    def _serving(self, *flags: object) -> Iterator[Child]:
        settings = self._settings
        given = {"--threads": settings.threads, "--gpu-layers": settings.gpu_layers}
        own = [part for flag, value in given.items() if value is not None for part in (flag, value)]
        own += ["--ctx-size", _CONTEXT, "--cache-dir", self._folder]
        with serving(self._model, *own, *flags) as child:
            if f" {self.inside.device}\n" not in child.log.read_text(errors="replace"):
                raise ModelError(
                    "the GPU cannot hold this model once for each side of the comparison, "
                    "so the sides would differ; choose a smaller model, or lower --gpu-layers"
                )
            yield child

    @cached_property
    def _servers(self) -> dict[str, Client]:
        ours = Client(self.enter_context(self._serving("--cache-disk", 0)).url)
        return {OURS: ours} | ({OTHER: self._against} if self._against else {})

    @cached_property
    def _without_drafts(self) -> Client:
        return Client(self.enter_context(self._serving("--cache-disk", 0, "--no-draft")).url)

    @property
    def _undrafted(self) -> dict[str, Client]:
        """For the plain rows: a small model repeats itself, which drafts would turn into a lead."""
        return self._servers | {OURS: self._without_drafts}

    def _turns(
        self, contenders: Mapping[str, Callable[[int], float]], count: int = 0
    ) -> dict[str, list[float]]:
        """Each goes first in turn, so that a busy moment of the machine hits all alike."""
        rates: dict[str, list[float]] = {name: [] for name in contenders}
        for turn in range(count or self._repeats):
            names = list(contenders)
            for name in names[turn % len(names) :] + names[: turn % len(names)]:
                rates[name].append(contenders[name](turn))
        return rates

    def _compared(self, name: str, rates: dict[str, list[float]], least: float) -> Iterator[Figure]:
        yield Figure(name, statistics.median(rates[OURS]), "tokens/s")
        for other in (other for other in rates if other != OURS):
            yield _against(name, rates, other, 0.97 if other == NO_DRAFT else least)

    def _each(
        self, measure: Callable[[Client, int], float], servers: dict[str, Client] | None = None
    ) -> dict[str, Callable[[int], float]]:
        def bound(client: Client) -> Callable[[int], float]:
            return lambda turn: measure(client, turn)

        return {name: bound(client) for name, client in (servers or self._servers).items()}

    def _decoding(self, client: Client, turn: int) -> float:
        answer = _ask(client, workloads.story(turn, self._tokens), "/completions")
        return _generated(answer, 1) / max(answer.seconds - answer.first_seconds, 1e-6)

    def plain(self) -> Iterator[Figure]:
        words = min(max(self._tokens * 4, 128), 1024)

        def reading(client: Client, _: int) -> float:
            answer = _ask(
                client, {"prompt": self.inside.filler(words), "max_tokens": 1}, "/completions"
            )
            return float(answer.usage["prompt_tokens"] - answer.cached) / answer.seconds

        decoders = self._each(self._decoding, self._undrafted) | {
            BARE: lambda _: self.inside.decoding(self._tokens)
        }
        yield from self._compared("Decoding", self._turns(decoders), 0.95)
        readers = self._each(reading) | {BARE: lambda _: self.inside.reading(words)}
        yield from self._compared("Prompt reading", self._turns(readers), 0.95)

    def streams(self) -> Iterator[Figure]:
        def together(client: Client, turn: int) -> float:
            bodies = [workloads.story(100 + 4 * turn + i, self._tokens) for i in range(4)]
            began = perf_counter()
            with ThreadPoolExecutor(4) as pool:
                answers = list(pool.map(lambda body: _ask(client, body, "/completions"), bodies))
            return sum(map(_generated, answers)) / (perf_counter() - began)

        yield from self._compared(
            "Four streams", self._turns(self._each(together, self._undrafted)), 0.95
        )

    def calls(self) -> Iterator[Figure]:
        bodies = workloads.short_calls()[: self._repeats + 1]
        servers = self._servers | {NO_DRAFT: self._without_drafts}
        rates = self._turns(
            self._each(lambda client, turn: _warm_rate(client, bodies[turn]), servers), len(bodies)
        )
        yield from self._compared("Short tool calls", rates, 1.15)
        per_pass = self.inside.tokens_per_pass(bodies)
        yield Figure(
            "Short tool calls, drafts at full length", per_pass, "tokens a pass", least=2.5
        )

    def drafts(self) -> Iterator[Figure]:
        servers = {OURS: self._servers[OURS], NO_DRAFT: self._without_drafts}
        for name, measure in (
            ("Prose", lambda client, turn: self._decoding(client, 50 + turn)),
            ("Copying code into a call", lambda client, _: _warm_rate(client, workloads.copying())),
        ):
            yield _against(name, self._turns(self._each(measure, servers)), NO_DRAFT, 0.97)

    def turn(self) -> Iterator[Figure]:
        for name, client in self._servers.items():
            body = workloads.short_calls()[0]
            first = _ask(client, body)
            for _ in range(10):
                _ask(client, workloads.chat("Give this a title.", 2, self.inside.filler(10)))
            results = [
                {"role": "tool", "tool_call_id": c["id"], "content": "Done."} for c in first.calls
            ]
            added = [first.message, *(results or [{"role": "user", "content": "Go on."}])]
            second = _ask(client, body | {"messages": body["messages"] + added, "max_tokens": 1})
            again = max(0, first.usage["total_tokens"] - second.cached)
            label = f"Next turn after ten side requests, {name}"
            yield Figure(
                label, again, "tokens beyond the new ones", most=8 if name == OURS else None
            )

    def restart(self) -> Iterator[Figure]:
        system, seconds = self.inside.filler(2000), []
        for question in ("Say hello.", "Name a bird."):
            with self._serving() as child:
                seconds.append(_ask(Client(child.url), workloads.chat(question, 1, system)).seconds)
        name = "First token after a restart, 2,000-token system prompt"
        yield Figure(name, seconds[1], "s")
        yield Figure(f"{name}, against our own first run", seconds[0] / seconds[1], "×", least=10)
        if self._against:
            cold = _ask(self._against, workloads.chat("Name a bird.", 1, system)).seconds
            yield Figure(f"{name}, against {OTHER}", cold / seconds[1], "×", least=10)

    def constraint(self) -> Iterator[Figure]:
        first, again = self.inside.compiling_shares(workloads.many_tools(100))
        yield Figure("Compiling 100 tools", 100 * first, "% of reading their prompt", most=5)
        yield Figure("Compiling them again", 100 * again, "% of reading their prompt")
        share, valid, finished = self.inside.masking(workloads.short_calls(), 4 * self._repeats)
        yield Figure(
            "Masking, strict calls required, temperature 1", 100 * share, "% added", most=3
        )
        yield Figure(
            f"Valid among {finished} finished calls there",
            100 * valid / max(finished, 1),
            "%",
            least=100,
        )

    def sampling(self) -> Iterator[Figure]:
        return sampling_figures(self._repeats)

    def memory(self) -> Iterator[Figure]:
        with self._serving("--cache-ram", _MEMORY_CACHE, "--cache-disk", 0) as child:
            client, process, sizes = Client(child.url), psutil.Process(child.process.pid), []
            body = workloads.short_calls()[0]
            for number in range(_MEMORY_REQUESTS):
                side = workloads.chat(self.inside.filler(40), 1)
                _ask(client, side if number % 10 == 0 else body | {"max_tokens": 1})
                sizes.append(process.memory_info().rss / _MIB)
        stated = (self._model.stat().st_size + self.inside.context_bytes) / _MIB + _MEMORY_CACHE
        yield Figure(
            "Memory beyond model, context and cache cap", max(sizes) - stated, "MiB", most=190
        )
        yield Figure(
            "Memory growth from request 500 to 1,000",
            sizes[-1] - sizes[len(sizes) // 2],
            "MiB",
            most=5,
        )


def _against(name: str, rates: dict[str, list[float]], other: str, least: float) -> Figure:
    ratios = [ours / theirs for ours, theirs in zip(rates[OURS], rates[other], strict=True)]
    return Figure.of_ratios(f"{name}, against {other}", ratios, least)


def _ask(client: Client, body: Json, path: str = "/chat/completions") -> Answer:
    return client.ask(body | {"model": client.model_name}, path)


def _generated(answer: Answer, skipped: int = 0) -> int:
    return max(int(answer.usage["completion_tokens"]) - skipped, 1)


def _warm_rate(client: Client, body: Json) -> float:
    """Tokens a second once the prompt is cached. A call comes whole, so its start cannot be timed."""
    _ask(client, body | {"max_tokens": 1})
    answer = _ask(client, body)
    return _generated(answer) / answer.seconds
