"""How the tests get the publishers' chat templates, with the real pip and a mock index."""

import os
import subprocess
import sys

import pytest

from scripts import llama_source
from tests.common import FAMILIES, ROOT, TEMPLATES, needs_templates


@pytest.fixture
def source(tmp_path, monkeypatch):
    folder = tmp_path / "models/llama.cpp"
    monkeypatch.setattr(llama_source, "_GIVEN", None)
    monkeypatch.setattr(llama_source, "MODELS", folder.parent)
    monkeypatch.setattr(llama_source, "SOURCE", folder)
    monkeypatch.setattr(llama_source, "TEMPLATES", folder / "models/templates")
    return folder


def test_the_source_is_downloaded_once_and_not_built(index, source):
    """The mock's build would fail here, since no CMAKE_ARGS is set."""
    assert llama_source.fetch_source() == source
    assert (source / "models/templates/made-up.jinja").read_text() == "{{ messages }}"
    index.asked.clear()
    assert (llama_source.fetch_source(), index.asked) == (source, [])


def test_a_failed_download_leaves_no_folder(index, source, monkeypatch):
    monkeypatch.setenv("PIP_INDEX_URL", f"{index.url}/empty")
    with pytest.raises(SystemExit, match="cannot download the source"):
        llama_source.fetch_source()
    assert not any(path.is_dir() for path in source.parent.iterdir())


@needs_templates
def test_the_pinned_source_has_each_template_that_is_tested():
    assert FAMILIES.keys() <= {path.name for path in TEMPLATES.iterdir()}


def test_without_the_templates_a_test_fails_and_is_not_skipped(tmp_path):
    command = [sys.executable, "-m", "pytest", __file__, "-k", "the_pinned_source"]
    variables = os.environ | {"LLAMA_CPP_SOURCE": str(tmp_path)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert (done.returncode, "`make templates` gets it" in done.stdout) == (1, True), done.stdout
