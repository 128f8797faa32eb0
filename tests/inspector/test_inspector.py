import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from proxy.bench.replay.recording import read_run
from proxy.core.settings import Access
from proxy.inspector import parsed, traces
from tests.common import FIND
from tests.serving import Served, hermes, listening

HOSTILE = "<img src=x onerror=alert(1)>"
FOREIGN = '[TOOL_CALLS]Find_Bird[ARGS]{"q": "tern"}'
TURN = f"<think>Hm.</think>{HOSTILE}\n{FOREIGN}"
CHROMIUM = shutil.which("chromium")


def newest(served):
    return served.get(
        f"/inspector/requests/{served.get('/inspector/requests').json()['requests'][0]['id']}"
    ).json()


def test_a_trace_shows_what_became_of_each_part():
    served = Served(TURN)
    for system in ("Today is Monday.", "Today is Friday."):
        served.chat(
            messages=[{"role": "system", "content": system}, {"role": "user", "content": "Hi"}]
        )
    trace = newest(served)
    kinds = ["marker", "reasoning", "marker", "text", "call"]
    assert trace["spans"] == [
        {"kind": k, "text": t}
        for k, t in zip(kinds, ["<think>", "Hm.", "</think>", HOSTILE + "\n", FOREIGN], strict=True)
    ]
    assert {(r["before"], r["after"]) for r in trace["repairs"]} == {
        (FOREIGN, 'find_bird {"q": "tern"}')
    }
    assert (trace["divergence"]["then"][:6], trace["divergence"]["now"][:6]) == ("Monday", "Friday")
    assert [name for name, _ in trace["context"]] == [
        "system prompt",
        "tool find_bird",
        "tool now",
        "history and markup",
    ]
    assert sum(size for _, size in trace["context"]) == trace["prompt_tokens"]


def test_an_overruled_token_is_located():
    served = Served("Prose")
    served.chat(max_tokens=1, tool_choice="required")
    trace = newest(served)
    ((start, end, detail),) = trace["overruled"]
    written = "".join(span["text"] for span in trace["spans"])[start:end]
    assert (start, f"chose 'P' and was held to {written!r}" in detail) == (0, True)


@pytest.mark.parametrize(
    ("limit", "characters", "kept"), [(2, 10**6, [4, 3]), (9, 2000, [4]), (0, 10**6, [])]
)
def test_traces_are_bounded_and_can_be_switched_off(monkeypatch, limit, characters, kept):
    monkeypatch.setattr(traces, "MAX_CHARACTERS", characters)
    served = Served("Hi", traces=limit)
    for _ in range(4):
        served.chat()
    assert [trace["id"] for trace in served.get("/inspector/requests").json()["requests"]] == kept


def test_the_playground_opens_no_file():
    assert (
        Served("Hi")
        .post(
            "/inspector/parse", json={"format": "grammars/hermes.lark", "tools": [], "output": ""}
        )
        .status_code
        == 400
    )


@pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")
def test_the_page(command, tmp_path):
    served, asked, problems = Served(TURN, "Sunny.", access=Access("key")), [], []
    served.headers["x-api-key"] = "key"
    with listening(served.app) as url, sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0
        )
        page = browser.new_page(
            viewport={"width": 380, "height": 800},
            http_credentials={"username": "", "password": "key"},
        )
        page.set_default_timeout(60_000)
        expect.set_options(timeout=60_000)
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(url)
        expect(page.locator("#detail")).to_contain_text("No request yet")
        served.chat(messages=[{"role": "user", "content": HOSTILE}])
        expect(page.locator("#detail pre .text")).to_have_text(HOSTILE)
        expect(page.locator("#detail")).to_contain_text("wrong-case-name")
        assert page.locator("img").count() == 0
        assert page.locator("html").evaluate("html => html.scrollWidth") <= 380
        with page.expect_download() as download:
            page.get_by_role("button", name="Save as case").click()
        download.value.save_as(tmp_path / "case.jsonl")
        with page.expect_download() as download:
            page.get_by_role("link", name="Export the conversation").click()
        download.value.save_as(tmp_path / "run.jsonl")
        page.get_by_role("link", name="Playground").click()
        page.get_by_role("button", name="Parse").click()
        expect(page.locator("#result")).to_contain_text('get_weather {"city": "Lisbon"}')
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#result")).to_contain_text("Sunny.")
    assert (problems, [address for address in asked if not address.startswith(url)]) == ([], [])
    assert json.loads((tmp_path / "case.jsonl").read_text())["output"] == TURN
    assert [r.request.messages[0].content for r in read_run(tmp_path / "run.jsonl")] == [HOSTILE]
    assert command("bench", "parsers", "--cases", "case.jsonl", "--check")[0] == 0


def test_many_repaired_calls_give_a_bounded_list_of_repairs(monkeypatch):
    shown = []
    monkeypatch.setattr(
        parsed, "shown_call", lambda call: shown.append(call) or call.arguments["q"]
    )
    output = "".join(hermes("Find_Bird", q=str(number)) for number in range(400))
    pasted = {"format": "hermes", "tools": [FIND], "output": output}
    body = Served("").post("/inspector/parse", json=pasted).json()
    assert [repair["after"] for repair in body["repairs"]] == body["calls"][:100]
    assert len(shown) == 400 + 100
    assert sum(len(repair["before"]) for repair in body["repairs"]) < 40 * len(output)
