import json
import shlex
import sys
from pathlib import Path

import pytest

from proxy.bench import tasks as suites
from proxy.bench.models import run as models
from proxy.bench.models.rates import wilson
from proxy.bench.parsers.adapters import Outcome
from proxy.bench.parsers.judging import faults
from proxy.cases.case import Case
from proxy.formats import load_format
from proxy.support.child import serving
from tests.common import FIND
from tests.formats.test_grammar_files import GOOD
from tests.serving import Served, hermes, listening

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


def results(name):
    saved = json.loads(Path(f"bench-{name}.json").read_text())
    page = Path(f"bench-{name}.html").read_text()
    assert (
        saved["format_version"],
        "<svg" in page,
        "http" in page.replace("http://127.0.0.1", ""),
    ) == (1, True, False)
    return saved["results"]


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


@pytest.mark.parametrize(
    ("calls", "right"),
    [
        ([("a", {"x": "New-York"}), ("a", {"x": [1.0, {"k": 2}], "y": 1})], True),
        ([("a", {"x": [1, {"k": 2}]}), ("a", {"x": "NY"})], True),
        ([("a", {"x": "NY"}), ("a", {"x": "NY"})], False),
        ([("a", {"x": "NY", "z": 1}), ("a", {"x": [1, {"k": 2}]})], False),
        ([("a", {"x": "NY"}), ("a", {"x": [True, {"k": 2}]})], False),
        ([("a", {"x": "NY"})], False),
    ],
)
def test_scoring(calls, right):
    wanted = [{"a": {"x": ["new york", "NY"]}}, {"a": {"x": [[1, {"k": [2]}]], "y": ["", 1]}}]
    assert suites.Task("t", "parallel", [], [], wanted).is_right(calls) == right


def test_the_interval_is_wilsons():
    assert wilson(8, 10) == pytest.approx((0.490, 0.943), abs=0.001)


def test_a_run_on_bfcls_files_goes_on_after_an_interruption(command, tmp_path, monkeypatch):
    function = {
        "name": "m.f",
        "parameters": {
            "type": "dict",
            "properties": {"x": {"type": "float"}, "type": {"type": "any"}},
        },
    }
    (tmp_path / "possible_answer").mkdir()
    tasks = [
        {"id": str(i), "question": [[{"role": "user", "content": "a"}]], "function": [function]}
        for i in range(4)
    ]
    (tmp_path / "BFCL_v4_simple_python.json").write_text("\n".join(map(json.dumps, tasks)))
    answers = [{"id": str(i), "ground_truth": [{"m.f": {"x": [i]}}]} for i in range(4)]
    (tmp_path / "possible_answer" / "BFCL_v4_simple_python.json").write_text(
        "\n".join(map(json.dumps, answers))
    )
    served, measure = Served(hermes("m_f", x=2)), models._measure

    def interrupted(*arguments):
        if len(served.driver.jobs) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    with listening(served.app) as url:
        with monkeypatch.context() as patch:
            patch.setattr(models, "_measure", interrupted)
            assert command("bench", "models", url, "--bfcl", tmp_path)[0] != 0
        status, shown = command("bench", "models", url, "--bfcl", tmp_path)
    assert (status, len(served.driver.jobs), "1/4 25%" in shown, "Berkeley" in shown) == (
        0,
        4,
        True,
        True,
    )
    assert [result["task"] for result in results("models") if result["right"]] == ["2"]


def test_a_local_model_is_compared_in_three_modes(command, tiny):
    assert (
        command("bench", "models", tiny, "--sample", 5, "--max-tokens", 4, "--threads", 1)[0] == 0
    )
    assert len({(result["mode"], result["category"]) for result in results("models")}) == 3 * 5


def test_speed_reports_ratios_against_another_server(command, tiny):
    with serving(tiny, "--cache-disk", 0, "--threads", 1) as other:
        status, shown = command(
            "bench",
            "speed",
            tiny,
            "--against",
            other.url,
            "--repeats",
            1,
            "--threads",
            1,
            "--only",
            "plain",
            "--only",
            "turn",
        )
    assert (status, "Hardware" in shown) == (0, True), shown
    assert {"Decoding, against the other server", "Prompt reading, against a bare loop"} <= {
        f["name"] for f in results("speed")
    }


def test_speed_reports_what_sampling_costs(command, tiny):
    status, shown = command(
        "bench", "speed", tiny, "--only", "sampling", "--repeats", 1, "--threads", 1
    )
    assert status == 0, shown
    saved = json.loads(Path("bench-speed.json").read_text())
    assert saved["format_version"] == 1
    assert {
        "Sampling with top_k 0, 262,144 tokens",
        "Resampling under a narrow mask, 262,144 tokens",
    } <= {figure["name"] for figure in saved["results"] if figure["most"] == 3}
