import json
from pathlib import Path

from proxy.bench.speed import python_time
from proxy.constraint.decoding.guide import Guide
from proxy.support.child import serving
from tests.bench.saved import results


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
            "--only",
            "hop",
        )
    assert (status, "Hardware" in shown) == (0, True), shown
    assert {"Decoding, against the other server", "Prompt reading, against a bare loop"} <= {
        f["name"] for f in results("speed")
    }
    added = [f for f in results("speed") if f["name"].startswith("First token from a model's own")]
    assert [(f["unit"], f["most"]) for f in added] == [("ms added", 3)] * 2
    # Programs find a figure by its saved name, so only what is shown says "prefill".
    for text in (shown, Path("bench-speed.html").read_text()):
        assert ("Prefill, against a bare loop" in text, "Prompt reading" in text) == (True, False)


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


def test_pythons_time_is_measured_in_prose_and_in_a_call(monkeypatch):
    matched, accept = [], Guide.accept
    monkeypatch.setattr(Guide, "accept", lambda *a: matched.append(a[1]) or accept(*a))
    monkeypatch.setattr(python_time, "_LINES", 10)
    figures = list(python_time.python_time_figures(1))
    assert [figure.name.partition(", ")[2] for figure in figures if figure.most == 0.5] == [
        "greedy, prose",
        "greedy, in a call",
        "default sampling, prose",
        "default sampling, in a call",
        "default sampling, prose, 5 ms a pass",
    ]
    assert sum(token > 259 for token in matched) >= 200  # the hundred words of both calls
