"""What is remembered of a conversation: across a client's changes and a restart."""

import pytest

from proxy.prompt.reuse.canonical import same_arguments
from tests.common import NOW, set_today
from tests.prompt.reuse.samples import EDIT, OWN, SCHEMA, called, next_prompt
from tests.scripted import ScriptedDriver
from tests.serving import HELLO, Served
from tests.turn.samples import THINKING


@pytest.mark.parametrize(
    ("ours", "sent", "same"),
    [
        ({"path": "a"}, {"all": False, "path": "a"}, True),
        ({"path": "a", "all": False}, {"path": "a"}, True),
        ({"path": "a"}, {"path": "a", "line": None}, True),
        ({"edits": [{}, {"count": 2}]}, {"edits": [{"count": 1}, {"count": 2.0}]}, True),
        ({"path": "a", "all": True}, {"path": ["a"], "all": [True]}, True),
        ({"line": 3.14159265, "edits": []}, {"line": [3.1416], "edits": []}, True),
        ({"line": None, "edits": ["x", "y"]}, {"line": {}, "edits": [["x"], ["y"]]}, True),
        ({"path": "a"}, {"path": "a", "all": True}, False),
        ({"path": "a"}, {"path": "a", "all": 0}, False),
        ({"path": "a"}, {"path": "a", "all": None}, False),
        ({"path": "a"}, {"path": "a", "line": 0}, False),
        ({"path": "a", "all": True}, {"path": "a"}, False),
        ({"path": "a"}, {"path": "a "}, False),
        ({"path": "a"}, {"path": ["b"]}, False),
        ({"path": "a"}, {"path": ["a", "b"]}, False),
        ({"path": "a", "line": 2}, {"path": ["a"], "line": 2}, False),
        ({"line": 3.14159265}, {"line": 3.1416}, False),
        ({"line": 1}, {"line": [True]}, False),
        ({"edits": [{"count": 2}]}, {"edits": [{}]}, False),
    ],
)
def test_arguments_are_the_same_unless_a_value_was_changed(ours, sent, same):
    assert same_arguments(ours, sent, SCHEMA) is same


@pytest.mark.parametrize("arguments", [{"all": False, "path": "a.py"}, {"path": ["a.py"]}])
@pytest.mark.parametrize("keeps_id", [True, False])
def test_a_respelled_call_goes_into_the_prompt_as_our_own_tokens(arguments, keeps_id):
    served = Served(OWN, driver={"template": THINKING})
    message = called(served)
    if not keeps_id:
        message["tool_calls"][0]["id"] = "mine"
    assert next_prompt(served, message, arguments).startswith(served.driver.prompt() + OWN)


def test_a_changed_call_is_rendered_as_sent_despite_its_id():
    served = Served(OWN, driver={"template": THINKING})
    prompt = next_prompt(served, called(served), {"all": True, "path": "a.py"})
    assert '"all": true' in prompt and "Mend it." not in prompt


def test_the_id_tells_two_turns_with_the_same_call_apart():
    served = Served(OWN, OWN.replace("Mend", "Fix"), driver={"template": THINKING})
    first, second = called(served), called(served)
    assert OWN in next_prompt(served, first)
    assert OWN.replace("Mend", "Fix") in next_prompt(served, second)


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_a_turn_is_found_by_its_id_after_the_history_before_it_has_changed(api):
    served = Served(OWN, driver={"template": THINKING})
    if api == "chat":
        id = called(served)["tool_calls"][0]["id"]
    elif api == "messages":
        tools = [{"name": "edit", "input_schema": SCHEMA}]
        body = {"messages": HELLO, "tools": tools, "max_tokens": 500}
        id = served.post("/v1/messages", json=body).json()["content"][-1]["id"]
    else:
        body = {"input": "Hello", "tools": [{"type": "function"} | EDIT["function"]]}
        id = served.post("/v1/responses", json=body).json()["output"][-1]["call_id"]
    message = {"tool_calls": [{"id": id, "type": "function"}]}
    summary = [{"role": "user", "content": "A summary."}]
    assert "Mend it." in next_prompt(served, message, {"path": "a.py", "all": False}, summary)


@pytest.mark.parametrize(
    "other",
    [
        {"tools": [EDIT, NOW]},
        {"cache_salt": "b"},
        {"chat_template_kwargs": {"documents": ["Another's"]}},
        {"before": [{"role": "system", "content": "Hello"}]},
    ],
    ids=lambda other: next(iter(other)),
)
def test_the_same_words_from_another_client_do_not_get_our_reasoning(other):
    served = Served(OWN, driver={"template": THINKING})
    message = called(served)
    message["tool_calls"][0]["id"] = "mine"
    assert "Mend it." in next_prompt(served, message)
    assert "Mend it." not in next_prompt(served, message, **other)


def test_a_salt_hides_a_turn_even_from_a_client_that_knows_its_id():
    served = Served(OWN, driver={"template": THINKING})
    message = served.chat(tools=[EDIT], cache_salt="a")["message"]
    assert OWN in next_prompt(served, message, cache_salt="a")
    for other in ({}, {"cache_salt": "b"}):
        assert "Mend it." not in next_prompt(served, message, **other)


@pytest.fixture
def records(monkeypatch):
    """Gives every scripted driver one list as its disk, so that a new server is a restart."""
    stored = []
    methods = {
        "store_record": lambda _, record: stored.append(record),
        "stored_records": lambda _: stored.copy(),
        "prefetch": lambda *_: None,
        "clear": lambda _: None,
        "prefetch_progress": lambda _: (0, 0),
    }
    for name, method in methods.items():
        monkeypatch.setattr(ScriptedDriver, name, method, raising=False)
    return stored


def test_our_own_tokens_are_reused_after_a_restart(records):
    message = called(Served(OWN, driver={"template": THINKING}))
    assert OWN in next_prompt(Served("", driver={"template": THINKING}), message)


@pytest.mark.parametrize("damage", [(b'"version":3', b'"version":2'), (b'"start"', b'"x"')])
def test_a_record_of_another_version_or_shape_is_ignored(records, damage):
    message = called(Served(OWN, driver={"template": THINKING}))
    records[:] = [b"[]", b"", records[0].replace(*damage)]
    assert "Mend it." not in next_prompt(Served("", driver={"template": THINKING}), message)


@pytest.mark.parametrize("printed", ["strftime_now('%Y-%m-%d')", "datetime"])
def test_a_conversation_gets_todays_date_however_old_it_is(monkeypatch, printed):
    served = Served("Yes.", driver={"template": f"{{{{ {printed} }}}}{THINKING}"})
    set_today(monkeypatch, 2031, 1, 6)
    answer = served.chat()["message"]
    assert served.driver.prompt().startswith("2031-01-06")
    set_today(monkeypatch, 2031, 4, 7)
    served.chat(messages=[*HELLO, answer, *HELLO])
    assert served.driver.prompt().startswith("2031-04-07")
