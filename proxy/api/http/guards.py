"""Admission: the checks of API key, owner's token, `Host` and `Origin`, and the limit on the queue."""

import base64
import contextlib
import ipaddress
import re
import secrets
import socket
from urllib.parse import urlsplit

from starlette.datastructures import Headers, QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from proxy.api.http.failures import Failure, OnRefusal, refusing
from proxy.core.errors import QueueFullError
from proxy.core.settings import Access

_OWNERS = re.compile(r"/inspector/(?!\w+\.(js|css)$)")
"""All of the inspector but the files of its page."""
LOCAL_ORIGINS = re.compile(
    r"https?://(localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1\])(:[0-9]+)?"
    r"|(app|file|tauri|vscode-webview|vscode-file)://.*"
)
"""The pages and desktop apps of the user's own machine. No site on the web can have such an origin."""
_LOCAL_DOMAINS = (".localhost", ".local", ".internal")
"""Nobody can register a name in these. Docker calls its host `host.docker.internal`."""


class AdmissionMiddleware:
    """Refuses a request before its body is read, if it may not use the server or the queue is full.

    `_free_slots` is `capacity` less the POST requests that are under way, whether they are being
    uploaded, waiting or running. Other methods take no slot, so `/health` and `/metrics` answer
    under any load. Only the event loop uses this, so the count needs no lock.
    """

    def __init__(self, app: ASGIApp, access: Access, capacity: int, on_refusal: OnRefusal) -> None:
        self._app = app
        self._on_refusal = on_refusal
        self._access = access
        self._hosts = {name.lower() for name in ("localhost", socket.gethostname(), *access.hosts)}
        self._free_slots = capacity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        takes_slot = scope["method"] == "POST"
        failure = self._refusal(scope)
        if not failure and takes_slot and not self._free_slots:
            failure = Failure.of(QueueFullError())
        if failure:
            response = refusing(failure, scope, self._on_refusal)
            if failure.status == 401:
                # Basic makes a browser ask for the key, so that the inspector opens.
                may_ask = self._access.key and not scope["path"].startswith("/v1/")
                scheme = "Basic" if may_ask else "Bearer"
                response.headers["www-authenticate"] = f'{scheme} realm="toolcall-proxy"'
            return await response(scope, receive, send)
        self._free_slots -= takes_slot
        try:
            await self._app(scope, receive, send)
        finally:
            self._free_slots += takes_slot

    def _refusal(self, scope: Scope) -> Failure | None:
        path, headers = scope["path"], Headers(scope=scope)
        access, host, origin = self._access, headers.get("host", ""), headers.get("origin")
        if not access.key and not self._is_own_host(host):
            advice = "name it with --allow-host, or set --api-key"
            return Failure(403, f"the Host header {host[:100]!r} is not this server's; {advice}")
        # A browser sends a simple POST with no preflight request. CORS alone would only hide the
        # response from the page, after the model had done the work.
        is_owners = _OWNERS.match(path)
        if origin and origin.partition("://")[2] != host and not {origin, "*"} & {*access.origins}:
            if is_owners or not LOCAL_ORIGINS.fullmatch(origin):
                return Failure(
                    403, f"the origin {origin[:100]!r} is not allowed; see --allow-origin"
                )
        if is_owners:
            in_link = QueryParams(scope["query_string"]).get("token", "").encode()
            if _is_among(access.token, [in_link, *_offered_keys(headers)]):
                return None
        if access.key and path != "/health" and not _is_among(access.key, _offered_keys(headers)):
            message = "the API key is missing or wrong; send it in Authorization or x-api-key"
            return Failure(401, message, code="invalid_api_key")
        if is_owners and not access.key:
            message = "only the owner may see the requests; open the link in the server's log"
            return Failure(401, message, code="invalid_token")
        return None

    def _is_own_host(self, host: str) -> bool:
        """This guards against DNS rebinding, in which a web page points its own domain at us.

        That attack needs a name, so any IP address is accepted.
        """
        try:
            name = urlsplit(f"//{host}").hostname or ""
            is_allowed = {name, "*"} & self._hosts or name.endswith(_LOCAL_DOMAINS)
            return bool(is_allowed or ipaddress.ip_address(name))
        except ValueError:
            return False


def _is_among(secret: str, offered: list[bytes]) -> bool:
    return any(secrets.compare_digest(each, secret.encode()) for each in offered)


def _offered_keys(headers: Headers) -> list[bytes]:
    """All that may be the key: `x-api-key`, a bearer token or bare key, and a Basic password."""
    scheme, _, value = headers.get("authorization", "").partition(" ")
    keys = [
        text.strip().encode("latin-1") for text in (headers.get("x-api-key", ""), value or scheme)
    ]
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            keys.append(base64.b64decode(value).partition(b":")[2])
    return keys
