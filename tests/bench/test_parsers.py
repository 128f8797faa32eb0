import json
import shlex
import sys
from pathlib import Path

import pytest

from proxy.bench.parsers.adapters import Outcome
from proxy.bench.parsers.run import faults
from proxy.cases.case import Case
from proxy.formats import load_format
from tests.bench.browser import browse, needs_chromium
from tests.bench.saved import results
from tests.common import FIND
from tests.formats.samples import GOOD
from tests.serving import hermes

TERN = {"name": "find_bird", "arguments": {"q": "tern", "n": 1}}
CASE = {
    "id": "<b>a",
    "format": "hermes",
    "tools": [FIND],
    "output": hermes(q="tern", n=1),
    "expect": {"content": "", "tool_calls": [TERN]},
}
RIGHT = ("find_bird", '{"n": 1, "q": "tern"}')
ECHO = "import json, sys\nfor line in sys.stdin:\n c = json.loads(line)\n print(json.dumps({'unsupported': c['format'] != 'hermes', 'content': c['output'] + str(c['chunks'])}), flush=True)"


@pytest.mark.parametrize(
    ("outcome", "found"),
    [
        (Outcome(calls=[RIGHT]), {}),
        (Outcome("</tool_call>"), {"lost": 1, "leaked": 1}),
        (Outcome("x", calls=[RIGHT, RIGHT]), {"invented": 1, "text": 1}),
        (Outcome(calls=[("find_bird", '{"n": true, "q": "tern"}')]), {"altered": 1}),
        (Outcome(calls=[("find_bird", '{"n": 1')]), {"altered": 1}),
    ],
)
def test_each_fault_is_told_apart(outcome, found):
    assert faults(Case(1, load_format("hermes"), (), "", expect=CASE["expect"]), outcome) == found


def test_another_parser_is_wrong_or_unsupported_and_does_not_fail_the_check(command):
    adapter = f"echo={shlex.join([sys.executable, '-c', ECHO])}"
    status, shown = command(
        "bench",
        "parsers",
        "--check",
        "--format",
        "hermes",
        "--format",
        "glm",
        "--kind",
        "one-call",
        "--adapter",
        adapter,
    )
    seen = {
        (v["parser"], v["format"], v["supported"], "lost" in v["faults"], v["stream_differs"])
        for v in results("parsers")["cases"]
    }
    assert seen == {("toolcall-proxy", name, True, False, False) for name in ("hermes", "glm")} | {
        ("echo", "hermes", True, True, True),
        ("echo", "glm", False, False, False),
    }
    assert (status, "unsupported" in shown, "model-written" in shown) == (0, True, True)


def test_a_wrong_case_fails_the_check_with_a_diff(command, tmp_path):
    (tmp_path / "mine.jsonl").write_text(json.dumps(CASE | {"output": hermes(q="gull", n=1)}))
    status, shown = command("bench", "parsers", "--cases", "mine.jsonl", "--check")
    assert (status, '+call: find_bird {"n": 1, "q": "gull"}' in shown) == (1, True)
    assert "<b>" not in Path("bench-parsers.html").read_text()


@needs_chromium
def test_a_failure_names_its_family(command, tmp_path):
    families = ["hermes", "glm"]
    cases = [json.dumps(CASE | {"format": name, "output": f"No {name} call."}) for name in families]
    (tmp_path / "mine.jsonl").write_text("\n".join(cases))
    shown = command("bench", "parsers", "--cases", "mine.jsonl", "--check")[1]
    with browse(tmp_path / "bench-parsers.html") as page:
        for name in families:
            heading = f"toolcall-proxy: {name}: mine: <b>a"
            page.get_by_text(heading).click()
            opened = page.locator("details", has_text=heading).inner_text()
            assert f"{heading}\noutput: 'No {name} call.'" in opened.replace("\n\n", "\n")
            assert f"{heading}\noutput: 'No {name} call.'" in shown


def test_a_users_grammar_is_judged_and_timed(command, tmp_path, monkeypatch):
    monkeypatch.setattr("proxy.bench.parsers.cost._KILOBYTES", (1, 10))
    (tmp_path / "mine.lark").write_text(GOOD)
    (tmp_path / "mine.jsonl").write_text(
        json.dumps(
            CASE
            | {"format": "mine", "output": "<do>find_bird<with q>tern</with><with n>1</with></do>"}
        )
    )
    assert (
        command(
            "bench",
            "parsers",
            "--cases",
            "mine.jsonl",
            "--format",
            "mine.lark",
            "--check",
            "--cost",
        )[0]
        == 0
    )
    assert list(results("parsers")["yardsticks_by_kilobytes"]["toolcall-proxy, mine"]) == [
        "1",
        "10",
    ]
