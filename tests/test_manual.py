"""The manual's examples work as they are printed, and its links and flags exist."""

import io
import json
import re
import sys

import pytest
import typer

from proxy.cli import app
from tests.common import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FORMATS_PAGE = (ROOT / "docs" / "formats.md").read_text()


def block(language):
    return re.search(rf"```{language}\n(.*?)```", FORMATS_PAGE, re.DOTALL)[1]


def test_adding_a_family(command, tmp_path, monkeypatch):
    (tmp_path / "acme.lark").write_text(block("lark"))
    (tmp_path / "tools.json").write_text(block("json"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(block("text").encode())))
    result = json.loads(command("parse", "--format", "acme.lark", "--tools", "tools.json")[1])
    assert result["tool_calls"] == [{"name": "tides", "arguments": {"harbour": "Leith", "days": 2}}]
    assert (result["reasoning"], result["repairs"]) == ("The tide table has it.", [])


def test_the_library_example():
    names = {}
    exec(block("python"), names)
    assert names["events"][-1].name == "now"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if heading:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().replace("`", "").lower())
            assert heading in [text.replace(" ", "-").replace("'", "") for text in headings]


def test_flags_in_the_text_exist():
    def flags(command):
        own = {flag for param in command.params for flag in (*param.opts, *param.secondary_opts)}
        return own.union(*map(flags, getattr(command, "commands", {}).values()))

    named = {flag for page in PAGES for flag in re.findall(r"`(--[a-z-]+)", page.read_text())}
    assert named - flags(typer.main.get_command(app)) == {"--build-arg", "--gpus", "--no-cache-dir"}
