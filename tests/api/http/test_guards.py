import json
import socket

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from proxy.core.settings import Access
from tests.serving import HELLO, Served, eventually, hermes, listening


@pytest.mark.parametrize(
    "path", ["/", "/v1/models", "/metrics", "/inspector/requests", "/openapi.json"]
)
def test_the_key_guards_all_but_health(path):
    served = Served("Hi", access=Access("secret"))
    right = [
        {"authorization": "Bearer secret"},
        {"x-api-key": "secret", "host": "far.example"},
        {"authorization": "Basic OnNlY3JldA=="},
    ]
    wrong = [
        {},
        {"authorization": "Bearer secre"},
        {"x-api-key": b"\xe9"},
        {"authorization": "Basic !"},
    ]
    assert [served.get(path, headers=headers).status_code for headers in right + wrong] == [
        200
    ] * 3 + [401] * 4
    assert served.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("10.0.0.7", 200),
        ("box:1", 200),
        ("host.docker.internal:8080", 200),
        ("App.localhost", 200),
        ("laptop.local", 200),
        (socket.gethostname(), 200),
        ("far.example", 403),
        ("docker.internal.far.example", 403),
        ("localhost.far.example", 403),
        ("[", 403),
    ],
)
def test_without_a_key_a_foreign_host_is_refused(host, status):
    assert (
        Served("Hi", access=Access(hosts=("Box",)))
        .get("/v1/models", headers={"host": host})
        .status_code
        == status
    )


LOCAL_ORIGINS = ["http://localhost:3000", "https://127.0.0.1", "http://[::1]:5173", "app://obsidian.md", "file://", "tauri://localhost", "vscode-webview://1a2b", "vscode-file://vscode-app"]  # fmt: skip
FOREIGN_ORIGINS = ["null", "http://localhost.far.example", "http://localhost:1.far.example", "http://127a0.0.1", "http://10.0.0.7", "http://laptop.local", "chrome-extension://abc"]  # fmt: skip


@pytest.mark.parametrize("origin", LOCAL_ORIGINS + FOREIGN_ORIGINS)
def test_local_pages_and_apps_may_call_but_not_inspect(origin):
    served, page, is_local = Served("Hi"), {"origin": origin}, origin in LOCAL_ORIGINS
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization",
    }
    answer = served.post("/api/chat", json={"messages": HELLO}, headers=page)
    assert answer.status_code == (200 if is_local else 403)
    for response in (answer, served.options("/api/chat", headers=page | asking)):
        assert response.headers.get("access-control-allow-origin") == (origin if is_local else None)
        assert "access-control-allow-credentials" not in response.headers
    assert served.get("http://localhost:8080/inspector/requests", headers=page).status_code == 403


def test_only_named_origins_may_call():
    page, asking = {"origin": "https://page.example"}, {"access-control-request-method": "POST"}
    closed, opened = Served("Hi"), Served("Hi", access=Access("key", origins=(page["origin"],)))
    assert closed.post("/v1/messages", json={"messages": HELLO}, headers=page).status_code == 403
    assert (
        closed.post(
            "/v1/messages", json={"messages": HELLO}, headers={"origin": "http://localhost"}
        ).status_code
        == 200
    )
    assert (
        "access-control-allow-origin"
        not in closed.options("/v1/messages", headers=page | asking).headers
    )
    assert (
        opened.options("/v1/messages", headers=page | asking).headers["access-control-allow-origin"]
        == page["origin"]
    )


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_is_a_429_and_a_disconnect_frees_the_slot(stream, caplog):
    caplog.set_level("INFO", "proxy")
    served = Served("x" * 100_000, "Hi", parallel=1, max_queue=0, driver={"pause": 0.01})
    with listening(served.app) as url, httpx2.Client(base_url=url) as client:
        body = json.dumps({"messages": HELLO, "stream": stream})
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as slow:
            slow.sendall(
                f"POST /v1/messages HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
            )
            eventually(lambda: served.driver.running)
            refused = client.post("/v1/messages", json={"messages": HELLO})
            assert (refused.status_code, "retry-after" in refused.headers) == (429, True)
            assert client.get("/health").status_code == 200
        eventually(lambda: not served.driver.running)
        eventually(lambda: client.post("/v1/messages", json={"messages": HELLO}).status_code == 200)
    assert caplog.text.count("cancelled POST /v1/messages: the client hung up after") == 1


def test_metrics_count_what_happened():
    served = Served(hermes("Find_Bird", q="a"), constrain=False)
    usage = served.ask().json()["usage"]
    served.get("/no/such/route")
    families = text_string_to_metric_families(served.get("/metrics").text)
    found = {
        (s.name.removeprefix("toolcall_proxy_"), *s.labels.values()): s.value
        for f in families
        for s in f.samples
    }
    assert (
        found["requests_total", "/v1/chat/completions", "200"]
        == found["requests_total", "other", "404"]
        == 1
    )
    assert (
        found["tool_calls_total",]
        == found["repairs_total", "wrong-case-name"]
        == found["answer_seconds_count",]
        == 1
    )
    assert (found["prompt_tokens_total",], found["active_answers",]) == (usage["prompt_tokens"], 0)
