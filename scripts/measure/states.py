"""What saving and loading a large state costs other requests, the disk and RAM.

    python -m scripts.measure.states

The model is generated. It has 2 MiB of state for each token and almost no weights, so that a prompt of
500 tokens leaves a state of 1 GiB. This needs 4 GiB of RAM, and as much in the temporary folder.

A hybrid or sliding-window model also writes checkpoints. If `--cache-ram` holds fewer than six of them,
each turn writes two, and more than twice the state can be written.
"""

import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase, digits

import httpx2
import psutil
from gguf import GGMLQuantizationType as Type

from proxy.bench.replay.run import TOOL_SECONDS
from proxy.bench.replay.servers import Footprint
from proxy.support.child import ServerProcess, serving
from proxy.support.client import Answer, Client, Json
from tests.gpu.weights import write_random
from tests.shapes import qwen3

DESIGN = replace(qwen3(32, 512, 8, 8, 128, 128), types={"": Type.F32})
TOKEN_BYTES = 2 << 20
FIELDS = {"max_tokens": 1, "seed": 1, "logit_bias": {ord(each): 100 for each in ascii_lowercase}}
"""Only letters are written, so that an answer never ends early and each token is streamed."""


def message(seed: str | int, tokens: int) -> Json:
    return {"role": "user", "content": "".join(random.Random(seed).choices(digits, k=tokens))}


def ask(server: ServerProcess, messages: list[Json]) -> Answer:
    return Client(server.url).ask(FIELDS | {"messages": messages})


def arrivals(server: ServerProcess) -> list[float]:
    """When each chunk of a stream comes."""
    body = FIELDS | {"messages": [message("stream", 4)], "max_tokens": 120, "stream": True}
    url = f"{server.url}/v1/chat/completions"
    with httpx2.stream("POST", url, json=body, timeout=None, trust_env=False) as response:
        return [time.perf_counter() for line in response.iter_lines() if line]


def save_and_load(flags: list[object]) -> None:
    prompt = [message("large", 480)]
    with serving(*flags, "--ctx-size", 1280) as server:
        ask(server, prompt)
        waits = []
        for _ in range(8):
            time.sleep(TOOL_SECONDS)
            waits.append(1000 * ask(server, prompt).first_seconds)
        print(f"Cached requests during and after a save: {' '.join(f'{w:.0f}' for w in waits)} ms")
    with serving(*flags, "--ctx-size", 1280) as server, ThreadPoolExecutor() as pool:
        stream = pool.submit(arrivals, server)
        time.sleep(1.5)
        began, answer, ended = time.perf_counter(), ask(server, prompt), time.perf_counter()
        gaps = list(pairwise(stream.result()[2:]))
    assert answer.cached > 480 and gaps[-1][1] > ended, "the stream must outlast a load"
    before = 1000 * max(b - a for a, b in gaps if b < began)
    during = 1000 * max(b - a for a, b in gaps if b > began and a < ended)
    print(f"A stream's longest gap: {before:.0f} ms before a load, and {during:.0f} during it")


def take_turns(flags: list[object]) -> None:
    """The context holds only one of the two conversations, and so does `--cache-ram`."""
    histories, footprint, tokens = [[message(name, 200)] for name in "ab"], Footprint(), {}
    with footprint.measuring(), serving(*flags, "--ctx-size", 768, "--cache-ram", 512) as server:
        at_start = psutil.Process(server.process.pid).memory_info().rss
        for step in range(20):
            answer = ask(server, history := histories[step % 2])
            history += [answer.message, message(step, 12)]
            tokens[step % 2] = answer.usage["prompt_tokens"]
            time.sleep(TOOL_SECONDS)
    written = footprint.written_bytes / (sum(tokens.values()) * TOKEN_BYTES)
    print(f"Two conversations that take turns: {written:.2f} times their state is written")
    print(f"RAM beyond that at the start: {(footprint.peak_ram_bytes - at_start) >> 20} MiB")


if __name__ == "__main__":
    for scenario in (save_and_load, take_turns):
        with tempfile.TemporaryDirectory() as folder:
            model = write_random(Path(folder, "large-state.gguf"), DESIGN)
            scenario([model, "--cache-dir", folder, "--no-read-ahead", "--no-draft"])
