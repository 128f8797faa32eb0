"""What the server records of a request. test_page.py has what a browser makes of it."""

import json
import re

import pytest

from proxy.core.errors import ModelError, UpstreamError
from proxy.core.request import Message, PastCall
from proxy.core.settings import Access, ModelSettings
from proxy.drivers import Piece, Started
from proxy.inspector import traces
from proxy.inspector.conversations import news, topic
from proxy.parsing import Scanner
from proxy.runtime.model import LoadedModel
from tests.common import FIND, NOW, tool
from tests.prompt.template.learning.invented import FAMILIES
from tests.scripted import ScriptedDriver, vocabulary
from tests.serving import HELLO, Served, hermes, owners_client

FOREIGN = '[TOOL_CALLS]Find_Bird[ARGS]{"q": "tern"}'
PAY = tool("pay", ["amount"], amount={"type": "integer", "maximum": 500})
STRICT_PAY = {"type": "function", "function": PAY["function"] | {"strict": True}}


def listed(served, name="requests"):
    return served.get("/inspector/requests").json()[name]


def newest(served):
    return served.get(f"/inspector/requests/{listed(served)[0]['id']}").json()


def spans(trace):
    return [(span["kind"], span["text"]) for span in trace["spans"] if span["text"]]


def changes(trace, kind):
    events = (event for event in trace["events"] if event["kind"] == kind)
    return [(change["before"], change["after"]) for event in events for change in event["changes"]]


def labels(trace):
    return [problem["label"] for problem in trace["problems"]]


def test_a_trace_shows_what_became_of_each_part_without_parsing_again(monkeypatch):
    served = Served(f"<think>Hm.</think>Well\n{hermes(q='a')}")
    for system in ("Today is Monday.", "Today is Friday."):
        served.chat(messages=[{"role": "system", "content": system}, *HELLO])
    monkeypatch.delattr(Scanner, "feed")
    trace = newest(served)
    assert spans(trace) == [
        ("marker", "<think>"),
        ("reasoning", "Hm."),
        ("marker", "</think>"),
        ("text", "Well\n"),
        ("call", hermes(q="a")),
    ]
    assert (trace["divergence"]["then"][:6], trace["divergence"]["now"][:6]) == ("Monday", "Friday")
    shares = {share["name"]: share for share in trace["context"]}
    assert shares.keys() == {"system text", "list of tools", "user messages", "template's markup"}
    assert [name for name, _ in shares["list of tools"]["parts"]][:2] == ["find_bird", "now"]
    assert sum(share["tokens"] for share in shares.values()) == trace["prompt_tokens"]


TWO = hermes(q="a") + hermes("now")
OVER = hermes("pay", amount=2500)


@pytest.mark.parametrize(
    ("scripts", "fields", "kind", "expected"),
    [
        ([FOREIGN], {}, "format-drift", (FOREIGN, 'find_bird {"q": "tern"}')),
        ([OVER], {"tools": [PAY]}, "invalid-call", (OVER, None)),
        ([OVER, "No."], {"tools": [STRICT_PAY]}, "regenerated", (OVER, "No.")),
        (["Done.<|im_start|>user"], {}, "role-token", ("<|im_start|>", "")),
        ([TWO], {"max_tokens": 14}, "truncated-call", ('<tool_call>\n{"name": "find_bir', "")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_repair_of_the_turn_has_its_own_text(scripts, fields, kind, expected):
    served = Served(*scripts)
    sent = served.ask(**fields).json()["toolcall_proxy"]["repairs"]
    trace = newest(served)
    repairs = [
        (each["kind"], each["detail"]) for each in trace["events"] if each["type"] == "repair"
    ]
    assert repairs == [(each["kind"], each["detail"]) for each in sent]
    assert changes(trace, kind) == [expected]


def test_a_masked_token_is_shown_with_the_one_that_the_model_chose():
    pick = tool("pick", ["on"], on={"const": True})
    scripts = hermes("pick", on="x"), hermes("pick", on="x"), ' {"on": x'
    served = Served(*scripts, strict_tools=True)
    assert served.chat(tools=[pick], tool_choice="required")["calls"] == [("pick", {"on": True})]
    trace = newest(served)
    text = "".join(text for kind, text in spans(trace) if kind != "note")
    masked = [c for e in trace["events"] if e["kind"] == "overruled" for c in e["changes"]][1:]
    assert masked[0]["before"] == "x"
    assert all(text[each["start"] : each["end"]] == each["after"] for each in masked)


def test_the_start_of_an_answer_that_the_client_wrote_is_told_apart():
    served = Served(" tern.")
    messages = [*HELLO, {"role": "assistant", "content": "It is a"}]
    served.post("/v1/messages", json={"messages": messages, "max_tokens": 50})
    trace = newest(served)
    assert spans(trace) == [("prefill", "It is a"), ("text", " tern.")]
    assert "start of the answer" in [share["name"] for share in trace["context"]]


@pytest.mark.parametrize(
    ("script", "context", "fields", "expected"),
    [
        ("Fine.", 9000, {}, []),
        ("", 9000, {}, ["empty", "empty-turn"]),
        ("Fine.", 9000, {"max_tokens": 2}, ["token limit"]),
        ("Fine." * 99, 100, {"tools": []}, ["context full"]),
        ("Fine. " * 99, 9000, {}, ["loop"]),
        (UpstreamError("it broke off"), 9000, {"n": 2}, ["failed"]),
    ],
    ids=["none", "empty", "limit", "full", "loop", "failed"],
)
def test_a_row_says_how_the_turn_ended(script, context, fields, expected):
    served = Served(script, driver={"context": context}, loop_limit=128)
    served.ask(**fields)
    rows = listed(served)
    assert [labels(row) for row in rows] == [expected] * fields.get("n", 1)
    assert len({row["conversation"] for row in rows}) == 1


@pytest.mark.parametrize(
    ("hit", "expected"), [(1, ["repeated"]), (0.1, ["repeated", "cache miss"])]
)
def test_a_request_is_compared_with_the_one_before_it(hit, expected):
    served = Served(hermes(q="a"))
    generate = served.driver.generate

    async def with_cache(job):
        async for outputs in generate(job):
            cached = int(len(job.tokens) * hit)
            yield [Started(cached, cached)] if outputs == [Started(0, 0)] else outputs

    served.driver.generate = with_cache
    answer = served.chat()["message"]
    result = {"role": "tool", "tool_call_id": answer["tool_calls"][0]["id"], "content": "None"}
    served.chat(messages=[*HELLO, answer, result])
    assert [labels(row) for row in listed(served)] == [expected, []]


def test_the_context_counts_only_the_reasoning_that_the_template_keeps():
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    served = Served("Hi", driver={"template": template})
    earlier = {"role": "assistant", "content": "Yes.", "reasoning_content": "Long thought. " * 50}
    served.chat(messages=[*HELLO, earlier, *HELLO], tools=[])
    names = {share["name"] for share in newest(served)["context"]}
    assert "earlier answers" in names
    assert "earlier reasoning" not in names


def test_a_note_in_the_prompt_does_not_count_as_the_users_words():
    served = Served(OVER, "No.")
    served.chat(tools=[STRICT_PAY])
    shares = {share["name"]: share["tokens"] for share in newest(served)["context"]}
    assert shares["user messages"] == len("Hello") < 100 < shares["notes of the server"]


def test_a_trace_opens_although_the_upstream_cannot_tokenize(monkeypatch):
    served = Served("Hi")
    served.chat()

    def down(*_):
        raise UpstreamError("it is down")

    monkeypatch.setattr("proxy.prompt.encoder.PromptEncoder.count", down)
    trace = newest(served)
    assert (trace["context"], trace["content"]) == (None, "Hi")


@pytest.mark.parametrize(
    ("limit", "characters", "kept"), [(2, 10**6, [4, 3]), (9, 3000, [4]), (0, 10**6, [])]
)
def test_traces_are_bounded_and_can_be_switched_off(monkeypatch, limit, characters, kept):
    monkeypatch.setattr(traces, "MAX_CHARACTERS", characters)
    served = Served("Hi", traces=limit)
    for _ in range(4):
        served.chat()
    served.ask(messages=[])
    assert [trace["id"] for trace in listed(served)] == kept
    assert len(listed(served, "refusals")) == min(limit, 1)


def test_refusals_evict_no_trace_and_strangers_evict_no_other_refusal():
    served = Served("Hi", traces=30, access=Access("key"))
    own = {"headers": {"x-api-key": "key"}}
    served.post("/v1/chat/completions", json={"messages": HELLO}, **own)
    for number in range(25):
        served.post(f"/wrong/{number}", **own)
    for _ in range(3):
        served.post("/v1/chat/completions", content=b"\xff" * 10**6, **own)
    for number in range(40):
        served.post(f"/{number}" + "x" * 5000)
    served.get("/favicon.ico", **own)
    served.post("/inspector/parse", json={}, **own)
    served.headers["x-api-key"] = "key"
    rows = listed(served, "refusals")
    assert [row["http_status"] for row in rows] == [401] * 5 + [400] + [404] * 19
    assert (rows[5]["count"], len(json.dumps(rows)) < 20_000) == (3, True)
    assert len(served.get(f"/inspector/requests/{rows[5]['id']}/output").json()["body"]) < 110_000
    assert newest(served)["content"] == "Hi"


def test_a_response_names_its_row():
    served = Served("Hi")
    ids = [served.ask(stream=stream).headers["x-request-id"] for stream in (False, True)]
    assert [row["request_id"] for row in listed(served)] == ids[::-1]


def test_the_playground_opens_no_file():
    pasted = {"format": "grammars/hermes.lark", "tools": [], "output": ""}
    assert Served("Hi").post("/inspector/parse", json=pasted).status_code == 400


def test_many_repaired_calls_give_as_few_repairs_as_a_response_has():
    output = "".join(hermes("Find_Bird", q=str(number)) for number in range(400))
    pasted = {"format": "hermes", "tools": [FIND], "output": output}
    body = Served("").post("/inspector/parse", json=pasted).json()
    assert changes(body, "wrong-case-name") == [("Find_Bird", "find_bird")] * 32
    assert (len(body["calls"]), body["unreported"]) == (400, 368)


def test_a_case_saved_under_a_learned_format_runs(command, tmp_path):
    family = FAMILIES["C, framing newlines"]
    words = vocabulary(re.findall(r"<\|\w+\|>|«/?\w+»", family.output))
    model = LoadedModel(
        ScriptedDriver(family.output, words=words, template=family.source), ModelSettings()
    )
    client = owners_client(model)
    client.post("/v1/chat/completions", json={"messages": HELLO, "tools": [FIND, NOW]})
    text = client.get("/inspector/requests/1/case").json()["case"]
    assert json.loads(text)["format"] == "learned.lark"
    assert json.loads(text)["expect"]["tool_calls"]
    (tmp_path / "case.jsonl").write_text(text)
    assert command("bench", "parsers", "--cases", "case.jsonl", "--check")[0] == 0


def test_titles_leave_out_what_a_client_wraps_around_the_users_words():
    wrapped = "<system-reminder>\nBe good.\n</system-reminder>\n\nFix   the\ntest."
    history = [Message("user", "# Rules\n" + "Be good. " * 99), Message("user", wrapped)]
    assert topic(history) == "Fix the test."
    assert topic([Message("user", "<task>Fix it.</task>")]) == "<task>Fix it.</task>"
    history += [Message("assistant", calls=(PastCall("a", "read", {}),))]
    history += [Message("tool", "No such file", call_id="a")]
    assert news(history) == ("read", "No such file")
    assert news([*history, Message("user", "Stop.")]) == ("user", "Stop.")


@pytest.mark.parametrize(("stream", "got"), [(True, "I began."), (False, "")])
def test_the_client_of_a_failed_request_got_only_what_was_streamed(stream, got):
    async def generate(job):
        yield [Piece(ord("x"), "I began.")]
        raise ModelError("the device is lost")

    served = Served("")
    served.driver.generate = generate
    served.ask(stream=stream)
    shown = served.get("/inspector/requests/1").json()
    assert (shown["status"], shown["spans"][0]["text"], shown["content"]) == (
        "failed",
        "I began.",
        got,
    )
