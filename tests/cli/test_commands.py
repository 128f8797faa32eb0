import io
import json
import os
import socket
import subprocess
import sys
import tomllib
from ctypes.util import find_library

import pytest

from proxy.cli.connect import CLIENTS
from proxy.core.settings import Access
from tests.common import FAMILIES, FIND, FORMATS, TEMPLATES, needs_templates
from tests.drivers.llama.headed import write_headed
from tests.serving import Served, hermes, listening
from tests.shapes import DESIGNS, write_sparse

CASE = {"id": "a", "format": "hermes", "tools": [FIND], "output": hermes("FIND_BIRD", q="é")}


def test_formats_lists_each_with_an_example(command, tiny):
    _, listed = command("formats")
    assert [line.split()[0] for line in listed.splitlines() if line[:1].strip()] == FORMATS
    assert listed.count("tern") >= len(FORMATS)
    assert command("formats", "--detect", tiny)[1].startswith(
        "smollm2\n  why: the template knows no tools"
    )


@pytest.mark.parametrize("tools", [[FIND], [FIND["function"]], FIND, {"tools": [FIND]}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parse_reads_files_as_people_save_them(command, tmp_path, monkeypatch, tools, encoding):
    (tmp_path / "tools.json").write_text(
        json.dumps(tools, indent=1) + "\n\n", encoding, newline="\r\n"
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CASE["output"].encode(encoding))))
    result = json.loads(command("parse", "--format", "hermes", "--tools", "tools.json")[1])
    assert result["tool_calls"] == [{"name": "find_bird", "arguments": {"q": "é"}}]
    assert result["repairs"][0]["kind"] == "wrong-case-name"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_parse_takes_crlf_as_framing_and_keeps_it_in_a_value(
    command, tmp_path, monkeypatch, encoding
):
    (tmp_path / "tools.json").write_text(json.dumps([FIND]))
    (tmp_path / "raw.txt").write_text(
        "<think>\nHm.\n</think>\n\n<tool_call>\n<function=find_bird>\n"
        "<parameter=q>\né\ntern\n</parameter>\n</function>\n</tool_call>\n",
        encoding,
        newline="\r\n",
    )
    with (tmp_path / "raw.txt").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        printed = command("parse", "--format", "qwen3-coder", "--tools", "tools.json")[1]
    assert json.loads(printed) == {
        "format": "qwen3-coder",
        "content": "",
        "reasoning": "Hm.",
        "tool_calls": [{"name": "find_bird", "arguments": {"q": "é\r\ntern"}}],
        "repairs": [],
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{oops}", "not valid JSON"),
        ('{"id": 1}', "has no 'tools'"),
        (json.dumps(CASE | {"format": "hermez"}), "did you mean"),
        (json.dumps(CASE | {"tools": [7]}), "tools[0]"),
    ],
)
def test_a_bad_case_is_named_by_its_line(command, tmp_path, line, cause):
    (tmp_path / "cases.jsonl").write_text(f"{json.dumps(CASE)}\n\n{line}\n")
    status, said = command("parse", "--cases", "cases.jsonl")
    assert (status, said.startswith("error: cases.jsonl:3: "), cause in said) == (1, True, True)


@needs_templates
def test_a_case_takes_its_format_and_prompt_end_from_its_template(command, tmp_path):
    case = {
        "id": 1,
        "template": "Qwen3.5-4B.jinja",
        "template_kwargs": {"enable_thinking": True},
        "tools": [],
        "output": "a</think>b",
    }
    (tmp_path / "cases.jsonl").write_text(json.dumps(case))
    result = json.loads(
        command("parse", "--cases", "cases.jsonl", "--templates", TEMPLATES, "--chunk", 1)[1]
    )
    assert (result["format"], result["reasoning"], result["content"]) == (
        FAMILIES[case["template"]]["family"],
        "a",
        "b",
    )


def test_what_stops_the_server_from_starting_is_one_line(command, tiny, tmp_path, monkeypatch):
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:20_000])
    (tmp_path / "text.gguf").write_text("not found")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for arguments, cause in [
            (["gone.gguf"], "no such model"),
            (["cut.gguf"], "cannot load"),
            (["text.gguf"], "not a GGUF file"),
            ([tiny, "--port", busy.getsockname()[1]], "cannot listen"),
            ([tiny, "--ctx-size", 1 << 24], "too little memory"),
            ([tiny, "--format", "nothing"], "unknown format"),
            ([tiny, "--tensor-split", "a"], "--tensor-split"),
            ([tiny, "--api-key", "k", "--no-auth"], "contradict"),
            (["--upstream", "nowhere"], "must be a URL"),
        ]:
            monkeypatch.setattr("proxy.drivers.llama.fit.fitting.available_memory", lambda: 1 << 30)
            monkeypatch.setenv("TOOLCALL_PROXY_PORT", "0")
            status, said = command("serve", *arguments)
            assert (status, cause in said, said.count("\n")) == (1, True, 0), said


def test_engine_flags_beside_an_upstream_are_named(command, caplog):
    command("serve", "--upstream", "nowhere", "--port", 0, "--gpu-layers", 0, "--no-draft")
    assert (
        "no effect with --upstream, which runs the model: --gpu-layers, --no-draft" in caplog.text
    )


@pytest.mark.parametrize("verb", ["serve", "fit"])
def test_a_draft_model_that_cannot_serve_is_refused_with_the_cause(
    command, tiny, tmp_path, monkeypatch, verb
):
    other = tmp_path / "other.gguf"
    other.write_bytes(tiny.read_bytes().replace(b"<|im_start|>", b"<|go_start|>"))
    empty = write_headed(tmp_path / "empty.gguf", trunk=False, head=False)
    monkeypatch.setenv("TOOLCALL_PROXY_PORT", "0")
    for draft, flags, cause in [
        (other, [], "other.gguf has another vocabulary than the model: its token 257 is '<|go_"),
        (write_sparse(tmp_path / "large.gguf", DESIGNS["Qwen3-8B"]), [], "it has 151936 tokens"),
        (empty, [], "neither a whole model nor an MTP head"),
        ("missing.gguf", [], "no such model: missing.gguf"),
        (tiny, ["--no-draft"], "--draft-model and --no-draft contradict"),
    ]:
        monkeypatch.setenv("TOOLCALL_PROXY_DRAFT_MODEL", str(draft))
        status, said = command(verb, tiny, *flags)
        assert (status, cause in said, said.count("\n")) == (1, True, 0), said


def test_a_draft_model_beside_an_upstream_is_named_and_not_fetched(command, caplog):
    said = command("serve", "--upstream", "nowhere", "--port", 0, "--draft-model", "missing")[1]
    assert "no effect with --upstream, which runs the model: --draft-model" in caplog.text
    assert "must be a URL" in said


def test_a_local_server_is_not_asked_through_a_web_proxy(command, monkeypatch):
    with socket.socket() as closed, listening(Served("Hi").app) as url:
        closed.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert command("connect", "openai", "--url", url)[0] == 0


def test_connect_prints_each_clients_configuration(command):
    with listening(Served("Hi", access=Access('k"$y'), driver={"context": 54321}).app) as url:
        printed = {
            name: command("connect", name, "--url", url, "--api-key", 'k"$y')[1] for name in CLIENTS
        }
        assert "--api-key" in command("connect", "pi", "--url", url)[1]
    assert all(url in text and "54321" in text for text in printed.values())
    assert tomllib.loads(printed["codex"])["model_context_window"] == 54321
    assert tomllib.loads(printed["codex"])["model_providers"]["local"]["http_headers"] == {
        "x-api-key": 'k"$y'
    }
    assert """ANTHROPIC_API_KEY='k"$y'""" in printed["claude-code"]
    assert "toolcall-proxy serve" in command("connect", "pi", "--url", url)[1]
    assert "choose from" in command("connect", "nobody")[1]


@pytest.mark.skipif(
    sys.platform != "linux" or bool(find_library("cuda")), reason="needs Linux without a driver"
)
def test_a_cuda_build_without_its_driver_says_what_is_missing(tiny, tmp_path):
    link = ["cc", "-shared", "-x", "c", "/dev/null", "-x", "none", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*link, "libcuda.so.1"], cwd=tmp_path, check=True)
    subprocess.run([*link, "libllama.so", "libcuda.so.1"], cwd=tmp_path, check=True)
    variables = os.environ | {"LLAMA_CPP_LIB_PATH": str(tmp_path)}
    serve = [sys.executable, "-m", "proxy", "serve", tiny, "--port", "0"]
    done = subprocess.run(serve, env=variables, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr.count("\n"), "--gpus all" in done.stderr) == (1, 1, True)


def test_parse_runs_cases_under_the_constraint_and_names_one_that_is_refused(command, tmp_path):
    def case(id, schema, **more):
        parameters = {"properties": {"n": schema}}
        tools = [{"name": "t", "strict": True, "parameters": parameters}]
        output = '<tool_call>{"name": "t", "arguments": {"n": 9}}</tool_call>'
        return json.dumps({"id": id, "format": "hermes", "tools": tools, "output": output} | more)

    file = tmp_path / "cases.jsonl"
    file.write_text(case("told", {"maximum": 5}, second_choice="No."))
    status, printed = command("parse", "--cases", file, "--constrain")
    assert (status, json.loads(printed)["content"][:13]) == (0, "No.\n\nThe call")
    file.write_text(case("empty", {"enum": []}))
    status, printed = command("parse", "--cases", file, "--constrain")
    assert (status, "case 'empty': tool 't': no value can fit" in printed) == (1, True)
