"""Who may ask, and how many at once."""

import base64
import contextlib
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.api.http.replies import Failure
from proxy.core.settings import Access


class AdmissionMiddleware:
    def __init__(self, app: ASGIApp, access: Access, places: int) -> None:
        """`places` is for the requests that run and those that wait."""
        self._app = app
        self._access = access
        self._hosts = {"localhost", *(name.lower() for name in access.hosts)}
        self._free = places

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        works = scope["method"] == "POST"
        failure = self._refusal(scope["path"], Headers(scope=scope))
        if not failure and works and not self._free:
            failure = Failure(429, "the queue is full; try again, or raise --max-queue")
        if failure:
            response = failure.response()
            if failure.status == 401:
                # Basic makes a browser ask for the key, so that the inspector opens.
                scheme = "Bearer" if scope["path"].startswith("/v1/") else "Basic"
                response.headers["www-authenticate"] = f'{scheme} realm="toolcall-proxy"'
            return await response(scope, receive, send)
        self._free -= works
        try:
            await self._app(scope, receive, send)
        finally:
            self._free += works

    def _refusal(self, path: str, headers: Headers) -> Failure | None:
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        if not access.key and not self._is_own(host):
            advice = "name it with --allow-host, or set --api-key"
            return Failure(403, f"the Host header {host[:100]!r} is not this server's; {advice}")
        # A page can send a simple POST without asking first, so closed CORS alone is not enough.
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*access.origins}:
            return Failure(403, f"the origin {origin[:100]!r} is not allowed; see --allow-origin")
        if access.key and path != "/health":
            wanted = access.key.encode()
            if not any(secrets.compare_digest(given, wanted) for given in _keys(headers)):
                message = "the API key is missing or wrong; send it in Authorization or x-api-key"
                return Failure(401, message, code="invalid_api_key")
        return None

    def _is_own(self, host: str) -> bool:
        """An address is always taken: only a name can be pointed here by a foreign page."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._hosts or "*" in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _keys(headers: Headers) -> list[bytes]:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    keys = [
        text.strip().encode("latin-1") for text in (headers.get("x-api-key", ""), value or scheme)
    ]
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            keys.append(base64.b64decode(value).partition(b":")[2])
    return keys
