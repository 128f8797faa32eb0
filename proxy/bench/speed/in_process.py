"""The parts of `bench speed` that cannot be measured over HTTP.

The "bare loop" calls llama.cpp's decode and nothing else: it neither samples nor streams. So it is
the baseline for one request without speculative decoding.
"""

from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractContextManager, ExitStack, aclosing, closing
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

from proxy.bench import local
from proxy.bench.speed import workloads
from proxy.bench.tasks import decoded_calls, is_valid
from proxy.core.errors import SchemaNotMetError
from proxy.core.settings import ModelSettings
from proxy.drivers import Job, Output
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.engine import Engine
from proxy.drivers.llama.fit.fitting import load_fitted
from proxy.drivers.llama.loading import load_engine, on_temporary_thread
from proxy.runtime.model import LoadedModel
from proxy.support.client import Json

_ANY_TOKEN = 100
"""What the bare loop evaluates, again and again."""
_STORY_PROMPT_TOKENS = 20
"""About the length of the prompt of `workloads.story`, which the servers decode after."""


class _GuideTimer:
    """A driver that passes each job to the engine, and adds up the time spent in the jobs' guides.

    The engine thread adds to `seconds` while a request runs. The main thread reads and resets it
    only between requests, so there is no lock.
    """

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


class InProcessModel(ExitStack):
    """The model in the benchmark's own process, as a context manager.

    It keeps a llama.cpp context with no engine around it, for the bare loop. Each measurement there
    runs on a temporary thread while the main thread waits, and begins by emptying sequence 0. The
    measurements that need an engine load a second copy of the model, and free it when they end.
    """

    def __init__(self, path: Path, settings: ModelSettings, context_size: int | None) -> None:
        super().__init__()
        self._path = path
        self._settings = replace(settings, ctx_size=context_size, cache_disk=0, read_ahead=False)
        fitted = self.enter_context(closing(load_fitted(path, path.name, self._settings)))
        self.device, self._context = fitted.device, fitted.context
        self._vocabulary = fitted.model.vocabulary()
        sizes = on_temporary_thread(self._context.measure_state)
        self.kv_cache_bytes = sizes.cell * self._context.size
        self.kv_cache_bytes += sizes.checkpoint * self._context.sequences

    def filler(self, tokens: int) -> str:
        """Random text of that many tokens, which no prefix cache holds."""
        ids = self._vocabulary.tokenize(workloads.filler(tokens), True)[:tokens]
        return "".join(map(self._vocabulary.token_text, ids))

    def bare_decode_rate(self, tokens: int) -> float:
        """Tokens a second, with one token in each forward pass."""
        start = _STORY_PROMPT_TOKENS
        prompt = Feed(0, 0, [_ANY_TOKEN] * start, 1)
        steps = [Feed(0, position, [_ANY_TOKEN], 1) for position in range(start, start + tokens)]
        return tokens / self._time_passes(steps, untimed=[prompt])

    def bare_prefill_rate(self, tokens: int) -> float:
        """Tokens a second, in full batches. Only the last token needs logits."""
        size = self._context.batch_size
        batches = [
            Feed(0, at, [_ANY_TOKEN] * min(size, tokens - at), int(at + size >= tokens))
            for at in range(0, tokens, size)
        ]
        return tokens / self._time_passes(batches, untimed=[])

    def _time_passes(self, feeds: list[Feed], untimed: list[Feed]) -> float:
        """The seconds for one forward pass of each of `feeds`, after those of `untimed`."""

        def timed() -> float:
            self._context.truncate(0, 0)
            for feed in untimed:
                self._context.decode([feed])
            began = perf_counter()
            for feed in feeds:
                self._context.decode([feed])
            return perf_counter() - began

        return on_temporary_thread(timed)

    def _engine(self) -> AbstractContextManager[Engine]:
        """An engine is never kept, since its OpenMP workers would slow the bare loop's."""
        return closing(load_engine(self._path, "model", self._settings))

    def tokens_per_pass(self, bodies: list[Json]) -> float:
        """Generated tokens for each forward pass, when no draft is shortened to save time."""
        with self._engine() as engine:
            engine.scheduler.drafting = "full"
            model = LoadedModel(engine, self._settings)
            answers = [local.ask(model, body) for body in bodies]
        tokens = sum(answer.usage["completion_tokens"] for answer in answers)
        return float(tokens / sum(answer.extension["passes"] for answer in answers))

    def masking(self, bodies: list[Json], count: int) -> tuple[float, list[bool]]:
        """Run `count` requests that each demand a strict call.

        This gives the guide's time as a share of all the other time, and whether each finished call
        was valid. Nothing is cut from the distribution, which gives the mask the most to refuse.
        """
        hard = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "tool_choice": "required"}
        valid, guide_seconds, seconds = [], 0.0, 0.0
        with self._engine() as engine:
            engine.scheduler.drafting = "off"
            timer = _GuideTimer(engine)
            model = LoadedModel(timer, replace(self._settings, strict_tools=True))
            for seed in range(count):
                body: Json = bodies[seed % len(bodies)] | hard | {"seed": seed}
                local.ask(model, body | {"max_tokens": 1})  # caches the prompt
                timer.seconds = 0.0
                try:
                    answer = local.ask(model, body | {"max_tokens": 150})
                except SchemaNotMetError:
                    continue
                guide_seconds += timer.seconds
                seconds += answer.seconds
                valid += [is_valid(call, body["tools"]) for call in decoded_calls(answer)]
        return guide_seconds / (seconds - guide_seconds), valid
