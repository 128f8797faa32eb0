"""Requests that are refused before an answer begins: who hears of them, and what a 404 advises."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from re import Pattern

from starlette.responses import Response
from starlette.types import Scope

from proxy.api.http.bodies import received_body
from proxy.api.http.replies import Failure

_MAX_PATH_STEPS = 4
"""No route has more steps than this after its `/v1`."""


@dataclass(frozen=True)
class Refusal:
    """A request, and the error that it got. `body` is None if the body was not read."""

    method: str
    path: str
    status: int
    message: str
    param: str | None
    code: str | None
    body: bytes | None


Listener = Callable[[Refusal], None]
"""It is called on the event loop."""


def refusing(failure: Failure, scope: Scope, listener: Listener) -> Response:
    """The error's response. The log and the listener are told of it first."""
    failure.log(scope)
    what = (failure.status, failure.message, failure.param, failure.code)
    listener(Refusal(scope["method"], scope["path"], *what, received_body(scope)))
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
