"""The real command, over a real socket, on real weights."""

import json

import openai
import pytest

from proxy.bench.speed.workloads import short_calls
from proxy.core.schema import Schema
from proxy.support.child import serving


@pytest.fixture(scope="module")
def client(small, tmp_path_factory):
    # A team of threads crawls when another test holds one of its cores.
    flags = ("--threads", 1, "--ctx-size", 2048, "--cache-dir", tmp_path_factory.mktemp("cache"))
    with serving(small, *flags) as server:
        log = server.log.read_text()
        assert all(fact in log for fact in ("CPU, 1 thread\n", "2048 tokens", "smollm2"))
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="any", max_retries=0)


def ask(client, text="What is the capital of France?", **fields):
    fields = {
        "messages": [{"role": "user", "content": text}],
        "temperature": 0,
        "max_tokens": 12,
    } | fields
    return client.chat.completions.create(model="any", **fields)


def test_the_converted_model_knows_a_fact_streamed_and_not(client):
    whole = ask(client)
    assert "Paris" in whole.choices[0].message.content
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in ask(client, stream=True))
        == whole.choices[0].message.content
    )
    assert ask(client).usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens
    assert client.models.list().data[0].context_length == 2048


def test_seeds_choices_stops_and_log_probabilities(client):
    def texts(seed):
        return [
            c.message.content
            for c in ask(client, "Tell a story.", temperature=1.5, seed=seed, n=2).choices
        ]

    assert texts(1) == texts(1) != texts(2)
    assert len(set(texts(1))) == 2
    assert "Paris" not in ask(client, stop="Paris").choices[0].message.content
    scored = ask(client, logprobs=True, top_logprobs=3).choices[0]
    assert "".join(token.token for token in scored.logprobs.content) == scored.message.content
    assert all(
        token.logprob == token.top_logprobs[0].logprob <= 0 for token in scored.logprobs.content
    )


def test_raw_completions_keep_control_tokens(client):
    answer = client.completions.create(
        model="any", prompt="Hi", max_tokens=2, logit_bias={"1": 100}
    )
    assert answer.choices[0].text == "<|im_start|>" * 2


def test_a_model_that_never_learned_tools_makes_only_valid_calls(client):
    finished = 0
    for body in short_calls():
        declared = body["tools"][0]["function"]
        declared["strict"] = True
        try:
            answer = ask(client, **body | {"tool_choice": "required"})
        except openai.UnprocessableEntityError:
            continue
        for call in answer.choices[0].message.tool_calls or ():
            arguments = json.loads(call.function.arguments)
            assert call.function.name == declared["name"]
            assert Schema(declared["parameters"]).violation(arguments) is None
            finished += 1
    assert finished >= 2


@pytest.mark.real_model
def test_a_round_trip_on_the_model_that_is_trained_for_tools():
    with serving("HuggingFaceTB/SmolLM2-1.7B-Instruct", "--cache-disk", 0) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")

        def streamed(**fields):
            with client.chat.completions.stream(**fields) as stream:
                return stream.get_final_completion()

        for create in (client.chat.completions.create, streamed):
            body = short_calls()[0] | {"model": "any"}
            first = create(**body).choices[0].message
            (call,) = first.tool_calls
            assert (call.function.name, json.loads(call.function.arguments)["city"]) == (
                "get_weather",
                "Lisbon",
            )
            result = {
                "role": "tool",
                "tool_call_id": call.id,
                "content": '{"temperature": 67, "sky": "foggy"}',
            }
            second = create(**body | {"messages": [*body["messages"], first, result]})
            assert "67" in second.choices[0].message.content
            assert second.choices[0].finish_reason == "stop"
