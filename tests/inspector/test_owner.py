"""Only a server's owner can read what it keeps, or have it forgotten."""

import re
import stat

import httpx2
import pytest

from proxy.core.settings import Access
from proxy.support.child import serving
from proxy.support.running import running_servers
from tests.prompt.reuse.samples import OWN, called, next_prompt
from tests.serving import HELLO, Served, eventually
from tests.turn.samples import THINKING

VIEWS = ("", "/1", "/1/output", "/1/case", "/1/run.jsonl")


@pytest.mark.parametrize("key", [None, "secret"])
def test_the_data_needs_the_key_or_the_token(key):
    served = Served("Hi", access=Access(key))
    served.headers["x-api-key"] = key or ""
    served.chat()
    del served.headers["x-api-key"]
    for path in (f"/inspector/requests{view}" for view in VIEWS):
        for query in ("", "?token=", "?token=%C3%A9", f"?token={served.token[:-1]}"):
            assert served.get(path + query).status_code == 401
        assert served.get(f"{path}?token={served.token}").status_code == 200
        assert served.get(path, headers={"x-api-key": key or served.token}).status_code == 200
    assert served.delete("/inspector/cache").status_code == 401
    for path in ("/", "/inspector/page.js", "/v1/models"):
        assert served.get(path, headers={"x-api-key": served.token}).status_code == (
            401 if key else 200
        )


def test_a_deleted_response_leaves_the_inspector():
    served = Served("Hi")
    first, _ = (served.post("/v1/responses", json={"input": text}) for text in ("One", "Two"))
    served.delete(f"/v1/responses/{first.json()['id']}")
    assert [row["said"] for row in served.get("/inspector/requests").json()["requests"]] == ["Two"]


def test_clearing_the_cache_forgets_the_turns():
    served = Served(OWN, driver={"template": THINKING})
    message = called(served)
    assert served.delete("/inspector/cache").status_code == 200
    assert "Mend it." not in next_prompt(served, message)


def test_a_running_server_gives_its_owner_a_link_and_obeys_cache_clear(tiny, tmp_path, command):
    prompts, long = tmp_path / "prompts", [{"role": "user", "content": "A secret. " * 40}]
    with serving(tiny, "--cache-dir", tmp_path, "--threads", 1) as child:
        http = httpx2.Client(base_url=child.url, trust_env=False, timeout=60)

        def cached(messages):
            answer = http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 4})
            return answer.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

        cached(long)
        query = re.search(rf"inspect +{child.url}/(\S+)", child.log.read_text())[1]
        assert "A secret" in http.get(f"/inspector/requests{query}").text
        assert http.get("/inspector/requests").status_code == 401
        (file,) = tmp_path.glob("servers/*")
        assert stat.S_IMODE(file.stat().st_mode) == 0o600

        eventually(lambda: any(prompts.glob("*.state")))
        for name in ("another-model.turns", "notes.txt"):
            (prompts / name).write_text("Kept?")
        assert command("cache", "clear", "--cache-dir", tmp_path)[0] == 0
        assert [path.name for path in prompts.iterdir()] == ["notes.txt"]
        assert cached(HELLO) == 0
    assert not any(prompts.glob("*.state")) and not running_servers(tmp_path)


def test_cache_clear_needs_neither_a_server_nor_a_cache(tmp_path, command):
    (tmp_path / "servers").mkdir()
    (tmp_path / "servers" / "killed.json").write_text('{"url": "", "token": "", "pid": 4999999}')
    assert command("cache", "clear", "--cache-dir", tmp_path)[0] == 0
    assert not any(tmp_path.glob("servers/*"))
