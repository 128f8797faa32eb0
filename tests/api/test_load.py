"""Many clients at once on the real engine, around the fake model and around real tiny weights."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain

import httpx2
import pytest

from proxy.api.app import create_app
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, ServerSettings
from proxy.drivers import ModelInfo
from proxy.drivers.llama.backend import Feed
from proxy.drivers.llama.binding import Model
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.model import LoadedModel
from tests.drivers.llama.fake import WORDS, FakeBackend, cold
from tests.drivers.llama.rig import NOT_LETTERS, STATES, TOLERANCE, TinyContext
from tests.serving import eventually, frames, listening
from tests.tiny import write_model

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


def one_request(client, number, system):
    """Returns the prompt, the answer and its `max_tokens`.

    One request in ten is malformed and one disconnects early. Those two return None.
    """
    rng = random.Random(number)
    path, stream, size = rng.choice(list(READERS)), rng.random() < 0.5, rng.randint(1, 24)
    text = f"{system}{'shared start ' * rng.randrange(4)}{number}"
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
        prompt = WORDS.tokenize(
            f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n", False
        )
        return prompt, list(answer.encode()), size
    return None


def served(backend, requests, clients, system="", **options):
    """Runs the clients and returns their answers. Checks that the engine ends idle, with no leak."""
    info = ModelInfo("model", "none", backend.size, WORDS, CHATML, Sampling(temperature=0))

    def client_of(first):
        with httpx2.Client(base_url=f"{url}/v1", timeout=120, verify=False) as client:
            return [one_request(client, n, system) for n in range(first, requests, clients)]

    engine = Engine(backend, info, Costs(), EngineOptions(**options))
    app = create_app(LoadedModel(engine, ModelSettings()), ServerSettings())
    with closing(engine), listening(app) as url, ThreadPoolExecutor(clients) as pool:
        answers = list(filter(None, chain(*pool.map(client_of, range(clients)))))
        eventually(lambda: not engine.scheduler.running and not engine.scheduler.waiting)
        assert "toolcall_proxy_active_answers 0.0" in httpx2.get(f"{url}/metrics").text
    for slot in engine.cache.slots:
        assert (slot.busy, len(slot.tokens)) == (False, backend.length(slot.sequence))
    assert len(answers) == requests * 8 // 10
    return answers


def test_2000_mixed_requests_from_32_clients():
    backend = FakeBackend(size=1500, sequences=8)
    for prompt, answer, size in served(backend, 2000, 32, cache_bytes=1 << 16):
        assert answer == cold(prompt, size)


@pytest.mark.parametrize("kind", STATES)
def test_mixed_requests_on_real_weights_get_the_greedy_answers(kind, tmp_path):
    with closing(Model(write_model(tmp_path / "tiny.gguf", kind, window=128), 0)) as model:
        with closing(TinyContext(model, 2048, 6, 1, batch_size=128, max_outputs=32)) as context:
            answers = served(context, 60, 12, "A long preamble. " * 24, banned=NOT_LETTERS)
        with closing(TinyContext(model, 512, 1, 1)) as fresh:
            for prompt, answer, size in answers[::2]:
                fresh.truncate(0, 0)
                (rows,) = fresh.decode([Feed(0, 0, prompt + answer[:-1], size)])
                for logits, token in zip(rows, answer, strict=True):
                    assert logits[token] > logits[97:123].max() - TOLERANCE
