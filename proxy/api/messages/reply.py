"""The Messages API: from events to content blocks, as a stream of its events and as a whole."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from proxy.api.http.failures import Failure, Json
from proxy.api.http.replies import Writer, new_id, sse
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.core.request import Request, new_call_id
from proxy.runtime.interface import Accepted
from proxy.turn.events import Finished, TurnEvent, Usage

_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
"""For each type of block, the type of its deltas and the field that holds their text."""
_SIGNATURE = "bG9jYWw="
"""A placeholder: clients send a thinking block back only if it is signed. We never check it."""
_EMPTY_BLOCKS: dict[str, Json] = {
    "text": {"text": "", "citations": None},
    "thinking": {"thinking": "", "signature": ""},
}
_LACKING = dict.fromkeys(("container", "stop_details", "context_management", "diagnostics"))
_LACKING_IN_USAGE = dict.fromkeys(
    (
        *("cache_creation", "server_tool_use", "service_tier", "inference_geo"),
        *("speed", "iterations", "fallback_credit"),
    )
)
"""The API or its beta requires these keys, and has null where a request used no such feature."""
_MAX_PINGS_IN_TEXT = 24
"""After this many pings in a row, which is two minutes, `keep_alive` interrupts a text block."""


@dataclass
class _Block:
    """One of a writer's content blocks. `head` is the block as it began, and `texts` its deltas."""

    kind: str
    head: Json
    texts: list[str] = field(default_factory=list)
    closed: bool = False


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind} | fields, named=True)


def _usage(usage: Usage) -> Json:
    return _LACKING_IN_USAGE | {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


class MessagesWriter(Writer):
    """The content blocks of one message.

    `_open` is the block that deltas go to, and is either the last of `_blocks` or None. A call that
    was never completed stays in `_blocks`, so that indexes hold, but it is not `closed` and the whole
    response leaves it out. `_pings` counts the keep-alives since the last event.
    """

    def __init__(self, model: str, request: Request) -> None:
        super().__init__()
        head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._head = head | _LACKING
        self._has_started = False
        self._answers = request.max_tokens != 0
        """False if the request only warms the cache, and so gets no block at all."""
        self._thinking = self._answers and bool(request.thinking)
        self._blocks: list[_Block] = []
        self._open: _Block | None = None
        self._pings = 0

    def begin(self) -> Iterable[str]:
        """`message_start` counts the prompt, so until `accept` the stream has only pings."""
        return ()

    def accept(self, accepted: Accepted) -> Iterable[str]:
        self._has_started = True
        # How much of the prompt is cached is known only once the request has left the queue.
        usage = _usage(Usage(accepted.prompt_tokens)) | {"cache_read_input_tokens": None}
        fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return (_event("message_start", message=self._head | fields),)

    def keep_alive(self) -> Iterator[str]:
        """Send a ping, and an empty thinking delta too where that does no harm.

        Claude Code gives up after ten minutes of nothing but pings, whereas an empty thinking delta
        keeps it waiting. We open a thinking block for that only if thinking is on, never inside a
        call, and inside a text block only after a long silence, because that splits the text.
        """
        yield _event("ping")
        if not self._has_started:
            return
        self._pings += 1
        kind = self._open.kind if self._open else None
        long_silent = kind == "text" and self._pings > _MAX_PINGS_IN_TEXT
        if kind == "thinking" or (self._thinking and (kind is None or long_silent)):
            yield from self._append("thinking", "")

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        self._pings = 0
        open_call = self._open if self._open and self._open.kind == "tool_use" else None
        match event:
            case Text(text):
                yield from self._append("text", text)
            case Reasoning(text):
                yield from self._append("thinking", text)
            case CallStart(name):
                yield from self._begin_call(name)
            case ArgumentsDelta(text) if open_call:
                yield from self._append("tool_use", text)
            case ToolCall(name, arguments):
                if not open_call or "".join(open_call.texts) != arguments:
                    yield from self._begin_call(name)
                    yield from self._append("tool_use", arguments)
                yield from self._close(call_is_complete=True)
            case Finished():
                if self._answers and not self._blocks:  # an empty answer still gets one block
                    yield from self._append("text", "")
                yield from self._close()

    def end(self) -> Iterable[str]:
        delta = self._stop_fields() | {"container": None, "stop_details": None}
        fields = {"delta": delta, "usage": _usage(self.finished[0].usage)} | self.extension()
        return _event("message_delta", context_management=None, **fields), _event("message_stop")

    def fail(self, failure: Failure) -> Iterable[str]:
        return (sse(failure.body(), named=True),)

    def whole(self) -> Json:
        """All but `content`, which `body` adds."""
        usage = _usage(self.finished[0].usage)
        return self._head | self._stop_fields() | {"usage": usage} | self.extension()

    def body(self) -> str:
        """In this API a call's input is an object, and not a string of JSON.

        To parse it and serialise it again would round its numbers, so its text is spliced in.
        """
        blocks = []
        for block in (block for block in self._blocks if block.closed):
            text = "".join(block.texts)
            if block.kind == "tool_use":
                head = {key: value for key, value in block.head.items() if key != "input"}
                blocks.append(f'{json.dumps(head)[:-1]}, "input": {text}}}')
            else:
                signed = {"signature": _SIGNATURE} if block.kind == "thinking" else {}
                blocks.append(json.dumps(block.head | {block.kind: text} | signed))
        return f'{json.dumps(self.whole())[:-1]}, "content": [{", ".join(blocks)}]}}'

    def _stop_fields(self) -> Json:
        finished = self.finished[0]
        stopped = finished.stop_string if finished.reason == "stop" else None
        reason = "stop_sequence" if stopped else _STOP_REASONS[finished.reason]
        if finished.context_is_full:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": stopped}

    def _begin(self, kind: str, fields: Json) -> Iterator[str]:
        yield from self._close()
        self._open = _Block(kind, {"type": kind} | fields)
        self._blocks.append(self._open)
        yield self._block_event("start", content_block=self._open.head)

    def _begin_call(self, name: str) -> Iterator[str]:
        id = new_call_id("toolu_", self.request_id)
        return self._begin(
            "tool_use", {"id": id, "name": name, "input": {}, "caller": {"type": "direct"}}
        )

    def _append(self, kind: str, text: str) -> Iterator[str]:
        if not self._open or self._open.kind != kind:
            yield from self._begin(kind, _EMPTY_BLOCKS[kind])
        self._blocks[-1].texts.append(text)
        delta, key = _DELTAS[kind]
        more = {"estimated_tokens": None} if kind == "thinking" else {}  # the beta requires it
        yield self._block_event("delta", delta={"type": delta, key: text} | more)

    def _close(self, *, call_is_complete: bool = False) -> Iterator[str]:
        """A truncated call gets no `content_block_stop`, since that would make a client run it."""
        block, self._open = self._open, None
        if block and (block.kind != "tool_use" or call_is_complete):
            if block.kind == "thinking":
                signature = {"type": "signature_delta", "signature": _SIGNATURE}
                yield self._block_event("delta", delta=signature)
            block.closed = True
            yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: object) -> str:
        return _event(f"content_block_{kind}", index=len(self._blocks) - 1, **fields)
