"""Checkpoints at the ends of messages, where a template ends those with no stop token."""

from contextlib import closing
from dataclasses import replace

import pytest

from proxy.bench.local import ask
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings
from proxy.drivers import ModelInfo
from proxy.drivers.llama.costs import Costs
from proxy.drivers.llama.engine import Engine, EngineOptions
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.model import LoadedModel
from tests.drivers.llama.fake import WORDS
from tests.drivers.llama.rig import NOT_LETTERS, on

OTHER_STOP = replace(WORDS, stops=frozenset({256}), eos=256)
"""As in gpt-oss, the token that ends a message does not end the model's turn."""


@on("sliding-window", "hybrid")
@pytest.mark.parametrize("words", [WORDS, OTHER_STOP], ids=["a-stop", "no-stop"])
def test_an_edited_last_message_starts_from_the_end_of_the_one_before(new_rig, words):
    backend, answer = new_rig().backend, "Keep to the point. " * 20
    info = ModelInfo("tiny", "CPU", backend.size, words, CHATML, Sampling(temperature=0))
    with closing(Engine(backend, info, Costs(), EngineOptions(banned=NOT_LETTERS))) as engine:
        loaded = LoadedModel(engine, ModelSettings())
        for question in ("Where is it? " * 20, "Who has it?"):
            messages = [
                {"role": "user", "content": "Hello"},
                {"role": "assistant", "content": answer},
                {"role": "user", "content": question},
            ]
            usage = ask(loaded, {"messages": messages, "max_tokens": 2}).usage
    before = f"<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>"
    whole = words.tokenize(before, False)
    assert usage["prompt_tokens_details"]["cached_tokens"] == len(whole)
