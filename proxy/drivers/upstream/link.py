"""The HTTP connection to an upstream. Whatever goes wrong there becomes one of our errors.

The project uses httpx2 for HTTP, since huggingface_hub and mcp need it anyway. The one exception
is the stream of tokens, which uses aiohttp. One event loop relays every token of every request,
so the CPU time that a token costs limits the throughput. Under the 64 streams of
`python -m tests.bench_relay`, the proxy needs about 1.7 times as much of it with httpx2's async
client. For the blocking requests, which are few, the client makes little difference.
"""

import asyncio
import json
import re
import socket
import ssl
from collections.abc import AsyncGenerator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakSet

import aiohttp
import httpx2

from proxy.core.errors import InputError, ProxyError, RequestError, UpstreamError
from proxy.core.settings import Upstream

_OVERFLOW = re.compile(r"(?i)context (size|length)|exceed_context|maximum (model|allowed) length")
"""How the servers say that a prompt does not fit their context."""
_NO_MODEL = re.compile(r"model is not loaded|model '.*' not found")
"""llama-server's router gives these with a 400, although our client is not at fault."""
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2
"""Servers close an idle connection after five seconds, and reusing it just then would fail."""
_MAX_IDLE_CONNECTIONS = 32
"""One for each thread that can block here: asyncio starts at most 32 worker threads."""
_MAX_QUOTED = 400
"""How many characters of the upstream's own error message we pass on."""
_CONNECTED = ("connection.connect_tcp.complete", "connection.start_tls.complete")
"""The events of httpx2's `trace` extension that hand over a new socket."""


class Link:
    """Owns the connections to one upstream, in two pools.

    `stream` runs on the event loop, and uses the aiohttp session. `get`, `get_optional` and `post`
    block, and use the httpx2 transport. The main thread calls them at start, and after that any
    number of worker threads do, to tokenize. `_sockets` holds every open socket of that transport,
    so that `hang_up` can wake those threads from the event loop.

    Neither pool follows a redirect, or takes a proxy from the environment.
    """

    def __init__(self, upstream: Upstream) -> None:
        self.url = upstream.url.rstrip("/").removesuffix("/v1")
        """It never holds a key, so messages may show it."""
        if not re.fullmatch(r"https?://[^/@\s]+(/[^?#\s]*)?", self.url):
            raise InputError(
                "--upstream must be a URL such as http://localhost:8000, with no key in it"
            )
        try:
            _ = urlsplit(self.url).port  # httpx2 itself would accept a port above 65535
        except ValueError as error:
            raise InputError(f"--upstream has a bad port: {error}") from None
        self._upstream = upstream
        self._headers = {"content-type": "application/json"}
        self._key = (upstream.key or "").strip()  # one that is pasted may end in a line break
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("--upstream-key may hold only printable ASCII characters")
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        # A bare transport sends each request as it is. `httpx2.Client` would also keep cookies.
        self._transport = httpx2.HTTPTransport(
            verify=ssl.create_default_context(),  # the same certificates that aiohttp trusts
            limits=httpx2.Limits(
                max_keepalive_connections=_MAX_IDLE_CONNECTIONS, keepalive_expiry=None
            ),
        )
        self._timeout = httpx2.Timeout(_CONNECT_SECONDS, read=upstream.timeout)
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._hung_up = False

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, because a session belongs to the event loop that makes it."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(
                sock_connect=_CONNECT_SECONDS, sock_read=self._upstream.timeout
            ),
            headers=self._headers,
        )

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[bytes]:
        """Use it within `translating_errors`. Closing it early closes the connection."""
        posted = self._session.post(self.url + path, data=json.dumps(body), allow_redirects=False)
        async with posted as response:
            if response.status != 200:
                raise self.error_for(response.status, await response.text(errors="replace"))
            async for data in response.content.iter_any():
                yield data

    def get(self, path: str) -> dict[str, Any]:
        status, text = self._request("GET", path, None)
        if status != 200:
            raise self.error_for(status, text, path)
        with self.translating_errors():
            return dict(json.loads(text))

    def get_optional(self, path: str) -> dict[str, Any]:
        """The JSON object at `path`, or an empty one if this server lacks the route.

        A refused key (401) and a server that is still loading (503) are errors all the same.
        """
        status, text = self._request("GET", path, None)
        if status in (401, 503):
            raise self.error_for(status, text)
        try:
            data = json.loads(text) if status == 200 else {}
        except ValueError:
            data = {}
        return data if isinstance(data, dict) else {}

    def post(self, path: str, body: dict[str, Any], *keys: str) -> Any:
        """One field of the answer: the first of `keys` that it has, since servers differ."""
        status, text = self._request("POST", path, json.dumps(body))
        if status != 200:
            raise self.error_for(status, text, path)
        with self.translating_errors():
            data = json.loads(text)
            return data[next((key for key in keys if key in data), keys[0])]

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        """Retries once, because the upstream may close an idle connection just as we reuse it."""
        with self.translating_errors():
            try:
                return self._send(method, path, body)
            except (httpx2.RemoteProtocolError, httpx2.ReadError):
                return self._send(method, path, body)

    def _send(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        if self._hung_up:
            raise UpstreamError("the server is shutting down")
        request = httpx2.Request(
            method,
            self.url + path,
            headers=self._headers | {"user-agent": "toolcall-proxy"},
            content=body,
            extensions={"timeout": self._timeout.as_dict(), "trace": self._note_socket},
        )
        with closing(self._transport.handle_request(request)) as response:
            return response.status_code, response.read().decode(errors="replace")

    def _note_socket(self, event: str, details: dict[str, Any]) -> None:
        if event in _CONNECTED:
            self._sockets.add(details["return_value"].get_extra_info("socket"))

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Makes an `UpstreamError` of a network error, or of an answer with the wrong shape.

        Code inside it can index into the upstream's JSON without checking each step.
        """
        try:
            yield
        except (httpx2.ConnectError, aiohttp.ClientConnectorError) as error:
            cause = error.__cause__ or error
            raise UpstreamError(f"the upstream {self.url} cannot be reached: {cause}") from None
        except (httpx2.TimeoutException, TimeoutError):
            message = f"the upstream {self.url} did not answer in time; see --upstream-timeout"
            raise UpstreamError(message, 504) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, aiohttp.ClientError) as error:
            reason = self._quoted(str(error))
            raise UpstreamError(f"the upstream {self.url} broke off: {reason}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            reason = self._quoted(str(error))
            raise UpstreamError(f"the upstream {self.url} sent a bad answer: {reason}") from None

    def error_for(self, status: int, text: str, path: str = "") -> ProxyError:
        """Our error for an error response of the upstream.

        `path` is given for a request of our own making, such as `/tokenize`. A 400 there is not
        our client's fault, whereas a 400 for the completion is passed on as one.
        """
        reason = self._reason_in(text)
        if _OVERFLOW.search(text):
            return RequestError(
                f"prompt is too long: {reason}", "messages", "context_length_exceeded"
            )
        if status in (401, 403):
            return UpstreamError(f"the upstream {self.url} refused our key; see --upstream-key")
        if status in (400, 422) and not path and not _NO_MODEL.fullmatch(reason):
            return RequestError(f"the upstream refused the request: {reason}")
        message = f"the upstream {self.url}{path} failed (HTTP {status}): {reason}"
        return UpstreamError(message, 504 if status == 504 else 502)

    def _reason_in(self, text: str) -> str:
        """The message in an error response."""
        try:
            error = json.loads(text)
            error = error.get("error") or error
            reason = str(error.get("message", error) if isinstance(error, dict) else error)
        except (ValueError, AttributeError):
            reason = text
        return self._quoted(reason)

    def _quoted(self, text: str) -> str:
        """What the upstream said, as one short line that does not show our key.

        The key is found also where JSON or `repr` has put backslashes before its punctuation.
        """
        if self._key:
            parts = (c if c.isalnum() else r"\\{0,3}" + re.escape(c) for c in self._key)
            text = re.sub("".join(parts), "[key]", text)
        return " ".join(text.split())[:_MAX_QUOTED]

    def hang_up(self) -> None:
        """Makes every blocking request fail, now and from now on.

        A thread that waits for a silent upstream would keep the process from ending. Closing its
        socket would not wake it, but shutting the socket down does.
        """
        self._hung_up = True
        for opened in self._sockets.copy():
            with suppress(OSError):
                opened.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._transport.close()
        if session := vars(self).pop("_session", None):
            # The event loop has ended by now, and the connections with it.
            asyncio.run(session.close())
