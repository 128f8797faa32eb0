"""The inspector's routes. They serve its page, and are no public API."""

import asyncio
from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from proxy.api.common.toolset import ToolList
from proxy.api.http.bodies import LenientModel, parse_body, read_body, refuse
from proxy.api.http.replies import json_response
from proxy.cases.case import Case
from proxy.core.tools import read_tools
from proxy.formats import builtin_formats
from proxy.inspector import views
from proxy.inspector.parsed import describe
from proxy.inspector.traces import Trace, Traces
from proxy.runtime.model import LoadedModel

_FILES = {
    "/": ("index.html", "text/html"),
    "/inspector/page.js": ("page.js", "text/javascript"),
    "/inspector/page.css": ("page.css", "text/css"),
}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class _Pasted(LenientModel):
    """A model's output that was pasted into the playground, and what is needed to parse it."""

    format: str
    tools: ToolList
    output: str = Field(max_length=1 << 20)
    prompt_end: str = ""


def inspector_routes(model: LoadedModel, traces: Traces) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    formats = builtin_formats() | {model.format.name: model.format}

    async def static(http: HttpRequest) -> Response:
        name, kind = _FILES[http.scope["route"].path]
        return Response(
            (files("proxy.inspector") / "static" / name).read_bytes(), 200, _HEADERS, kind
        )

    for path in _FILES:
        router.add_api_route(path, static, methods=["GET", "HEAD"])

    @router.get("/inspector/requests")
    async def requests() -> Response:
        info = model.info
        server = {"model": info.name, "device": info.device, "format": model.format.name}
        listed = [views.summary(trace) for trace in reversed(traces.kept.values())]
        body = server | {
            "formats": list(formats),
            "tracing": bool(traces.limit),
            "requests": listed,
        }
        return json_response(body, headers=_HEADERS)

    def kept(id: int) -> Trace:
        if id not in traces.kept:
            raise HTTPException(404, "this request is no longer kept")
        return traces.kept[id]

    @router.get("/inspector/requests/{id:int}")
    async def request(id: int) -> Response:
        trace, earlier = kept(id), [t for t in traces.kept.values() if t.id < id]
        trace.refresh()  # a running turn may be read only here, on the event loop
        body = await asyncio.to_thread(views.detail, trace, earlier, model)
        body["exportable"] = bool(traces.conversation(trace))
        body["start_is_kept"] = trace.lineage.conversation in traces.kept
        return json_response(body, headers=_HEADERS)

    @router.get("/inspector/requests/{id:int}/run.jsonl")
    async def run(id: int) -> Response:
        conversation = traces.conversation(kept(id))
        lines = await asyncio.to_thread(lambda: "".join(sent.line() for sent in conversation))
        headers = _HEADERS | {"content-disposition": 'attachment; filename="run.jsonl"'}
        return Response(lines, 200, headers, "application/jsonl")

    @router.post("/inspector/parse")
    async def parse(http: HttpRequest) -> Response:
        pasted = parse_body(await read_body(http), _Pasted)
        if pasted.format not in formats:
            refuse("format", "is not a known format")
        case = Case(
            None, formats[pasted.format], read_tools(pasted.tools), pasted.output, pasted.prompt_end
        )
        return json_response(await asyncio.to_thread(describe, case), headers=_HEADERS)

    return router
