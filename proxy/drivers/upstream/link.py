"""The connection to an upstream. Whatever goes wrong there becomes one of our errors.

It uses urllib3 and aiohttp, since httpx adds milliseconds to each request.
"""

import asyncio
import json
import re
import socket
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any
from weakref import WeakSet

import aiohttp
import urllib3
from urllib3 import exceptions

from proxy.core.errors import InputError, ProxyError, RequestError, UpstreamError
from proxy.core.settings import Upstream

_OVERFLOW = re.compile(r"(?i)context (size|length)|exceed_context|maximum (model|allowed) length")
_NO_MODEL = re.compile(r"model is not loaded|model '.*' not found")
"""A router gives these with a 400, although no client is at fault."""
_CONNECT_SECONDS = 10
_IDLE_SECONDS = 2
"""Servers close an idle connection after five seconds, and reusing it just then would fail."""


class Link:
    def __init__(self, upstream: Upstream) -> None:
        self.shown = upstream.url.rstrip("/").removesuffix("/v1")
        if not re.fullmatch(r"https?://[^/@\s]+(/[^?#\s]*)?", self.shown):
            raise InputError(
                "--upstream must be a URL such as http://localhost:8000, with no key in it"
            )
        self._upstream = upstream
        self._headers = {"content-type": "application/json"}
        self._headers |= {"authorization": f"Bearer {upstream.key}"} if upstream.key else {}
        timeout = urllib3.Timeout(connect=_CONNECT_SECONDS, read=upstream.timeout)
        self._pool = urllib3.PoolManager(maxsize=32, timeout=timeout, retries=False)
        self._connections: WeakSet[Any] = WeakSet()
        self._hung_up = False
        with self.guarded():
            host = self._pool.connection_from_url(self.shown)
        host.ConnectionCls = partial(self._connection, host.ConnectionCls)  # type: ignore[assignment]

    def _connection(self, kind: type, **options: Any) -> Any:
        """Each connection of the pool is noted, so that `hang_up` can reach those in use."""
        connection = kind(**options)
        self._connections.add(connection)
        return connection

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        """Made on first use, which is on the server's event loop."""
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            timeout=aiohttp.ClientTimeout(
                sock_connect=_CONNECT_SECONDS, sock_read=self._upstream.timeout
            ),
            headers=self._headers,
        )

    async def stream(self, path: str, body: dict[str, Any]) -> AsyncGenerator[bytes]:
        """Use it within `guarded`. Closing it early closes the connection."""
        posted = self._session.post(self.shown + path, data=json.dumps(body), allow_redirects=False)
        async with posted as response:
            if response.status != 200:
                raise self.failure(response.status, await response.text(errors="replace"))
            async for data in response.content.iter_any():
                yield data

    def optional(self, path: str) -> dict[str, Any]:
        """What a route gives, or nothing if this server lacks it."""
        status, text = self._request("GET", path, None)
        if status in (401, 503):
            raise self.failure(status, text)
        try:
            data = json.loads(text) if status == 200 else {}
        except ValueError:
            data = {}
        return data if isinstance(data, dict) else {}

    def required(self, path: str) -> dict[str, Any]:
        status, text = self._request("GET", path, None)
        if status != 200:
            raise self.failure(status, text, path)
        with self.guarded():
            return dict(json.loads(text))

    def post(self, path: str, body: dict[str, Any], *keys: str) -> Any:
        """The first of `keys` that the answer has."""
        status, text = self._request("POST", path, json.dumps(body))
        if status != 200:
            raise self.failure(status, text, path)
        with self.guarded():
            data = json.loads(text)
            return data[next((key for key in keys if key in data), keys[0])]

    def _request(self, method: str, path: str, body: str | None) -> tuple[int, str]:
        def send() -> urllib3.BaseHTTPResponse:
            if self._hung_up:
                raise UpstreamError("the server is shutting down")
            return self._pool.urlopen(method, self.shown + path, body=body, headers=self._headers)

        with self.guarded():
            try:
                response = send()
            except exceptions.ProtocolError:  # it closed an idle connection as we reused it
                response = send()
        return response.status, response.data.decode(errors="replace")

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.NewConnectionError, aiohttp.ClientConnectorError) as error:
            cause = error.__cause__ or error
            raise UpstreamError(f"the upstream {self.shown} cannot be reached: {cause}") from None
        except (exceptions.TimeoutError, TimeoutError):
            message = f"the upstream {self.shown} did not answer in time; see --upstream-timeout"
            raise UpstreamError(message, 504) from None
        except (exceptions.HTTPError, aiohttp.ClientError) as error:
            raise UpstreamError(f"the upstream {self.shown} broke off: {error}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UpstreamError(f"the upstream {self.shown} sent a bad answer: {error}") from None

    def failure(self, status: int, text: str, path: str = "") -> ProxyError:
        try:
            error = json.loads(text)
            error = error.get("error") or error
            said = str(error.get("message", error) if isinstance(error, dict) else error)
        except (ValueError, AttributeError):
            said = text
        if self._upstream.key:
            said = said.replace(self._upstream.key, "[key]")
        said = " ".join(said.split())[:400]
        if _OVERFLOW.search(text):
            return RequestError(
                f"prompt is too long: {said}", "messages", "context_length_exceeded"
            )
        if status in (401, 403):
            return UpstreamError(f"the upstream {self.shown} refused our key; see --upstream-key")
        if status in (400, 422) and not path and not _NO_MODEL.fullmatch(said):
            return RequestError(f"the upstream refused the request: {said}")
        message = f"the upstream {self.shown}{path} failed (HTTP {status}): {said}"
        return UpstreamError(message, 504 if status == 504 else 502)

    def hang_up(self) -> None:
        """A thread that waits for a silent upstream would keep the process from ending."""
        self._hung_up = True
        for connection in self._connections.copy():
            if opened := connection.sock:
                with suppress(OSError):
                    opened.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._pool.clear()
        if session := vars(self).pop("_session", None):
            # The event loop has ended by now, and the connections with it.
            asyncio.run(session.close())
