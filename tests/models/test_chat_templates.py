"""The file of `--chat-template`."""

import json

import pytest

from proxy.core.errors import ProxyError
from proxy.core.settings import ModelSettings
from proxy.prompt.template.sandbox import CHATML
from proxy.runtime.spec import check_files
from tests.serving import Served

WANTED = f"wanted {CHATML}"
NAMED = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": WANTED}]


@pytest.mark.parametrize("name", ["tokenizer_config.json", "saved"])
@pytest.mark.parametrize(
    "content",
    [
        {"chat_template": WANTED, "eos_token": "x"},
        {"chat_template": NAMED},
        {"chat_template": {"rag": CHATML, "default": WANTED}},
        NAMED,
    ],
)
def test_the_template_in_a_json_file_is_used(tmp_path, name, content):
    path = tmp_path / name
    path.write_text(json.dumps(content, indent=1), encoding="utf-8-sig", newline="\r\n")
    check_files(ModelSettings(chat_template=path))
    served = Served("Hi", chat_template=path)
    served.chat(tools=[])
    assert served.driver.prompt().startswith("wanted <|im_start|>user\nHello")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.json", '{"eos_token": "x"}', "holds no chat template; .*chat_template.jinja"),
        ("a.json", '{"chat_template": [3]}', "holds no chat template"),
        ("a.json", "", "holds no chat template"),
        ("a.json", '{"chat_template": [{"name": "rag", "template": "x"}]}', "only rag"),
        ("a.txt", '{\n"chat_template": "x",}', ":2: not valid JSON"),
        ("a.jinja", "<html>Sign in</html>", "never reads `messages`"),
        ("a.jinja", "", "never reads `messages`"),
    ],
)
def test_a_file_without_a_template_is_refused(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(ProxyError, match=cause):
        check_files(ModelSettings(chat_template=tmp_path / name))


def test_formats_reads_it_too(tmp_path, command):
    (tmp_path / "a.json").write_text('{"eos_token": "x"}')
    assert "holds no chat template" in command("formats", "--detect", "a.json")[1]
