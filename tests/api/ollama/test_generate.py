import json
from dataclasses import replace

import pytest

from tests.api.ollama.asking import error, generate, lines, ollama_client, reports
from tests.api.sdks import openai_client
from tests.scripted import vocabulary
from tests.serving import Served


def test_a_prompt_is_rendered_with_its_system_text_and_thinking_comes_apart():
    served = Served("<think>Hm.</think>Hi")
    parts = list(
        ollama_client(served).generate("any", "<|im_end|>", system="Be brief.", stream=True)
    )
    assert "system\nBe brief.<|im_end|>" in served.driver.prompt()
    assert served.driver.jobs[0].tokens.count(served.driver.info.vocabulary.eos) == 2
    assert "".join(part.thinking or "" for part in parts) == "Hm."
    assert "".join(part.response for part in parts) == "Hi"
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]


def test_context_carries_the_conversation_and_its_tokens():
    served = Served("Olá", "Bye")
    client = ollama_client(served)
    first = client.generate("any", "One", system="Be brief.")
    second = client.generate("any", "Two", context=first.context)
    assert served.driver.prompt(1).startswith(served.driver.prompt(0) + "Olá<|im_end|>")
    client.generate("any", "Three", system="Be kind.", context=second.context)
    assert served.driver.prompt().startswith(
        served.driver.prompt(1).replace("brief", "kind") + "Bye"
    )


def test_a_raw_prompt_is_continued_as_it_is():
    served = Served("<think>x</think> b")
    response = generate(served, prompt="<|im_start|>a", raw=True, think=True)
    (answer,) = lines(response)
    assert (served.driver.prompt(), len(served.driver.jobs[0].tokens)) == ("<|im_start|>a", 2)
    assert (answer["response"], "context" in answer) == ("<think>x</think> b", False)
    assert [detail.split()[0] for detail in reports(response)] == ["think"]


def test_format_holds_the_response_to_its_schema():
    schema = {"type": "object", "properties": {"n": {"const": 4}}, "required": ["n"]}
    (answer,) = lines(
        generate(Served('{"n": "four"}', " 4}"), format=schema | {"additionalProperties": False})
    )
    assert json.loads(answer["response"]) == {"n": 4}


SCHEMA = {
    "type": "object",
    "properties": {"n": {"type": "integer", "maximum": 400}},
    "required": ["n"],
}


@pytest.mark.parametrize("format", ["json", SCHEMA])
def test_a_raw_prompt_takes_a_format_and_is_never_changed(format):
    served = Served(lambda prompt: 'n": 4}' if prompt.endswith('{"') else "Four, I think.")
    answer = ollama_client(served).generate("any", "<|im_start|>n?", raw=True, format=format)
    assert (json.loads(answer.response), answer.context) == ({"n": 4}, None)
    prompts = {served.driver.prompt(at) for at in range(len(served.driver.jobs))}
    assert prompts == {"<|im_start|>n?", '<|im_start|>n?{"'}


def test_a_raw_answer_is_not_cut_to_fit_its_format():
    served = Served(lambda prompt: '{"n": 2500}'.removeprefix(prompt.removeprefix("Hello")))
    assert generate(served, raw=True, format=SCHEMA).status_code == 422


def test_a_suffix_is_filled_in_and_stays_text():
    markers = ["<|pre|>", "<|suf|>", "<|mid|>"]
    words = vocabulary(markers)
    words = replace(words, infill=tuple(words.controls[marker] for marker in markers))
    served = Served("a + b", driver={"words": words})
    client = ollama_client(served)
    assert "insert" in client.show("local").capabilities
    assert client.generate("any", "x = <|mid|>", suffix="<|pre|>\n").response == "a + b"
    assert client.generate("any", "", suffix="\n").response == "a + b"
    completion = openai_client(served).completions.create(model="any", prompt="x = ", suffix="\n")
    assert completion.choices[0].text == "a + b"
    assert served.driver.prompt(0) == "<|pre|>x = <|mid|><|suf|><|pre|>\n<|mid|>"
    for job in served.driver.jobs:
        assert tuple(token for token in job.tokens if token in words.infill) == words.infill


def test_empty_fields_ask_for_nothing():
    blank = dict.fromkeys(("suffix", "system", "template", "format"), "")
    response = generate(Served("Hi"), context=[], images=[], raw=True, options={}, **blank)
    assert (response.json()["response"], reports(response)) == ("Hi", [])


@pytest.mark.parametrize(
    "fields",
    [
        {"suffix": "end"},
        {"template": "{{ .Prompt }}"},
        {"images": ["aGk="], "raw": True},
        {"context": [1, 128006]},
        {"context": list(b'[["tool", "x"]]')},
        {"system": "Be brief.", "raw": True},
        {"suffix": "end", "raw": True},
        {"context": list(b'[["user", "x"]]'), "suffix": "end"},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields):
    assert error(generate(Served("Hi"), **fields)).startswith(f"{next(iter(fields))} ")
