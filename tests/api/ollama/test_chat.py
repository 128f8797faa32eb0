import json

import ollama
import pytest

from proxy.core.errors import ModelError
from proxy.core.request import Sampling
from proxy.prompt.template.sandbox import CHATML
from tests.api.ollama.asking import chat, error, lines, ollama_client, reports
from tests.common import FIND, NOW, tool
from tests.serving import HELLO, Served, hermes, listening

ANSWER = f"<think>Hm.</think>One moment.{hermes(q='tern')}\n{hermes('now')}"
WITH_IDS = """{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'tool' %}[{{ m.tool_call_id }} {{ m.name }}] {% endif %}
{%- if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
{%- for c in m.tool_calls or [] %}<tool_call>
{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}, "id": "{{ c.id }}"}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def test_the_stream_is_the_default_and_adds_up_to_the_whole_answer():
    served = Served(ANSWER)
    streamed, (whole,) = chat(served, stream=None, model="other:latest"), lines(chat(served))
    assert streamed.headers["content-type"] == "application/x-ndjson"
    *pieces, last = lines(streamed)
    said = [piece["message"] for piece in pieces]
    assert {(piece["model"], piece["done"]) for piece in pieces} == {("scripted", False)}
    assert "".join(m.get("thinking", "") for m in said) == whole["message"]["thinking"] == "Hm."
    assert "".join(m["content"] for m in said) == whole["message"]["content"] == "One moment."
    calls = [call for m in said for call in m.get("tool_calls", ())]
    for each in (calls, whole["message"]["tool_calls"]):
        assert len({call["id"] for call in each}) == 2
        assert [call["function"] for call in each] == [
            {"index": 0, "name": "find_bird", "arguments": {"q": "tern"}},
            {"index": 1, "name": "now", "arguments": {}},
        ]
    assert last["message"] == {"role": "assistant", "content": ""}
    for end in (last, whole):
        assert (end["done"], end["done_reason"]) == (True, "stop")
        assert end["prompt_eval_count"] == len(served.driver.jobs[0].tokens)
        assert end["eval_count"] == last["eval_count"] > 10
        assert end["total_duration"] >= end["prompt_eval_duration"] + end["eval_duration"]


@pytest.mark.parametrize("stream", [True, False])
def test_arguments_keep_their_numbers_and_stay_on_one_line(stream):
    numbers = '"a": 1.50,\n "b": 0.1234567890123456789012, "c": 123456789012345678901234567890'
    call = (
        f'<tool_call>{{"name": "t", "arguments": {{{numbers}, "d": "é\u2028\x85🐦"}}}}</tool_call>'
    )
    tools = [tool("t", a="number", b="number", c="integer", d="string")]
    response = chat(Served(call, stream_arguments=True), tools=tools, stream=stream)
    first = json.loads(response.text.splitlines()[0], parse_float=str)
    assert first["message"]["tool_calls"][0]["function"]["arguments"] == {
        "a": "1.50",
        "b": "0.1234567890123456789012",
        "c": 123456789012345678901234567890,
        "d": "é\u2028\x85🐦",
    }


def test_a_call_that_is_cut_off_is_not_sent():
    served = Served(hermes(q="a very long name"), stream_arguments=True)
    answer = lines(chat(served, stream=True, options={"num_predict": 28}))
    assert (answer[-1]["done_reason"], answer[-1]["eval_count"]) == ("length", 28)
    assert not any("tool_calls" in line["message"] for line in answer)


@pytest.mark.parametrize("template", [None, WITH_IDS])
def test_the_official_client_drops_the_ids_and_still_continues_the_same_tokens(template):
    def find_bird(q: str, n: int | str | None = None):
        """Find a bird."""

    first = '<tool_call>{"name":"find_bird","arguments":{"n":2,"q":"é"}}</tool_call>'
    scripts = ("<think>Hm.</think>" * bool(template) + first, hermes(q="gull"), "Two.")
    served = Served(*scripts, driver={"template": template} if template else {})
    client, messages = ollama_client(served), [*HELLO]
    for _ in scripts:
        answer = client.chat("any", messages, tools=[find_bird])
        messages += [answer.message, {"role": "tool", "tool_name": "find_bird", "content": "Ok"}]
    assert messages[1].tool_calls[0].function.arguments == {"n": 2, "q": "é"}
    assert answer.message.content == "Two."
    jobs, words = served.driver.jobs, served.driver.info.vocabulary
    assert len(jobs) == 3
    for before, script, after in zip(jobs, scripts, jobs[1:], strict=False):
        known = before.tokens + words.tokenize(script, True)
        assert after.tokens[: len(known)] == known


def call(name, id=None):
    return {"id": id, "function": {"name": name, "arguments": {}}}


def result(text, name=None, id=None):
    return {"role": "tool", "content": text, "tool_name": name, "tool_call_id": id}


@pytest.mark.parametrize(
    ("calls", "results", "paired"),
    [
        ([call("a", "1"), call("a", "2")], [result("Y", id="2"), result("X", id="1")], "XY"),
        ([call("a"), call("b"), call("a")], [result("Y", "b"), result("X", "a"), result("Z", "a")], "XYZ"),
        ([call("a"), call("b")], [result("X"), result("Y")], "XY"),
        ([call("a"), call("b")], [result("Y"), result("X", "a")], "XY"),
        ([call("a", "1"), call("a", "2")], [result("Y", "a"), result("X", "a", "1")], "XY"),
        ([call("a"), call("b")], [result("Y", "b", "8"), result("X", "a", "9")], "XY"),
        ([call("a"), call("b")], [result("Y", "b")], "-Y"),
    ],
)  # fmt: skip
def test_results_are_paired_by_id_then_by_name_then_by_order(calls, results, paired):
    served = Served("Hi", driver={"template": WITH_IDS})
    lines(chat(served, messages=[*HELLO, {"role": "assistant", "tool_calls": calls}, *results]))
    prompt = served.driver.prompt()
    ids = [part.partition('"')[0] for part in prompt.split('"id": "')[1:]]
    for id, sent, text in zip(ids, calls, paired, strict=True):
        shown = f"[{id} {sent['function']['name']}] "
        assert shown + text.replace("-", "[This call has returned no result.]") in prompt


@pytest.mark.parametrize(
    ("think", "shown"),
    [(None, "True/"), ("", "True/"), (True, "True/"), (False, "False/"), ("high", "True/high")],
)
def test_think_sets_the_templates_switch_and_effort(think, shown):
    template = "<{{ enable_thinking }}/{{ reasoning_effort }}>" + WITH_IDS
    served = Served("Hi", driver={"template": template})
    lines(chat(served, think=think))
    assert served.driver.prompt().startswith(f"<{shown}>")


@pytest.mark.parametrize(
    ("source", "thinking", "shown"),
    [("{# </think> #}", None, "True"), ("{# </think> #}", False, "False"), ("", None, "")],
)
def test_without_think_a_model_that_can_does_unless_a_flag_says_no(source, thinking, shown):
    served = Served(
        "Hi", thinking=thinking, driver={"template": "<{{ enable_thinking }}>" + source + CHATML}
    )
    client = ollama_client(served)
    client.chat("any", HELLO)
    client.generate("any", "Hello")
    assert {served.driver.prompt(at).partition(">")[0] for at in (0, 1)} == {f"<{shown}"}


@pytest.mark.parametrize("format", ["json", {"properties": {"n": {"const": 4}}, "type": "object"}])
def test_format_holds_the_answer_to_json(format):
    served = Served('Sure: {"n": 4}', '{"n": 4}')
    (answer,) = lines(chat(served, tools=None, format=format, options={"num_predict": 60}))
    assert answer["message"]["content"].lstrip().startswith("{")


def test_options_reach_the_sampler_and_stop_the_answer():
    served = Served("One two three")
    sampling = {"temperature": 0.5, "top_k": 7, "min_p": 0.1, "repeat_penalty": 1.1, "seed": 3}
    (answer,) = lines(chat(served, options=sampling | {"stop": ["", " two"]}))
    assert served.driver.jobs[0].sampling == Sampling(**sampling)
    assert (answer["message"]["content"], answer["done_reason"]) == ("One", "stop")


@pytest.mark.parametrize("num_predict", [-1, -2, 0, None, ""])
def test_what_clients_send_by_default_needs_no_report(num_predict):
    options = {"num_ctx": 8192, "num_predict": num_predict, "mirostat": 0, "mirostat_tau": 5.0}
    options |= {"tfs_z": 1.0, "typical_p": 1, "num_gpu": -1, "use_mmap": True, "num_keep": 24}
    options |= {"seed": -1, "stop": None, "top_p": "", "top_k": 40.0, "penalize_newline": True}
    message = {"role": "User", "content": "Hello", "images": [], "tool_calls": None}
    bare = {
        "type": "object",
        "required": None,
        "properties": {"q": {"type": "string", "enum": None}},
    }
    tools = [{"type": "", "function": {"name": "t", "description": None, "parameters": bare}}]
    fields = {"format": "", "keep_alive": 1800, "truncate": True, "shift": True, "template": ""}
    response = chat(Served("Hi"), messages=[message], tools=tools, options=options, **fields)
    assert (response.json()["message"]["content"], reports(response)) == ("Hi", [])


def test_what_has_no_effect_is_reported():
    served = Served("Hi", driver={"context": 4096})
    history = [
        {"role": "thinking", "content": "Hm."},
        {"role": "assistant", "tool_calls": [call("now")]},
    ]
    messages = [*HELLO, *history, result("Noon") | {"images": ["aGk="]}]
    options = {"num_ctx": 8192, "mirostat": 2, "max_tokens": 5}
    response = chat(served, messages=messages, options=options, temperature=0, top_logprobs=2)
    assert [detail.split()[0] for detail in reports(response)] == [
        *("options.num_ctx", "options.mirostat", "options.max_tokens", "temperature"),
        *("top_logprobs", "messages[1].role:", "messages[3].images[0]:"),
    ]
    assert "Noon\n[image left out" in served.driver.prompt()


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": [HELLO[0] | {"images": ["aGk="]}]}, "messages[0].images[0] is of type"),
        ({"messages": [{"role": "robot"}]}, "messages[0].role must be"),
        ({"messages": "Hello"}, "messages: "),
        ({"think": "deeply"}, "think must be true, false or a level"),
        ({"format": "xml"}, "format must be"),
        ({"options": {"top_p": 2}}, "options.top_p: "),
        ({"options": []}, "options: "),
        ({"keep_alive": "soon"}, "keep_alive must be"),
        ({"tools": [{"function": {}}]}, "tools[0]: the tool has no name"),
        ({"messages": [{"role": "user", "content": "x" * 5000}]}, "prompt is too long"),
    ],
)
def test_a_bad_request_is_refused_by_name_before_the_stream(fields, start):
    served = Served("Hi", driver={"context": 4096})
    assert error(chat(served, stream=True, **fields)).startswith(start)


def test_a_last_message_of_the_assistant_is_continued():
    served = Served(" tern.")
    (answer,) = lines(chat(served, messages=[*HELLO, {"role": "assistant", "content": "It is a"}]))
    assert served.driver.prompt().endswith("assistant\nIt is a")
    assert answer["message"]["content"] == " tern."


def test_logprobs_cover_the_answer_in_both_forms():
    client, asked = ollama_client(Served("Hi there")), {"logprobs": True, "top_logprobs": 2}
    whole = client.chat("any", HELLO, **asked).logprobs
    parts = client.chat("any", HELLO, stream=True, **asked)
    for scores in (whole, [score for part in parts for score in part.logprobs or ()]):
        assert "".join(score.token for score in scores) == "Hi there"
        assert {len(score.top_logprobs) for score in scores} == {2}


def test_the_official_client_reads_keep_alives_and_an_error_over_a_socket(monkeypatch):
    monkeypatch.setattr("proxy.api.http.replies.KEEP_ALIVE_SECONDS", 0.002)
    served = Served(hermes("now"), ModelError("it broke"), driver={"pause": 0.002})
    with listening(served.app) as url, ollama.Client(url, trust_env=False) as client:
        said = [part.message for part in client.chat("any", HELLO, tools=[FIND, NOW], stream=True)]
        with pytest.raises(ollama.ResponseError, match="it broke"):
            list(client.chat("any", HELLO, stream=True))
    assert said[0] == ollama.Message(role="assistant", content="")
    assert [call.function.name for each in said for call in each.tool_calls or ()] == ["now"]
