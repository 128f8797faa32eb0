import os
import shutil
import subprocess
import sys

import pytest

from proxy.cli.completion import complete_format
from tests.common import ROOT
from tests.disk import write


@pytest.fixture(autouse=True)
def stored(disk):
    disk.convert("owner--name-Q8_0")
    disk.download("name-Q4_K_M.gguf", "owner/other", ref="v1")
    disk.pull_with_ollama("registry.ollama.ai/library/qwen3/8b")


@pytest.fixture
def tab(command, monkeypatch):
    """Gives what bash is offered for these words, which are split as bash splits them."""

    def press(*words):
        monkeypatch.setenv("_TOOLCALL_PROXY_COMPLETE", "complete_bash")
        monkeypatch.setenv("COMP_WORDS", "\n".join(["toolcall-proxy", *words]))
        monkeypatch.setenv("COMP_CWORD", str(len(words)))
        status, output = command()
        assert status == 0
        return output.split()

    return press


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["mod"], ["models"]),
        (["--version", "mod"], ["models"]),
        (["pull", "ow"], ["owner/name:Q8_0", "owner/other@v1:Q4_K_M"]),
        (["serve", "q"], ["qwen3:8b"]),
        (["models", "rm", "q"], []),
        (["models", "rm", "owner/n"], ["owner/name:Q8_0"]),
        (["fit", "--cache-dir", "elsewhere", "owner/n"], []),
        (["pull", "qwen3", ":"], ["8b"]),
        (["pull", "qwen3", ":", "8"], ["8b"]),
        (["pull", "owner/other", "@", "v"], ["@v1:Q4_K_M"]),
        (["fit", "qwen3", ":", "8b", "--draft-model", "owner/n"], ["owner/name:Q8_0"]),
    ],
)
def test_bash_is_offered_what_fits(tab, words, offered):
    assert tab(*words) == offered


def test_files_are_offered_beside_names_and_otherwise_left_to_the_shell(tab, disk):
    for name in ("q.gguf", "q.txt", "quants/a.gguf", "q$(date).gguf", "mine.gguf"):
        write(disk.root / name)
    assert tab("pull", "q") == ["qwen3:8b", "q.gguf", "quants/"]
    assert tab("pull", "mi") == []


def test_an_unreadable_cache_gives_no_error(tab, disk):
    shutil.rmtree(disk.hub)
    write(disk.hub)
    assert tab("pull", "owner/o") == []


def test_formats_are_offered(disk, monkeypatch):
    monkeypatch.chdir(write(disk.root / "her.lark").parent)
    assert complete_format("her") == ["hermes", "her.lark"]


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_the_script_works_in_bash_and_loads_nothing_heavy(command, disk, monkeypatch):
    monkeypatch.setattr("shellingham.detect_shell", lambda: ("bash", "bash"))
    script = command("--show-completion")[1]
    program = f'#!/bin/sh\nexec "{sys.executable}" -X importtime -m proxy\n'
    write(disk.root / "toolcall-proxy", program.encode()).chmod(0o755)
    script += """
        COMP_WORDS=(toolcall-proxy pull owner/name : Q) COMP_CWORD=4
        _toolcall_proxy_completion ./toolcall-proxy
        echo "${COMPREPLY[@]}"
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout == "Q8_0\n"
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"llama_cpp", "numpy", "gguf", "fastapi", "llguidance", "aiohttp"}
