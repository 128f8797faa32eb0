"""Many clients at once, on the real engine around a model whose answer depends on its whole prompt."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx

from proxy.api.app import create_app
from proxy.drivers import ModelInfo
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.prompt.template import FALLBACK
from proxy.request import Sampling
from proxy.settings import Settings
from proxy.turn.service import Service
from tests.drivers.fake import WORDS, FakeBackend, cold
from tests.serving import eventually, frames, listening

READERS = {
    "chat/completions": (
        lambda body: body["choices"][0]["message"]["content"],
        lambda e: e["choices"][0]["delta"].get("content", ""),
    ),
    "responses": (
        lambda body: body["output"][0]["content"][0]["text"],
        lambda e: e.get("delta", ""),
    ),
    "messages": (
        lambda body: body["content"][0]["text"],
        lambda e: e.get("delta", {}).get("text", ""),
    ),
}


def one_request(client, number):
    rng = random.Random(number)
    path, stream, size = rng.choice(list(READERS)), rng.random() < 0.5, rng.randint(1, 24)
    text = f"{'shared start ' * rng.randrange(4)}{number}"
    messages = [{"role": "user", "content": text}]
    body = {
        "messages": messages,
        "input": messages,
        "max_tokens": size,
        "max_output_tokens": size,
        "stream": stream,
    }
    if number % 10 == 0:
        assert client.post(path, content=json.dumps(body)[: rng.randrange(40)]).status_code == 400
    elif number % 10 == 1:
        with client.stream(
            "POST", path, json=body | {"stream": True, "max_tokens": 500, "max_output_tokens": 500}
        ) as response:
            next(response.iter_raw())
    else:
        response, (whole, part) = client.post(path, json=body), READERS[path]
        answer = "".join(map(part, frames(response))) if stream else whole(response.json())
        prompt = WORDS.split(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", False)
        assert answer.encode() == bytes(cold(prompt, size))


def test_2000_mixed_requests_from_32_clients():
    backend = FakeBackend(size=1500, sequences=8)
    info = ModelInfo("fake", "none", backend.size, WORDS, FALLBACK, Sampling(temperature=0))

    def client_of(first):
        with httpx.Client(base_url=f"{url}/v1", timeout=120, verify=False) as client:
            for number in range(first, 2000, 32):
                one_request(client, number)

    engine = Engine(backend, info, Costs(), EngineOptions(cache_bytes=1 << 16))
    app = create_app(Service(engine, Settings()))
    with closing(engine), listening(app) as url, ThreadPoolExecutor(32) as pool:
        list(pool.map(client_of, range(32)))
        eventually(lambda: not engine.scheduler.running and not engine.scheduler.waiting)
        assert "toolcall_proxy_active_answers 0.0" in httpx.get(f"{url}/metrics").text
    assert not any(slot.busy for slot in engine.cache.slots)
    assert [len(cells) for cells in backend.cells] == [
        len(slot.tokens) for slot in engine.cache.slots
    ]
