"""The inspector's routes. They serve its page, and are no public API."""

import asyncio
import time
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from proxy.api.common.toolset import ToolList
from proxy.api.http.bodies import LenientModel, parse_body, read_body, refuse
from proxy.api.http.refusals import Listener, Refusal
from proxy.api.http.replies import Failure, Json, json_response
from proxy.cases.case import Case
from proxy.core.events import FinishReason
from proxy.core.tools import read_tools
from proxy.formats import builtin_formats
from proxy.inspector.output import describe_pasted
from proxy.inspector.prompts import describe_prompt
from proxy.inspector.refusals import Refused
from proxy.inspector.saving import CaseWriter
from proxy.inspector.traces import Traces
from proxy.runtime.model import LoadedModel

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_GONE = Failure(404, "this request is no longer kept")


class _Pasted(LenientModel):
    """A model's output that was pasted into the playground, and what is needed to parse it."""

    format: str
    tools: ToolList
    output: str = Field(max_length=1 << 20)
    prompt_end: str = ""
    finish: FinishReason = "stop"


def refusal_listener(traces: Traces) -> Listener:
    """Only a POST gets a row. Browsers and clients ask for much else that they can do without."""

    def listen(refusal: Refusal) -> None:
        if refusal.method == "POST" and refusal.path != "/inspector/parse":
            error = (refusal.status, refusal.message, refusal.param, refusal.code)
            traces.refusals.add(Refused(refusal.path, *error), refusal.body)

    return listen


def inspector_routes(model: LoadedModel, traces: Traces) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    _add_static_routes(router)
    formats, info = builtin_formats() | {model.format.name: model.format}, model.info
    cases = CaseWriter(model)
    server = {
        "started": time.time(),
        "model": info.name,
        "device": info.device,
        "context_size": info.context_size,
        "format": model.format.name,
        "formats": list(formats),
        "tracing": bool(traces.limit),
    }

    @router.get("/inspector/requests")
    async def requests() -> Response:
        """`bench replay` takes the first of `requests` for the newest turn."""
        turns = [trace.summary() for trace in reversed(traces.kept.values())]
        refusals = [refused.summary() for refused in reversed(traces.refusals.kept.values())]
        return _json(server | {"requests": turns, "refusals": refusals})

    @router.get("/inspector/requests/{id:int}/output")
    async def output(id: int) -> Response:
        """All that changes while a turn runs. It costs no tokenizing, so the page may poll it."""
        if refused := traces.refusals.kept.get(id):
            return _json(refused.summary() | {"body": refused.body})
        if not (trace := traces.kept.get(id)):
            return json_response(_GONE.body(), 404)
        return _json(trace.summary() | trace.output())

    @router.get("/inspector/requests/{id:int}")
    async def request(id: int) -> Response:
        if not (trace := traces.kept.get(id)):
            return json_response(_GONE.body(), 404)
        body = trace.summary() | trace.output()
        earlier = {other.id: other.texts() for other in traces.kept.values() if other.id < id}
        given = (trace.texts(), trace.usage.diverged_at, earlier, model)
        return _json(body | await asyncio.to_thread(describe_prompt, *given))

    @router.get("/inspector/requests/{id:int}/case")
    async def case(id: int) -> Response:
        if not (trace := traces.kept.get(id)):
            return json_response(_GONE.body(), 404)
        name, ended = f"saved-{int(trace.time)}-{id}", trace.status in ("stop", "tool_calls")
        text = await asyncio.to_thread(cases.text, name, trace.texts(), trace.tools, ended=ended)
        return _json({"case": text})

    @router.get("/inspector/requests/{id:int}/run.jsonl")
    async def run(id: int) -> Response:
        if not (trace := traces.kept.get(id)):
            return json_response(_GONE.body(), 404)
        conversation = traces.conversation(trace)
        lines = await asyncio.to_thread(lambda: "".join(sent.line() for sent in conversation))
        headers = _HEADERS | {"content-disposition": 'attachment; filename="run.jsonl"'}
        return Response(lines, 200, headers, "application/jsonl")

    @router.post("/inspector/parse")
    async def parse(http: HttpRequest) -> Response:
        pasted = parse_body(await read_body(http), _Pasted)
        if pasted.format not in formats:
            refuse("format", "is not a known format")
        format, tools = formats[pasted.format], read_tools(pasted.tools)
        case = Case(None, format, tools, pasted.output, pasted.prompt_end, pasted.finish)
        return _json(await asyncio.to_thread(describe_pasted, case))

    return router


def _add_static_routes(router: APIRouter) -> None:
    by_path = {
        "/" if file.name == "index.html" else f"/inspector/{file.name}": file
        for file in (files("proxy.inspector") / "static").iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    async def static(http: HttpRequest) -> Response:
        file = by_path[http.scope["route"].path]
        return Response(file.read_bytes(), 200, _HEADERS, _MEDIA_TYPES[PurePath(file.name).suffix])

    for path in by_path:
        router.add_api_route(path, static, methods=["GET", "HEAD"])


def _json(body: Json) -> Response:
    return json_response(body, headers=_HEADERS)
