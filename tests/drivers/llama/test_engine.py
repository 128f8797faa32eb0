"""llama.cpp itself, on each kind of model: logits after any reuse match those of a cold run."""

import asyncio
import json
from contextlib import aclosing, closing, contextmanager

import numpy as np
import pytest

from proxy.bench.local import ask
from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import Job, ModelInfo, Piece, Started
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.drivers.llama.loading import load_engine
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.model import LoadedModel
from tests.common import is_valid, tool
from tests.drivers.llama.fake import WORDS, FakeBackend, cold
from tests.drivers.llama.rig import make_caching_pay
from tests.serving import eventually
from tests.tiny import KINDS, write_model

END = 258


def message(seed, size):
    return [*map(int, np.random.default_rng(seed).integers(0, 256, size - 1)), END]


SYSTEM = message(0, 900)


@pytest.fixture(scope="module", params=KINDS)
def model(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf", request.param)


@contextmanager
def engine_of(model, **settings):
    defaults = {"ctx_size": 2048, "threads": 1, "cache_disk": 0}
    with closing(load_engine(model, "tiny", ModelSettings(**defaults | settings))) as engine:
        make_caching_pay(engine)
        yield engine


async def generate(engine, prompt, count, salt=""):
    sampling = Sampling(temperature=0, logit_bias={END: -100})
    job = Job(prompt, sampling, count, logprobs=259, cache_salt=salt)
    outputs = [output async for outputs in engine.generate(job) for output in outputs]
    pieces = [output for output in outputs if isinstance(output, Piece)]
    scores = [[logprob for _, logprob in sorted(piece.alternatives)] for piece in pieces]
    return outputs[0].cached, [piece.token for piece in pieces], np.array(scores)


def checked(engine, model, prompt, count=3, salt=""):
    """The cached count and the answer, once its logits are seen to be those of a cold run."""
    cached, tokens, scores = asyncio.run(generate(engine, prompt, count, salt))
    with engine_of(model) as fresh:
        expected = asyncio.run(generate(fresh, prompt + tokens[:-1], 1))[2]
        other = asyncio.run(generate(fresh, [*prompt[:-3], 1, *prompt[-2:], *tokens[:-1]], 1))[2]
    assert np.abs(scores[-1] - expected).max() < 0.01 < np.abs(other - expected).max()
    return cached, tokens


def test_continuing_branching_and_editing(model):
    with engine_of(model) as engine:
        first = SYSTEM + message(1, 100)
        _, answer = checked(engine, model, first)
        second = first + answer + message(2, 100)
        assert checked(engine, model, second)[0] == 1002
        assert checked(engine, model, [*SYSTEM, 300 % 256, *message(3, 700)])[0] >= 900
        assert checked(engine, model, first + message(4, 50))[0] >= 1000
        assert checked(engine, model, second)[0] >= 1003
        assert checked(engine, model, SYSTEM[:500] + message(5, 50))[0] in (0, 500, 501)


def test_what_left_the_context_comes_back(model):
    with engine_of(model, ctx_size=1280, parallel=1) as engine:
        _, answer = checked(engine, model, SYSTEM)
        for seed in range(1, 7):
            asyncio.run(generate(engine, message(seed, 1000), 1))
        assert checked(engine, model, SYSTEM + answer + message(9, 20))[0] == 902


def test_a_prefix_survives_a_restart(model, tmp_path):
    for seed, cached in ((1, 0), (2, 900)):
        with engine_of(model, cache_dir=tmp_path, cache_disk=100) as engine:
            assert checked(engine, model, [*SYSTEM, seed, *message(seed, 80)])[0] == cached


def test_a_salt_shares_nothing_with_another_and_changes_no_logit(model, tmp_path):
    def cached(engine, salt, seed):
        return checked(engine, model, [*SYSTEM, seed, *message(1, 80)], salt=salt)[0]

    with engine_of(model, cache_dir=tmp_path, cache_disk=100) as engine:
        assert [cached(engine, salt, seed) for seed, salt in enumerate(["a", "", "b"])] == [0] * 3
        assert cached(engine, "a", 3) == 900
    with engine_of(model, cache_dir=tmp_path, cache_disk=100) as engine:
        assert [cached(engine, salt, 4) for salt in ("c", "b")] == [0, 900]


def test_requests_that_arrive_together_share_no_prefix_across_salts(model):
    async def together(engine):
        return await asyncio.gather(*(generate(engine, SYSTEM, 1, salt) for salt in "ab"))

    with engine_of(model) as engine:
        assert [cached for cached, *_ in asyncio.run(together(engine))] == [0, 0]


def test_a_cleared_cache_is_empty_in_every_tier_and_spares_a_running_request(model, tmp_path):
    async def clear_while_running(engine):
        job = Job(message(5, 50), Sampling(temperature=0, logit_bias={END: -100}), 200)
        outputs = []
        async for batch in engine.generate(job):
            if not outputs:
                await asyncio.wrap_future(engine.clear())
            outputs += batch
        return [output.token for output in outputs if isinstance(output, Piece)]

    with engine_of(model, cache_dir=tmp_path, cache_disk=100) as engine:
        checked(engine, model, SYSTEM)
        eventually(lambda: any(tmp_path.glob("prompts/*.state")))
        assert len(asyncio.run(clear_while_running(engine))) == 200
        assert not any(tmp_path.glob("prompts/*"))
        assert [checked(engine, model, SYSTEM + message(n, 20))[0] for n in (1, 2)] == [0, 900]


def test_streams_at_once_do_not_mix(model):
    prompts = [SYSTEM[:200] + message(seed, 30 * seed) for seed in range(1, 7)]

    async def together(engine):
        return await asyncio.gather(*(generate(engine, prompt, 12) for prompt in prompts))

    with engine_of(model) as engine, engine_of(model, draft=False) as alone:
        engine.scheduler.drafting = "full"
        for prompt, (_, tokens, scores) in zip(prompts, asyncio.run(together(engine)), strict=True):
            expected = asyncio.run(generate(alone, prompt + tokens[:-1], 1))[2]
            assert np.abs(scores[-1] - expected).max() < 0.01


def test_a_turn_that_rewinds_ends_in_a_valid_call_and_keeps_its_prefix(model):
    declared = tool("pick", ["n"], n={"enum": ["one", "two"]}, on="boolean")
    messages = [{"role": "user", "content": "Choose one. " * 40}]
    body = {"messages": messages, "tools": [declared], "tool_choice": "required", "max_tokens": 300}
    with engine_of(model, ctx_size=4096) as engine:
        cached, generate = [], engine.generate

        async def watched(job):
            async with aclosing(generate(job)) as stream:
                async for outputs in stream:
                    cached.extend(o.cached for o in outputs if isinstance(o, Started))
                    yield outputs

        engine.generate = watched
        loaded = LoadedModel(engine, ModelSettings(strict_tools=True))
        prompt = ask(loaded, body | {"max_tokens": 1, "tool_choice": "auto"}).usage["prompt_tokens"]
        cached.clear()
        answer = ask(loaded, body | {"temperature": 1, "seed": 0, "reasoning_budget": 0})
    (call,) = answer.calls
    assert is_valid(declared["function"]["parameters"], json.loads(call["function"]["arguments"]))
    assert len(cached) > 1
    assert min(cached) >= prompt - 24  # the last message's closing tags, and a checkpoint's margin


def fake_engine(backend):
    info = ModelInfo("fake", "none", backend.size, WORDS, CHATML, Sampling(temperature=0))
    return closing(Engine(backend, info, Costs(), EngineOptions()))


def answered(engine, prompt):
    tokens = asyncio.run(asyncio.wait_for(generate(engine, prompt, 2), 60))[1]
    return tokens == cold(prompt, 2)


def test_a_fault_in_saving_prefixes_does_not_stop_the_engine(caplog):
    with fake_engine(FakeBackend()) as engine:
        engine._backend.save_cells = lambda *_: 1 / 0
        assert answered(engine, [97, 98])
        eventually(lambda: "division by zero" in caplog.text)
        assert answered(engine, [98, 99])


def test_a_fault_in_clearing_up_after_another_does_not_stop_the_engine():
    backend = FakeBackend()

    def broken(*_):
        raise ModelError("the device is lost")

    def decode(feeds):
        backend.trim = broken
        broken()

    with fake_engine(backend) as engine:
        backend.decode = decode
        with pytest.raises(ModelError, match="the device is lost"):
            answered(engine, [97, 98])
        eventually(lambda: not engine.scheduler.running)
        del backend.decode, backend.trim
        assert answered(engine, [98, 99])
