"""Errors as the client, the log and the inspector see them."""

import json
import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from re import Pattern
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from proxy.core.errors import ProxyError, RequestError, SchemaNotMetError, UpstreamError

Json = dict[str, Any]

_log = logging.getLogger(__name__)
_PLAIN_ERRORS = re.compile(r"/api/(\w+|blobs/.*)")
"""Ollama's routes, whose clients take only a text as the error."""
_MAX_PATH_STEPS = 4
"""No route has more steps than this after its `/v1`."""


def log_request(level: int, outcome: str, scope: Scope, cause: str) -> None:
    """One line. The client chose the path and may be quoted, so control characters are escaped."""
    line = f"{outcome} {scope['method']} {scope['path'][:200]}: {cause}"
    _log.log(level, "%s", "".join(c if c.isprintable() else repr(c)[1:-1] for c in line))


@dataclass(frozen=True)
class Failure:
    """An error as the client sees it."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    request_id: str | None = None
    """Only a request that was given to a model has one."""

    @staticmethod
    def of(error: BaseException) -> "Failure":
        """An unforeseen error's text goes to the log, and not to the client."""
        if isinstance(error, RequestError):
            return Failure(error.status, str(error), error.param, error.code)
        if isinstance(error, ProxyError):
            return Failure(error.status if isinstance(error, UpstreamError) else 500, str(error))
        _log.error("a request failed", exc_info=error)
        return Failure(500, "the server failed on this request; its log has the cause")

    def log(self, scope: Scope) -> None:
        # That message quotes the model's values, which may be secrets.
        cause = self.code if self.status == SchemaNotMetError.status else self.message[:1000]
        level = logging.ERROR if self.status >= 500 else logging.WARNING
        log_request(level, f"{self.status} for", scope, str(cause))

    @property
    def kind(self) -> str:
        kinds = {
            401: "authentication_error",
            403: "permission_error",
            404: "not_found_error",
            429: "rate_limit_error",
        }
        return kinds.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )

    def body(self) -> Json:
        """It has the fields of OpenAI's errors and of Anthropic's."""
        error: Json = {
            "type": self.kind,
            "message": self.message,
            "param": self.param,
            "code": self.code,
        }
        if self.code:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error, "request_id": self.request_id}

    def response(self, scope: Scope) -> Response:
        body = {"error": self.message} if _PLAIN_ERRORS.fullmatch(scope["path"]) else self.body()
        headers = {"retry-after": "2"} if self.status in (429, 503) else None
        return json_response(body, self.status, headers)


SHUTTING_DOWN = Failure(503, "the server is shutting down")


def json_response(
    body: Json | str, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    text = body if isinstance(body, str) else json.dumps(body)
    return Response(text.encode(errors="backslashreplace"), status, headers, "application/json")


OnRefusal = Callable[[Failure, Scope], None]
"""It hears, on the event loop, of each request that fails before an answer has begun."""


def refusing(failure: Failure, scope: Scope, on_refusal: OnRefusal) -> Response:
    """The error's response. The log and the listener are told of it first."""
    failure.log(scope)
    on_refusal(failure, scope)
    return failure.response(scope)


def url_advice(origin: str, path: str, routes: Iterable[Pattern[str]]) -> str:
    """What to say after the 404 for `path`, if a client's base URL seems to be wrong.

    A client appends its route to the base URL, so the longest ending that is a route is the one meant.
    """
    steps = [step for step in path.split("/") if step]
    if steps == ["v1"]:
        return f". This is the base URL for clients; the inspector is at {origin}/"
    endings = ("/" + "/".join(steps[-size:]) for size in range(_MAX_PATH_STEPS, 0, -1) if steps)
    tried = [prefix + ending for ending in endings for prefix in ("/v1", "")]
    patterns = list(routes)
    right = next((each for each in tried if any(p.match(each) for p in patterns)), path)
    if right == path:
        return ""
    fix = {
        right.removeprefix("/v1"): "; add /v1 to the client's base URL",
        f"/v1{right}": "; remove the last /v1 from the client's base URL",
    }
    return f". The right URL is {origin}{right}{fix.get(path, '')}"
