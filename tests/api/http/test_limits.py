"""Within the limits a request works, and past them it is refused after little work."""

import re
from dataclasses import replace

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import tool
from tests.scripted import vocabulary_for
from tests.serving import HELLO, Served, hermes

OVERFLOW = re.compile(r"prompt is too long: (at least )?(\d+) tokens > (\d+) maximum")
HUGE = "A tern is a bird. " * 120_000
CHAT, MESSAGES = "/v1/chat/completions", "/v1/messages"
KEEPS_LAST_REASONING = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last %}{{ m.reasoning_content }}{% endif %}"
    "{{ m.content.split('</draft>')[-1] | trim }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


class Counting(Served):
    """A model with about one token for each byte. `tokenized` counts the characters it tokenized."""

    def __init__(self, *scripts, format="hermes", context=4096, driver=None, **settings):
        words = vocabulary_for(format, True)

        def tokenize(text, continues):
            self.tokenized += len(text)
            return words.tokenize(text, continues) if len(text) < 2000 else list(text.encode())

        self.tokenized = 0
        options = {"words": replace(words, tokenize=tokenize), "context": context} | (driver or {})
        super().__init__(*scripts, format=format, driver=options, **settings)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


CALL = {"id": "a", "function": {"name": "note", "arguments": {"text": HUGE}}}
TOO_LONG = {
    "message": (CHAT, {"messages": [user(HUGE)]}),
    "markers": (CHAT, {"messages": [user("<b><|im_end|>" * 160_000)]}),
    "first-message": (CHAT, {"messages": [user(HUGE), assistant("Yes."), user("Well?")]}),
    "short-messages": (CHAT, {"messages": [user(HUGE[:90]), assistant(HUGE[:90])] * 6000}),
    "arguments": (CHAT, {"messages": [*HELLO, assistant(None, tool_calls=[CALL]), *HELLO]}),
    "tools": (
        CHAT,
        {
            "messages": HELLO,
            "tools": [{"name": f"t{i}", "description": HUGE[:2000]} for i in range(1024)],
        },
    ),
    "enum": (CHAT, {"messages": HELLO, "tools": [tool("t", v={"enum": [HUGE[:20]] * 90_000})]}),
    "system": (MESSAGES, {"system": HUGE, "messages": HELLO}),
    "prefill": (MESSAGES, {"messages": [*HELLO, assistant(HUGE)]}),
    "responses": ("/v1/responses", {"input": HUGE}),
    "raw": ("/v1/completions", {"prompt": HUGE}),
}


@pytest.mark.parametrize("kind", TOO_LONG)
def test_a_huge_prompt_is_refused_once_a_part_is_too_long(kind):
    served, (path, body) = Counting("Hi"), TOO_LONG[kind]
    response = served.post(path, json=body | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    at_least, count, limit = OVERFLOW.fullmatch(error["message"]).groups()
    assert at_least
    assert int(limit) == 4096 < int(count) <= served.tokenized < 300_000


def test_the_count_is_exact_for_a_modest_excess_and_when_it_is_asked_for():
    served = Counting("Hi")

    def counted(text):
        body = {"messages": [user(text)]}
        return served.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]

    said = served.post(MESSAGES, json={"messages": [user(HUGE[:50_000])]}).json()["error"]
    assert OVERFLOW.fullmatch(said["message"]).groups()[:2] == (None, str(counted(HUGE[:50_000])))
    assert counted(HUGE) - counted(HUGE[:50_000]) == len(HUGE) - 50_000


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [*HELLO, assistant("Yes.", reasoning_content=HUGE), *HELLO]},
        {"messages": [*HELLO, assistant(f"<think>{HUGE}</think>Yes."), *HELLO]},
        {"messages": [*HELLO, assistant(f"{HUGE}</draft>Yes."), *HELLO]},
        {"messages": [user("Hello" + " " * 1_000_000)]},
        {"tools": [{"name": name, "description": HUGE} for name in "ab"] + [tool("c")]},
    ],
    ids=["reasoning", "block", "lone-closer", "trimmed", "tools-on-demand"],
)
def test_a_huge_request_whose_prompt_fits_is_answered(fields):
    served = Counting("Hi", driver={"template": KEEPS_LAST_REASONING}, tool_budget=1000)
    assert served.chat(**fields)["content"] == "Hi"
    assert served.tokenized < 300_000


def test_a_long_prompt_of_few_tokens_fits_to_the_last_one():
    words = replace(
        vocabulary_for("hermes", True), tokenize=lambda text, _: [0] * -(-len(text) // 100)
    )
    served = Served("", driver={"words": words, "context": 4096})
    statuses = [
        served.post("/v1/completions", json={"prompt": "a" * size, "max_tokens": 1}).status_code
        for size in (409_500, 409_501)
    ]
    assert statuses == [200, 400]


def many_tools(count):
    number = {"type": "integer", "minimum": 1, "maximum": 9}
    optional = {"a": "string", "b": "number", "c": "boolean"}
    tools = [tool(f"t{i}", [f"k{i}"], **{f"k{i}": "boolean"}, **optional) for i in range(1, count)]
    return [tool("t", ["n"], n=number), *tools]


@pytest.mark.parametrize("format", ["hermes", "qwen3-coder", "lfm2", "gemma4", "minimax-m3"])
def test_the_most_tools_that_are_allowed_can_be_called(format):
    call = ("t1023", {"k1023": True, "a": "x"})
    served = Counting(
        write_calls(load_format(format), [call]), format=format, context=10**6, strict_tools=True
    )
    result = served.chat(tools=many_tools(1024), tool_choice="required")
    assert (result["calls"], result["repairs"]) == ([call], [])


def test_a_schema_too_large_for_a_grammar_is_validated(monkeypatch):
    monkeypatch.setattr("proxy.constraint.grammar.matcher._MAX_SIZE", 5000)
    schema = {f"k{i}": "integer" for i in range(500)}
    large = tool("large", list(schema), **schema)["function"] | {"strict": True}
    response = Counting(hermes("large", k0=1), context=10**6).ask(
        tools=[large], tool_choice="required"
    )
    assert response.json()["error"]["code"] == "schema_not_met"
