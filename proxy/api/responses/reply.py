"""The Responses API: from events to output items, as a stream of its events and as a whole."""

import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count

from proxy.api.common.fields import Objects
from proxy.api.common.logprobs import scored_token
from proxy.api.common.toolset import Toolset, free_form_input
from proxy.api.http.replies import Failure, Json, Writer, new_id, sse
from proxy.api.responses.request import ResponsesBody
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.turn.events import Finished, Scored, TurnEvent

_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_PREFIXES |= {"custom_tool_call": "ctc", "tool_search_call": "ts"}
_PARTS = {"message": "output_text", "reasoning": "reasoning_text"}


class ResponsesWriter(Writer):
    def __init__(
        self,
        model: str,
        body: ResponsesBody,
        toolset: Toolset,
        keep: Callable[[str, Objects], None],
    ) -> None:
        """`keep` gets the response's id and output before the client can ask for them."""
        super().__init__()
        self._key = new_id("")
        self._toolset = toolset
        self._keep = keep
        self._numbers = count()
        self._output: Objects = []
        self._open: Json | None = None
        self._texts: list[str] = []
        self._scores: Objects = []
        self._unsent_scores: Objects = []
        echoed = {
            "instructions",
            "max_output_tokens",
            "previous_response_id",
            "temperature",
            "top_p",
        }
        self._head: Json = body.model_dump(include=echoed | {"reasoning", "text"}) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "metadata": body.metadata or {},
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": body.store is not False,
            "tool_choice": body.tool_choice or "auto",
            "tools": body.tools or [],
            "output": [],
            "usage": None,
        }

    def begin(self) -> Iterable[str]:
        return self._event("created", response=self._head), *self.keep_alive()

    def keep_alive(self) -> Iterable[str]:
        return (self._event("in_progress", response=self._head | {"tools": []}),)

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        match event:
            case Text(text):
                yield from self._grow("message", text)
            case Reasoning(text):
                yield from self._grow("reasoning", text)
            case Scored():
                self._unsent_scores.append(scored_token(event))
            case CallStart(name) if self._toolset.origin(name).kind == "function":
                yield from self._begin_call(name)
            case ArgumentsDelta(text) if self._open and self._open["type"] == "function_call":
                self._texts.append(text)
                yield self._item_event("function_call_arguments.delta", delta=text)
            case ToolCall():
                yield from self._call(event)
            case Finished():
                yield from self._close("incomplete" if event.reason == "length" else "completed")

    def end(self) -> Iterable[str]:
        response = self.whole()
        if response["store"]:
            self._keep(response["id"], response["output"])
        return (self._event(response["status"], response=response),)

    def fail(self, failure: Failure) -> Iterable[str]:
        error = {"code": failure.code or "server_error", "message": failure.message}
        return (self._event("failed", response=self._head | {"status": "failed", "error": error}),)

    def whole(self) -> Json:
        usage, cut = self.finished[0].usage, self.finished[0].reason == "length"
        return (
            self._head
            | self.extension()
            | {
                "status": "incomplete" if cut else "completed",
                "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
                "output": [item for item in self._output if item["status"] != "in_progress"],
                "usage": {
                    "input_tokens": usage.prompt_tokens,
                    "input_tokens_details": {
                        "cached_tokens": usage.cached_tokens,
                        "cache_write_tokens": 0,
                    },
                    "output_tokens": usage.completion_tokens,
                    "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                    "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                },
            }
        )

    def _event(self, kind: str, **fields: object) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._numbers)}
        return sse(head | fields, named=True)

    def _item_event(self, kind: str, **fields: object) -> str:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _begin(self, kind: str, fields: Json) -> Iterator[str]:
        yield from self._close("completed")
        id = f"{_PREFIXES[kind]}_{self._key}_{len(self._output)}"
        self._open = {"id": id, "type": kind, "status": "in_progress"} | fields
        self._output.append(self._open)
        self._texts, self._scores = [], []
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._open)

    def _part(self, kind: str) -> Json:
        part = {"type": _PARTS[kind], "text": "".join(self._texts)}
        return part | {"annotations": [], "logprobs": self._scores} if kind == "message" else part

    def _grow(self, kind: str, text: str) -> Iterator[str]:
        if not self._open or self._open["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin(kind, fields | {"content": []})
            yield self._item_event("content_part.added", content_index=0, part=self._part(kind))
        scores, self._unsent_scores = self._unsent_scores, []
        self._texts.append(text)
        self._scores += scores
        more = {"logprobs": scores} if kind == "message" else {}
        yield self._item_event(f"{_PARTS[kind]}.delta", content_index=0, delta=text, **more)

    def _close(self, status: str) -> Iterator[str]:
        """A call that is still open was cut. It is never done, so no client runs it."""
        item, self._open = self._open, None
        if item and item["type"] in _PARTS:
            part = self._part(item["type"])
            item["content"] = [part]
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **done)
            yield self._item_event("content_part.done", content_index=0, part=part)
            yield self._done(status)

    def _done(self, status: str) -> str:
        index = len(self._output) - 1
        self._output[index]["status"] = status
        return self._event("output_item.done", output_index=index, item=self._output[index])

    def _begin_call(self, name: str) -> Iterator[str]:
        origin = self._toolset.origin(name)
        fields: Json = {"call_id": new_id("call_")}
        if origin.kind == "tool_search":
            return self._begin(
                "tool_search_call", fields | {"execution": "client", "arguments": {}}
            )
        fields |= {"name": origin.name} | (
            {"namespace": origin.namespace} if origin.namespace else {}
        )
        if origin.kind == "custom":
            return self._begin("custom_tool_call", fields | {"input": ""})
        return self._begin("function_call", fields | {"arguments": ""})

    def _call(self, call: ToolCall) -> Iterator[str]:
        streaming = self._open and self._open["type"] == "function_call"
        streamed = streaming and "".join(self._texts) == call.arguments_json
        if not streamed:
            yield from self._begin_call(call.name)
        item, self._open, self._unsent_scores = self._output[-1], None, []
        if item["type"] == "tool_search_call":
            item["arguments"] = call.arguments
        else:
            custom = item["type"] == "custom_tool_call"
            key = "input" if custom else "arguments"
            item[key] = free_form_input(call) if custom else call.arguments_json
            if not streamed:
                yield self._item_event(f"{item['type']}_{key}.delta", delta=item[key])
            yield self._item_event(
                f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]}
            )
        yield self._done("completed")
