"""The tools of MCP servers, as plain functions that return text."""

import base64
import json
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TextIO

import anyio
import httpx2
import mcp
from anyio.from_thread import start_blocking_portal
from mcp import types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from proxy.agent.config import McpServer
from proxy.agent.config.entry import Secrets, ServerEntry
from proxy.core.errors import InputError

_START_SECONDS = 60
"""How long a server has for each reply while we connect and list its tools."""
_ONLY_TEXT = "left out, since the model reads only text"


@dataclass(frozen=True)
class McpTool:
    definition: dict[str, Any]
    concern: str | None
    """Why the user must approve each call, if they must."""
    call: Callable[[dict[str, Any]], str]
    """Runs the tool and never raises, since an error or a time-out is the result."""


@contextmanager
def connect_tools(servers: list[McpServer], timeout: float) -> Iterator[dict[str, McpTool]]:
    """Connect to the servers, and yield their tools by name. A shared name becomes `server__tool`.

    The MCP client is asynchronous and the agent is not. So the sessions live on the event loop of a
    portal thread that this starts, and a tool's `call` blocks until that thread has the result.
    """
    with ExitStack() as stack:
        portal, found = stack.enter_context(start_blocking_portal()), []
        for server in servers:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            session = portal.wrap_async_context_manager(_session(server.entry, log))
            try:
                client, listed = session.__enter__()
            except Exception as error:  # each transport raises its own
                # The last line of a failed server's stderr usually says more than the exception.
                log.seek(0)
                cause = log.read().strip().rpartition("\n")[2] or _error_text(error)
                raise InputError(
                    f"{server.origin}: cannot connect: {server.secrets.redact(cause)}"
                ) from None
            # Not `enter_context`: that would pass an error of ours into the session, whose task
            # groups would raise it again wrapped in an `ExceptionGroup`.
            stack.callback(_close, session)
            found += [
                (server, client, tool) for tool in listed if server.effect(tool.name) != "deny"
            ]
        counts, tools = Counter(tool.name for _, _, tool in found), {}
        for server, client, tool in found:
            name = tool.name if counts[tool.name] == 1 else f"{server.name}__{tool.name}"
            tools[name] = McpTool(
                {
                    "name": name,
                    "description": tool.description or "",
                    "parameters": tool.input_schema,
                },
                _concern(server, tool),
                partial(portal.call, _call, client, tool.name, timeout, server.secrets),
            )
        yield tools


def _concern(server: McpServer, tool: mcp.Tool) -> str | None:
    """By MCP's defaults, a tool that does not say otherwise writes, and reaches an open world."""
    if server.effect(tool.name) == "ask":
        return "the configuration says to ask"
    if not (tool.annotations and tool.annotations.read_only_hint):
        return "it is not marked read-only"
    return None if tool.annotations.open_world_hint is False else "it may reach the network"


def _close(session: Any) -> None:
    with suppress(Exception):  # a server that has died has already been reported as a result
        session.__exit__(None, None, None)


@asynccontextmanager
async def _session(
    entry: ServerEntry, log: TextIO
) -> AsyncIterator[tuple[mcp.Client, list[mcp.Tool]]]:
    async with AsyncExitStack() as stack:
        client = await _client(entry, log, stack)
        page = await client.list_tools()
        listed = list(page.tools)
        while page.next_cursor:
            page = await client.list_tools(cursor=page.next_cursor)
            listed += page.tools
        yield client, listed


async def _client(entry: ServerEntry, log: TextIO, stack: AsyncExitStack) -> mcp.Client:
    """A connected client, which `stack` closes."""

    async def connect(transport: Any) -> mcp.Client:
        client = mcp.Client(transport, read_timeout_seconds=_START_SECONDS)
        return await stack.enter_async_context(client)

    async def log_refusal(response: httpx2.Response) -> None:
        if response.is_error:  # the SDK's exception does not give the status
            print(f"HTTP {response.status_code} {response.reason_phrase}", file=log)

    if entry.command:
        program = mcp.StdioServerParameters(
            command=entry.command, args=entry.args, env=entry.env, cwd=entry.cwd
        )
        return await connect(mcp.stdio_client(program, log))
    if entry.type == "sse":
        return await connect(sse_client(entry.url, entry.headers))
    http = httpx2.AsyncClient(headers=entry.headers, timeout=httpx2.Timeout(30, read=None))
    http.event_hooks["response"].append(log_refusal)
    await stack.enter_async_context(http)
    try:
        return await connect(streamable_http_client(entry.url, http_client=http))
    except Exception:
        # Most clients then try the older transport, so their files do not say which one it is.
        with suppress(Exception):
            return await connect(sse_client(entry.url, entry.headers))
        raise


async def _call(
    client: mcp.Client, name: str, timeout: float, secrets: Secrets, arguments: dict[str, Any]
) -> str:
    try:
        with anyio.fail_after(timeout):
            result = await client.call_tool(name, arguments, read_timeout_seconds=timeout + 1)
    except TimeoutError:
        return f"Error: the tool timed out after {timeout:g} seconds."
    except Exception as error:
        return f"Error: {secrets.redact(_error_text(error))}"
    text = _result_text(result)
    return f"Error: {text}" if result.is_error and not text.startswith("Error") else text


def _error_text(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error) or type(error).__name__


def _result_text(result: types.CallToolResult) -> str:
    """Give a result as text. What a model cannot read is named, so that nothing vanishes."""
    parts = [_block_text(block) for block in result.content]
    if result.structured_content is not None and not _repeats(result.structured_content, parts):
        structured = json.dumps(result.structured_content, ensure_ascii=False)
        for block in result.content:  # some servers put their media there too
            if data := _base64_data(block):
                structured = structured.replace(json.dumps(data), '"(as above)"')
        parts.append(structured)
    return "\n".join(parts) or "(no output)"


def _block_text(block: types.ContentBlock) -> str:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ResourceLink):
        return f"[resource link: {_describe(block)}]"
    if isinstance(block, types.EmbeddedResource):
        text, head = _resource_text(block.resource), f"resource: {_describe(block.resource)}"
        return f"[{head}, {_ONLY_TEXT}]" if text is None else f"[{head}]\n{text}"
    return f"[{block.type}: {block.mime_type}, {_ONLY_TEXT}]"


def _describe(resource: types.ResourceLink | types.ResourceContents) -> str:
    fields = {"uri", "name", "title", "description", "mime_type", "size"}
    described = resource.model_dump(include=fields, by_alias=True, exclude_none=True)
    return json.dumps(described, ensure_ascii=False)


def _resource_text(resource: types.TextResourceContents | types.BlobResourceContents) -> str | None:
    """A server that does not look inside its files sends text as a blob too."""
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    try:
        text = base64.b64decode(resource.blob).decode("utf-8-sig")
    except ValueError:
        return None
    return None if "\0" in text else text


def _base64_data(block: types.ContentBlock) -> str | None:
    if isinstance(block, types.EmbeddedResource):
        return getattr(block.resource, "blob", None)
    return getattr(block, "data", None)


def _repeats(structured: Any, texts: list[str]) -> bool:
    """Whether the texts already are the structured content, as the protocol recommends.

    The SDKs wrap a value that is no object in one key, and give each item of a list its own text.
    """
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    return any(
        len(items) == len(texts) > 0 and all(map(_says, texts, items))
        for form in forms
        for items in ([form], form)
        if isinstance(items, list)
    )


def _says(text: str, value: Any) -> bool:
    with suppress(ValueError, RecursionError):
        return bool(text == value or json.loads(text) == value)
    return False
