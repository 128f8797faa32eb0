import json

import pytest

from tests.api.ollama.asking import error, generate, lines, ollama_client, reports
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
        {"format": "json", "raw": True},
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields):
    assert error(generate(Served("Hi"), **fields)).startswith(f"{next(iter(fields))} ")
