"""The Responses API: from events to output items, as a stream of its events and as a whole."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import count

from proxy.api.common.fields import Objects, logprob_entry
from proxy.api.common.timings import prompt_progress, timings
from proxy.api.common.toolset import Toolset, custom_tool_input
from proxy.api.http.failures import Failure, Json
from proxy.api.http.replies import Writer, sse
from proxy.api.responses.client_tools import CLIENT_TOOLS, call_fields
from proxy.api.responses.request import ResponsesBody
from proxy.api.responses.resource import sampling_of, settings_of, usage_of
from proxy.core.errors import ContextOverflowError
from proxy.core.events import ArgumentsDelta, CallStart, Reasoning, Text, ToolCall
from proxy.core.request import Request, new_call_id
from proxy.runtime.catalog import ModelCard
from proxy.runtime.interface import Accepted
from proxy.turn.events import Finished, PrefillProgress, Timed, TokenLogprob, TurnEvent

_ID_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc"}
_ID_PREFIXES |= {"custom_tool_call": "ctc", "tool_search_call": "ts"}
_ID_PREFIXES |= {"shell_call": "sh", "local_shell_call": "lsh", "apply_patch_call": "apc"}
_PART_TYPES = {"message": "output_text", "reasoning": "reasoning_text"}
"""The types of item that hold text, and the type of the one content part that each has."""


class ResponsesWriter(Writer):
    """The output items of one response.

    `_open` is the item that deltas go to, and is either the last of `_output` or None. `_texts` and
    `_logprobs` hold the last item's deltas so far, and `_unsent_logprobs` wait for the next text
    delta. A call that was never completed stays `in_progress`, and the whole response leaves it out.
    `request_id` is part of the response's id and of every item's, which is how the store finds an item.
    """

    def __init__(
        self,
        card: ModelCard,
        body: ResponsesBody,
        request: Request,
        toolset: Toolset,
        save: Callable[[Json], None],
    ) -> None:
        """`save` gets the whole response before the last event is sent.

        A client can therefore use the id as soon as it has seen the response end.
        """
        super().__init__()
        self._toolset = toolset
        self._save = save
        self._only_warms_cache = body.only_warms_cache
        self._sequence_numbers = count()
        self._wants_truncation = body.truncation == "auto"
        self._is_created = False
        self._timings: Json = {}
        """The field that each event carries, once the answer has been timed."""
        self._output: Objects = []
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: Objects = []
        self._unsent_logprobs: Objects = []
        self._head: Json = settings_of(card, body, request, toolset) | {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    @property
    def stored_as(self) -> str:
        return str(self._head["id"])

    def explain(self, error: Exception) -> Failure:
        failure = super().explain(error)
        if isinstance(error, ContextOverflowError) and self._wants_truncation:
            advice = "truncation is not supported, so shorten the input"
            return replace(failure, message=f"{error}; {advice}")
        return failure

    def begin(self) -> Iterable[str]:
        """The first event waits for `accept`, since the sampling can depend on the prompt."""
        return ()

    def accept(self, accepted: Accepted) -> Iterable[str]:
        self._head |= sampling_of(accepted.sampling)
        return self.keep_alive()

    def keep_alive(self) -> Iterator[str]:
        """Codex ignores comment lines, so this is a real event."""
        yield from self._create()
        yield self._in_progress()

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        match event:
            case Text(text):
                yield from self._append("message", text)
            case Reasoning(text):
                yield from self._append("reasoning", text)
            case PrefillProgress():
                yield self._in_progress(**prompt_progress(event))
            case Timed():
                self._timings = timings(event)
            case TokenLogprob():
                self._unsent_logprobs.append(logprob_entry(event))
            case CallStart(name) if self._toolset.origin(name).kind == "function":
                yield from self._begin_call(name)
            case ArgumentsDelta(text) if self._open and self._open["type"] == "function_call":
                self._texts.append(text)
                yield self._item_event("function_call_arguments.delta", delta=text)
            case ToolCall(name) if (tool := self._toolset.origin(name).kind) in CLIENT_TOOLS:
                yield from self._send_client_tool_call(tool, event)
            case ToolCall():
                yield from self._complete_call(event)
            case Finished():
                yield from self._close("incomplete" if event.reason == "length" else "completed")

    def end(self) -> Iterable[str]:
        finished = self.finished[0]
        is_cut = finished.reason == "length" and not self._only_warms_cache
        self._timings = timings(finished)
        self._head |= (
            self.extension()
            | self._timings
            | {
                "status": "incomplete" if is_cut else "completed",
                "completed_at": None if is_cut else int(time.time()),
                "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
                "output": [item for item in self._output if item["status"] != "in_progress"],
                "usage": usage_of(finished.usage),
            }
        )
        if self._head["store"]:
            self._save(self._head)
        return (self._event(self._head["status"], response=self._head),)

    def fail(self, failure: Failure) -> Iterator[str]:
        yield from self._create()
        error = {"code": failure.code or "server_error", "message": failure.message}
        yield self._event("failed", response=self._head | {"status": "failed", "error": error})

    def whole(self) -> Json:
        return self._head

    def _create(self) -> Iterator[str]:
        if not self._is_created:
            self._is_created = True
            yield self._event("created", response=self._head)

    def _in_progress(self, **fields: object) -> str:
        """It omits the bulky tool list."""
        return self._event("in_progress", response=self._head | {"tools": []}, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        head = {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers)}
        return sse(head | fields | self._timings, named=True)

    def _item_event(self, kind: str, **fields: object) -> str:
        index = len(self._output) - 1
        return self._event(kind, item_id=self._output[index]["id"], output_index=index, **fields)

    def _begin(self, kind: str, fields: Json) -> Iterator[str]:
        yield from self._close("completed")
        id = f"{_ID_PREFIXES[kind]}_{self.request_id}_{len(self._output)}"
        self._open = {"id": id, "type": kind, "status": "in_progress"} | fields
        self._output.append(self._open)
        self._texts, self._logprobs = [], []
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=self._open)

    def _part(self, kind: str) -> Json:
        part = {"type": _PART_TYPES[kind], "text": "".join(self._texts)}
        return part | {"annotations": [], "logprobs": self._logprobs} if kind == "message" else part

    def _append(self, kind: str, text: str) -> Iterator[str]:
        if not self._open or self._open["type"] != kind:
            fields: Json = {"role": "assistant"} if kind == "message" else {"summary": []}
            yield from self._begin(kind, fields | {"content": []})
            yield self._item_event("content_part.added", content_index=0, part=self._part(kind))
        logprobs, self._unsent_logprobs = self._unsent_logprobs, []
        self._texts.append(text)
        self._logprobs += logprobs
        more = {"logprobs": logprobs} if kind == "message" else {}
        yield self._item_event(f"{_PART_TYPES[kind]}.delta", content_index=0, delta=text, **more)

    def _close(self, status: str) -> Iterator[str]:
        """End the open item. An open call was truncated: it gets no `done`, so no client runs it."""
        item, self._open = self._open, None
        if item and item["type"] in _PART_TYPES:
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
        fields: Json = {"call_id": new_call_id("call_", self.request_id)}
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

    def _send_client_tool_call(self, tool: str, call: ToolCall) -> Iterator[str]:
        """Such an item has its call as an object, so it is whole from its first event on."""
        fields = {"call_id": new_call_id("call_", self.request_id)} | call_fields(tool, call)
        yield from self._begin(f"{tool}_call", fields)
        self._open, self._unsent_logprobs = None, []
        yield self._done("completed")

    def _complete_call(self, call: ToolCall) -> Iterator[str]:
        """Finish the open item if its deltas spell exactly this call. If not, send a new item."""
        streaming = self._open and self._open["type"] == "function_call"
        streamed = streaming and "".join(self._texts) == call.arguments_json
        if not streamed:
            yield from self._begin_call(call.name)
        item, self._open, self._unsent_logprobs = self._output[-1], None, []
        if item["type"] == "tool_search_call":
            item["arguments"] = call.arguments
        else:
            custom = item["type"] == "custom_tool_call"
            key = "input" if custom else "arguments"
            item[key] = custom_tool_input(call) if custom else call.arguments_json
            if not streamed:
                yield self._item_event(f"{item['type']}_{key}.delta", delta=item[key])
            yield self._item_event(
                f"{item['type']}_{key}.done", name=item["name"], **{key: item[key]}
            )
        yield self._done("completed")
