"""A turn that comes back is the tokens that we generated, unless it was really edited."""

import json

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from proxy.prompt.reuse import store
from tests.common import FAMILIES, FIND, NOW, TEMPLATES, needs_templates
from tests.scripted import vocabulary, vocabulary_for
from tests.serving import HELLO, Served, hermes
from tests.turn.samples import THINKING

OWN = '<think> Look it up. </think>One moment.\n\n<tool_call>{ "name":"find_bird","arguments":{"n":2.0 , "q":"\\u00e9"}}</tool_call>'


def second_prompt(edit, *later, served=None):
    served = served or Served(OWN, "Done.", driver={"template": THINKING})
    message = served.chat()["message"]
    edit(message, message["tool_calls"][0]["function"])
    result = {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "Seen."}
    served.chat(messages=[*HELLO, message, result, *later])
    return served.driver.prompt(0), served.driver.prompt(-1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda message, call: None,
        lambda message, call: call.update(arguments='{"q":"é","n":2}'),
        lambda message, call: message.update(
            reasoning_content="Look it up.", content="One moment.\n"
        ),
        lambda message, call: message.pop("reasoning_content"),
    ],
)
def test_our_own_tokens_are_reused(edit):
    first, second = second_prompt(edit)
    assert second.startswith(first + OWN + "<|im_end|>")


@pytest.mark.parametrize(
    "edit",
    [
        lambda message, call: call.update(arguments='{"q": "edited", "n": 2}'),
        lambda message, call: message.update(content="edited"),
        lambda message, call: message.update(reasoning_content="edited"),
    ],
)
def test_an_edited_turn_is_rendered_as_sent(edit):
    assert "edited" in second_prompt(edit)[1]


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_name_given_to_our_turn_is_an_edit_only_if_the_template_shows_it(is_shown):
    template = THINKING.replace("{{ m.role }}", "{{ m.name or m.role }}") if is_shown else THINKING
    served = Served(OWN, "Done.", driver={"template": template})
    first, second = second_prompt(lambda message, _: message.update(name="scout"), served=served)
    assert ("scout" in second, second.startswith(first + OWN)) == (is_shown, not is_shown)


def test_a_template_that_drops_old_reasoning_still_does():
    later = ({"role": "assistant", "content": "Done."}, {"role": "user", "content": "More"})
    assert "Look it up" not in second_prompt(lambda *_: None, *later)[1]


CALL = hermes(q="tern")
COMPACT, WIDE = CALL.replace(": ", ":"), CALL.replace(": ", ":  ")
"""Two spellings of one call that no template writes, so in a prompt they are our own tokens."""


def answer(served, question):
    """A history that ends with the model's call and its result."""
    messages = [{"role": "user", "content": question}]
    return [*messages, served.chat(messages=messages)["message"], {"role": "tool", "content": "ok"}]


def next_prompt(served, history):
    """Only renders, so that no new turn enters the cache."""
    body = {"messages": history, "tools": [FIND, NOW]}
    return served.post("/apply-template", json=body).json()["prompt"]


@pytest.mark.parametrize("limit", ["_MAX_TURNS", "_MAX_TOKENS"])
def test_the_least_recently_used_turn_is_evicted(monkeypatch, limit):
    tokens = len(vocabulary_for("hermes", True).tokenize(COMPACT, True))
    monkeypatch.setattr(store, limit, 2 if limit == "_MAX_TURNS" else 2 * tokens)
    served = Served(COMPACT, driver={"template": THINKING})
    first, second = answer(served, "One"), answer(served, "Two")
    assert COMPACT in next_prompt(served, first)
    third = answer(served, "Three")
    kept = [COMPACT in next_prompt(served, history) for history in (first, second, third)]
    assert kept == [True, False, True]


def test_a_turn_that_is_larger_than_the_cache_is_answered_and_not_kept(monkeypatch):
    monkeypatch.setattr(store, "_MAX_TOKENS", 5)
    served = Served(COMPACT, driver={"template": THINKING})
    assert CALL in next_prompt(served, answer(served, "One"))


def test_of_two_turns_that_mean_the_same_the_later_is_reused():
    served = Served(COMPACT, WIDE, driver={"template": THINKING})
    history = answer(served, "One")
    answer(served, "One")
    assert WIDE in next_prompt(served, history)


@needs_templates
@pytest.mark.parametrize(
    "name",
    [
        "Qwen-Qwen3-0.6B",
        "Qwen3.5-4B",
        "Qwen3-Coder",
        "GLM-4.7-Flash",
        "openai-gpt-oss-120b",
        "google-gemma-4-31B-it",
        "meta-llama-Llama-3.1-8B-Instruct",
        "Mistral-Small-3.2-24B-Instruct-2506",
        "MiniMax-M2",
    ],
)
def test_real_templates_keep_the_prefix(name):
    family = FAMILIES[f"{name}.jinja"]
    format = load_format(family["family"])
    own = []

    def script(prompt):
        thought = f"Hm.{format.reasoning.closers[0]}" if format.opens_reasoning(prompt) else ""
        own.append(thought + write_calls(format, [("find_bird", {"q": "tern", "n": 2})]))
        return own[0]

    words = vocabulary(stops=family["stop"])
    driver = {"template": (TEMPLATES / f"{name}.jinja").read_text(), "words": words}
    served = Served(script, "Done.", format=format.name, driver=driver)
    first, second = second_prompt(
        lambda _, call: call.update(arguments=json.dumps({"n": 2, "q": "tern"})), served=served
    )
    assert second.startswith(first + own[0])
