"""The parts of `bench speed` that HTTP cannot show: a bare loop, full drafts, and the constraint."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, ExitStack, aclosing, closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from proxy.bench import local
from proxy.bench.speed import workloads
from proxy.bench.tasks import decoded_calls, is_valid
from proxy.constraint.decoding.guide import LlguidanceBackend
from proxy.constraint.grammar.spec import ConstraintSpec
from proxy.core.request import Message, Request
from proxy.core.settings import ModelSettings
from proxy.core.tools import read_tools
from proxy.drivers import Job, Output
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.engine import Engine
from proxy.drivers.llama.fitting import load_fitted
from proxy.drivers.llama.loading import load_engine, on_temporary_thread
from proxy.runtime.model import LoadedModel
from proxy.support.client import Json

_TOKEN = 100


class _Stopwatch:
    """The engine, with the time that its guides take added up."""

    def __init__(self, engine: Engine) -> None:
        self.info, self.close, self.seconds = engine.info, engine.close, 0.0
        self._engine = engine

    async def generate(self, job: Job) -> AsyncGenerator[list[Output]]:
        for name in ("choose", "accept", "forced") if job.guide else ():
            setattr(job.guide, name, self._timed(getattr(job.guide, name)))
        async with aclosing(self._engine.generate(job)) as stream:
            async for outputs in stream:
                yield outputs

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began = perf_counter()
            result = method(*arguments)
            self.seconds += perf_counter() - began
            return result

        return timed


class Inside(ExitStack):
    def __init__(self, path: Path, settings: ModelSettings, context_size: int) -> None:
        super().__init__()
        self._path = path
        self._settings = replace(settings, ctx_size=context_size, cache_disk=0)
        fitted = self.enter_context(closing(load_fitted(path, path.name, self._settings)))
        self.device, self._context = fitted.device, fitted.context
        self._vocabulary = fitted.model.vocabulary()
        self.reading(16)
        self.context_bytes = self._context.state_size(0) // 16 * context_size

    def filler(self, tokens: int) -> str:
        """Text of that length which no cache has seen."""
        words = self._vocabulary.tokenize(workloads.filler(tokens), True)[:tokens]
        return "".join(map(self._vocabulary.token_text, words))

    def decoding(self, tokens: int) -> float:
        """Tokens a second, after a prompt as long as that of the servers."""
        steps = [Feed(0, position, [_TOKEN], 1) for position in range(20, 20 + tokens)]
        return tokens / self._seconds(steps, after=[Feed(0, 0, [_TOKEN] * 20, 1)])

    def reading(self, tokens: int) -> float:
        size = self._context.batch_size
        pieces = [
            Feed(0, at, [_TOKEN] * min(size, tokens - at), int(at + size >= tokens))
            for at in range(0, tokens, size)
        ]
        return tokens / self._seconds(pieces, after=[])

    def _seconds(self, feeds: list[Feed], after: list[Feed]) -> float:
        def timed() -> float:
            self._context.trim(0, 0)
            for feed in after:
                self._context.decode([feed])
            began = perf_counter()
            for feed in feeds:
                self._context.decode([feed])
            return perf_counter() - began

        return on_temporary_thread(timed)

    def _engine(self) -> AbstractContextManager[Engine]:
        """Never kept, since it would slow the bare loop."""
        return closing(load_engine(self._path, "model", self._settings))

    def tokens_per_pass(self, bodies: list[Json]) -> float:
        with self._engine() as engine:
            engine.scheduler.drafting = "full"
            model = LoadedModel(engine, self._settings)
            answers = [local.ask(model, body) for body in bodies]
        tokens = sum(answer.usage["completion_tokens"] for answer in answers)
        return float(tokens / sum(answer.extension["passes"] for answer in answers))

    def compiling_shares(self, declared: list[Json]) -> tuple[float, float]:
        """The first time and the second. Reading is priced at its rate on a short prompt, its best."""
        rate, tools, shares = self.reading(256), read_tools(declared), []
        with self._engine() as engine:
            model = LoadedModel(engine, self._settings)
            prompt = model.prompt_encoder.render(Request((Message("user", "Hello."),), tools))
            compiler = LlguidanceBackend(engine.info.vocabulary, model.format)
            for _ in range(2):
                began = perf_counter()
                compiler.compile(ConstraintSpec(tools)).warm()
                shares.append((perf_counter() - began) * rate / len(prompt.tokens))
        return shares[0], shares[1]

    def masking(self, bodies: list[Json], count: int) -> tuple[float, int, int]:
        """The guide's time as a share of the rest, and the valid and the finished strict calls."""
        free = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "tool_choice": "required"}
        verdicts, guided, total = [], 0.0, 0.0
        with self._engine() as engine:
            engine.scheduler.drafting = "off"
            stopwatch = _Stopwatch(engine)
            model = LoadedModel(stopwatch, replace(self._settings, strict_tools=True))
            for seed in range(count):
                body: Json = bodies[seed % len(bodies)] | free | {"seed": seed}
                local.ask(model, body | {"max_tokens": 1})
                stopwatch.seconds = 0.0
                answer = local.ask(model, body | {"max_tokens": 150})
                guided, total = guided + stopwatch.seconds, total + answer.seconds
                verdicts += [is_valid(call, body["tools"]) for call in decoded_calls(answer)]
        return guided / (total - guided), sum(verdicts), len(verdicts)
