"""Python's time for each token, which limits the speed where the model is fast, as on a GPU.

In the section `python`, the whole server runs in this process, on a model that costs nothing. So all
the CPU time outside the client's thread is ours: the scheduler, drafts, sampling, the guide, the parser
and the stream. Calls into llama.cpp, copies from a device and its picking of tokens are left out.

The section `sampling` times the sampler alone, on made-up logits.
"""

import gc
import multiprocessing
import socket
import statistics
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import product
from time import process_time, thread_time

import numpy as np
import uvicorn

from proxy.api.app import create_app
from proxy.bench.speed import workloads
from proxy.bench.speed.figures import Figure
from proxy.bench.speed.free_model import (
    ANY_WORD,
    VOCABULARY_SIZE,
    FreeBackend,
    made_up_vocabulary,
    random_words,
)
from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.core.vocabulary import Vocabulary
from proxy.drivers import Mask, ModelInfo
from proxy.drivers.llama.backend import Logits
from proxy.drivers.llama.costs import Costs, time_passes
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.drivers.llama.sampling.sampler import Sampler
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.model import LoadedModel
from proxy.support.client import Answer, Client, Json

_TARGET_MS = 0.5
_PROMPT_WORDS = 8000
"""An agent's prompt is long, and drafts are looked up in it."""
_LINE = [ANY_WORD] * 10
_LINES = 50
_GPU_PASS_SECONDS = 0.005
"""With passes of this length, the threads sleep between tokens and wake with cold caches."""
_STREAM_PASS_SECONDS = {1: 0.0037, 32: 0.009}
"""What an H100 takes for a pass of an 8B model over this many streams."""
_STREAM_TOKENS = 200

_SAMPLING_TARGET_MS = 3
_SAMPLES = 20
"""One measurement is the mean of this many tokens."""
_WITHOUT_TOP_K = [
    Sampling(temperature=temperature, top_k=0, top_p=top_p, min_p=min_p)
    for temperature in (0.8, 2.0)
    for top_p in (1.0, 0.95)
    for min_p in (0.0, 0.05)
]


def python_time_figures(repeats: int) -> Iterator[Figure]:
    vocabulary, backend = made_up_vocabulary(), FreeBackend()
    prose, call = _scripts(vocabulary)
    cases: dict[str, tuple[list[int], float | None, float]] = {
        "greedy, prose": (prose, 0, 0),
        "greedy, in a call": (call, 0, 0),
        "default sampling, prose": (prose, None, 0),
        "default sampling, in a call": (call, None, 0),
        "default sampling, prose, 5 ms a pass": (prose, None, _GPU_PASS_SECONDS),
    }
    words = random_words(np.random.default_rng(1), _PROMPT_WORDS).tolist()
    body = workloads.strict_writing("".join(map(vocabulary.token_text, words)), backend.size // 4)
    with _serving(backend, vocabulary) as client:
        # Every answer begins with a word, since the logits for its first token stay in the cache.
        backend.start = client.ask(body | {"max_tokens": 1}).usage["prompt_tokens"] + 1
        for name, (script, temperature, pass_seconds) in cases.items():
            backend.script, backend.pass_seconds = script, pass_seconds
            request = body | {"temperature": temperature}
            rounds = [_milliseconds(client, request, script is call) for _ in range(repeats)]
            median = statistics.median(rounds)
            yield Figure(
                f"Python's time for each token, {name}", median, "ms of CPU", most=_TARGET_MS
            )
        backend.script = ()
        yield from _gap_figures(client.url, backend, repeats)


def _gap_figures(url: str, backend: FreeBackend, repeats: int) -> Iterator[Figure]:
    """How long a GPU would have nothing to do. The clients run elsewhere, so as to need no GIL here."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for (streams, seconds), picks in product(_STREAM_PASS_SECONDS.items(), (False, True)):
            backend.pass_seconds, backend.picks, rounds = seconds, picks, []
            for _ in range(repeats):
                backend.gaps.clear()
                clients.submit(_ask_at_once, url, streams).result()
                gaps = [gap for count, gap in backend.gaps[2:] if count == streams]
                rounds.append(1000 * statistics.fmean(gaps))
            rows = "the best tokens from the GPU" if picks else "whole rows of logits"
            name = f"Time between two passes of {streams} {'streams' if streams > 1 else 'stream'}"
            yield Figure(f"{name}, {rows}", statistics.median(rounds), "ms")


def _ask_at_once(url: str, streams: int) -> None:
    bodies = [
        workloads.chat(workloads.filler(5), _STREAM_TOKENS, temperature=None)
        for _ in range(streams)
    ]
    with ThreadPoolExecutor(streams) as pool:
        list(pool.map(Client(url).ask, bodies))


def _scripts(vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """Lines of words as prose, and as the argument of a call."""

    def tokens(text: str) -> list[int]:
        return vocabulary.tokenize(text, True)

    head = '\n<tool_call>\n{"name": "write_file", "arguments": {"path": "notes.txt", "content": "'
    prose = (_LINE + tokens(".\n")) * _LINES
    call = tokens(head) + (_LINE + tokens("\\n")) * _LINES + tokens('"}}\n</tool_call>')
    return prose + tokens("<|im_end|>"), call + tokens("<|im_end|>")


def _milliseconds(client: Client, body: Json, has_call: bool) -> float:
    """A request for one token is subtracted, which takes out the work that is done once."""
    once, _ = _server_seconds(client, body | {"max_tokens": 1})
    seconds, answer = _server_seconds(client, body)
    if answer.finish != ("tool_calls" if has_call else "stop") or answer.extension["repairs"]:
        raise ModelError(f"the made-up model left its script: {answer.finish}, {answer.extension}")
    return float(1000 * (seconds - once) / (answer.usage["completion_tokens"] - 1))


def _server_seconds(client: Client, body: Json) -> tuple[float, Answer]:
    """The CPU time that all other threads spend while this one asks."""
    before = process_time() - thread_time()
    answer = client.ask(body)
    return process_time() - thread_time() - before, answer


@contextmanager
def _serving(backend: FreeBackend, vocabulary: Vocabulary) -> Iterator[Client]:
    """The server, on a thread. It does not prefetch, since that is no work for a token."""
    info = ModelInfo("free", "none", backend.size, vocabulary, CHATML, Sampling())
    costs = Costs()
    costs.calibrate(time_passes(backend, 0), backend.batch_size)
    with (
        closing(Engine(backend, info, costs, EngineOptions(backend.sequences))) as engine,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        settings = ModelSettings(format="hermes", read_ahead=False, parallel=backend.sequences)
        app = create_app(LoadedModel(engine, settings), ServerSettings())
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        gc.freeze()  # as `serve` does
        try:
            yield Client(f"http://127.0.0.1:{listener.getsockname()[1]}")
        finally:
            server.should_exit = True
            thread.join()
            gc.unfreeze()


def sampling_figures(repeats: int) -> Iterator[Figure]:
    """Each figure is the worst of its settings, on peaked and on flat logits."""
    random = np.random.default_rng(0)
    flat = random.standard_normal(VOCABULARY_SIZE, np.float32)
    # As in a real model, a few tokens stand far above the rest.
    peaked = flat * 2.5
    peaked[random.choice(VOCABULARY_SIZE, 20)] = np.linspace(14, 24, 20)
    # These masks allow one token in 10,000, half of the tokens, and 99% of them.
    narrow, half, wide = (random.random(VOCABULARY_SIZE) < share for share in (1e-4, 0.5, 0.99))
    all_settings = [Sampling(), *_WITHOUT_TOP_K]
    rows: list[tuple[str, list[Sampling], list[Mask | None]]] = [
        ("Sampling with the defaults", [Sampling()], [None]),
        ("Sampling with top_k 0", _WITHOUT_TOP_K, [None]),
        ("Resampling under a narrow mask", all_settings, [narrow]),
        ("Resampling under a wide mask", all_settings, [half, wide]),
    ]
    for name, settings, masks in rows:
        cases = [(s, logits, mask) for s in settings for logits in (peaked, flat) for mask in masks]
        rounds = [[_sampling_milliseconds(*case) for case in cases] for _ in range(repeats)]
        worst = max(map(statistics.median, zip(*rounds, strict=True)))
        yield Figure(
            f"{name}, {VOCABULARY_SIZE:,} tokens", worst, "ms of CPU", most=_SAMPLING_TARGET_MS
        )


def _sampling_milliseconds(settings: Sampling, logits: Logits, mask: Mask | None) -> float:
    sampler = Sampler(settings, [])
    began = thread_time()
    for _ in range(_SAMPLES):
        sampler.sample(logits, mask)
    return 1000 * (thread_time() - began) / _SAMPLES
