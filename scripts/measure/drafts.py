"""Decoding with drafts against `--no-draft`, on any GGUF file, even one with generated weights.

    python -m scripts.measure.drafts MODEL.gguf [--draft-model SMALL.gguf] [--ask TEXT]

Both engines are loaded at once and take turns on this thread, a few tokens at a time, so that a busy
machine slows both alike. A logit bias makes the texts, since random weights write nothing of use.
It fails if the greedy tokens differ anywhere but at a tie.

The figures in the docs are of 600 tokens, on one layer of Qwen3-8B's shape and four of Qwen3.5-9B's,
with a vocabulary of 8,192. A pass then takes 3 ms, as on a GPU, and 12 ms.
"""

import argparse
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Job, Output, Piece
from proxy.drivers.llama.engine import Engine
from proxy.drivers.llama.fit import fitting
from proxy.drivers.llama.generation import Generation
from proxy.drivers.llama.loading import load_engine

TURN = 5
TIE = 0.25
"""A batch's shape moves the logits of quantised weights by less than this."""


def _collect(outputs: list[Output], more: list[Output] | Exception) -> None:
    if isinstance(more, Exception):
        raise more
    outputs += more


class Contender:
    """Some requests at once on an engine, whose scheduler is stepped by hand."""

    def __init__(self, engine: Engine, jobs: list[Job]) -> None:
        self.scheduler, self.seconds = engine.scheduler, 0.0
        self.outputs: list[list[Output]] = [[] for _ in jobs]
        self.generations = [
            Generation(job, engine.info.vocabulary, partial(_collect, outputs))
            for job, outputs in zip(jobs, self.outputs, strict=True)
        ]
        self.scheduler.waiting += self.generations
        while not all(each.passes for each in self.generations):
            self.scheduler.step()

    def run_to(self, count: int) -> None:
        start = time.perf_counter()
        while any(
            len(each.tokens) - len(each.job.tokens) < count for each in self.scheduler.running
        ):
            self.scheduler.step()
        self.seconds += time.perf_counter() - start

    @property
    def pieces(self) -> list[list[Piece]]:
        return [[each for each in outputs if isinstance(each, Piece)] for outputs in self.outputs]


def workloads(
    vocabulary: Vocabulary, count: int, questions: list[str], stream_counts: list[int]
) -> Iterator[tuple[str, list[Job]]]:
    """In "half are right" and "guesses fail" the text is random, so matches are found by chance."""
    letters = [vocabulary.pieces.index(bytes([letter])) for letter in range(97, 123)]

    def jobs(streams: int, allowed: int, step: int = 0, **sampling: Any) -> Iterator[Job]:
        for start in range(streams):
            order = letters[start:] + letters[:start]
            bias = {token: 1000.0 + step * (count - n) for n, token in enumerate(order[:allowed])}
            yield Job(order, Sampling(logit_bias=bias, **sampling), count)

    for question in questions:
        chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        yield question[:28], [Job(vocabulary.tokenize(chat, False), Sampling(temperature=0), count)]
    if questions:
        return
    dice = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0}
    for streams in stream_counts:
        texts = {
            "guesses succeed": jobs(streams, 26, 100, temperature=0, frequency_penalty=26 * 100),
            "greedy letters": jobs(streams, 3, temperature=0, frequency_penalty=0.1),
            "half are right": jobs(streams, 2, **dice),
            "guesses fail": jobs(streams, 6, **dice),
        }
        for name, each in texts.items():
            yield f"{name} x{streams}", list(each)


def first_difference(
    engine: Engine, job: Job, ours: list[int], theirs: list[int]
) -> tuple[int, float] | None:
    """Where two greedy answers part, and how far apart the two tokens' scores are there."""
    at = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
    if at is None or job.sampling.temperature:
        return None
    again = Job([*job.tokens, *ours[:at]], job.sampling, 1, generated=ours[:at])
    generation, scores = Generation(again, engine.info.vocabulary, lambda _: None), []
    sample = generation.sampler.sample

    def note_and_sample(row: Any) -> Any:
        scores.append(row[[ours[at], theirs[at]]])
        return sample(row)

    engine.scheduler.waiting.append(generation)
    with patch.object(generation.sampler, "sample", note_and_sample):
        while not generation.ended:
            engine.scheduler.step()
    counts = ours[:at].count(ours[at]) - ours[:at].count(theirs[at])
    return at, abs(scores[0][0] - scores[0][1] - counts * (job.sampling.frequency_penalty or 0))


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft-model", type=Path)
    parser.add_argument("--tokens", type=int, default=300)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--keep-snapshots", action="store_true", help="whatever they cost")
    parser.add_argument("--cpu-time", action="store_true", help="of one thread, on a busy machine")
    parser.add_argument("--ask", action="append", default=[], help="a question, put in ChatML")
    flags, wrong = parser.parse_args(), False
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if flags.cpu_time:
        flags.threads, clock = 1, time.perf_counter
        for name, module in list(sys.modules.items()):
            if name == "time" or name.startswith("proxy.drivers."):
                if getattr(module, "perf_counter", None) is clock:
                    patch.object(module, "perf_counter", time.thread_time).start()
    if flags.keep_snapshots:
        patch.object(fitting, "MAX_SLOWDOWN", float("inf")).start()
    with ExitStack() as stack:
        engines = []
        for draft in (True, False):
            settings = ModelSettings(4096, flags.threads, cache_disk=0, draft=draft)
            engine = load_engine(
                flags.model, "model", settings, flags.draft_model if draft else None
            )
            # Its own thread would otherwise step the scheduler too.
            patch.object(engine, "_work", lambda: None).start()
            engines.append(stack.enter_context(closing(engine)))
        print(engines[0].info.device)
        vocabulary = engines[0].info.vocabulary
        for name, jobs in workloads(vocabulary, flags.tokens, flags.ask, flags.streams):
            drafted, plain = both = [Contender(engine, jobs) for engine in engines]
            for count in range(TURN, flags.tokens + 2 * TURN, TURN):
                for contender in both[:: 1 if count // TURN % 2 else -1]:
                    contender.run_to(count)
            rates = [sum(len(p) - 1 for p in each.pieces) / each.seconds for each in both]
            report = (
                f"{name:28} {rates[0]:7.1f} against {rates[1]:7.1f} tokens/s: {rates[0] / rates[1]:.3f},"
                f" {len(drafted.pieces[0]) / drafted.pieces[0][-1].passes:.2f} tokens a pass"
            )
            for job, *answers in zip(jobs, drafted.pieces, plain.pieces, strict=True):
                tokens = [[piece.token for piece in pieces] for pieces in answers]
                if found := first_difference(engines[1], job, *tokens):
                    report += f"; differs at token {found[0]}, where the gap is {found[1]:.4f}"
                    wrong |= found[1] > TIE
            print(report, flush=True)
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
