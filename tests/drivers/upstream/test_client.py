"""The blocking requests to an upstream, against a server that answers with given bytes."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from proxy.core.errors import InputError, UpstreamError
from proxy.core.settings import Upstream
from proxy.drivers.upstream.client import UpstreamClient

OK = b'HTTP/1.1 200 OK\r\ncontent-length: 8\r\n\r\n{"a": 1}'


@contextmanager
def asking(**options):
    """The link, its pending request, and a function that gives the next connection and its bytes."""
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        closing(UpstreamClient(Upstream(url_of(listener), **options))) as link,
        ThreadPoolExecutor(1) as pool,
    ):
        listener.settimeout(60)

        def accept():
            connection = listener.accept()[0]
            return connection, connection.recv(4096)

        yield link, pool.submit(link.get, "/props"), accept


def url_of(listener):
    return f"http://127.0.0.1:{listener.getsockname()[1]}"


def test_a_dropped_connection_is_retried():
    with asking(key="k ") as (_, answer, accept):
        accept()[0].close()
        connection, request = accept()
        with connection:
            connection.sendall(OK)
            assert (answer.result(), b"Bearer k" in request) == ({"a": 1}, True)


@pytest.mark.parametrize("padding", ["", " ", "\t", "\r\n"])
@pytest.mark.parametrize(
    "response",
    [
        b'HTTP/1.1 500 \r\n\r\n{"error": {"message": "no quota for se/cret"}}',
        b"HTTP/1.1 500 \r\n\r\nno quota for se\\/cret.",
        b"no quota for se/cret\r\n\r\n",
    ],
)
def test_no_error_shows_the_key(response, padding):
    with asking(key=f"{padding}se/cret{padding}") as (_, answer, accept):
        for _ in range(1 if response.startswith(b"HTTP") else 2):
            connection, request = accept()
            with connection:
                connection.sendall(response)
        assert b": Bearer se/cret\r\n" in request
        assert "no quota for [key]" in str(answer.exception())


@pytest.mark.parametrize("key", ["se\ncret", "se\N{EN DASH}cret"])
def test_a_key_that_no_header_can_hold_is_refused_and_not_shown(key):
    with pytest.raises(
        InputError, match=r"^--upstream-key may hold only printable ASCII characters$"
    ):
        UpstreamClient(Upstream("http://127.0.0.1:1", key=key))


def test_a_connection_is_reused_until_the_upstream_closes_it():
    with asking() as (link, answer, accept), ThreadPoolExecutor(1) as pool:
        with accept()[0] as first:
            first.sendall(OK)
            answer.result()
            answer = pool.submit(link.get, "/props?model=a%2Fb")
            assert first.recv(4096).startswith(b"GET /props?model=a%2Fb HTTP/1.1")
            first.sendall(OK)
            answer.result()
        answer = pool.submit(link.get, "/props")
        with accept()[0] as second:
            second.sendall(OK)
            assert answer.result() == {"a": 1}


def test_it_is_retried_only_once():
    with asking() as (_, answer, accept):
        accept()[0].close()
        accept()[0].close()
        with pytest.raises(UpstreamError, match="broke off"):
            answer.result()


def test_a_silent_upstream_is_a_504():
    with asking(timeout=0.1) as (_, answer, _):
        failure = answer.exception()
    assert (failure.status, "--upstream-timeout" in str(failure)) == (504, True)


def test_hanging_up_wakes_a_waiting_thread():
    with asking() as (link, answer, accept), accept()[0]:
        link.hang_up()
        with pytest.raises(UpstreamError, match="shutting down"):
            answer.result(60)


def test_no_proxy_is_taken_from_the_environment_and_no_redirect_is_followed(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        monkeypatch.setenv("http_proxy", url_of(other))
        monkeypatch.setenv("no_proxy", "")
        redirect = f"HTTP/1.1 307 \r\nlocation: {url_of(other)}\r\ncontent-length: 0\r\n\r\n"
        with asking(timeout=60) as (_, answer, accept), accept()[0] as connection:
            connection.sendall(redirect.encode())
            with pytest.raises(UpstreamError, match="HTTP 307"):
                answer.result()


@pytest.mark.parametrize("port", ["http", "65536"])
def test_a_bad_port_is_refused_before_anything_is_sent(port):
    with pytest.raises(InputError, match="--upstream has a bad port"):
        UpstreamClient(Upstream(f"http://127.0.0.1:{port}"))
