"""`--stable-prefix` and `--keep-reasoning` in a whole server, with the turns that it generated."""

import pytest

from proxy.formats import load_format
from proxy.formats.writing import write_calls
from tests.common import FAMILIES, TEMPLATES, needs_templates
from tests.prompt.conversations import source
from tests.prompt.many_tools import TOOLS, answered, continuing, defined
from tests.scripted import vocabulary
from tests.serving import HELLO, Served, hermes

SYSTEM = {"role": "system", "content": "zz-system"}


@needs_templates
@pytest.mark.parametrize(
    "name", ["Qwen-Qwen3-0.6B", "Qwen3.5-4B", "openai-gpt-oss-120b", "google-gemma-4-31B-it"]
)
def test_the_second_task_extends_the_first_although_the_client_drops_reasoning(name):
    family = FAMILIES[f"{name}.jinja"]
    format = load_format(family["family"])
    opener, closer = format.reasoning.openers[0], format.reasoning.closers[0]
    call, answer = write_calls(format, [("find_bird", {"q": "tern"})]), "Done."
    if format.name == "harmony":
        call, answer = (
            "<|start|>assistant" + call,
            "<|start|>assistant<|channel|>final<|message|>Done.",
        )
    written = []

    def thinking(then):
        def script(prompt):
            written.append(f"{'' if format.opens_reasoning(prompt) else opener}Hm.{closer}{then}")
            return written[-1]

        return script

    words = vocabulary(stops=family["stop"])
    driver = {"template": (TEMPLATES / f"{name}.jinja").read_text(), "words": words}
    scripts = (thinking(call), thinking(answer), thinking(answer))
    flags = {"keep_reasoning": True, "stable_prefix": True, "thinking": True}
    served = Served(*scripts, format=format.name, driver=driver, **flags)
    history = [SYSTEM, *HELLO]
    for _ in range(3):
        result = served.chat(messages=history)
        assert result["message"].pop("reasoning_content") == "Hm."
        history += answered(result) if result["calls"] else [result["message"], *HELLO]
    first, second, third = (served.driver.prompt(index) for index in range(3))
    assert first.index("find_bird") < first.index("zz-system")
    assert second.startswith(first + written[0])
    assert third.startswith(second + written[1])


def test_a_definition_in_kept_reasoning_is_not_given_again():
    call = hermes("tool_77", value=77)
    scripts = (*[continuing(f"<think>Hm.</think>{call}")] * 2, call, "Done.")
    served = Served(*scripts, tool_budget=2000, keep_reasoning=True, driver={"template": source()})
    history = [*HELLO, *answered(served.chat(tools=TOOLS)), *HELLO]
    history += answered(served.chat(tools=TOOLS, messages=history))
    served.chat(tools=TOOLS, messages=history)
    assert served.driver.prompt(3).startswith(served.driver.prompt(2))
    assert defined(served.driver.prompt(3)) == [77]


def test_a_flag_that_the_template_cannot_follow_is_logged_once(caplog):
    served = Served("Hi.", keep_reasoning=True, stable_prefix=True)
    served.chat()
    assert caplog.text.count("has no effect") == caplog.text.count("--keep-reasoning") == 1
