"""What the proxy adds in front of a scripted upstream: python -m scripts.measure.relay (Linux).

New text takes one round trip to the upstream's `/tokenize`, which a prompt that is sent again does not.
The proxy needs it to learn the prompt's length, and to keep text that looks like a control token from
becoming one. It remembers the tokens of earlier turns, but renders those turns again for each request.
"""

import asyncio
import json
import os
import statistics
import time
from collections.abc import Iterable, Iterator

import psutil

from proxy.support.child import ServerProcess, serving
from proxy.support.client import Json
from tests.common import FIND
from tests.drivers.upstream.mock_upstream import MockUpstream, split
from tests.serving import HELLO, listening

CHAT = "/v1/chat/completions"
REQUESTS, TURNS = 200, 20
STREAMS, TOKENS = 64, 500
RATE = 6400
"""The tokens a second that the upstream offers, over all streams."""
TOKEN = " xyz,"
"""It ends in a comma, since the parser holds back a first word that may be the name of a tool."""


async def ask(url: str, path: str, body: Json) -> tuple[float, int]:
    """The seconds until the first token, and how many came. A bare socket adds the least time."""
    reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
    text, began = json.dumps(body | {"stream": True}), time.perf_counter()
    head = "host: localhost\r\nconnection: close\r\ncontent-type: application/json\r\n"
    head += f"content-length: {len(text)}"
    writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
    await reader.readuntil(b"xyz")
    first = time.perf_counter() - began
    count = 1 + (await reader.read()).count(b"xyz")
    writer.close()
    return first, count


async def added(
    upstream_url: str, server: ServerProcess, conversations: Iterable[list[Json]]
) -> float:
    """The median of what the proxy adds to the first token, in milliseconds."""
    return 1000 * statistics.median(
        [
            (await ask(server.url, CHAT, {"messages": messages, "tools": [FIND]}))[0]
            - (await ask(upstream_url, "/v1/completions", {"prompt": [1]}))[0]
            for messages in conversations
        ]
    )


def user(text: str) -> Json:
    return {"role": "user", "content": text}


def new_conversations(mock: MockUpstream) -> Iterator[list[Json]]:
    """The mock's tokenizer is far slower than a real one, so it is given each prompt beforehand."""
    prompt = mock.spelled(mock.bodies[-1]["prompt"])
    for number in range(REQUESTS):
        split(prompt.replace("Hello", f"Hello {number}"))
        yield [user(f"Hello {number}")]


def later_turns() -> Iterator[list[Json]]:
    """Conversations that grow by a turn with each request."""
    for conversation in range(REQUESTS // TURNS):
        messages: list[Json] = []
        for turn in range(TURNS):
            messages = [*messages, user(f"{conversation} {turn}{' the' * 60}")]
            yield messages
            messages = [*messages, {"role": "assistant", "content": (TOKEN * 2).strip()}]


async def measure(mock: MockUpstream, upstream_url: str, server: ServerProcess) -> None:
    chat = (server.url, CHAT, {"messages": HELLO, "tools": [FIND]})
    await ask(*chat)
    print(f"Added to the first token (medians of {REQUESTS}):")
    for name, conversations in {
        "a new conversation": list(new_conversations(mock)),
        "a prompt that is sent again": [HELLO] * REQUESTS,
        f"the turns of a conversation of {TURNS}": later_turns(),
    }.items():
        print(f"  {name}: {await added(upstream_url, server, conversations):.2f} ms")
    mock.scripts = [[TOKEN] * TOKENS]
    process = psutil.Process(server.process.pid)
    began, used = time.perf_counter(), sum(process.cpu_times()[:2])
    counts = [count for _, count in await asyncio.gather(*(ask(*chat) for _ in range(STREAMS)))]
    seconds, used = time.perf_counter() - began, sum(process.cpu_times()[:2]) - used
    assert counts == [TOKENS] * STREAMS
    print(
        f"{STREAMS} streams: {sum(counts) / seconds:.0f} tokens/s, on {used / seconds:.0%} of one core"
    )


if __name__ == "__main__":
    mock = MockUpstream("vllm", [TOKEN] * 2)
    mock.pause = STREAMS / RATE
    with listening(mock.app) as upstream_url, serving("--upstream", upstream_url) as server:
        # The proxy gets one core to itself. The upstream and the clients share the others.
        first, *others = sorted(os.sched_getaffinity(0))
        for thread in psutil.Process(server.process.pid).threads():
            os.sched_setaffinity(thread.id, {first})
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, others)
        asyncio.run(measure(mock, upstream_url, server))
