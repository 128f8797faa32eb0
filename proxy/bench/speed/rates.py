"""Tokens a second, as a client of any OpenAI-compatible server sees them."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

from proxy.bench.speed import workloads
from proxy.support.client import Answer, Client, Json

_DECODE_SECONDS = 2.5


def decode_tokens(rate: float) -> int:
    """The length of an answer that takes a few seconds at this rate, whatever the model's speed."""
    return min(max(int(_DECODE_SECONDS * rate), 24), 256)


def ask(client: Client, body: Json, path: str = "/chat/completions") -> Answer:
    return client.ask(body | {"model": client.model_name}, path)


def decode_rate(client: Client, number: int, tokens: int, **fields: object) -> float:
    """After the first token, which leaves out the prefill. Each number asks for another text."""
    answer = _complete(client, workloads.story(number, tokens) | fields)
    return _generated(answer, skipped=1) / max(answer.seconds - answer.first_seconds, 1e-6)


def prefill_rate(client: Client, prompt: str) -> float:
    answer = _complete(client, {"prompt": prompt, "max_tokens": 1})
    return float(answer.usage["prompt_tokens"] - answer.cached) / answer.seconds


def streams_rate(
    client: Client, number: int, tokens: int, streams: int = 4, **fields: object
) -> float:
    bodies = [workloads.story(100 + streams * number + i, tokens) | fields for i in range(streams)]
    began = perf_counter()
    with ThreadPoolExecutor(streams) as pool:
        answers = list(pool.map(partial(_complete, client), bodies))
    return sum(map(_generated, answers)) / (perf_counter() - began)


def cached_answer(client: Client, body: Json) -> Answer:
    """A call is sent only when it is whole, so a client cannot see where the prefill ended.

    A first request for one token takes the prefill out of the time.
    """
    ask(client, body | {"max_tokens": 1})
    return ask(client, body)


def rate_of(answer: Answer) -> float:
    return _generated(answer) / answer.seconds


def _complete(client: Client, body: Json) -> Answer:
    return ask(client, body, "/completions")


def _generated(answer: Answer, skipped: int = 0) -> int:
    return max(int(answer.usage["completion_tokens"]) - skipped, 1)
