"""`serve --config`, up to the point at which a model would be loaded."""

import re
from pathlib import Path

import pytest

from proxy.core.settings import Access, ModelSettings, ServerSettings
from tests.common import ROOT

GOOD = """\
port = 9000
ctx_size = 1024
allow-origin = "https://example.org"
idle-unload = 300

[models.large]
model = "weights/a b.gguf"
temperature = 1
tensor-split = [3, 1]
expert-cache = 6000
chat-template = "plain.jinja"
aliases = "claude-*"

[models."small-0.5"]
model = "weights/c.gguf"
ctx-size = 512
idle-unload = 0
thinking = false
no-draft = true
aliases = ["Claude-*haiku*", "title"]
"""


@pytest.fixture
def serve(command, monkeypatch, tmp_path):
    """Gives what the server would be started with, or the error. The file is in another folder."""
    (folder := tmp_path / "etc" / "weights").mkdir(parents=True)
    for name in ("a b", "c", "d"):
        (folder / f"{name}.gguf").write_bytes(b"GGUF")
    (folder.parent / "plain.jinja").write_text("{{ messages }}")

    def run(text, *arguments):
        started = []
        monkeypatch.setattr(
            "proxy.cli.server.run_server",
            lambda lineup, settings, **_: started.extend((*lineup.resolve(), settings)),
        )
        if text is not None:
            Path("etc/models.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
            arguments = ("--config", "etc/models.toml", *arguments)
        status, output = command("serve", *arguments)
        return output if status else started

    return run


@pytest.mark.parametrize(
    "saved", [GOOD, GOOD.replace("\n", "\r\n").encode("utf-8-sig"), GOOD.encode("utf-16")]
)
def test_each_model_gets_its_own_settings(serve, tmp_path, saved):
    (large, small), aliases, server = serve(saved)
    assert (server.port, server.access.origins) == (9000, ("https://example.org",))
    assert (large.name, large.local.path) == ("large", tmp_path / "etc/weights/a b.gguf")
    first, second = large.settings, small.settings
    assert (first.ctx_size, first.idle_unload, first.sampling.temperature) == (1024, 300, 1)
    assert (first.placement.tensor_split, first.placement.expert_cache) == ((3, 1), 6000)
    assert first.chat_template == tmp_path / "etc/plain.jinja"
    assert (second.ctx_size, second.idle_unload, second.thinking) == (512, 0, False)
    assert (first.draft, second.draft, second.sampling.temperature) == (True, False, None)
    assert {("claude-*", "large"), ("Claude-*haiku*", "small-0.5")} <= set(aliases)


def test_a_flag_overrides_the_top_of_the_file_but_not_a_models_table(serve, monkeypatch):
    monkeypatch.setenv("TOOLCALL_PROXY_PORT", "8080")
    specs, _, server = serve(GOOD, "small-0.5", "etc/weights/d.gguf", "--ctx-size", 2048)
    sizes = [(spec.name, spec.settings.ctx_size) for spec in specs]
    assert (sizes, server.port) == ([("small-0.5", 512), ("d", 2048), ("large", 2048)], 8080)


def test_the_variable_is_one_model_even_with_a_space(serve, monkeypatch):
    monkeypatch.setenv("TOOLCALL_PROXY_MODEL", "etc/weights/a b.gguf")
    assert [spec.name for spec in serve(None)[0]] == ["a b"]
    assert [spec.name for spec in serve(None, "etc/weights/c.gguf")[0]] == ["c"]


def test_a_projectors_file_is_one_models_and_none_is_every_models(serve, tmp_path, monkeypatch):
    def projectors(*arguments):
        return [[file.name for file in spec.candidates.files] for spec in serve(*arguments)[0]]

    (tmp_path / "etc/weights/mmproj-c.gguf").write_bytes(b"GGUF")
    assert projectors(GOOD, "--mmproj", "etc/weights/d.gguf") == [["d.gguf"], ["mmproj-c.gguf"]]
    assert projectors(f'mmproj = "none"\n{GOOD}') == [[], []]
    monkeypatch.setenv("TOOLCALL_PROXY_MMPROJ", "none")
    assert projectors(f'{GOOD}mmproj = "weights/d.gguf"') == [[], ["d.gguf"]]


def test_two_models_cannot_have_one_name(serve):
    assert "two models would have the name c" in serve(None, *["etc/weights/c.gguf"] * 2)


TABLE = '[models.a]\nmodel = "weights/c.gguf"\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing", "the file has no settings and no models"),
        ("port = ", "not valid TOML"),
        ("prot = 1", "prot: unknown key; did you mean port?"),
        ("port = 70000", "port: it should be less than or equal to 65535, not 70000"),
        ('model = "a"', "model: it belongs in a model's table"),
        ('[[models]]\nmodel = "a"', "models: give each model a table of its own"),
        ('[models]\na = "b"', "models.a: it must be a table"),
        ("[models.qwen3.5]", "models.qwen3.5: unknown table; a name with a dot in it needs quotes"),
        ('[models."a b"]\nctx = 1', 'models."a b".ctx: unknown key'),
        (f"{TABLE}port = 1", "models.a.port: it holds for the whole server"),
        (f'{TABLE}ctx-size = "512"', "models.a.ctx-size: it should be a valid integer, not '512'"),
        (f"{TABLE}ctx-size = true", "models.a.ctx-size: it should be a valid integer"),
        (f"{TABLE}ctx-size = 64\nctx_size = 64", "models.a.ctx_size: it is given twice"),
        (f"{TABLE}temperature = nan", "models.a.temperature: it should be"),
        (f"{TABLE}format = 2027-01-01", "models.a.format: it should be a valid string"),
        (f'{TABLE}cache-type = "q5"', "models.a.cache-type: it should be 'f16', 'q8_0' or 'q4_0'"),
        (f"{TABLE}aliases = [1]", "models.a.aliases: it should be a valid string"),
        (f'{TABLE}format = "hermez"', "models.a.format: unknown format 'hermez'"),
        (f'{TABLE}chat-template = "none"', "models.a.chat-template: cannot read"),
        (f'{TABLE}tensor-split = "x"', "models.a: --tensor-split takes shares"),
        (f'{TABLE}mmproj = "gone.gguf"', "models.a: --mmproj /"),
        (f'{TABLE}mmproj = "x"\nupstream = "http://localhost:1"', "models.a: --mmproj FILE cannot be used with --upstream"),
        ('[models.a]\nmodel = "./none.gguf"', "models.a: no such model"),
        (f'{TABLE}aliases = ["x"]\n[models.b]\naliases = ["X"]', "models.b.aliases: X is also an alias of a"),
        (f'{TABLE}[models.b]\naliases = ["A"]', "models.b.aliases: A is the name of another model"),
    ],
)  # fmt: skip
def test_a_mistake_is_reported_with_its_key(serve, text, message):
    assert f"error: etc/models.toml: {message}" in serve(text)


def test_the_split_mode_row_is_refused_as_a_flag_and_read_as_layer_in_a_file(serve, caplog):
    said = serve(TABLE, "--split-mode", "row")
    assert "'row'" in said and "'layer'" in said
    (spec,), _, _ = serve(f'split-mode = "none"\n{TABLE}split-mode = "row"')
    assert spec.settings.placement.split_mode == "layer"
    assert 'models.a.split-mode: "row" is read as "layer"' in caplog.text


def test_without_flags_the_settings_have_their_defaults(serve, monkeypatch):
    monkeypatch.delenv("TOOLCALL_PROXY_CACHE_DIR", raising=False)
    (spec,), _, server = serve(TABLE)
    assert spec.settings == ModelSettings()
    assert server == ServerSettings(access=Access(hosts=("127.0.0.1",)))


def test_a_faulty_key_is_not_shown(serve):
    assert serve("api-key = 123456").endswith("api-key: it should be a valid string")


def test_the_manuals_example_is_valid(serve, monkeypatch):
    monkeypatch.setattr("proxy.cli.settings.Lineup.resolve", lambda lineup: ([], lineup._aliases))
    example = re.search(r"```toml\n(.*?)```", (ROOT / "docs/models.md").read_text(), re.S)
    assert ("claude-*haiku*", "small") in serve(example[1])[1]


@pytest.mark.parametrize(
    ("written", "key"),
    [
        ("${PROXY_KEY}", "s3$HOME"),
        ("$PROXY_KEY", "s3$HOME"),
        ("a-${env:PROXY_KEY}", "a-s3$HOME"),
        ("${UNSET:-spare}", "spare"),
        *((text, text) for text in ("pa$$word", "a$HOME", "$ecret", "$2b$12$Abc", "end$", "a${")),
    ],
)
def test_a_key_comes_from_a_variable_or_keeps_its_dollars(serve, monkeypatch, written, key):
    monkeypatch.setenv("PROXY_KEY", "s3$HOME")
    assert serve(f'api-key = "{written}"\n{TABLE}')[-1].access.key == key


def test_variables_are_filled_in_paths_numbers_and_lists(serve, monkeypatch, tmp_path):
    for name, value in {"HOME": tmp_path, "which": "d", "PORT": 9001, "SITE": "a.org"}.items():
        monkeypatch.setenv(name, str(value))
    (tmp_path / "etc/$HOME/cache").mkdir(parents=True)
    (spec,), _, server = serve("""
        port = "${PORT}"
        allow-origin = ["https://${SITE}"]
        cache-dir = "$HOME/cache"
        [models.a]
        model = "$HOME/etc/weights/$which.gguf"
        chat-template = "${HOME}/etc/plain.jinja"
    """)
    assert (server.port, server.access.origins) == (9001, ("https://a.org",))
    assert spec.local.path == tmp_path / "etc/weights/d.gguf"
    assert spec.settings.chat_template == tmp_path / "etc/plain.jinja"
    assert spec.settings.cache_dir == tmp_path / "cache"


@pytest.mark.parametrize("name", ["$UNSET.gguf", "a$HOME.gguf", "${b}.gguf"])
def test_a_file_with_a_dollar_in_its_name_is_found(serve, tmp_path, name):
    (tmp_path / "etc" / name).write_bytes(b"GGUF")
    (spec,), _, _ = serve(f'cache-dir = "new$folder"\n[models.a]\nmodel = "{name}"')
    assert (spec.local.path.name, spec.settings.cache_dir.name) == (name, "new$folder")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('api-key = "HUNTER2${UNSET}"', "api-key: the variable UNSET is not set"),
        ('api-key = "${EMPTY}"', "api-key: the variable EMPTY is not set, or is empty"),
        ('api-key = "$HUNTER2"', "api-key: the variable that it names is not set"),
        ('api-key = "${KEY-HUNTER2}"', "api-key: write a variable as ${NAME} or"),
        ('cache-dir = "$UNSET/cache"', "cache-dir: the variable UNSET is not set"),
        ('port = "${KEY}"', "port: it should be a valid integer"),
    ],
)
def test_a_variable_without_a_fitting_value_is_named_and_no_value_is(
    serve, monkeypatch, text, message
):
    monkeypatch.setenv("EMPTY", "")
    monkeypatch.setenv("KEY", "HUNTER2")
    said = serve(f"{text}\n{TABLE}")
    assert f"error: etc/models.toml: {message}" in said
    assert "HUNTER2" not in said


def test_a_system_prompt_is_taken_as_it_is_written(serve):
    text = 'system = "Write `${name}` in $HOME."\n[models."weights/c.gguf"]\n[models."weights/d.gguf"]\nsystem = "Mine."'
    specs, _, _ = serve(text)
    assert [spec.settings.system for spec in specs] == ["Write `${name}` in $HOME.", "Mine."]
    assert serve(text, "--system", "A flag.")[0][0].settings.system == "A flag."
