"""What the proxy adds in front of a scripted upstream: python -m tests.bench_relay (Linux)."""

import asyncio
import json
import os
import statistics
import time

import psutil

from proxy.support.child import serving
from tests.common import FIND
from tests.drivers.upstream.mock_upstream import MockUpstream
from tests.serving import HELLO, listening

STREAMS, TOKENS = 64, 500
RATE = 6400
"""The tokens a second that the upstream offers, over all streams."""
TOKEN = " xyz,"
"""It ends in a comma, since the parser holds back a first word that may be the name of a tool."""


async def ask(url, path, body):
    """The seconds until the first token, and how many came. A bare socket adds the least time."""
    reader, writer = await asyncio.open_connection("127.0.0.1", url.rpartition(":")[2])
    text, began = json.dumps(body | {"stream": True}), time.perf_counter()
    head = f"host: localhost\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {len(text)}"
    writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{text}".encode())
    await reader.readuntil(b"xyz")
    first = time.perf_counter() - began
    count = 1 + (await reader.read()).count(b"xyz")
    writer.close()
    return first, count


async def measure(mock, upstream_url, server):
    chat = (server.url, "/v1/chat/completions", {"messages": HELLO, "tools": [FIND]})
    added = [
        (await ask(*chat))[0] - (await ask(upstream_url, "/v1/completions", {"prompt": [1]}))[0]
        for _ in range(200)
    ]
    print(f"Added to the first token: {1000 * statistics.median(added):.2f} ms (median of 200)")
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
