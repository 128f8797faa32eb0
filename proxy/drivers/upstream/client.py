"""The HTTP connection to an upstream. Whatever goes wrong there becomes one of our errors.

The project uses httpx2 for HTTP, except here, where CPU time counts (`python -m scripts.measure.relay`).
One event loop relays every token of every request, so the stream uses aiohttp: with httpx2's async
client the proxy needs about 1.7 times the CPU time. A blocking request to tokenize precedes each
first token, so those use `http.client`, which takes half of httpx2's time.
"""

import asyncio
import json
import re
import socket
import ssl
import string
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Any
from urllib.parse import quote, urlsplit
from weakref import WeakSet

import aiohttp

from proxy.core.errors import InputError, ProxyError, RequestError, UpstreamError
from proxy.core.settings import Upstream

_OVERFLOW = re.compile(r"(?i)context (size|length)|exceed_context|maximum (model|allowed) length")
"""How the servers say that a prompt does not fit their context."""
_NO_MODEL = re.compile(r"model is not loaded|model '.*' not found")
"""llama-server's router gives these with a 400, although our client is not at fault."""
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2
"""Servers close an idle connection after five seconds, and reusing it just then would fail."""
_USER_AGENT = {"user-agent": "toolcall-proxy"}
_SHUTTING_DOWN = "the server is shutting down"
_MAX_QUOTED = 400
"""How many characters of the upstream's own error message we pass on."""


class UpstreamClient:
    """The connections to one upstream, in two pools.

    `stream` uses the aiohttp session. `get`, `get_optional` and `post` block, and use the connections
    in `_idle`. A connection is out of `_idle` while a thread uses it. `_sockets` holds the sockets of
    them all, so that `hang_up` can wake those threads from the event loop.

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
            self._address = urlsplit(self.url)
            self._port = self._address.port or (443 if self._address.scheme == "https" else 80)
        except ValueError as error:
            raise InputError(f"--upstream has a bad port: {error}") from None
        self._upstream = upstream
        self._headers = {"content-type": "application/json"}
        self._key = (upstream.key or "").strip()  # one that is pasted may end in a line break
        if not (self._key.isascii() and self._key.isprintable()):
            raise InputError("--upstream-key may hold only printable ASCII characters")
        if self._key:
            self._headers["authorization"] = f"Bearer {self._key}"
        self._tls = ssl.create_default_context() if self._address.scheme == "https" else None
        self._idle: deque[HTTPConnection] = deque()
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
        """Retries once, because the upstream may have closed an idle connection."""
        with self.translating_errors():
            try:
                return self._send(self._idle_connection() or self._connect(), method, path, body)
            except (ConnectionError, HTTPException, ssl.SSLError):
                return self._send(self._connect(), method, path, body)

    def _idle_connection(self) -> HTTPConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def _connect(self) -> HTTPConnection:
        if self._hung_up:
            raise UpstreamError(_SHUTTING_DOWN)
        address = self._address.hostname or "", self._port
        if self._tls:
            connection: HTTPConnection = HTTPSConnection(
                *address, timeout=_CONNECT_SECONDS, context=self._tls
            )
        else:
            connection = HTTPConnection(*address, timeout=_CONNECT_SECONDS)
        try:
            connection.connect()
        except TimeoutError:
            raise
        except (OSError, UnicodeError) as error:
            connection.close()
            raise self._unreachable(error) from None
        connection.sock.settimeout(self._upstream.timeout)
        self._sockets.add(connection.sock)
        return connection

    def _send(
        self, connection: HTTPConnection, method: str, path: str, body: str | None
    ) -> tuple[int, str]:
        target = quote(self._address.path + path, safe=string.punctuation)
        try:
            if self._hung_up:
                raise UpstreamError(_SHUTTING_DOWN)
            connection.request(method, target, body, self._headers | _USER_AGENT)
            with connection.getresponse() as response:
                text = response.read().decode(errors="replace")
        except BaseException:
            connection.close()
            raise
        if not response.will_close:
            self._idle.append(connection)
        return response.status, text

    def _unreachable(self, cause: BaseException) -> UpstreamError:
        return UpstreamError(f"the upstream {self.url} cannot be reached: {cause}")

    @contextmanager
    def translating_errors(self) -> Iterator[None]:
        """Makes an `UpstreamError` of a network error, or of an answer with the wrong shape.

        Code inside it can index into the upstream's JSON without checking each step.
        """
        try:
            yield
        except aiohttp.ClientConnectorError as error:
            raise self._unreachable(error.__cause__ or error) from None
        except TimeoutError:
            message = f"the upstream {self.url} did not answer in time; see --upstream-timeout"
            raise UpstreamError(message, 504) from None
        except (HTTPException, OSError, aiohttp.ClientError) as error:
            reason = self._quoted(str(error))
            raise UpstreamError(f"the upstream {self.url} broke off: {reason}") from None
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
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
        while connection := self._idle_connection():
            connection.close()
        if session := vars(self).pop("_session", None):
            # The event loop has ended by now, and the connections with it.
            asyncio.run(session.close())
