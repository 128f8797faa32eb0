"""The requests of `bench speed`, and their rates as a client sees them."""

import colorsys
import inspect
import random
import secrets
import textwrap
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter

from proxy.bench.tasks import own_suite
from proxy.support.client import Answer, Client, Json

_WORDS = ["harbour", "tide", "ferry", "rope", "lamp", "north", "gull", "stone", "boat", "wind"]
_CODE = '''def high_water(readings, threshold):
    """Return the hours at which the water stood above the threshold."""
    hours = []
    for hour, level in enumerate(readings):
        if level > threshold:
            hours.append({"hour": hour, "level": level})
    return hours
'''

_DECODE_SECONDS = 2.5


def filler(words: int) -> str:
    """Random words. The text begins with a random number, so that it shares no cached prefix."""
    return " ".join([secrets.token_hex(2), *random.choices(_WORDS, k=words)])


def story(number: int, tokens: int) -> Json:
    """A raw completion that invites a long text. Each number gives another prompt."""
    subject = _WORDS[number % len(_WORDS)]
    prompt = (
        f"Chapter {number + 1}. The {subject}\n\nThis is a long story. It began on the day when"
    )
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0.8}


def chat(question: str, tokens: int, system: str = "", **more: object) -> Json:
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": question})
    return {"messages": messages, "max_tokens": tokens, "temperature": 0, **more}


def next_turn(body: Json, answer: Answer) -> Json:
    """The conversation of `body` one turn later, asking for a single token."""
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "Done."} for c in answer.calls]
    added = [answer.message, *(results or [{"role": "user", "content": "Go on."}])]
    return body | {"messages": body["messages"] + added, "max_tokens": 1}


def short_calls() -> list[Json]:
    """The requests of our suite that need a single call."""
    tasks = [task for task in own_suite() if task.category == "single"]
    return [chat(task.messages[-1]["content"], 80, tools=task.tools) for task in tasks]


def cached_first_tokens() -> dict[str, Json]:
    """Requests for one token. The large one has an agent's size in a field that no prompt shows."""
    small = chat("Say hello.", 1)
    return {"small request": small, "200 KB request": small | {"user": filler(36_000)}}


def copying(code: str = _CODE, tokens: int = 120) -> Json:
    """A request for a call whose argument is already in the prompt, the best case for drafts."""
    tool = _suite_tools()["write_file"]
    return chat(f"Save this code, unchanged, as tides.py:\n{code}", tokens, tools=[tool])


def long_copies() -> list[Json]:
    """The same, with functions of Python's own library, of about 200 tokens each."""
    functions = (colorsys.rgb_to_hls, colorsys.hsv_to_rgb, textwrap.indent, colorsys.rgb_to_hsv)
    return [copying(inspect.getsource(function), 500) for function in functions]


def strict_writing(question: str, tokens: int) -> Json:
    """A request that offers a strict tool for writing a file."""
    tool = _suite_tools()["write_file"]
    return chat(question, tokens, tools=[tool | {"function": tool["function"] | {"strict": True}}])


def _suite_tools() -> dict[str, Json]:
    return {tool["function"]["name"]: tool for task in own_suite() for tool in task.tools}


def decode_tokens(rate: float) -> int:
    """The length of an answer that takes a few seconds at this rate, whatever the model's speed."""
    return min(max(int(_DECODE_SECONDS * rate), 24), 256)


def ask(client: Client, body: Json, path: str = "/chat/completions") -> Answer:
    return client.ask(body | {"model": client.model_name}, path)


def decode_rate(client: Client, number: int, tokens: int, **fields: object) -> float:
    """After the first token, which leaves out the prefill. Each number asks for another text."""
    answer = _complete(client, story(number, tokens) | fields)
    return _generated(answer, skipped=1) / max(answer.seconds - answer.first_seconds, 1e-6)


def prefill_rate(client: Client, prompt: str) -> float:
    answer = _complete(client, {"prompt": prompt, "max_tokens": 1})
    return float(answer.usage["prompt_tokens"] - answer.cached) / answer.seconds


def streams_rate(
    client: Client, number: int, tokens: int, streams: int = 4, **fields: object
) -> float:
    bodies = [story(100 + streams * number + i, tokens) | fields for i in range(streams)]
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
