import json
import socket
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from proxy.bench.speed import python_time
from proxy.bench.speed.ballast import write_with_ballast
from proxy.constraint.guide import Guide
from proxy.drivers.llama import binding
from proxy.drivers.llama.backend import Feed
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
    assert {"Decode, against the other server", "Prefill, against a bare loop"} <= {
        f["name"] for f in results("speed")
    }
    added = [f for f in results("speed") if f["name"].startswith("First token from a model's own")]
    assert [(f["unit"], f["most"]) for f in added] == [("ms added", 3)] * 2
    for text in (shown, Path("bench-speed.html").read_text()):
        assert "Prefill, against a bare loop" in text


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
    monkeypatch.setattr(python_time, "_STREAM_PASS_SECONDS", {1: 0.0005, 4: 0.001})
    figures = list(python_time.python_time_figures(1))
    assert [figure.name.partition(", ")[2] for figure in figures if figure.most == 0.5] == [
        "greedy, prose",
        "greedy, in a call",
        "default sampling, prose",
        "default sampling, in a call",
        "default sampling, prose, 5 ms a pass",
    ]
    assert sum(figure.name.startswith("Time between two passes") for figure in figures) == 4
    assert sum(token > 259 for token in matched) >= 200  # the hundred words of both calls


def test_tuned_starts_the_peer_with_each_set_of_flags(command, tiny, tmp_path):
    """Our own server stands in for llama-server, behind a script that notes its arguments."""
    peer = tmp_path / "peer"
    peer.write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/arguments\n'
        f'exec {sys.executable} -m proxy serve "$2" "$3" "$4" --threads 1 --cache-dir {tmp_path}\n'
    )
    peer.chmod(0o755)
    flags = ("--llama-server", peer, "--tuned-flags", "-bs -ub 64", "--ballast", 2)
    status, shown = command(
        "bench", "speed", tiny, "--only", "tuned", "--repeats", 1, "--threads", 1, *flags
    )
    assert status == 0, shown
    starts = (tmp_path / "arguments").read_text().splitlines()
    assert all("-x2.gguf" in line for line in starts)
    assert [line.partition("--threads 1")[2] for line in starts] == [
        f"{parallel}{tuned}" for tuned in ("", " -bs -ub 64") for parallel in ("", " --parallel 32")
    ]
    targets = {figure["name"]: figure["least"] for figure in results("speed")}
    assert targets["One stream, against a bare loop"] == 0.92
    assert targets["32 streams, against llama-server at its best"] == 1
    assert not any(name.startswith("Code copied") for name in targets)  # the weights are random


def test_ballast_leaves_the_logits_as_they_were(tiny, tmp_path):
    def logits(path):
        with (
            closing(binding.Model(path)) as model,
            closing(binding.Context(model, 64, 1, 1)) as context,
        ):
            return context.decode([Feed(0, 0, [5, 6, 7], 1)])[0][0].copy()

    write_with_ballast(tiny, heavy := tmp_path / "heavy.gguf", 8)
    assert heavy.stat().st_size > 2 * tiny.stat().st_size
    assert np.allclose(logits(heavy), logits(tiny), atol=1e-4)


def test_a_server_that_does_not_answer_is_found_before_anything_is_measured(command, tiny):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        status, shown = command("bench", "speed", tiny, "--against", url, "--only", "sampling")
    assert (status, "no answer from" in shown, "Measuring" in shown) == (1, True, False)
