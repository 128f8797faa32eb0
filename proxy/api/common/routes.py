"""How a protocol declares a route that needs a model, which may be in another process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel
from starlette.responses import Response

from proxy.api.http.replies import Json, StreamWriter
from proxy.runtime.card import Kind


@dataclass(frozen=True)
class KeepAlive:
    """For how many idle `seconds` a request asks its model to stay loaded. It may be infinite."""

    seconds: float
    unloaded: Callable[[str], Response] | None = None
    """Set if the request asks for nothing but an unload. It makes the answer from the model's name."""


@dataclass(frozen=True)
class ModelRoute:
    """A POST route that is answered by the model which its body names.

    `handler` runs on a worker thread in that model's process, as that of a `PostRoute` does. It is
    given the `Responder` of a chat model, or the `EmbeddingModel`, and then an instance of `body`.

    The other two functions run only in a server whose models have processes of their own.
    """

    path: str
    body: type[BaseModel]
    handler: Callable[[Any, Any], Response]
    kind: Kind = "chat"
    stream_writer: Callable[[str, Any], StreamWriter | None] = lambda name, body: None
    """From the model's name and the body, what keeps the stream alive while the model loads, and
    ends it if the model's process dies. It gives None if the request asks for no stream."""
    keep_alive: Callable[[Json], KeepAlive | None] = lambda data: None
    """It is given the body's JSON before that is validated, and may raise `RequestError`."""
