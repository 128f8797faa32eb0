import json
import shlex
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from fastapi import FastAPI, Response

from proxy.bench.replay.misses import MissExplainer
from proxy.bench.replay.recording import read_run
from proxy.bench.replay.run import TOOL_SECONDS, Pace, replay_run, report
from proxy.bench.replay.servers import OtherServer
from proxy.core.errors import InputError
from proxy.core.request import Message, Request
from proxy.core.tools import Tool
from proxy.drivers.llama.cache import prefetch as read_ahead
from proxy.prompt.template.sandbox import CHATML
from tests.bench.saved import results
from tests.serving import Served, listening

SYSTEM = "You keep the harbour's log. " * 20
USER, ANSWER = (
    {"role": "user", "content": "When is high tide?"},
    {"role": "assistant", "content": "At noon."},
)
LINE = {"path": "/v1/chat/completions", "body": {"messages": [USER]}}


def chat(*messages, system=SYSTEM, **more):
    return LINE | {"body": {"messages": [{"role": "system", "content": system}, *messages]}} | more


def written(folder, *lines):
    (folder / "run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder / "run.jsonl"


def test_a_run_in_three_apis_with_a_restart_beside_a_restarted_server(command, tiny, tmp_path):
    two, three = [USER, ANSWER, USER], [USER, ANSWER, USER, ANSWER, USER]
    run = written(
        tmp_path,
        chat(USER, phase="first-task"),
        {"path": "/v1/messages?beta=true", "body": {"system": SYSTEM, "messages": two}},
        {
            "path": "/v1/responses",
            "body": {"instructions": SYSTEM, "input": three},
            "phase": "after-restart",
        },
        chat(USER, system=SYSTEM + "<script>Another folder.", phase="other-folder"),
        chat(USER, system="Too long. " * 300),
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # A sampled turn can be empty, and its recovery would then add a note to one side's prompt.
    flags = ["--threads", "1", "--ctx-size=2048", "--temperature=0"]
    other = [sys.executable, "-m", "proxy", "serve", str(tiny), "--cache-disk", "0", *flags]
    against = ["--against", f"127.0.0.1:{port}"]
    against += ["--against-command", shlex.join([*other, "--port", str(port)])]
    status, shown = command("bench", "replay", run, tiny, *flags, *against)
    assert (status, "prompt is too long" in shown) == (1, True), shown
    saved = results("replay")
    ours, theirs = ([row[side] for row in saved["requests"]] for side in ("ours", "other"))
    sizes = [outcome["prompt_tokens"] for outcome in ours]
    assert sizes == [outcome["prompt_tokens"] for outcome in theirs]
    assert sizes[0] == ours[0]["waited_tokens"] > len(SYSTEM)
    for index in (1, 2):
        assert 0 < ours[index]["waited_tokens"] <= sizes[index] - sizes[index - 1]
        assert ours[index]["why"] == "only new messages"
    # The other server keeps nothing on disk, which shows that it was really restarted.
    assert (theirs[1]["waited_tokens"] < 100, theirs[2]["waited_tokens"]) == (True, sizes[2])
    assert ours[3]["why"].startswith(
        f"diverged at token {sizes[3] - ours[3]['waited_tokens']}, in the system text: "
    )
    assert all(outcome["first_token_seconds"] > 0 for outcome in ours[:4])
    assert saved["phases"][0]["ours"]["waited_tokens"] == sizes[0] + ours[1]["waited_tokens"]
    assert saved["total"]["ours"]["waited_tokens"] is None
    assert all(side["peak_ram_bytes"] > 30 << 20 for side in saved["footprints"].values())
    assert "<script>" not in Path("bench-replay.html").read_text()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))


def test_an_export_is_replayed_and_the_next_day_has_another_date(command, tiny, tmp_path):
    served = Served("At noon.")
    for messages in ([USER], [USER, ANSWER, USER]):
        served.post("/v1/messages", json={"messages": messages})
    lines = map(json.loads, served.get("/inspector/requests/1/run.jsonl").text.splitlines())
    run = written(tmp_path, *lines, chat(USER, phase="next-day"))
    Path("dated.jinja").write_text("{{ strftime_now('%A') }}" + CHATML)
    flags = ("--threads", 1, "--chat-template", "dated.jinja", "--no-read-ahead", "--temperature=0")
    status, shown = command("bench", "replay", run, tiny, *flags)
    assert status == 0, shown
    saved = results("replay")
    first, second, third = (row["ours"] for row in saved["requests"])
    assert second["why"] == "only new messages"
    assert third["prompt_tokens"] - third["waited_tokens"] <= 1  # Saturday and Sunday share an S
    assert saved["total"]["ours"]["waited_tokens"] == sum(
        outcome["waited_tokens"] for outcome in (first, second, third)
    )


def test_a_cut_answer_that_was_a_call_starts_no_reading_ahead():
    assert 2 * TOOL_SECONDS < read_ahead._IDLE_SECONDS_IF_CUT


@contextmanager
def mock_server(*events, pending=lambda polls: 0):
    """Answers with these events. Each poll of its metrics finds 10 more tokens read ahead."""
    app, log = FastAPI(), []
    app.get("/v1/models")(lambda: {"data": [{"id": "theirs"}]})

    @app.get("/metrics")
    def metrics():
        log.append("poll")
        polls = log[::-1].index("request") if "request" in log else 0
        gauge = f"toolcall_proxy_read_ahead_pending_tokens {pending(polls)}\n"
        return Response(f"{gauge}toolcall_proxy_read_ahead_tokens_total {10 * log.count('poll')}\n")

    @app.post("/v1/{path:path}")
    def answer(body: dict):
        assert (body["model"], body.get("max_output_tokens") or body["max_tokens"]) == ("theirs", 1)
        log.append("request")
        return Response("".join(f"data: {json.dumps(event)}\n\n" for event in events))

    with listening(app) as url:
        yield url


def test_only_a_user_leaves_time_to_read_ahead_and_only_so_much(tmp_path):
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "now"}]}
    blocks = [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": "A reminder"}]
    history = [USER, use, {"role": "user", "content": blocks}]
    in_task = {"path": "/v1/messages", "body": {"messages": history}}
    run = read_run(written(tmp_path, LINE, in_task, LINE | {"phase": "after-restart"}))
    event = {"usage": {"prompt_tokens": 9, "input_tokens": 5}, "timings": {"cache_n": 4}}
    with mock_server(event, pending=lambda polls: max(3 - polls, 0)) as url:
        patient = replay_run(run, OtherServer(url, None, ()), Pace(1, 60))
        hasty = replay_run(run, OtherServer(url, None, ()), Pace(1, 0))
    assert [(o.waited_tokens, o.read_ahead_tokens, o.think_seconds > 0) for o in patient] == [
        (5, 0, False),
        (5, 10, False),
        (5, 30, True),
    ]
    assert hasty[2].remarks == ["2 tokens were left to read ahead", "not restarted"]
    assert "not restarted" in report(run, patient, hasty, Pace(1, 0), "").tables[2].rows[2][-1][0]


@pytest.mark.parametrize(
    ("event", "error"),
    [
        ({"usage": {"prompt_tokens": 9}}, "did not say how many prompt tokens it had cached"),
        ({"error": {"message": "no such role"}}, "answered 500: no such role"),
        ({"response": {"error": {"message": "no room"}}}, "answered 500: no room"),
    ],
)
def test_no_figure_is_made_up_for_a_failed_request(tmp_path, event, error):
    with mock_server(event) as url:
        outcomes = replay_run(
            read_run(written(tmp_path, LINE, LINE)), OtherServer(url, None, ()), Pace(1, 0)
        )
    assert [(outcome.waited_tokens, outcome.error) for outcome in outcomes] == [(None, error)] * 2


def rendered(
    folder="/srv/north", tool="Tells the time of day.", reasoning="Look at the table.", more=""
):
    """A request and its prompt, with a token for each character."""
    texts = [SYSTEM + f"The folder is {folder}", "When is high tide?", "It is at noon. " * 9, more]
    messages = tuple(
        map(Message, ("system", "user", "assistant", "user"), texts, ("", "", reasoning, ""))
    )
    prompt = f"[S]{texts[0]}[T]{tool}[U]{texts[1]}[A]{reasoning}{texts[2]}[U]{more}[A]"
    return Request(messages, (Tool("now", tool),)), prompt


@pytest.mark.parametrize(
    ("change", "matched", "cached", "why"),
    [
        ({}, None, None, "all cached"),
        ({"more": "And low tide?"}, None, None, "only new messages"),
        (
            {"folder": "/srv/south"},
            None,
            None,
            "diverged at token 582, in the system text: '/srv/north[T]Tells the time o' became '/srv/south",
        ),
        ({"tool": "Tells the date."}, None, None, "diverged at token 600, in the tools: "),
        (
            {"reasoning": ""},
            None,
            None,
            "diverged at token 636, where an earlier answer's reasoning was dropped",
        ),
        ({"reasoning": ""}, 760, 760, "read ahead to token 760"),
        (
            {"folder": "/srv/south"},
            None,
            0,
            "matched 582 tokens, but no checkpoint to resume from; diverged",
        ),
        ({"more": "And low tide?"}, 300, 300, "only 300 tokens were kept"),
        ({"more": "And low tide?"}, 0, 0, "nothing cached: what was sent before was not kept"),
    ],
)
def test_each_kind_of_miss_is_named(change, matched, cached, why):
    explainer, (first, then), (second, now) = MissExplainer(), rendered(), rendered(**change)
    assert explainer.explain(first, {"prompt": then}) == "nothing cached: the first request"
    shared = next((i for i, (a, b) in enumerate(zip(then, now, strict=False)) if a != b), len(now))
    matched = shared if matched is None else matched
    trace = {"prompt": now, "prompt_tokens": len(now), "diverged_at": matched}
    trace |= {"matched_characters": matched, "cached_tokens": matched if cached is None else cached}
    assert explainer.explain(second, trace).startswith(why)


def test_a_file_reads_alike_however_it_was_saved(tmp_path):
    clean = written(tmp_path, LINE, chat(USER, phase="second-task"))
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(b"\xef\xbb\xbf\r\n" + clean.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip())
    assert read_run(saved) == read_run(clean) != []


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (LINE["body"], "each line must be an object such as"),
        (LINE | {"path": "/v1/completions"}, "path must be one of"),
        (LINE | {"phase": 2}, "phase must be text"),
        (chat({"role": "robot"}), r"messages\[1\].role"),
        (
            {"path": "/v1/responses", "body": {"previous_response_id": "a"}},
            "previous_response_id cannot",
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, error):
    with pytest.raises(InputError, match=f"run.jsonl:2: {error}"):
        read_run(written(tmp_path, LINE, line))


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["--no-such-flag"], "the server did not start: No such option"),
        (["--against-command", "x"], "--against-command needs --against"),
        (
            ["--against", "127.0.0.1:1", "--against-command", "no-such-program"],
            "there is no program",
        ),
    ],
)
def test_a_bad_flag_is_named(command, tiny, tmp_path, arguments, error):
    status, shown = command("bench", "replay", written(tmp_path, LINE), tiny, *arguments)
    assert (status, error in shown) == (1, True), shown


def test_a_conversation_in_ollamas_api_is_exported_and_replayed(tmp_path):
    served = Served("At noon.")
    for messages in ([USER], [USER, ANSWER, USER]):
        served.post("/api/chat", json={"messages": messages, "keep_alive": 0})
    served.post("/api/generate", json={"prompt": "And low tide?", "options": {"num_predict": 99}})
    exports = (served.get(f"/inspector/requests/{id}/run.jsonl").text for id in (1, 3))
    (tmp_path / "run.jsonl").write_text("".join(exports))
    sizes = [len(job.tokens) for job in served.driver.jobs]
    with listening(served.app) as url:
        outcomes = replay_run(
            read_run(tmp_path / "run.jsonl"), OtherServer(url, None, ()), Pace(2, 0)
        )
    assert [(each.prompt_tokens, each.error) for each in outcomes] == [(n, None) for n in sizes]
    assert [job.max_tokens for job in served.driver.jobs[3:]] == [2, 2, 2]
    with pytest.raises(InputError, match="only loads the model"):
        read_run(written(tmp_path, {"path": "/api/chat", "body": {}}))
