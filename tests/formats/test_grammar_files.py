"""The built-in grammar files are valid, and a mistake in a user's file is reported with its line."""

import re

import pytest
from lark import Lark

from proxy.core.errors import FormatError
from proxy.formats import load_format
from proxy.formats.loader import GRAMMARS
from tests.common import FORMATS, ROOT, parse
from tests.formats.samples import GOOD


@pytest.mark.parametrize("name", FORMATS)
def test_each_grammar_is_valid_lark(name):
    lark = Lark((GRAMMARS / f"{name}.lark").read_text(), import_paths=[GRAMMARS], lexer="basic")
    assert any(rule.origin.name == "call" for rule in lark.rules)


def test_no_python_names_a_family():
    families = re.compile(r"(?i)qwen|gemma|mistral|deepseek|harmony|kimi|minimax|hermes|granite")
    for package in ("parsing", "constraint", "formats", "prompt", "turn"):
        for path in (ROOT / "proxy" / package).rglob("*.py"):
            assert not families.search(path.read_text()), path


@pytest.mark.parametrize(
    "saved", [GOOD.encode(), b"\xef\xbb\xbf" + GOOD.replace("\n", "\r\n\r\n").encode()]
)
def test_a_users_file_is_a_format(tmp_path, saved):
    (tmp_path / "mine.lark").write_bytes(saved)
    result = parse(tmp_path / "mine.lark", "Now. <do>Find_Bird<with n>2</with><with q>2</with>")
    assert result["calls"] == [("find_bird", {"n": 2, "q": "2"})]
    assert result["repairs"] == ["wrong-case-name", "missing-close-tag"]


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        ('"</do>"', '"</do>', 2, "Unexpected"),
        ("argument*", "arguments*", 2, "not defined"),
        ("RAW_VALUE", "BODY", 3, "unknown terminal BODY"),
        ('"</with>"', "/<.with>/", 3, "only plain strings"),
        ("call+", "start call | call", 1, "begins with itself"),
        ("argument*", "(argument?)*", 2, "match nothing"),
        ('"<do>" NAME', '"<do>"', 2, "needs a NAME"),
        ("%declare", 'reasoning: "<t>"\n%declare', 4, "must hold REASONING"),
        ("%declare", 'call: "x"\n%declare', 4, "more than once"),
        ("%declare", "%import shared.nothing (a)\n%declare", 4, "import"),
        ('RAW_VALUE "</with>"', "RAW_VALUE", 3, "must be followed by a marker"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, old, new, line, cause):
    (tmp_path / "mine.lark").write_text(GOOD.replace(old, new))
    with pytest.raises(FormatError, match=rf"mine\.lark:{line}: .*{cause}"):
        load_format(tmp_path / "mine.lark")
