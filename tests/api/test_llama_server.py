"""Our `/props`, `/tokenize` and `/detokenize`. tests/drivers/upstream compares them with the real ones."""

from dataclasses import replace

import pytest

from proxy.core.errors import UpstreamError
from proxy.core.request import Sampling
from proxy.core.settings import ModelSettings, Upstream
from proxy.drivers.upstream.connecting import connect
from proxy.prompt.template.sandbox import CHATML
from tests.scripted import vocabulary
from tests.serving import Served, listening


def test_props_gives_the_context_size_and_the_servers_defaults():
    served = Served("Hi", driver={"context": 4096}, parallel=3, sampling=Sampling(top_k=5))
    props = served.get("/props").json()
    defaults = {"n_ctx": 4096, "params": {"temperature": 0, "top_k": 5, "n_predict": -1}}
    assert props["default_generation_settings"] == defaults
    assert (props["total_slots"], props["model_path"]) == (3, "scripted")
    assert (props["chat_template"], props["eos_token"]) == (CHATML, "<|im_end|>")


def test_text_goes_to_tokens_and_back():
    words = replace(vocabulary(), bos=1, adds_bos=True)
    served, text = Served("Hi", driver={"words": words}), "añ<|im_end|>"

    def tokens(**options):
        return served.post("/tokenize", json={"content": text} | options).json()["tokens"]

    assert tokens() == [97, 195, 177, words.eos]
    assert tokens(add_special=True) == [1, *tokens()]
    assert [each["piece"] for each in tokens(with_pieces=True)] == ["a", [195], [177], "<|im_end|>"]
    assert words.eos not in tokens(parse_special=False)
    for each in (tokens(), tokens(parse_special=False)):
        assert served.post("/detokenize", json={"tokens": each}).json() == {"content": text}


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("/tokenize", {"prompt": "a"}, "content"),
        ("/detokenize", {"tokens": [-1]}, "tokens"),
        ("/detokenize", {"tokens": [1 << 40]}, "tokens"),
        ("/detokenize", {"tokens": ["1"]}, "tokens[0]"),
    ],
)
def test_a_bad_body_is_refused_by_name(path, body, param):
    response = Served("Hi").post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_we_do_not_take_our_own_server_for_llama_server():
    with (
        listening(Served("Hi").app) as url,
        pytest.raises(UpstreamError, match="toolcall-proxy itself"),
    ):
        connect(Upstream(url), ModelSettings(), lambda *_: {})
