"""The Messages API: from events to content blocks, as a stream of its events and as a whole."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from proxy.api.http.replies import Failure, Json, Writer, new_id, sse
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.turn.events import Finished, TurnEvent

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "bG9jYWw="
"""Clients send a thinking block back only if it has one. It is never checked."""
_PINGS_IN_TEXT = 24


@dataclass
class _Block:
    kind: str
    head: Json
    texts: list[str] = field(default_factory=list)
    closed: bool = False


def _event(kind: str, **fields: object) -> str:
    return sse({"type": kind} | fields, named=True)


class MessagesWriter(Writer):
    def __init__(self, model: str, prompt_tokens: int, *, thinking: bool) -> None:
        super().__init__()
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._prompt_tokens = prompt_tokens
        self._thinking = thinking
        self._blocks: list[_Block] = []
        self._open: _Block | None = None
        self._pings = 0

    def begin(self) -> Iterable[str]:
        usage = {"input_tokens": self._prompt_tokens, "output_tokens": 0}
        fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return (_event("message_start", message=self._head | fields),)

    def keep_alive(self) -> Iterator[str]:
        """Claude Code trusts pings for ten minutes, and an empty thinking delta for ever."""
        yield _event("ping")
        self._pings += 1
        kind = self._open.kind if self._open else None
        long_silent = kind == "text" and self._pings > _PINGS_IN_TEXT
        if kind == "thinking" or (self._thinking and (kind is None or long_silent)):
            yield from self._grow("thinking", "")

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        self._pings = 0
        calling = self._open if self._open and self._open.kind == "tool_use" else None
        match event:
            case Text(text):
                yield from self._grow("text", text)
            case Reasoning(text):
                yield from self._grow("thinking", text)
            case CallStart(name):
                yield from self._begin_call(name)
            case ArgumentsDelta(text) if calling:
                yield from self._grow("tool_use", text)
            case ToolCall(name, arguments):
                if not calling or "".join(calling.texts) != arguments:
                    yield from self._begin_call(name)
                    yield from self._grow("tool_use", arguments)
                yield from self._close(call_is_whole=True)
            case Finished():
                if not self._blocks:
                    yield from self._grow("text", "")
                yield from self._close()

    def end(self) -> Iterable[str]:
        fields = {"delta": self._ending(), "usage": self._usage()} | self.extension()
        return _event("message_delta", **fields), _event("message_stop")

    def fail(self, failure: Failure) -> Iterable[str]:
        return (sse(failure.body(), named=True),)

    def whole(self) -> Json:
        return self._head | self._ending() | {"usage": self._usage()} | self.extension()

    def body(self) -> str:
        """A call's input goes in as written, so that no number is rounded."""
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

    def _ending(self) -> Json:
        finished = self.finished[0]
        stopped = finished.stop_string if finished.reason == "stop" else None
        reason = "stop_sequence" if stopped else _REASONS[finished.reason]
        return {"stop_reason": reason, "stop_sequence": stopped}

    def _usage(self) -> Json:
        usage = self.finished[0].usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def _begin(self, kind: str, fields: Json) -> Iterator[str]:
        yield from self._close()
        self._open = _Block(kind, {"type": kind} | fields)
        self._blocks.append(self._open)
        yield self._block_event("start", content_block=self._open.head)

    def _begin_call(self, name: str) -> Iterator[str]:
        return self._begin("tool_use", {"id": new_id("toolu_"), "name": name, "input": {}})

    def _grow(self, kind: str, text: str) -> Iterator[str]:
        if not self._open or self._open.kind != kind:
            yield from self._begin(
                kind, {kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            )
        self._blocks[-1].texts.append(text)
        delta, key = _DELTAS[kind]
        yield self._block_event("delta", delta={"type": delta, key: text})

    def _close(self, *, call_is_whole: bool = False) -> Iterator[str]:
        """A call that was cut stays open, since clients run a closed one."""
        block, self._open = self._open, None
        if block and (block.kind != "tool_use" or call_is_whole):
            if block.kind == "thinking":
                signature = {"type": "signature_delta", "signature": _SIGNATURE}
                yield self._block_event("delta", delta=signature)
            block.closed = True
            yield self._block_event("stop")

    def _block_event(self, kind: str, **fields: object) -> str:
        return _event(f"content_block_{kind}", index=len(self._blocks) - 1, **fields)
