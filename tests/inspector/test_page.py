"""The page in a real browser, used as a person would use it."""

import asyncio
import json
import os
import re
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from proxy.bench.replay.recording import read_run
from proxy.core.errors import ModelError
from proxy.core.settings import Access
from proxy.drivers import Capabilities, JobProgress, Started
from proxy.runtime.in_process import InProcessModel
from proxy.runtime.interface import Loading
from tests.api.conversations import CALL, File, send
from tests.common import FIND, ROOT, tool
from tests.inspector.site import Site
from tests.pictures import plain
from tests.serving import Served, eventually, hermes, listening

CHROMIUM = shutil.which("chromium")
HOSTILE = "<img src=x onerror=alert(1)>"
PHONE = {"viewport": {"width": 380, "height": 700}}
PAY = tool("pay", ["amount"], amount={"type": "integer", "maximum": 500})
STRICT_PAY = {"type": "function", "function": PAY["function"] | {"strict": True}}

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=CHROMIUM, chromium_sandbox=os.geteuid() != 0
        )


@pytest.fixture
def visit(browser):
    """Opens a server's page. It must raise no error, break no policy and load nothing from elsewhere."""
    problems = []

    def on_console(message):
        if "Failed to load resource" not in message.text:
            problems.append(message.text)

    with ExitStack() as stack:

        def open(served, at="", as_owner=True, **options):
            url = stack.enter_context(listening(served.app))
            page = stack.enter_context(browser.new_page(**options))
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", on_console)
            own = (url, f"blob:{url}", "data:image/jpeg")
            page.on("request", lambda sent: sent.url.startswith(own) or problems.append(sent.url))
            page.goto(f"{url}/?token={served.token}{at}" if as_owner else url)
            return Site(served, url, page, stack)

        yield open
    assert problems == []


def says(text):
    return [{"role": "user", "content": text}]


def fits_width(page):
    wide = "nodes => nodes.filter(node => node.scrollWidth > node.clientWidth + 1).length"
    return not page.locator("html, main, main > *").evaluate_all(wide)


def test_a_refused_request_has_a_row_with_its_cause(visit):
    site = visit(Served("Hi", driver={"context": 900}))
    expect(site.page.locator("#list")).to_contain_text("No request yet")
    site.served.post("/chat/completions", json={})
    cause = site.served.ask(messages=says(HOSTILE * 99)).json()["error"]["message"]
    expect(site.rows).to_contain_text([cause, "add /v1 to the client's base URL"])
    expect(site.detail.locator(".problems")).to_have_text(f"refused 400 {cause}")
    site.page.get_by_text("The request's body").click()
    expect(site.detail.locator("pre")).to_contain_text(HOSTILE)
    expect(site.page.get_by_role("button", name="Save as case")).to_be_hidden()


def test_the_repairs_are_those_of_the_response_each_with_its_own_text(visit):
    over, mended = hermes("pay", amount=2500), hermes("Find_Bird", q="tern", n="3")
    site = visit(Served(f"<think>Hm.</think>{over}", mended + hermes("now")))
    fields = {"tools": [STRICT_PAY, FIND, tool("now")], "parallel_tool_calls": False}
    sent = site.served.ask(**fields).json()["toolcall_proxy"]["repairs"]
    assert [each["kind"] for each in sent] == ["regenerated", "wrong-case-name", "wrong-type"]
    expect(site.detail.locator(".repair > p")).to_have_text(
        [f"{r['kind']} {r['detail']}" for r in sent]
    )
    expect(site.detail.locator(".repair del")).to_have_text([over, "Find_Bird", '"3"'])
    expect(site.detail.locator(".repair ins")).to_have_text(
        [re.compile("^<tool_call>"), "find_bird", "3"]
    )
    expect(site.detail.locator(".raw .marked")).to_have_text(["Find_Bird", '"3"'])
    for note in (".events .note", ".raw .note"):
        expect(site.detail.locator(note)).to_contain_text("2500, which is greater than the maximum")
    expect(site.detail.locator(".problems")).to_contain_text(sent[0]["detail"])


def test_a_long_answer_is_followed_until_the_reader_scrolls_away(visit):
    site = visit(Served(""))
    held, _ = site.begin()
    raw, pane = site.detail.locator(".raw"), site.page.locator("#request")
    below = "box => box.scrollHeight - box.scrollTop - box.clientHeight"

    def write(word):
        held.write("".join(f"{word} {number}\n" for number in range(60)))
        expect(raw).to_contain_text(f"{word} 59")

    write("first")
    write("second")
    assert raw.evaluate(below) < 2 < raw.evaluate("box => box.scrollTop")
    raw.evaluate(
        "box => { box.scrollTop = 300; getSelection().setBaseAndExtent(box.firstChild.firstChild, 0, box.firstChild.firstChild, 7) }"
    )
    pane.evaluate("pane => { pane.scrollTop = 150 }")
    write("third")
    held.end()
    expect(site.detail.locator(".status")).to_have_text("ended in text")
    assert [each.evaluate("box => box.scrollTop") for each in (raw, pane)] == [300, 150]
    assert site.page.evaluate("getSelection().toString()") == "first 0"


def test_a_finished_answer_opens_where_its_reasoning_ends(visit):
    thought = "".join(f"Thought {number}\n" for number in range(80))
    site = visit(Served(f"<think>{thought}</think>{hermes(q='tern')}"))
    site.served.ask(max_tokens=50)
    expect(site.detail.locator(".problems")).to_contain_text("while the model was still reasoning")
    site.served.chat()
    site.page.reload()
    expect(site.detail.locator(".raw .call")).to_be_in_viewport(ratio=1)


def test_a_call_that_went_out_as_text_is_flagged(visit):
    site = visit(Served('{"name": "find_bird", "arguments": {"q": "tern"}}\n\nI found none.'))
    for fields in ({"tools": [PAY]}, {"tools": [FIND]}):
        assert site.served.chat(**fields)["calls"] == []
    expect(site.rows).to_have_count(2)
    expect(site.detail.locator(".problems")).to_contain_text("looks like a call to find_bird")
    site.page.get_by_label("Only problems").check()
    expect(site.rows).to_have_text([re.compile("#2.*call as text")])


def test_a_call_does_not_hide_how_the_turn_ended(visit):
    site = visit(Served(hermes(q="tern") + "And then a long text"))
    site.served.ask(max_tokens=45)
    held, response = site.begin(tools=[FIND])
    held.write(hermes(q="skua"))
    expect(site.rows.first).to_contain_text("skua")
    response.close()
    expect(site.rows).to_have_text([re.compile("skua.*cancelled"), re.compile("tern.*token limit")])
    expect(site.detail.locator(".problems")).to_contain_text("The client hung up")
    site.rows.last.click()
    expect(site.detail.locator(".problems")).to_contain_text("limit of 45 tokens.")


def test_the_context_is_what_the_prompt_holds_under_a_tool_budget(visit):
    long = {"type": "string", "description": "A long description. " * 50}
    tools = [tool(f"tool_{number}", value=long) for number in range(12)]
    head = '<tool_call>\n{"name": "tool_7",'
    site = visit(Served(head, ' "arguments": {}}\n</tool_call>', tool_budget=2000))
    total = site.served.ask(tools=tools).json()["usage"]["prompt_tokens"]
    expect(site.detail.locator(".shares")).to_contain_text("index of tools")
    rows = site.detail.locator(".shares > .share, summary.share").all_inner_texts()
    shares = {
        name: int(size.replace(",", "")) for name, size in (r.strip().split("\n") for r in rows)
    }
    assert sum(shares.values()) == total < len(json.dumps(tools)) / 3
    definition = site.served.driver.prompt().partition("Tool definition: ")[2].partition("<|")[0]
    assert 0.8 < shares["definitions on demand"] / len(definition) <= 1
    site.page.get_by_text("definitions on demand").click()
    expect(site.detail.locator("details[open] div.share .clipped")).to_have_text(["tool_7"])


def test_an_edited_case_outlasts_refreshes_and_newer_requests(visit, tmp_path):
    site = visit(Served("Other"))
    held, _ = site.begin()
    held.write("One")
    expect(site.detail.locator(".raw")).to_have_text("One")
    site.page.get_by_text("Edit the case before saving").click()
    editor = site.page.get_by_label("The case")
    expect(editor).to_have_value(re.compile('"output": "One"'))
    edited = editor.input_value().replace('"saved"', '"mine", "big": 12345678901234567890')
    editor.fill(edited + "}")
    site.page.get_by_role("button", name="Save as case").click()
    expect(site.page.get_by_role("alert")).to_contain_text("not valid JSON")
    editor.fill(edited)
    held.write(" two")
    held.end()
    site.served.chat()
    expect(site.rows).to_have_count(2)
    expect(site.detail.locator(".raw")).to_have_text("One two")
    expect(editor).to_be_focused()
    site.rows.first.click()
    expect(editor).to_have_value(re.compile('"output": "Other"'))
    site.rows.last.click()
    expect(editor).to_have_value(edited)
    (line,) = site.download("button", "Save as case", tmp_path / "case").read_text().splitlines()
    assert json.loads(line) == json.loads(edited)
    site.page.get_by_role("button", name="Discard my edits").click()
    expect(editor).to_have_value(re.compile('"output": "One two"'))


@pytest.mark.parametrize("name", ["mine", "hermes"])
def test_a_case_saved_under_an_own_grammar_passes_the_check(visit, command, tmp_path, name):
    grammar = tmp_path / "elsewhere" / f"{name}.lark"
    grammar.parent.mkdir()
    source = (ROOT / "grammars" / "hermes.lark").read_text()
    grammar.write_text(source.replace("tool_call", "summon"))
    site = visit(
        Served("So " + hermes(q="tern").replace("tool_call", "summon"), format=str(grammar))
    )
    assert site.served.chat()["calls"] == [("find_bird", {"q": "tern"})]
    site.download("button", "Save as case", tmp_path / "case.jsonl")
    check = ("bench", "parsers", "--cases", "case.jsonl", "--check")
    assert command(*check, "--format", grammar)[0] == 0
    grammar.unlink()
    assert command(*check)[0] == 0
    (tmp_path / grammar.name).write_text(
        source
    )  # a file beside the case is used in place of its copy
    assert command(*check)[0] == 1


def test_the_playground_shows_its_own_request_while_an_agent_runs(visit):
    site = visit(Served("The agent's"), "#playground")
    held, result = site.hold_next_job(), site.page.locator("#result")
    site.page.get_by_role("button", name="Send").click()
    site.await_job()
    site.served.chat()
    held.write("Mine")
    held.end()
    expect(result.locator(".status")).to_have_text("ended in text")
    expect(result.locator(".raw")).to_have_text("Mine")
    result.get_by_role("link", name="Request 1").first.click()
    expect(site.rows).to_have_count(2)
    expect(site.detail.locator(".raw")).to_have_text("Mine")


def test_the_playground_works_on_a_phone_and_can_stop(visit):
    site = visit(Served(""), "#playground", **PHONE)
    page, held = site.page, site.hold_next_job()
    result, stop = page.locator("#result"), page.get_by_role("button", name="Stop")
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    page.get_by_role("button", name="Send").click()
    held.write("".join(f"{number}{'w' * 90}\n" for number in range(50)))
    expect(result.locator(".raw")).to_be_in_viewport()
    result.get_by_text("Rendered prompt").scroll_into_view_if_needed()
    expect(stop).to_be_in_viewport()
    assert fits_width(page)
    stop.click()
    eventually(lambda: held.closed)
    expect(result.locator(".status")).to_have_text("cancelled")
    expect(stop).to_be_hidden()
    page.get_by_role("button", name="Parse").click()
    expect(result.locator(".sent-call")).to_have_text('get_weather {"city": "Lisbon"}')
    expect(result.locator(".repair del").first).to_have_text("Get_Weather")
    expect(result.locator(".raw")).to_be_in_viewport()
    page.get_by_label("Tools").fill("[{")
    page.get_by_role("button", name="Send").click()
    expect(result).to_contain_text("The tools are not valid JSON")


def test_the_playground_shows_a_load_and_its_failure_or_its_stop(visit, monkeypatch):
    failures = []

    async def never_loads(model, task):
        yield Loading()
        while not failures:
            await asyncio.sleep(0.005)
        raise failures.pop()

    monkeypatch.setattr("proxy.api.http.replies.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(InProcessModel, "generate", never_loads)
    page = visit(Served(""), "#playground").page
    result = page.locator("#result")
    page.get_by_role("button", name="Send").click()
    expect(result.locator(".status")).to_have_text("waiting for its model to load")
    expect(result.locator("[data-key='waited for the model']")).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(result.locator(".status")).to_have_text("cancelled")
    page.get_by_role("button", name="Send").click()
    expect(result.locator(".status")).to_have_text("waiting for its model to load")
    failures.append(ModelError("scripted could not be loaded: it is damaged"))
    expect(result).to_have_text("scripted could not be loaded: it is damaged")


def test_the_playground_checks_a_pasted_call_against_the_tools(visit):
    page = visit(Served(""), "#playground").page
    for output, fault in ((hermes("get_weather", town="Faro"), "city"), (hermes("swim"), "swim")):
        page.locator("#output").fill(output)
        page.get_by_role("button", name="Parse").click()
        expect(page.locator("#result .repair")).to_have_text(re.compile(f"^invalid-call.*{fault}"))


def test_the_playground_answers_with_traces_off(visit):
    site = visit(Served("Sunny.", traces=0))
    expect(site.page.locator("#list")).to_contain_text("Traces are off")
    site.page.get_by_role("link", name="Playground").click()
    site.page.get_by_role("button", name="Send").click()
    expect(site.page.locator("#result")).to_contain_text("Sunny.")


@pytest.mark.parametrize("agent", ["claude-code", "codex", "opencode"])
def test_an_agents_run_is_grouped_and_its_rows_differ(visit, agent):
    site = visit(Served("Done."))
    run = read_run(ROOT / "tests" / "agent-runs" / f"{agent}.jsonl")
    for recorded in (*run[:3], run[-1], *run[3:6]):
        assert site.served.post(recorded.path, json=recorded.body).status_code == 200
    expect(site.rows).to_have_count(7)
    groups = site.page.locator("#list section")
    expect(groups.locator("h2 .clipped").nth(0)).to_have_text(
        re.compile('^"?Raise the retry limit')
    )
    expect(groups.locator("h2 .clipped").nth(1)).to_contain_text("Say hello again.")
    rows = [text.partition("#")[0] for text in groups.first.locator("a").all_inner_texts()]
    assert len(set(rows)) == len(rows) >= 5


def test_a_long_prompt_shows_its_progress_and_a_running_clock(visit):
    site = visit(Served(""))
    held, _ = site.begin(messages=says("x" * 3000))
    status, total = site.detail.locator(".status"), site.detail.locator("[data-key=total] dd")
    expect(status).to_have_text("queued")
    expect(total).not_to_have_text(total.inner_text())
    held.give(Started(1000, 1000), JobProgress(2000))
    expect(status).to_contain_text("prefilling, 2,000 of 3,0")
    expect(site.rows).to_contain_text("prefilling, 2,000 of 3,0")
    expect(site.detail.get_by_role("progressbar")).to_have_attribute("value", "2000")
    held.give(JobProgress(None))
    expect(status).to_have_text("queued")
    held.write("Hi")
    expect(status).to_have_text("generating")
    driver = site.served.driver
    driver.info = replace(driver.info, capabilities=Capabilities(reports_progress=False))
    site.begin()[0].give(Started(0, 0))
    expect(status).to_have_text("waiting for the upstream")


def test_the_list_works_by_keyboard_and_can_show_only_problems(visit):
    site = visit(Served("Fine.", traces=3))
    page, title = site.page, site.detail.locator("h2 a")
    for limit in (50, 2, 50):
        site.served.chat(max_tokens=limit)
    expect(title).to_have_text("Request 3")
    page.get_by_label("Follow the newest").press("Tab")
    page.keyboard.press("ArrowDown")
    expect(title).to_have_text("Request 2")
    site.served.chat()
    expect(site.rows.first).to_contain_text("#4")
    expect(page.locator("#list a:focus")).to_contain_text("#2")
    page.keyboard.press("Tab")
    expect(page.locator("#request:focus-within")).to_be_visible()
    page.get_by_label("Follow the newest").check()
    expect(title).to_have_text("Request 4")
    page.get_by_label("Only problems").check()
    expect(site.rows).to_have_text([re.compile("#2")])
    page.goto(f"{site.url}/#1")
    expect(site.detail).to_have_text("Request 1 is no longer kept.")


def test_text_stays_text_behind_a_key_on_a_phone(visit, command, tmp_path):
    turn = f'<think>{HOSTILE}</think>{HOSTILE}\n[TOOL_CALLS]Find_Bird[ARGS]{{"q": "{HOSTILE}"}}'
    credentials = {"username": "", "password": "key"}
    site = visit(Served(turn, access=Access("key")), http_credentials=credentials, **PHONE)
    site.client.headers["x-api-key"] = "key"
    site.served.chat(messages=says(HOSTILE))
    expect(site.page.locator("#list h2")).to_contain_text(HOSTILE)
    assert fits_width(site.page)
    site.rows.click()
    expect(site.detail.locator(".raw .text")).to_have_text(HOSTILE)
    expect(site.detail).to_contain_text("Rendered prompt")
    assert (site.page.locator("img").count(), fits_width(site.page)) == (0, True)
    case = site.download("button", "Save as case", tmp_path / "case.jsonl")
    run = site.download("link", "Export the conversation", tmp_path / "run.jsonl")
    site.page.get_by_role("link", name="All requests").click()
    expect(site.rows).to_be_visible()
    assert json.loads(case.read_text())["output"] == turn
    assert [each.request.messages[0].content for each in read_run(run)] == [HOSTILE]
    assert command("bench", "parsers", "--cases", "case.jsonl", "--check")[0] == 0


def test_of_several_models_a_row_names_its_own_and_the_playground_offers_each(visit):
    def with_more_models(route):
        server = route.fetch().json()
        more = [(HOSTILE, "chat"), ("search", "embedding")]
        server["models"] += [
            {"name": name, "kind": kind, "format": "gemma4", "loaded": False} for name, kind in more
        ]
        route.fulfill(json=server)

    site = visit(Served("Hi"), "#playground")
    page, default = site.page, site.served.driver.info.name
    page.route("**/inspector/requests?*", with_more_models)
    expect(page.locator("#server")).to_have_text(f"3 models · loaded: {default}")
    expect(page.locator("#model option")).to_have_text([default, HOSTILE])
    expect(page.locator("#format")).to_have_value("hermes")
    page.locator("#model").select_option(index=1)
    expect(page.locator("#format")).to_have_value("gemma4")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_role("button", name="Send").click()
    assert sent.value.post_data_json["model"] == HOSTILE
    page.get_by_role("link", name="Requests", exact=True).click()
    expect(site.rows).to_contain_text([default])
    page.unroute_all(behavior="ignoreErrors")


def test_images_are_shown_with_their_sizes_and_tokens(visit):
    site = visit(Served("Hi", sees=True), **PHONE)
    files = [File(plain(480, 160)), File(plain(32, 48, "blue"))]
    send(site.served, "chat", ("user", files[0]), CALL, ("tool", files[1], files[1]))
    site.rows.first.click()
    captions = [*["32 × 48 · 7 tokensresult of now"] * 2, "480 × 160 · 301 tokensuser message"]
    expect(site.detail.locator("figcaption")).to_have_text(captions)
    expect(site.detail.locator("img").last).to_have_js_property("naturalWidth", 240)
    expect(site.detail.locator("summary.share").first).to_have_text("images315")
    assert fits_width(site.page)


def test_the_page_needs_the_link_once_and_keeps_its_token_out_of_sight(visit):
    site = visit(Served("Hi"), as_owner=False)
    site.served.chat()
    expect(site.page.locator("#server")).to_contain_text("open the link in the server's log")
    expect(site.rows).to_have_count(0)
    site.page.goto(f"{site.url}/?token={site.served.token}")
    expect(site.rows).to_have_count(1)
    assert "token" not in site.page.url and not site.page.context.cookies()
    site.page.goto(site.url)
    expect(site.rows).to_have_count(1)
