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

MAX_BODY_BYTES = 32 << 20
MAX_BODY_SECONDS = 120
MAX_DEPTH = 100

_Body = TypeVar("_Body", bound=BaseModel)
_NESTING = frozenset({dict, list})
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\ud800-\udfff]")


class LenientModel(BaseModel):
    """Unknown fields are kept, so that those that would change the answer can be refused by name."""

    model_config = ConfigDict(extra="allow")

    def refuse(self, advice: dict[str, str]) -> None:
        for name, value in (self.model_extra or {}).items():
            if name in advice and value:
                refuse(name, f"is not supported{'; ' * bool(advice[name])}{advice[name]}")


class BodyTooLargeError(RequestError):
    status = 413


def refuse(param: str, why: str) -> NoReturn:
    raise RequestError(f"{param} {why}", param)


async def read_body(http: HttpRequest) -> bytes:
    too_large = BodyTooLargeError(f"the request body is over {MAX_BODY_BYTES >> 20} MiB")
    declared = http.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            async for chunk in http.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise RequestError(f"the request body took more than {MAX_BODY_SECONDS} seconds") from None
    except ClientDisconnect:
        raise RequestError("the client hung up before its request was whole") from None
    return bytes(body)


def parse_body(body: bytes, model: type[_Body]) -> _Body:
    try:
        data = load_json(body.decode("utf-8-sig"))
    except ValueError as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise RequestError("the request body must be a JSON object")
    return validated(data, model)


def validated(data: Any, model: type[_Body], where: str = "") -> _Body:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        # Of the ways in which a union fails, the one that got furthest says most.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        param = (where + _path(data, problem["loc"])).lstrip(".")
        raise RequestError(f"{param}: {problem['msg']}", param) from None


def load_json(text: str) -> Any:
    """JSON within the limits. Half a surrogate pair, as a cut string leaves one, becomes "?"."""
    try:
        data = json.loads(text, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep") from None
    level = [data] if type(data) in _NESTING else []
    for _ in range(MAX_DEPTH - 1):
        nested = (v.values() if type(v) is dict else v for v in level)
        if not (level := [item for items in nested for item in items if type(item) in _NESTING]):
            break
    if any(level):
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if _SURROGATE.search(text):
        data = json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))
    return data


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return value


def _path(data: Any, location: tuple[int | str, ...]) -> str:
    """The place of a problem, without the names that pydantic gives to a union's members."""
    path = ""
    for index, step in enumerate(location):
        if isinstance(data, list) and isinstance(step, int):
            path, data = f"{path}[{step}]", data[step]
        elif isinstance(data, dict) and (step in data or index == len(location) - 1):
            if step in data or (
                str(step).islower() and str(step).isidentifier() and step not in ("str", "int")
            ):
                path, data = f"{path}.{step}", data.get(step)
    return path
