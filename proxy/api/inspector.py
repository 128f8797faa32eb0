"""The inspector's routes. They serve its page and our own commands, and are no public API."""

import asyncio
import time
from importlib.resources import files
from pathlib import PurePath

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from proxy.api.common.toolset import ToolList
from proxy.api.http.bodies import LenientModel, load_body, read_body, refuse, validated
from proxy.api.http.failures import Json, json_response
from proxy.cases.case import Case
from proxy.core.errors import RequestError
from proxy.core.events import FinishReason
from proxy.core.tools import read_tools
from proxy.formats import Format, builtin_formats
from proxy.inspector.output import describe_pasted
from proxy.inspector.trace import Trace
from proxy.inspector.traces import Traces
from proxy.inspector.views import case_text, describe_prompt, format_of
from proxy.runtime.interface import Models

_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


class _NotKeptError(RequestError):
    status = 404


class _Pasted(LenientModel):
    """A model's output that was pasted into the playground, and what is needed to parse it."""

    format: str
    model: str = ""
    tools: ToolList
    output: str = Field(max_length=1 << 20)
    prompt_end: str = ""
    finish: FinishReason = "stop"


def inspector_routes(models: Models, traces: Traces) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    _add_static_routes(router)
    started, catalog, refusals = time.time(), models.catalog, traces.refusals.kept

    async def refresh(*among: Trace) -> None:
        names = {trace.card.name for trace in among if trace.status == "running"}
        await asyncio.gather(*(models.model(name).publish_snapshots() for name in names))

    async def kept(id: int) -> Trace:
        if not (trace := traces.kept.get(id)):
            raise _NotKeptError("this request is no longer kept")
        await refresh(trace)
        return trace

    def named_format(name: str, model: str) -> Format:
        """Two models' own formats can have one name, so that of the chosen `model` comes first."""
        cards = sorted(catalog.cards.values(), key=lambda card: card.name != model)
        if card := next((card for card in cards if name and card.format == name), None):
            return format_of(card)
        return builtin_formats().get(name) or refuse("format", "is not a known format")

    @router.get("/inspector/requests")
    async def requests() -> Response:
        """`bench replay` takes the first of `requests` for the newest turn."""
        await refresh(*traces.kept.values())
        default, own = catalog.choose(None), (card.format for card in catalog.cards.values())
        listed = [
            {
                "name": name,
                "kind": card.kind,
                "format": card.format,
                "loaded": name in catalog.loaded,
            }
            for name, card in catalog.cards.items()
        ]
        server = {
            "started": started,
            "model": default.name,
            "device": default.device,
            "context_size": default.context_size,
            "format": default.format,
            "models": listed,
            "formats": list(dict.fromkeys((*builtin_formats(), *filter(None, own)))),
            "tracing": bool(traces.limit),
        }
        refused = [each.summary() for each in reversed(refusals.values())]
        rows = [trace.summary() for trace in reversed(traces.kept.values())]
        return _json(server | {"requests": rows, "refusals": refused})

    @router.get("/inspector/requests/{id:int}/output")
    async def output(id: int) -> Response:
        if refused := refusals.get(id):
            return _json(refused.summary() | {"body": refused.body})
        return _json((await kept(id)).output())

    @router.get("/inspector/requests/{id:int}")
    async def request(id: int) -> Response:
        trace = await kept(id)
        name, turn, analysis = trace.card.name, trace.turn, trace.analysis
        if trace.prompt.text and analysis.shares is None:
            analysis = await models.model(name).analyse_prompt(trace.prompt, turn)
            if trace.turn is turn:
                trace.analysis = analysis
        earlier = [each for each in traces.kept.values() if each.id < id and each.card.name == name]
        return _json(
            trace.output() | await asyncio.to_thread(describe_prompt, trace, analysis, earlier)
        )

    @router.get("/inspector/requests/{id:int}/case")
    async def case(id: int) -> Response:
        trace = await kept(id)
        if not (card := catalog.cards[trace.card.name]).format:
            raise RequestError(f"{card.name} has not loaded, so its format is not known")
        return _json({"case": await asyncio.to_thread(case_text, trace, card)})

    @router.get("/inspector/requests/{id:int}/run.jsonl")
    async def run(id: int) -> Response:
        headers = _HEADERS | {"content-disposition": 'attachment; filename="run.jsonl"'}
        conversation = traces.conversation(await kept(id))
        lines = await asyncio.to_thread("".join, (sent.line() for sent in conversation))
        return Response(lines, 200, headers, "application/jsonl")

    @router.post("/inspector/parse")
    async def parse(http: HttpRequest) -> Response:
        def described(body: bytes) -> Json:
            pasted = validated(load_body(body), _Pasted)
            format, tools = named_format(pasted.format, pasted.model), read_tools(pasted.tools)
            return describe_pasted(
                Case(None, format, tools, pasted.output, pasted.prompt_end, pasted.finish)
            )

        return _json(await asyncio.to_thread(described, await read_body(http)))

    @router.delete("/inspector/cache")
    async def clear() -> Response:
        await models.clear_caches()
        return _json({})

    return router


def _add_static_routes(router: APIRouter) -> None:
    by_path = {
        "/" if file.name == "index.html" else f"/inspector/{file.name}": file
        for file in (files("proxy.inspector") / "static").iterdir()
        if PurePath(file.name).suffix in _MEDIA_TYPES
    }

    async def static(http: HttpRequest) -> Response:
        path, headers = http.scope["route"].path, _HEADERS | {"vary": "accept"}
        if path == "/" and "text/html" not in http.headers.get("accept", ""):
            # Ollama's clients ask here whether it is up, and some compare the very words.
            return Response("Ollama is running", 200, headers, "text/plain")
        file = by_path[path]
        return Response(file.read_bytes(), 200, headers, _MEDIA_TYPES[PurePath(file.name).suffix])

    for path in by_path:
        router.add_api_route(path, static, methods=["GET", "HEAD"])


def _json(body: Json) -> Response:
    return json_response(body, headers=_HEADERS)
