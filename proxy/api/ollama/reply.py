"""`/api/chat` and `/api/generate`: from events to lines of JSON, and to the whole answer."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Literal

from proxy.api.common.fields import logprob_entry
from proxy.api.http.failures import Failure, Json
from proxy.api.http.replies import EXTENSION, Writer
from proxy.api.ollama.history import write_context
from proxy.core.events import Reasoning, Repair, Text, ToolCall
from proxy.core.request import Message, new_call_id
from proxy.runtime.interface import Accepted
from proxy.turn.events import TokenLogprob, TurnEvent

Shape = Literal["message", "response"]
"""Where the answer stands: in a `message` for `/api/chat`, and as `response` for `/api/generate`."""

_NOT_PLAIN = re.compile(r"[\r\n]|[^\x00-\x7f]+")


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


def reports(notes: Iterable[Repair]) -> Json:
    """Our extension field, for an answer that has no turn behind it."""
    return {
        EXTENSION: {"repairs": [{"choice": 0, "kind": n.kind, "detail": n.detail} for n in notes]}
    }


def durations(began: float, load_seconds: float) -> Json:
    """`began` is the `perf_counter` at which the request was read."""
    total = _nanoseconds(time.perf_counter() - began)
    return {"total_duration": total, "load_duration": _nanoseconds(load_seconds)}


class OllamaWriter(Writer):
    """What one answer has produced so far.

    The first `_logprobs_sent` of `_logprobs` have been streamed, and the rest go with the next line.
    `total_duration` counts from the moment at which the writer is made.
    """

    media_type = "application/x-ndjson"

    def __init__(self, model: str, shape: Shape, history: Sequence[Message] = ()) -> None:
        """With a `history`, the last line has a `context` that holds it and the answer."""
        super().__init__()
        self._model = model
        self._shape = shape
        self._history = history
        self._began, self._load_seconds = time.perf_counter(), 0.0
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._calls: list[str] = []
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def begin(self) -> Iterable[str]:
        return ()

    def accept(self, accepted: Accepted) -> Iterable[str]:
        self._load_seconds = accepted.load_seconds
        return ()

    def keep_alive(self) -> Iterable[str]:
        """Clients parse every line, even an empty one, so this is a piece without text."""
        return (self.line({"done": False}),)

    def write(self, choice: int, event: TurnEvent) -> Iterator[str]:
        """The protocol has no part of a call, so each is sent when it is whole."""
        match event:
            case Text(text) if text:
                self._texts.append(text)
                yield self.line({"done": False} | self._new_logprobs(), text)
            case Reasoning(text) if text:
                self._thoughts.append(text)
                yield self.line({"done": False} | self._new_logprobs(), thinking=text)
            case ToolCall():
                self._calls.append(self._call(event))
                yield self.line({"done": False} | self._new_logprobs(), calls=self._calls[-1:])
            case TokenLogprob():
                self._logprobs.append(logprob_entry(event))

    def end(self) -> Iterable[str]:
        return (self.line(self._closing_fields() | self._new_logprobs()),)

    def fail(self, failure: Failure) -> Iterable[str]:
        return (json.dumps({"error": failure.message}) + "\n",)

    def whole(self) -> Json:
        """All but the answer itself, which `body` adds."""
        return self._closing_fields() | ({"logprobs": self._logprobs} if self._logprobs else {})

    def body(self) -> str:
        return self.line(self.whole(), "".join(self._texts), "".join(self._thoughts), self._calls)

    def line(
        self, fields: Json, text: str = "", thinking: str = "", calls: Sequence[str] = ()
    ) -> str:
        """Each of `calls` is JSON already."""
        head = {"model": self._model, "created_at": timestamp(time.time())} | fields
        said = {"thinking": thinking} if thinking else {}
        listed = {"tool_calls": f"[{', '.join(calls)}]"} if calls else {}
        if self._shape == "response":
            return _object(head | {"response": text} | said, **listed) + "\n"
        message = _object({"role": "assistant", "content": text} | said, **listed)
        return _object(head, message=message) + "\n"

    def _closing_fields(self) -> Json:
        """Ollama has no reason for calls: an answer that ends in one has stopped like any other."""
        finished = self.finished[0]
        usage = finished.usage
        fields: Json = {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            **durations(self._began, self._load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": _nanoseconds(finished.durations.prefill),
            "eval_count": usage.completion_tokens,
            # Clients divide by it.
            "eval_duration": max(_nanoseconds(finished.durations.decode), 1),
        }
        if self._history:
            answer = Message("assistant", "".join(self._texts))
            fields["context"] = write_context((*self._history, answer))
        return fields | self.extension()

    def _new_logprobs(self) -> Json:
        new, self._logprobs_sent = self._logprobs[self._logprobs_sent :], len(self._logprobs)
        return {"logprobs": new} if new else {}

    def _call(self, call: ToolCall) -> str:
        """To parse the arguments and serialise them again would round their numbers."""
        named = {"index": len(self._calls), "name": call.name}
        function = _object(named, arguments=_on_one_line(call.arguments_json))
        return _object({"id": new_call_id("call_", self.request_id)}, function=function)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)


def _object(fields: Json, **spliced: str) -> str:
    """The JSON of `fields`, which is not empty, with more members whose values are JSON already."""
    more = "".join(f', "{name}": {text}' for name, text in spliced.items())
    return f"{json.dumps(fields)[:-1]}{more}}}"


def _on_one_line(text: str) -> str:
    """The same JSON in ASCII, since some clients also end a line at characters such as U+2028.

    In valid JSON a line break can only stand between values, and the other characters in strings.
    """
    return _NOT_PLAIN.sub(lambda m: " " if m[0].isascii() else json.dumps(m[0])[1:-1], text)
