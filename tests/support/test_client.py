import json

import httpx2
import pytest

from proxy.support.client import Client, ServerError


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\r\n\r\n".encode()


def text(content):
    return event(choices=[{"delta": {"content": content}}])


def ask(parts):
    client = Client("http://localhost")
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, content=parts))
    client._http = httpx2.Client(base_url=client.url, transport=transport)
    return client.ask({})


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_a_stream_reads_alike_however_it_is_cut(size):
    data = (
        text("é")
        + text("a\N{LINE SEPARATOR}b")
        + event(usage={"total_tokens": 2})
        + b"data: [DONE]"
    )
    answer = ask(data[at : at + size] for at in range(0, len(data), size))
    assert (answer.text, answer.usage) == ("éa\N{LINE SEPARATOR}b", {"total_tokens": 2})
    assert 0 < answer.first_seconds <= answer.seconds


def test_an_error_in_the_stream_is_not_hidden_by_the_broken_connection_after_it():
    def parts():
        yield from (text("a"), text("b"), event(error={"message": "out of memory"}))
        raise httpx2.ReadError("reset")

    with pytest.raises(ServerError, match="out of memory"):
        ask(parts())
