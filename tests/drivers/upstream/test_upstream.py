from contextlib import closing, contextmanager

import httpx2
import pytest

from proxy.api.app import create_app
from proxy.constraint.guide import BUDGET_SENTENCE
from proxy.core.errors import UpstreamError
from proxy.core.settings import ModelSettings, ServerSettings, Upstream
from proxy.drivers.upstream.connecting import connect
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.model import LoadedModel
from proxy.support.client import Client, ServerError
from tests.common import FIND, NOW, tool
from tests.drivers.upstream.mock_upstream import BOS, DIE, STALL, WORDS, MockUpstream
from tests.serving import HELLO, eventually, frames, hermes, listening

each_kind = pytest.mark.parametrize("kind", ["llama-server", "vllm", "sglang"])
ASK = {"messages": HELLO, "tools": [FIND]}
CALL = hermes(q="tern")


def from_hub(repository, kind):
    files = {
        "tokenizer": {"chat_template": "{{ bos_token }}" + CHATML},
        "generation": {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.05, "top_p": None},
    }
    return files[kind] if repository == "owner/m" else {}


@contextmanager
def in_front_of(mock, tool_budget=None, **upstream):
    with listening(mock.app) as far:
        settings = ModelSettings(format="hermes", tool_budget=tool_budget)
        driver = connect(Upstream(f"{far}/v1/", **upstream), settings, from_hub)
        with (
            closing(driver),
            listening(create_app(LoadedModel(driver, settings), ServerSettings())) as url,
        ):
            yield Client(url)


@each_kind
def test_control_tokens_come_back_and_only_the_templates_go_out(kind):
    mock = MockUpstream(kind, ["Well. ", CALL[:30], CALL[30:]], key="k")
    text = "a <|im_end|> b <|hidden|> <b>"
    with in_front_of(mock, key="k") as client:
        answer = client.ask(
            ASK | {"messages": [{"role": "user", "content": text}], "top_k": 3, "max_tokens": 50}
        )
        assert client.model()["context_length"] == (4090 if kind == "sglang" else 4096)
    assert (answer.text, answer.calls[0]["function"]["arguments"], answer.extension["repairs"]) == (
        "Well.",
        '{"q": "tern"}',
        [],
    )
    (body,) = mock.bodies
    assert (answer.usage["prompt_tokens"], answer.cached, answer.usage["completion_tokens"]) == (
        len(body["prompt"]),
        5,
        9,
    )
    counts = [
        body["prompt"].count(token) for token in (BOS, WORDS.eos, WORDS.controls["<|hidden|>"])
    ]
    assert (counts, text in mock.spelled(body["prompt"])) == ([1, 2, 0], True)
    assert (body["top_k"], body.get("n_predict") or body["max_tokens"]) == (3, 50)


def test_a_conversations_earlier_turns_are_not_tokenized_again():
    mock, messages, round_trips = MockUpstream("vllm", ["Yes, ", "it is."]), [], []
    with in_front_of(mock) as client:
        for turn in range(4):
            messages.append({"role": "user", "content": f"Is {turn} a bird? " * 20})
            mock.tokenized.clear()
            messages.append(client.ask(ASK | {"messages": messages}).message)
            round_trips.append([text for text in mock.tokenized if "a bird?" in text])
    assert [len(texts) for texts in round_trips] == [1, 1, 1, 1]
    assert "Is 2" not in round_trips[3][0]
    earlier, last = (body["prompt"] for body in mock.bodies[2:])
    assert last[: len(earlier)] == earlier
    assert [mock.spelled(last).count(f"Is {turn} a bird?") for turn in range(4)] == [20] * 4


@each_kind
@pytest.mark.parametrize("thought", ["", "<think>Hm.</think>"])
@pytest.mark.parametrize("valid", [True, False])
def test_a_required_call_goes_on_after_its_definition_came_in(kind, thought, valid):
    begun, _, rest = (CALL if valid else hermes(n=1)).partition(' "arguments"')
    mock = MockUpstream(kind, [thought + begun, STALL], [f' "arguments"{rest}'], [CALL])
    with in_front_of(mock, tool_budget=10) as client:
        answer = client.ask(ASK | {"tools": [FIND, NOW], "tool_choice": "required"})
    assert [call["function"]["arguments"] for call in answer.calls] == ['{"q": "tern"}']
    first, second = (mock.spelled(body["prompt"]) for body in mock.bodies[:2])
    assert ('"q"' in first, '"q"' in second, second.endswith(begun)) == (False, True, True)


@each_kind
def test_an_invalid_call_is_generated_again(kind):
    mock = MockUpstream(kind, ["Well.\n", hermes(n=1)], [CALL])
    with in_front_of(mock) as client:
        answer = client.ask(ASK)
    assert (answer.text, [call["function"]["arguments"] for call in answer.calls]) == (
        "Well.",
        ['{"q": "tern"}'],
    )
    assert mock.spelled(mock.bodies[1]["prompt"]).endswith("assistant\nWell.\n")


PAY = tool("pay", ["amount"], amount={"enum": [100, 500]})
STRICT_PAY = {"type": "function", "function": PAY["function"] | {"strict": True}}


def arguments_of(answer):
    return [call["function"]["arguments"] for call in answer.calls]


@each_kind
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_no_grammar_decides_on_a_value(kind, choice):
    expression = hermes("pay", amount=2500).replace("2500", "25 * 100")
    mock = MockUpstream(kind, [expression], [hermes("pay", amount=2500)])
    with in_front_of(mock) as client:
        answer = client.ask(ASK | {"tools": [PAY], "tool_choice": choice})
    assert arguments_of(answer) == ['{"amount": 2500}']
    assert [repair["kind"] for repair in answer.extension["repairs"]] == [
        "regenerated",
        "invalid-call",
    ]
    assert not any(body.keys() & {"grammar", "ebnf", "structured_outputs"} for body in mock.bodies)
    assert "work out any expression" in mock.spelled(mock.bodies[1]["prompt"])


@each_kind
def test_a_demanded_call_is_asked_for_and_then_begun(kind):
    rest = hermes("pay", amount=500).partition('"arguments":')[2]
    mock = MockUpstream(kind, ["No, sorry."], ["No, sorry."], [rest])
    with in_front_of(mock) as client:
        answer = client.ask(ASK | {"tools": [STRICT_PAY], "tool_choice": "required"})
    _, told, begun = (mock.spelled(body["prompt"]) for body in mock.bodies)
    assert (arguments_of(answer), answer.text) == (['{"amount": 500}'], "")
    assert ("must be a call to pay" in told, begun.removeprefix(told)) == (
        True,
        '<tool_call>\n{"name": "pay", "arguments":',
    )
    assert answer.extension["repairs"][-1]["kind"] == "overruled"


def test_an_expression_in_an_answer_is_written_again_and_never_cut():
    schema = tool("t", ["amount"], amount="integer")["function"]["parameters"]
    wanted = {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}
    body = {"messages": HELLO, "response_format": wanted}
    with in_front_of(MockUpstream("vllm", ['{"amount": 25 * 100}'], [" 2500}"])) as client:
        assert client.ask(body).text == '{"amount": 2500}'
    stubborn = MockUpstream("vllm", ['{"amount": 25 * 100}'], [" 25 * 100}"])
    with in_front_of(stubborn) as client, pytest.raises(ServerError, match="not well-formed"):
        client.ask(body)


@each_kind
def test_a_role_token_and_a_stop_inside_reasoning_are_handled(kind):
    mock = MockUpstream(kind, ["<think>Hm."], ["Hi.<|im_start|>user\n", "more"])
    with in_front_of(mock) as client:
        answer = client.ask(ASK)
    assert (answer.reasoning, answer.text) == ("Hm.", "Hi.")


def test_none_and_the_reasoning_budget_are_enforced():
    mock = MockUpstream("vllm", [CALL], ["Words."], ["<think>", *"abcdef"], ["Done."])
    with in_front_of(mock) as client:
        assert client.ask(ASK | {"tool_choice": "none"}).message == {
            "role": "assistant",
            "content": "Words.",
        }
        answer = client.ask({"messages": HELLO, "reasoning_budget": 3})
    assert (answer.reasoning, answer.text) == (f"abc\n\n{BUDGET_SENTENCE}", "Done.")
    assert mock.spelled(mock.bodies[-1]["prompt"]).endswith(f"{BUDGET_SENTENCE}</think>")


@each_kind
@pytest.mark.parametrize(("ending", "status"), [(DIE, 502), (STALL, 504)])
def test_a_dying_or_slow_upstream_never_gives_half_a_call(kind, ending, status):
    with in_front_of(MockUpstream(kind, [CALL[:-13], ending]), timeout=1.5) as client:
        url = f"{client.url}/v1/chat/completions"
        assert httpx2.post(url, json=ASK).status_code == status
        events = frames(httpx2.post(url, json=ASK | {"stream": True}))
    assert "upstream" in events[-1]["error"]["message"]
    assert "tool_calls" not in str(events)


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        ((400, "This model's maximum context length is 9 tokens."), 400, "context_length_exceeded"),
        ((500, "out of memory"), 502, None),
    ],
)
def test_its_refusal_is_our_status_even_for_a_stream(error, status, code):
    with in_front_of(MockUpstream("vllm", error)) as client, pytest.raises(ServerError) as refusal:
        client.ask(ASK)
    assert (refusal.value.status, refusal.value.code) == (status, code)


def test_a_hang_up_cancels_the_upstream_request():
    mock = MockUpstream("vllm", ["a", STALL])
    with in_front_of(mock) as client:
        with httpx2.stream(
            "POST", f"{client.url}/v1/chat/completions", json=ASK | {"stream": True}
        ):
            assert mock.running == 1
        eventually(lambda: not mock.running)


def test_what_cannot_stand_behind_us_is_named():
    for mock, options, cause in [
        (MockUpstream("library", []), {}, "Ollama.*GGUF"),
        (MockUpstream("other", []), {}, "--upstream-kind"),
        (MockUpstream("vllm", [], key="k"), {}, "--upstream-key"),
        (MockUpstream("vllm", []), {"model": "x"}, "--upstream-model"),
        (MockUpstream("sglang", []), {}, "--chat-template"),
    ]:
        with listening(mock.app) as url, pytest.raises(UpstreamError, match=cause):
            connect(Upstream(url, **options), ModelSettings(), lambda *_: {})
    with pytest.raises(UpstreamError, match="cannot be reached"):
        connect(Upstream(url), ModelSettings(), from_hub)


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ({"max_total_num_tokens": 1000}, 994),
        ({"speculative_algorithm": "EAGLE", "speculative_num_draft_tokens": 16}, 4074),
    ],
)
def test_sglang_is_asked_for_no_more_room_than_it_has(flags, size):
    mock = MockUpstream("sglang", ["Hi."], flags=flags)
    with in_front_of(mock) as client:
        assert (client.ask(ASK).text, client.model()["context_length"]) == ("Hi.", size)
        longest, too_long = (
            httpx2.post(f"{client.url}/v1/completions", json={"prompt": [97] * length})
            for length in (size - 1, size + 1)
        )
    assert longest.json()["choices"][0]["text"] == "Hi."
    assert f"> {size} maximum" in too_long.json()["error"]["message"]


@pytest.mark.parametrize(
    ("kind", "flags", "asked", "sent"),
    [
        ("sglang", {}, {}, [0.6, 20, 1.05, None]),
        ("sglang", {}, {"temperature": 0, "top_k": 0}, [0, -1, 1.05, None]),
        (
            "sglang",
            {"preferred_sampling_params": {"top_k": -1, "top_p": 0.9}},
            {},
            [0.6, -1, 1.05, 0.9],
        ),
        ("sglang", {"sampling_defaults": "openai"}, {}, [None] * 4),
        ("sglang", {"model_path": "/models/m"}, {}, [None] * 4),
        ("vllm", {}, {}, [None] * 4),
    ],
)
def test_only_sglang_is_sent_the_recommended_sampling(kind, flags, asked, sent, caplog):
    mock = MockUpstream(kind, ["Hi."], flags=flags)
    with in_front_of(mock) as client:
        client.ask(ASK | asked)
    names = ("temperature", "top_k", "repetition_penalty", "top_p")
    assert [mock.bodies[0].get(name) for name in names] == sent
    assert ("see --temperature" in caplog.text) == ("model_path" in flags)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_a_cache_salt_is_passed_on(kind):
    mock = MockUpstream(kind, ["Hi."])
    with in_front_of(mock) as client:
        client.ask(ASK | {"cache_salt": "ours"})
    assert mock.bodies[0]["cache_salt"] == "ours"


def test_a_cache_salt_is_refused_where_the_upstream_has_none():
    refusal = pytest.raises(ServerError, match="400: cache_salt is not supported")
    with in_front_of(MockUpstream("llama-server", ["Hi."])) as client, refusal:
        client.ask(ASK | {"cache_salt": "ours"})


@pytest.mark.parametrize(("asked", "used"), [(None, "a+b &c"), ("d", "d"), ("D", "d")])
def test_a_router_is_given_the_models_name_on_every_route(asked, used):
    models = {"half": "incomplete", "a+b &c": "unloaded", "d": "unloaded"}
    mock = MockUpstream("llama-server", ["Hi."], router=models)
    with in_front_of(mock, model=asked) as client:
        assert (client.ask(ASK).text, client.model()["context_length"]) == ("Hi.", 4096)
        assert [name for name, state in models.items() if state == "loaded"] == [used]
        with pytest.raises(ServerError, match="not among this model's tokens"):
            client.ask(ASK | {"logit_bias": {len(WORDS.pieces): 1}})
        mock.autoloads, models[used] = False, "unloaded"
        with pytest.raises(ServerError, match=r"502.*model is not loaded"):
            client.ask(ASK)


def test_a_router_that_cannot_give_the_model_says_why():
    mock = MockUpstream("llama-server", [], router={"a": "unloaded", "b": "unloaded"})
    mock.autoloads = False
    with listening(mock.app) as url:
        for name, cause in [("x", "--upstream-model .*: a, b"), ("b", "model is not loaded")]:
            with pytest.raises(UpstreamError, match=cause):
                connect(Upstream(url, model=name), ModelSettings(), from_hub)


@pytest.mark.parametrize(("length", "text"), [(500, "Hi."), (5000, "")])
def test_the_room_after_going_back_is_counted_in_tokens_and_not_chunks(length, text):
    thought = "".join(map(str, range(length)))[:length]
    with in_front_of(MockUpstream("sglang", [f"<think>{thought}"], ["Hi."])) as client:
        answer = client.ask(ASK)
    assert (answer.reasoning, answer.text) == (thought, text)
