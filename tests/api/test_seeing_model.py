"""Images through the real command: on generated weights, and with `make test-model` on SmolVLM."""

import json
from contextlib import contextmanager

import httpx2
import pytest

from proxy.core.schema import Schema
from proxy.support.child import serving
from tests.api.conversations import APIS, CALL, File, body_of, send
from tests.common import ROOT, tool
from tests.pictures import plain
from tests.tiny_vision import noise, write_seeing_model

QUESTION = "What colour is this picture? Answer with one word."
PAINT = tool("paint", ["colour"], colour={"enum": ["red", "green", "blue"]})
LETTERS_ONLY = {"logit_bias": {str(token): 100 for token in range(97, 123)}}


@contextmanager
def client_of(*arguments):
    with serving(*arguments) as server, httpx2.Client(base_url=server.url, timeout=600) as client:
        yield client


def ask_about(client, api, data, question, *, as_result):
    """The greedy answer's text, and the number of tokens in its prompt."""
    turns = [("user", File(data), question)]
    if as_result:
        turns = [("user", question), CALL, ("tool", File(data))]
    fields = {"temperature": 0, "max_output_tokens" if api == "responses" else "max_tokens": 24}
    if api == "ollama":
        fields = {"options": {"temperature": 0, "num_predict": 24}}
    response = send(client, api, *turns, **fields)
    match response.json():
        case {"choices": [{"message": {"content": text}}], "usage": usage}:
            return text, usage["prompt_tokens"]
        case {"content": [{"text": text}], "usage": usage}:
            return text, usage["input_tokens"] + usage["cache_read_input_tokens"]
        case {"output": [{"content": [{"text": text}]}], "usage": usage}:
            return text, usage["input_tokens"]
        case {"message": {"content": text}, "prompt_eval_count": tokens}:
            return text, tokens
    raise AssertionError(response.text)


def chat_request(data, question):
    return body_of("chat", ("user", File(data), question))


def chat(client, body, **fields):
    response = client.post(
        "/v1/chat/completions", json=body | {"temperature": 0, "max_tokens": 8} | fields
    )
    assert response.status_code == 200, response.text
    return response.json()


def new_tokens(answer):
    usage = answer["usage"]
    return usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]


def followed_up(body, answer):
    later = [answer["choices"][0]["message"], {"role": "user", "content": "Sure?"}]
    return {"messages": [*body["messages"], *later]}


def check_call(client, data):
    """Only its form is checked, since neither model was trained to call tools."""
    tools = [PAINT | {"function": PAINT["function"] | {"strict": True}}]
    fields = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
    answer = chat(client, chat_request(data, "Paint in this colour."), max_tokens=200, **fields)
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    assert call["function"]["name"] == "paint"
    arguments = json.loads(call["function"]["arguments"])
    assert Schema(PAINT["function"]["parameters"]).violation(arguments) is None


def test_a_hybrid_model_with_m_rope_sees_through_each_api_and_remembers_after_a_restart(tmp_path):
    (folder := tmp_path / "model").mkdir()
    write_seeing_model(folder, "m-rope-hybrid")
    flags = (folder, "--threads", 1, "--ctx-size", 2048, "--cache-dir", tmp_path / "cache")
    with client_of(*flags) as client:
        for as_result in (False, True):
            small, large = (
                [ask_about(client, api, data, "Hi", as_result=as_result)[1] for api in APIS]
                for data in (noise(0, 64, 48), noise(0, 128, 48))
            )
            assert len(set(small)) == 1
            assert large == [tokens + 8 * 6 for tokens in small]

        check_call(client, noise(1))

        body = chat_request(noise(2, 256, 128), QUESTION)
        first = chat(client, body, **LETTERS_ONLY)
        assert new_tokens(first) > 32 * 16
        body = followed_up(body, first)
        second = chat(client, body, **LETTERS_ONLY)
        assert new_tokens(second) < 32
    with client_of(*flags) as client:
        assert new_tokens(chat(client, followed_up(body, second))) < 80


@pytest.mark.real_model
@pytest.mark.timeout(3600)
def test_a_real_model_tells_red_from_blue_and_remembers_after_a_restart(tmp_path):
    if not (folder := ROOT / ".models/smolvlm").is_dir():
        pytest.skip("run `make test-models` first")
    pictures = {colour: plain(256, 256, colour) for colour in ("red", "blue")}
    with client_of(folder, "--cache-dir", tmp_path) as client:
        for colour, data in pictures.items():
            (other,) = pictures.keys() - {colour}
            for as_result in (False, True):
                for api in APIS:
                    text = ask_about(client, api, data, QUESTION, as_result=as_result)[0].lower()
                    assert colour in text and other not in text, (api, as_result)
        check_call(client, pictures["red"])
        body = chat_request(pictures["red"], QUESTION)
        body = followed_up(body, chat(client, body))
        second = chat(client, body)
        assert new_tokens(second) < 16
    with client_of(folder, "--cache-dir", tmp_path) as client:
        assert new_tokens(chat(client, followed_up(body, second))) < 40
