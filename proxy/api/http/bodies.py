"""Request bodies: limits, JSON, and errors that name the field."""

import asyncio
import json
import math
import re
from typing import Any, NoReturn, TypeVar

from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.requests import ClientDisconnect

from proxy.core.errors import RequestError
from proxy.support.base64_files import size_without_files

MAX_BODY_BYTES = 32 << 20
MAX_BODY_BYTES_WITH_FILES = 128 << 20
"""A history of screenshots is far larger than any text, and far cheaper to parse for its size."""
MAX_BODY_SECONDS = 120
MAX_DEPTH = 100
"""How deep a body may nest. Schemas and arguments are later walked by recursion."""

_Body = TypeVar("_Body", bound=BaseModel)
_CONTAINERS = frozenset({dict, list})
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
"""A UTF-16 surrogate. Text that was decoded from UTF-8 can hold one only as a JSON escape."""


class LenientModel(BaseModel):
    """Unknown fields are kept, so that those that would change the answer can be refused by name."""

    model_config = ConfigDict(extra="allow")

    def model_post_init(self, context: Any, /) -> None:
        """Pydantic holds the GIL while it validates, but each call of this lets the event loop run."""

    def refuse_fields(self, advice: dict[str, str]) -> None:
        """Refuse the request if it sets a field that is a key of `advice`.

        The key's value, unless it is empty, tells the client what to do instead. A field that is
        null, false, zero or empty passes, since it asks for nothing.
        """
        for name, value in (self.model_extra or {}).items():
            if name in advice and value:
                refuse(name, f"is not supported{'; ' * bool(advice[name])}{advice[name]}")


class BodyTooLargeError(RequestError):
    status = 413


def refuse(param: str, why: str) -> NoReturn:
    raise RequestError(f"{param} {why}", param)


async def read_body(http: HttpRequest) -> bytes:
    too_large = BodyTooLargeError(f"the request body is over {MAX_BODY_BYTES_WITH_FILES >> 20} MiB")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES_WITH_FILES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES_WITH_FILES:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"the request body took more than {MAX_BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise RequestError("the client hung up before its request was whole") from None
    whole = bytes(body)
    if len(whole) > MAX_BODY_BYTES:
        if await asyncio.to_thread(size_without_files, whole) > MAX_BODY_BYTES:
            raise BodyTooLargeError(
                f"the request body is over {MAX_BODY_BYTES >> 20} MiB, not counting its images"
            )
    return whole


def load_body(body: bytes) -> dict[str, Any]:
    try:
        data = load_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    return data


def validated(data: Any, model: type[_Body], where: str = "") -> _Body:
    """`where` is the path of `data` in the body, such as `tools[2]`, for the error's `param`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # A union gives an error for each of its members. The deepest error is the most specific.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        param = (where + _field_path(data, problem["loc"])).lstrip(".")
        raise RequestError(f"{param}: {problem['msg']}", param) from None


def load_json(text: str) -> Any:
    """Parse JSON, and raise `ValueError` if it nests too deeply or has a number that is not finite.

    A client that truncates a string inside an emoji sends half a surrogate pair. That cannot be
    encoded as UTF-8, so it is replaced by "?".
    """
    too_deep = f"it is nested more than {MAX_DEPTH} deep"
    try:
        data = json.loads(text, parse_constant=_finite, parse_float=_finite, object_hook=_yielding)
    except RecursionError:
        raise ValueError(too_deep) from None
    if _is_too_deep(data):
        raise ValueError(too_deep)
    if _SURROGATE.search(text):
        data = json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))
    return data


def _yielding(value: dict[str, Any]) -> dict[str, Any]:
    """The JSON parser is in C and holds the GIL, but each call of this lets the event loop run."""
    return value


def _is_too_deep(data: Any) -> bool:
    """Walks down one level at a time. `level` holds the objects and arrays at the present depth."""
    level = [data] if type(data) in _CONTAINERS else []
    for _ in range(MAX_DEPTH - 1):
        nested = (v.values() if type(v) is dict else v for v in level)
        level = [item for items in nested for item in items if type(item) in _CONTAINERS]
        if not level:
            break
    return any(level)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return value


def _field_path(data: Any, location: tuple[int | str, ...]) -> str:
    """Pydantic's location of an error, as a path such as `.messages[0].role`.

    The location also names the member of each union that was tried, as in `("stop", "list[str]", 0)`.
    A client never sent such a step, so we keep only the steps that can be followed in `data`. The
    exception is a last step that looks like a field's name, for that is a missing field.
    """
    path = ""
    for index, step in enumerate(location):
        if isinstance(data, list) and isinstance(step, int):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict):
            if step in data or (index == len(location) - 1 and _looks_like_field(step)):
                path, data = f"{path}.{step}", data.get(step)
    return path


def _looks_like_field(step: int | str) -> bool:
    return str(step).islower() and str(step).isidentifier() and step not in ("str", "int")
